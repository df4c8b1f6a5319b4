"""Makes a model legal for its target, and lets the real engine judge where there is one."""

from onnxkit.passes.legalize.legalization import Legalize

__all__ = ["Legalize"]
