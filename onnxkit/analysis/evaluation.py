"""Computes the results of one node from constant operands, as a runtime would."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import kernels
from onnxkit.analysis.rounding import is_rounded_later
from onnxkit.analysis.runtime_folding import by_runtime, range_length
from onnxkit.graph import tensors, traits
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims

_Type = ir.DataType
_PLAIN_TYPES = frozenset(
    {_Type.FLOAT, _Type.DOUBLE, _Type.FLOAT16, _Type.BFLOAT16, _Type.BOOL}
    | {dtype for dtype in _Type if dtype.is_integer() and dtype.bitwidth >= 8}
)
_FORMER_ATTRIBUTES = ("axes", "starts", "ends", "steps", "pads", "min", "max", "constant_value")
_CANNOT_FAIL = traits.VIEW_OPS | {"Slice", "Concat", "Add", "Sub", "Mul", "Div", "Neg", "Cast"}
"""On floats of proved shapes, that is. Large results of these are computed only as they are written."""
_NEVER_FOLDED = frozenset({"Constant", "Identity", "Dropout", "Shape", "Size", "CastLike"})
"""Other rules remove these."""
_SMALLEST_QUANTISED = 256
_LARGEST_PRODUCT = 1 << 32
_LONGEST_RANGE = 1 << 20
_UNDEFINED = (ValueError, IndexError, TypeError, OverflowError)


def is_foldable(b: Builder, node: ir.Node) -> bool:
    """Random ops, quantisation, control flow and unknown ops are not, nor is arithmetic on rare types."""
    schema = b.schema(node)
    op = node.op_type
    is_quantised = op.startswith("QLinear") or op.endswith(("Linear", "Integer"))
    if schema is None or schema.has_subgraphs or is_quantised or op in _NEVER_FOLDED or op in traits.RANDOM_OPS:
        return False
    types = [b.dtype(value) for value in (*node.inputs, *node.outputs) if value is not None]
    if op not in (*kernels.MOVES, "Split") and not _PLAIN_TYPES.issuperset(types):
        return False
    return not (op == "Cast" and _is_quantised_weight(b, node.inputs[0]))


def _is_quantised_weight(b: Builder, value: ir.Value | None) -> bool:
    """A small one would fit the budget, and so be widened again."""
    if value is None or b.dtype(value) != _Type.INT8:
        return False
    return math.prod(dims.static(b.shape(value)) or ()) >= _SMALLEST_QUANTISED


def evaluate(b: Builder, node: ir.Node, given: list[Tensor]) -> list[Tensor] | None:
    """The results on these tensors, one for each input that is present. None where they are not certain."""
    try:
        return _evaluate(b, node, given, [dims.static(b.shape(value)) for value in node.outputs])
    except _UNDEFINED:  # the node fails at run time too, or its result is undefined
        return None


def _needs_runtime(b: Builder, node: ir.Node, given: list[Tensor]) -> bool:
    """Whether only a runtime can fold the node, as where a kernel here would round otherwise and that matters."""
    op = node.op_type
    dtype = b.dtype(node.outputs[0])
    if op != "Split" and op not in kernels.MOVES and op not in kernels.ARITHMETIC:
        return True
    if dtype is None or not dtype.is_floating_point():
        return False
    if op == "Range":  # the runtime adds step by step
        return not all(
            float(tensor.numpy().item()).is_integer() and abs(tensor.numpy().item()) < 2**11 for tensor in given
        )
    return op in kernels.INEXACT and is_rounded_later(b, node.outputs[0])


def _evaluate(b: Builder, node: ir.Node, given: list[Tensor], shapes: list[list[int] | None]) -> list[Tensor] | None:
    if _needs_runtime(b, node, given):
        return by_runtime(b, node, given, shapes)
    dtype = b.dtype(node.outputs[0])
    shape = shapes[0]
    schema = b.schema(node)
    if node.op_type == "Range" and shape is None:
        shape = None if (length := range_length(given)) is None or length > _LONGEST_RANGE else [length]
    if dtype is None or shape is None or schema is None or None in shapes[1:]:
        return None
    if node.op_type == "Split":
        return _split(given[0], b.attribute(node, "axis"), [part or [] for part in shapes])
    if node.op_type in traits.RESHAPE_OPS and given[0].dtype != _Type.STRING:
        return [tensors.reshaped(given[0], shape)] if math.prod(shape) == given[0].size else None
    if node.op_type == "MatMul" and given[0].size * math.prod(shape[-1:]) > _LARGEST_PRODUCT:
        return None
    names = [*schema.defaults, *b.attributes(node), *(name for name in _FORMER_ATTRIBUTES if b.input(node, name))]
    call = kernels.KernelArgs({name: b.attribute(node, name) for name in names}, tuple(shape), dtype.numpy())
    kernel = kernels.MOVES.get(node.op_type) or kernels.ARITHMETIC[node.op_type]
    if dtype == _Type.FLOAT16 and is_rounded_later(b, node.outputs[0]) and _loses_digits(node.op_type, call, given):
        return None
    if node.op_type in _CANNOT_FAIL and dtype.is_floating_point():
        _require_compatible(node.op_type, call, given)
        return [tensors.derived(lambda *arrays: kernel(call, *arrays), given, dtype, shape)]
    with np.errstate(all="ignore"):
        array = np.asarray(kernel(call, *(tensor.numpy() for tensor in given)))
        array = array if dtype == _Type.STRING else array.astype(dtype.numpy())
    return [tensors.from_array(np.array(array, order="C").reshape(shape))]


def _loses_digits(op_type: str, call: kernels.KernelArgs, given: list[Tensor]) -> bool:
    """Whether the float16 result is rounded. Some runtimes carry it on in float32, and others do not."""
    if op_type == "Cast" or op_type not in kernels.ARITHMETIC:
        return False
    arrays = [
        tensor.numpy().astype(np.float32) if tensor.dtype == _Type.FLOAT16 else tensor.numpy() for tensor in given
    ]
    with np.errstate(all="ignore"):
        wide = np.asarray(kernels.ARITHMETIC[op_type](call, *arrays))
        return not np.array_equal(wide, wide.astype(np.float16), equal_nan=True)


def _require_compatible(op_type: str, call: kernels.KernelArgs, given: list[Tensor]) -> None:
    """Find a malformed node now, since a large result is computed only when it is written."""
    shapes = [tensors.shape_of(tensor) for tensor in given]
    if op_type in traits.BROADCAST_OPS:
        np.broadcast_shapes(*shapes)
    elif op_type == "Concat" and len({tuple(np.delete(shape, call.attributes["axis"])) for shape in shapes}) > 1:
        raise ValueError("the parts differ in shape")


def _split(tensor: Tensor, axis: int, shapes: list[list[int]]) -> list[Tensor] | None:
    ends = np.cumsum([shape[axis] for shape in shapes]).tolist()
    if ends[-1] != tensors.shape_of(tensor)[axis] or tensor.dtype == _Type.STRING:
        return None

    def part(index: int) -> Tensor:
        return tensors.derived(lambda array: np.split(array, ends, axis)[index], [tensor], tensor.dtype, shapes[index])

    return [part(index) for index in range(len(shapes))]
