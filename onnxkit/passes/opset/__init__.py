"""Converts a model to another version of the standard domain.

`adapter` moves arguments between attributes and inputs by comparing schemas. The `opsets_` modules and `resize` hold
the changes of meaning, and `expansions` spells out the ops that an older opset lacks. onnx's converter is not used:
it drops functions and metadata, needs the weights in memory, and changes what some ops compute.
"""

from onnxkit.passes.opset import opsets_7_to_12, opsets_13_to_29, resize  # noqa: F401 (they register their steps)
from onnxkit.passes.opset.convert import ConvertOpset, at_opset, convert_opset

__all__ = ["ConvertOpset", "at_opset", "convert_opset"]
