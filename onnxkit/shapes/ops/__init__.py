"""Inference functions, one file per family of ops. Importing a file registers them."""

from onnxkit.shapes.ops import control_flow, elementwise, generators, indexing, layers, layout, microsoft
from onnxkit.shapes.ops.machine_learning import ML
from onnxkit.shapes.ops.microsoft import MICROSOFT

__all__ = ["MICROSOFT", "ML", "control_flow", "elementwise", "generators", "indexing", "layers", "layout", "microsoft"]
