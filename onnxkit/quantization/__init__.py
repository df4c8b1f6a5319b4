"""Quantisation to an error budget. `quantizer` runs the steps; docs/quantization.md explains them."""

from onnxkit.quantization.quantizer import quantize

__all__ = ["quantize"]
