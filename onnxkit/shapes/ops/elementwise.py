"""Elementwise ops and reductions, with their arithmetic on sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxkit.graph import traits
from onnxkit.graph.tensors import Array
from onnxkit.shapes import dims, rounded
from onnxkit.shapes.context import InferenceContext, UnknownError, infers, known, normalized, normalized_axes, require
from onnxkit.shapes.fact import MOST_CONTENTS, TRACKED_TYPES, Fact
from onnxkit.shapes.polynomial import Dim, bounds, exact_quotient, product, symbols

_Type = ir.DataType


def _truncating_quotient(dividend: Dim, divisor: Dim) -> Dim:
    if exact_quotient(dividend, divisor) is not None or (dims.at_least(dividend, 0) and dims.at_least(divisor, 0)):
        return dims.floor_divide(dividend, divisor)
    require(rounded.is_small(dividend) and dims.at_least(divisor, 1))  # only a bound is worth so long a formula
    above, below = (dims.floor_divide(dims.maximum(side, 0), divisor) for side in (dividend, -dividend))
    return above - below


def _remainder(dividend: Dim, divisor: Dim) -> Dim:
    require(dims.at_least(dividend, 0) and dims.at_least(divisor, 0))  # where both kinds of Mod agree
    return dividend - divisor * dims.floor_divide(dividend, divisor)


def _modulo(dividend: Dim, divisor: Dim) -> Dim:
    """It has the sign of the divisor."""
    if dims.at_least(dividend, 0):
        return _remainder(dividend, divisor)
    require(dims.at_least(divisor, 1) and rounded.is_small(dividend) and rounded.is_small(divisor))
    return dims.maximum(dividend - divisor * dims.floor_divide(dividend, divisor), 0)


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncating_quotient,
    "Mod": _remainder,
    "Neg": operator.neg,
    "Abs": lambda x: dims.maximum(x, -x),
    "Relu": lambda x: dims.maximum(x, 0),
    "Min": lambda *sizes: reduce(dims.minimum, sizes),
    "Max": lambda *sizes: reduce(dims.maximum, sizes),
    "Equal": dims.equal,
    "Less": dims.less,
    "Greater": lambda x, y: dims.less(y, x),
    "LessOrEqual": lambda x, y: 1 - dims.less(y, x),
    "GreaterOrEqual": lambda x, y: 1 - dims.less(x, y),
    "Not": lambda x: 1 - x,
    "And": operator.mul,
    "Or": lambda x, y: x + y - x * y,
    "Where": dims.choose,
}


def _representable(size: Dim, dtype: ir.DataType | None) -> Dim:
    """Polynomials do not wrap around, so they stand only for integers that do not."""
    limit = 2**31 if dtype == _Type.INT32 else 2**63
    low, high = bounds(size)
    # A product of a few sizes counts elements that are in memory, although its interval passes 2**63.
    counts_elements = limit == 2**63 and high < 2**200 and low > -(2**200) and _of_small_sizes(size)
    require(counts_elements or -limit <= low <= high < limit)
    return size


def _of_small_sizes(size: Dim) -> bool:
    if isinstance(size, int):
        return False
    small_factors = all(abs(factor) < 2**31 for factor in size.terms.values())
    return small_factors and all(symbol.low >= 0 for symbol in symbols(size))


def _mapped(
    function: Callable[..., Dim], dtype: ir.DataType | None, context: InferenceContext, count: int
) -> Array | None:
    if dtype not in TRACKED_TYPES:
        return None
    arrays = [array for index in range(count) if (array := context.input(index).contents) is not None]
    if len(arrays) < count:
        return None
    try:
        together = np.broadcast(*arrays)
        require(together.size <= MOST_CONTENTS)
        results = [_representable(function(*sizes), dtype) for sizes in together]
    except (UnknownError, ArithmeticError, ValueError):
        return None
    return np.array(results, object).reshape(together.shape)


@infers(*traits.BROADCAST_OPS, *traits.UNARY_OPS, "PRelu")
def _elementwise(context: InferenceContext) -> Fact:
    op_type = context.node.op_type
    count = len(context.inputs)
    is_test = op_type in traits.COMPARISON_OPS or op_type in ("IsNaN", "IsInf")
    dtype = _Type.BOOL if is_test else context.input(1 if op_type == "Where" else 0).dtype
    shapes = [shape for index in range(count) if (shape := context.input(index).shape) is not None]
    if len(shapes) < count:
        return Fact(dtype)
    function = _modulo if op_type == "Mod" and not context.attribute("fmod") else _ARITHMETIC.get(op_type)
    contents = None if function is None else _mapped(function, dtype, context, count)
    return Fact(dtype, context.broadcast(*shapes) if count > 1 else shapes[0], contents)


@infers("Cast", "CastLike")
def _cast(context: InferenceContext) -> Fact:
    if context.node.op_type == "CastLike":
        dtype = context.input(1).dtype
    else:
        dtype = known(_Type._value2member_map_.get(context.attribute("to")))  # type: ignore[assignment]
    if dtype == context.dtype:
        return context.input(0)
    if dtype in (_Type.INT32, _Type.INT64) and context.dtype in (_Type.FLOAT, _Type.DOUBLE):
        with suppress(UnknownError):
            size = rounded.truncated(context.facts, known(context.node.inputs[0]))
            return Fact.holding(dtype, np.full(known(dims.static(context.shape())), size, object))
    convert = (lambda size: 1 - dims.equal(size, 0)) if dtype == _Type.BOOL else (lambda size: size)
    return Fact(dtype, context.input(0).shape, _mapped(convert, dtype, context, 1))


@infers("Identity")
def _identity(context: InferenceContext) -> Fact:
    return context.input(0)


@infers("Softmax", "LogSoftmax", "Hardmax", "Clip", "CumSum", "Trilu", "Dropout")
@infers("ScatterND", "ScatterElements", "RotaryEmbedding")
@infers("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization", "LpNormalization")
def like_first_input(context: InferenceContext) -> Fact:
    return Fact(context.dtype, context.input(0).shape)


@infers("RMSNormalization")
def _rms_normalization(context: InferenceContext) -> Fact:
    return Fact(context.input(1).dtype, context.input(0).shape)


@infers(*traits.REDUCE_OPS)
def _reduce(context: InferenceContext) -> Fact:
    shape = context.shape()
    axes = context.ints("axes", ())
    if not axes and not context.attribute("noop_with_empty_axes"):
        axes = list(range(len(shape)))
    result = _reduced(shape, normalized_axes(axes, len(shape)), context.attribute("keepdims"))
    elements = context.input(0).elements
    # Runtimes multiply integers in floating point, which is exact for counts of elements.
    if context.node.op_type == "ReduceProd" and elements and product(result) == 1 and context.dtype == _Type.INT64:
        total = product(elements)
        require(_of_small_sizes(total))
        return Fact.holding(context.dtype, np.full([1] * len(result), total, object))
    return Fact(context.dtype, result)


@infers("ArgMax", "ArgMin")
def _arg_extreme(context: InferenceContext) -> Fact:
    shape = context.shape()
    return Fact(
        _Type.INT64, _reduced(shape, [normalized(context.attribute("axis"), len(shape))], context.attribute("keepdims"))
    )


def _reduced(shape: dims.Shape, axes: list[int], keepdims: int) -> dims.Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


@infers("QuantizeLinear", "DequantizeLinear")
def _quantization(context: InferenceContext) -> Fact:
    """The usual forms, which are most of the nodes of a full-integer model. onnx is asked about the others."""
    require(not context.attribute("output_dtype"))
    like = 2 if context.node.op_type == "QuantizeLinear" else 1  # the zero point, or the scale
    dtype = known(context.input(like).dtype)
    require(dtype != _Type.FLOAT8E8M0)
    return Fact(dtype, context.input(0).shape)
