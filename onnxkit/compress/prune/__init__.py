"""Removes heads, neurons and channels, and refits the layers that read them."""

from onnxkit.compress.prune.pruner import Prune

__all__ = ["Prune"]
