"""Says what an op leaves in the padding of its result, so that it is filled only where that is needed, and cheaply."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.graph import traits
from onnxkit.metrics.metric import MASK_VALUE
from onnxkit.passes.bound.layouts import Junk
from onnxkit.rewrite import Builder

_MAY_LEAVE_THE_FINITE = frozenset(
    "Acos Acosh Asin Atanh Cosh CumProd Exp Expm1 Log1p LpNormalization Mod ReduceLogSum ReduceProd Sinh Tan".split()  # noqa: SIM905
)
_KEEP_ZEROS = frozenset(
    "Abs Cast CastLike Celu Dropout Elu Erf Gelu HardSwish Identity LeakyRelu Mish Neg Relu Selu Sign Sin Softsign "  # noqa: SIM905
    "Sqrt Swish Tanh Transpose".split()
)
_NEVER_NEGATIVE = ("Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu", "Sigmoid", "Softplus", "Sqrt")
_KEEP_SIGNS = traits.VIEW_OPS | {"Cast", "Expand", "GlobalAveragePool", "Identity", "ReduceMean", "ReduceSum"}
_DEEPEST_SEARCH = 8
_LARGEST_SEARCHED = 1 << 22


def junk_after(b: Builder, node: ir.Node, before: Junk, padded: Sequence[bool]) -> Junk:
    """`before` is the worst among the operands, and `padded` says which of them have padding."""
    if before is Junk.TAME:
        return before
    if any(_is_huge(b, value) for value in node.inputs) or not _stays_finite(b, node, padded):
        return Junk.ANYTHING
    return before


def keeps_zeros(node: ir.Node, zeros: Sequence[bool], are_finite: bool) -> bool:
    """Whether the result is 0 along an axis' padding, given for each operand whether it is."""
    if node.op_type in ("Add", "Sub", "Sum", "Max", "Min", "Concat"):
        return all(zeros)
    if node.op_type == "Mul":
        return any(zeros) and are_finite
    return node.op_type in _KEEP_ZEROS and zeros[0]


def _stays_finite(b: Builder, node: ir.Node, padded: Sequence[bool]) -> bool:
    match node.op_type:
        case "Div":
            return not padded[1] or _sign(b, inputs(node)[1]) == 1
        case "Log" | "Reciprocal":
            return _sign(b, first(node)) == 1
        case "Sqrt":
            return _sign(b, first(node)) is not None
        case "Pow":
            exponent = b.scalar(node.inputs[1])
            return exponent in (1, 2, 3) or (exponent is not None and _sign(b, first(node)) == 1)
        case "Cast":
            return bool(b.attribute(node, "to") != ir.DataType.FLOAT16)
    return node.op_type not in _MAY_LEAVE_THE_FINITE


def _is_huge(b: Builder, value: ir.Value | None) -> bool:
    tensor = b.tensor(value)
    if tensor is None or not tensor.dtype.is_floating_point() or tensor.size > _LARGEST_SEARCHED:
        return False
    is_weight = b.node.op_type in traits.LAYER_OPS
    return (
        not is_weight and not (np.abs(tensor.numpy().astype(np.float64)) < min(MASK_VALUE, tensor.dtype.max / 2)).all()
    )


def _sign(b: Builder, value: ir.Value, depth: int = _DEEPEST_SEARCH) -> int | None:
    """1 if the value is positive whatever the inputs are, 0 if it is never negative, and otherwise None."""
    if (array := b.array(value)) is not None:
        return 1 if (array > 0).all() else 0 if (array >= 0).all() else None
    if (node := value.producer()) is None or not depth or b.schema(node) is None:
        return None
    if node.op_type in ("Add", "Max"):
        signs = [_sign(b, operand, depth - 1) for operand in inputs(node)]
        known = [sign for sign in signs if sign is not None]
        return max(known, default=None) if node.op_type == "Max" or len(known) == len(signs) else None
    if node.op_type == "Clip":
        return None if (least := b.input(node, "min")) is None else _sign(b, least, depth - 1)
    if node.op_type in _KEEP_SIGNS:
        return _sign(b, first(node), depth - 1)
    if node.op_type == "Sqrt":
        return _sign(b, first(node), depth - 1) or 0
    is_square = (node.op_type == "Mul" and len(set(node.inputs)) == 1) or (
        node.op_type == "Pow" and b.scalar(node.inputs[1]) == 2
    )
    return 0 if is_square or node.op_type in _NEVER_NEGATIVE else None
