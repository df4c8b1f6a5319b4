"""Half precision: which nodes become float16 or bfloat16, and which must stay float32."""

from onnxkit.compress.half.converter import Half, Restamp

__all__ = ["Half", "Restamp"]
