"""Full-integer quantisation: every op between Q/DQ pairs, at 8 bits or at 16."""

from onnxkit.compress.quantize.npu.quantizer import QuantizeFully

__all__ = ["QuantizeFully"]
