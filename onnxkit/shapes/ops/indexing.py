"""Ops that pick elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.shapes import dims
from onnxkit.shapes.context import InferenceContext, infers, known, normalized, normalized_axes, require
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import Dim, bounds


@dataclass(frozen=True)
class Window:
    """The elements that a Slice takes along one axis: `length` of them, from index `first`."""

    first: Dim
    length: Dim
    step: int


def window(size: Dim, start: Dim, end: Dim, step: Dim) -> Window | None:
    """Apply ONNX's clamping, or give None where a bound's sign is unknown or runtimes disagree."""
    if not isinstance(step, int) or not step:
        return None
    first, stop = _counted_from_front(start, size), _counted_from_front(end, size)
    if first is None or stop is None:
        return None
    if step > 0:
        first, stop = (dims.minimum(dims.maximum(bound, 0), size) for bound in (first, stop))
        return Window(first, dims.ceil_divide(dims.maximum(stop - first, 0), step), step)
    starts_inside = start == -1 or dims.at_least(first, 0)
    if not starts_inside or bounds(end)[1] >= dims.LARGEST_SIZE:
        return None
    first, stop = dims.minimum(first, size - 1), dims.minimum(dims.maximum(stop, -1), size - 1)
    return Window(first, dims.ceil_divide(dims.maximum(first - stop, 0), -step), step)


def _counted_from_front(bound: Dim, size: Dim) -> Dim | None:
    if dims.at_least(bound, 0):
        return bound
    if isinstance(bound, int) and bound < -dims.LARGEST_SIZE and not isinstance(size, int):
        return -1
    return bound + size if dims.at_least(-1, bound) else None


def slice_windows(context: InferenceContext) -> dict[int, Window | None]:
    """The window on each axis that a Slice names."""
    shape = context.shape()
    starts = context.sizes("starts")
    ends = context.sizes("ends")
    axes = normalized_axes(context.ints("axes", range(len(starts))), len(shape))
    steps: Sequence[Dim] = context.sizes("steps", [1] * len(starts))
    require(len(starts) == len(ends) == len(axes) == len(steps))
    return {axis: window(shape[axis], *rest) for axis, *rest in zip(axes, starts, ends, steps, strict=True)}


@infers("Slice")
def _slice(context: InferenceContext) -> Fact:
    shape = list(context.shape())
    contents = context.input(0).contents
    for axis, taken in slice_windows(context).items():
        shape[axis] = context.unknown(axis) if taken is None else taken.length
        if contents is not None and taken and isinstance(taken.first, int) and isinstance(taken.length, int):
            contents = contents.take([taken.first + index * taken.step for index in range(taken.length)], axis)
        else:
            contents = None
    return Fact(context.dtype, tuple(shape), contents)


@infers("Gather")
def _gather(context: InferenceContext) -> Fact:
    data, index_shape = context.shape(), context.shape(1)
    axis = normalized(context.attribute("axis"), len(data))
    contents = context.input(0).contents
    indices = dims.static(context.input(1).elements)
    if indices:
        needed = max(max(indices) + 1, -min(indices))
        context.demand(data[axis], "is at least", needed)
        if contents is not None and needed <= contents.shape[axis]:
            return Fact.holding(
                context.dtype, contents.take(np.reshape(indices, known(dims.static(index_shape))), axis)
            )
    return Fact(context.dtype, (*data[:axis], *index_shape, *data[axis + 1 :]))


@infers("GatherElements")
def _gather_elements(context: InferenceContext) -> Fact:
    return Fact(context.dtype, context.input(1).shape)


@infers("GatherND")
def _gather_nd(context: InferenceContext) -> Fact:
    data, indices = context.shape(), context.shape(1, min_rank=1)
    (depth,) = known(dims.static(indices[-1:]))
    return Fact(context.dtype, (*indices[:-1], *data[context.attribute("batch_dims", 0) + depth :]))


@infers("TopK")
def _top_k(context: InferenceContext) -> list[Fact]:
    shape = list(context.shape())
    axis = normalized(context.attribute("axis"), len(shape))
    counts = [context.attribute("k")] if context.since < 10 else context.sizes("K")
    require(len(counts) == 1)
    context.demand(shape[axis], "is at least", counts[0])
    context.demand(counts[0], "is at least", 0)
    shape[axis] = counts[0] if dims.at_least(counts[0], 0) else context.unknown(axis)
    return [Fact(context.dtype, tuple(shape)), Fact(ir.DataType.INT64, tuple(shape))]


@infers("NonZero")
def _non_zero(context: InferenceContext) -> Fact:
    rank = len(context.input(0).shape or ())
    return Fact(ir.DataType.INT64, (rank or context.unknown(0), context.unknown(1)))
