"""Sparse weights, which the IR only carries."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.graph import marks, tensors, walk
from onnxkit.graph.tensors import Tensor


def dense(sparse: onnx.SparseTensorProto) -> Tensor:
    """A dense tensor for the sparse one, which is filled in each time that it is read."""
    dtype = ir.DataType(sparse.values.data_type)
    shape = tuple(sparse.dims)

    def fill() -> Tensor:
        values = onnx.numpy_helper.to_array(sparse.values)
        indices = onnx.numpy_helper.to_array(sparse.indices)
        array = np.full(shape, b"", object) if dtype == ir.DataType.STRING else np.zeros(shape, values.dtype)
        if indices.ndim == 2:
            array[tuple(indices.T)] = values
        else:
            array.reshape(-1)[indices] = values
        return tensors.from_array(array)

    return ir.LazyTensor(fill, dtype, ir.Shape(shape), name=sparse.values.name)


def sparse_weights(model: ir.Model) -> dict[ir.Value, Tensor]:
    """The sparse initializers of all graphs, as dense tensors."""
    found = {}
    for graph in walk.model_graphs(model):
        stored = onnx.GraphProto.FromString(graph.meta.get(marks.EXTRA_FIELDS, b"")).sparse_initializer
        by_name = {sparse.values.name: sparse for sparse in stored}
        read = (value for node in walk.nodes(graph) for value in node.inputs if value is not None) if stored else ()
        for value in (*read, *graph.inputs, *graph.outputs):
            if value.name in by_name and value.producer() is None and value.const_value is None:
                found[value] = dense(by_name[value.name])
    return found
