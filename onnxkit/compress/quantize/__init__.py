"""Quantisation to an error budget. `quantizer` has the pass, and docs/reference/quantization.md explains its steps."""

from onnxkit.compress.quantize.quantizer import Quantize

__all__ = ["Quantize"]
