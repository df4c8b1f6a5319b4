"""Quantisation to an error budget. `quantizer` runs the steps; docs/quantization.md explains them."""

from onnxkit.compress.quantize.quantizer import Quantize

__all__ = ["Quantize"]
