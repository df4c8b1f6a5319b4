"""Folds a node by running it, for the ops that have no kernel here."""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.engines.providers import has_onnxruntime, run_once
from onnxkit.engines.session import RunError
from onnxkit.graph import tensors, traits
from onnxkit.graph.tensors import Tensor
from onnxkit.io.encode import encode_node
from onnxkit.rewrite import Builder

_AGREED = frozenset(
    "ArgMax ArgMin Compress Einsum EyeLike GatherElements GatherND Gemm IsInf LogSoftmax NonZero OneHot "  # noqa: SIM905
    "ScatterElements ScatterND Softmax TopK".split()
)
"""From opset 13, onnx's reference evaluator agrees with the runtimes on these, so it may stand in for them."""
_LARGEST_REFERENCE_INPUT = 1 << 16
_MOST_ELEMENTS = 1 << 26
_MOST_WORK = 1 << 32
_NO_LARGER_THAN_INPUT = traits.WINDOW_POOL_OPS | {"NonZero", "Compress", "Unique"}


def by_runtime(b: Builder, node: ir.Node, given: list[Tensor], shapes: list[list[int] | None]) -> list[Tensor] | None:
    """The node's results from a runtime, or None if that would be costly or runtimes would differ on them."""
    count = sum(tensor.size for tensor in given)
    is_agreed = node.op_type in _AGREED and b.opset >= 13 and count <= _LARGEST_REFERENCE_INPUT
    if not (is_agreed or has_onnxruntime()) or count > _MOST_ELEMENTS or not _is_cheap(b, node, given, shapes):
        return None
    arrays = [tensor.numpy() for tensor in given]
    if _is_disputed(b, node, arrays):
        return None
    inputs = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    try:
        found = run_once(_alone(b, node, inputs, given), dict(zip(filter(None, inputs), arrays, strict=True)))
    except RunError:  # the node fails at run time too, or has no kernel
        return None
    results = [tensors.from_array(np.array(array, order="C")) for array in found.values()]
    expected = zip(results, node.outputs, shapes, strict=True)
    fits = all(
        result.dtype == b.dtype(value) and shape in (None, list(tensors.shape_of(result)))
        for result, value, shape in expected
    )
    return results if fits else None


def range_length(given: list[Tensor]) -> int | None:
    start, limit, delta = (tensor.numpy().item() for tensor in given)
    return max(0, math.ceil((limit - start) / delta)) if delta else None


def _is_cheap(b: Builder, node: ir.Node, given: list[Tensor], shapes: list[list[int] | None]) -> bool:
    if shapes[0] is not None:
        size: float | None = math.prod(shapes[0])
    elif node.op_type in ("Resize", "Upsample") and (scales := b.attribute(node, "scales")):
        size = given[0].size * math.prod(scales)
    elif node.op_type == "Range":
        size = range_length(given)
    else:
        is_padded_far = max(b.attribute(node, "pads") or [0]) > given[0].size
        size = given[0].size if node.op_type in _NO_LARGER_THAN_INPUT and not is_padded_far else None
    if size is None or not size <= _MOST_ELEMENTS:
        return False
    is_product = node.op_type in traits.PRODUCT_OPS or node.op_type == "Attention"
    return not is_product or math.sqrt(size * math.prod(tensor.size for tensor in given[:2])) <= _MOST_WORK


def _is_disputed(b: Builder, node: ir.Node, arrays: list[tensors.Array]) -> bool:
    """Whether runtimes may differ here: on empty operands, on NaN, and where the specification is open."""
    data = arrays[:1] if node.op_type == "Resize" else arrays  # whose unused inputs may be empty
    if not all(array.size and not np.isnan(array).any() for array in data):
        return True
    if node.op_type == "OneHot":
        return arrays[0].dtype.kind == "f" or (b.opset < 11 and bool(arrays[0].min() < 0))
    lacks_axis = not arrays[0].ndim and (b.attribute(node, "axis") is not None or node.op_type in traits.REDUCE_OPS)
    return lacks_axis or b.attribute(node, "sorted") == 0 or bool(b.attribute(node, "training_mode"))


def _alone(b: Builder, node: ir.Node, inputs: list[str], given: list[Tensor]) -> onnx.ModelProto:
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    typed = zip(filter(None, inputs), given, strict=True)
    graph = onnx.helper.make_graph(
        [encode_node(node, inputs, outputs)],
        "fold",
        [onnx.helper.make_tensor_value_info(name, tensor.dtype, tensors.shape_of(tensor)) for name, tensor in typed],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", b.opset)])
    if node.domain:
        model.opset_import.add(domain=node.domain, version=1)
    return model
