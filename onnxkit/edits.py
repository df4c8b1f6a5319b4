"""The edits that `onnxkit.edit` and the `edits` option take. docs/reference/edits.md gives the flag of each."""

from onnxkit.passes.bound import Bound
from onnxkit.passes.edit.append import Append
from onnxkit.passes.edit.changes import Remove, SetAttribute, SetWeight
from onnxkit.passes.edit.dynamic import Dynamic
from onnxkit.passes.edit.formats import IoType, Layout
from onnxkit.passes.edit.images import ImageInput
from onnxkit.passes.edit.inputs_and_outputs import AddOutputs, DropOutputs, SetInput
from onnxkit.passes.edit.interface import Dims, FreezeInitializers, Inputs, InputShapes, Opset, Outputs
from onnxkit.passes.edit.names import Rename, RenameDims
from onnxkit.passes.edit.notes import Metadata, Strip
from onnxkit.passes.edit.replace import Replace

__all__ = [
    "AddOutputs",
    "Append",
    "Bound",
    "Dims",
    "DropOutputs",
    "Dynamic",
    "FreezeInitializers",
    "ImageInput",
    "InputShapes",
    "Inputs",
    "IoType",
    "Layout",
    "Metadata",
    "Opset",
    "Outputs",
    "Remove",
    "Rename",
    "RenameDims",
    "Replace",
    "SetAttribute",
    "SetInput",
    "SetWeight",
    "Strip",
]
