"""Gives dynamic sizes an upper bound, so that every shape is fixed and the results stay exact."""

from onnxkit.passes.bound.edit import Bound

__all__ = ["Bound"]
