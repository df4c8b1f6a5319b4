"""Copies a model. The copy shares the weights, which are never edited in place."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.graph import marks, walk
from onnxkit.graph.data_file import DataFile
from onnxkit.graph.tensors import FileTensor, Tensor, shape_of
from onnxkit.io.decode import decode
from onnxkit.io.encode import Skeleton, encode
from onnxkit.io.weights import WeightReader


class _SharedWeights(WeightReader):
    """Resolves a skeleton's hollow tensors to the tensors that it was encoded from."""

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__(None)
        self._hollow = skeleton.hollow

    def read(self, proto: onnx.TensorProto) -> Tensor:
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            return super().read(proto)
        _, tensor = self._hollow[int(proto.external_data[0].value.removeprefix("#"))]
        if isinstance(tensor, ir.ExternalTensor):
            self.data_files[str(tensor.location)] = DataFile.at(Path(tensor.path))
            file = self.data_files[str(tensor.location)]
            offset = tensor.offset or 0
        elif isinstance(tensor, FileTensor):
            file, offset = tensor.file, tensor.offset
        else:  # wrapped, because renaming a value renames its tensor
            return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(shape_of(tensor)), **_labels(tensor))
        copy = FileTensor(file, offset, tensor.dtype, shape_of(tensor))
        copy.name, copy.doc_string = tensor.name, tensor.doc_string
        copy.metadata_props.update(tensor.metadata_props)
        return copy


def _labels(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "doc_string": tensor.doc_string, "metadata_props": dict(tensor.metadata_props)}


def from_skeleton(proto: onnx.ModelProto, skeleton: Skeleton) -> ir.Model:
    """The model for `skeleton.without_data()`, or for a proto that some tool derived from it."""
    return decode(proto, _SharedWeights(skeleton))


def copy(model: ir.Model) -> ir.Model:
    with walk.collector_paused():
        skeleton = encode(model)
        result = from_skeleton(skeleton.without_data(), skeleton)
    result.meta.update(
        {key: model.meta[key] for key in (marks.EXTERNAL_DATA, marks.SOURCE, marks.PATH) if key in model.meta}
    )
    return result
