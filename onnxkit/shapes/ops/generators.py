"""Ops that make a tensor from sizes, and sizes from a tensor."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants
from onnxkit.shapes import dims
from onnxkit.shapes.context import InferenceContext, infers, known, require
from onnxkit.shapes.fact import MOST_CONTENTS, Fact
from onnxkit.shapes.polynomial import product

_INT64 = ir.DataType.INT64


@infers("Constant")
def _constant(context: InferenceContext) -> Fact:
    return Fact.of_tensor(known(constants.tensor_of(context.node.outputs[0])))


@infers("Shape")
def _shape(context: InferenceContext) -> Fact:
    return Fact.holding(_INT64, context.shape()[context.attribute("start", 0) : context.attribute("end")])


@infers("Size")
def _size(context: InferenceContext) -> Fact:
    return Fact.holding(_INT64, product(context.shape()))


@infers("ConstantOfShape")
def _constant_of_shape(context: InferenceContext) -> Fact:
    fill = context.attribute("value")
    sizes = list(enumerate(context.sizes("input")))
    require(not any(isinstance(size, int) and size < 0 for _, size in sizes))
    shape = tuple(size if dims.at_least(size, 0) else context.unknown(axis) for axis, size in sizes)
    if fill is None:
        return Fact(ir.DataType.FLOAT, shape)
    elements = Fact.of_tensor(fill).elements
    lengths = dims.static(shape)
    if elements and lengths is not None and product(filter(None, lengths)) in range(MOST_CONTENTS + 1):
        return Fact.holding(fill.dtype, np.full(lengths, elements[0], object))
    return Fact(fill.dtype, shape)


@infers("Range")
def _range(context: InferenceContext) -> Fact:
    arguments = [size for name in ("start", "limit", "delta") for size in context.sizes(name)]
    require(len(arguments) == 3)
    start, limit, step = arguments
    (delta,) = known(dims.static([step]))
    require(delta)
    length = dims.ceil_divide(dims.maximum(limit - start if delta > 0 else start - limit, 0), abs(delta))
    if isinstance(length, int) and length <= MOST_CONTENTS:
        return Fact.holding(context.dtype, [start + index * delta for index in range(length)])
    return Fact(context.dtype, (length,))
