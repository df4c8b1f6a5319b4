"""Converts a model to another version of the standard domain.

`call` moves arguments between attributes and inputs by comparing schemas. `early`, `recent` and `resize` adapt
changes of meaning, and `expansions` spells out the ops that an older opset lacks. onnx's converter is not used:
it drops functions and metadata, needs the weights in memory, and changes what some ops compute.
"""

from onnxkit.passes.opset import (
    opsets_7_to_12,  # noqa: F401 (they register their adapters)
    opsets_13_to_29,  # noqa: F401 (they register their adapters)
    resize,  # noqa: F401 (they register their adapters)
)
from onnxkit.passes.opset.convert import convert_opset

__all__ = ["convert_opset"]
