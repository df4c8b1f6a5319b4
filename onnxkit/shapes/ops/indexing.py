"""Ops that pick elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.shapes import dims
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import Dim, bounds
from onnxkit.shapes.site import Site, infers, known, normalized, normalized_axes, require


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


def slice_windows(site: Site) -> dict[int, Window | None]:
    """The window on each axis that a Slice names."""
    shape, starts, ends = site.shape(), site.sizes("starts"), site.sizes("ends")
    axes = normalized_axes(site.ints("axes", range(len(starts))), len(shape))
    steps: Sequence[Dim] = site.sizes("steps", [1] * len(starts))
    require(len(starts) == len(ends) == len(axes) == len(steps))
    return {axis: window(shape[axis], *rest) for axis, *rest in zip(axes, starts, ends, steps, strict=True)}


@infers("Slice")
def _slice(site: Site) -> Fact:
    shape, contents = list(site.shape()), site.input(0).contents
    for axis, taken in slice_windows(site).items():
        shape[axis] = site.unknown(axis) if taken is None else taken.length
        if contents is not None and taken and isinstance(taken.first, int) and isinstance(taken.length, int):
            contents = contents.take([taken.first + index * taken.step for index in range(taken.length)], axis)
        else:
            contents = None
    return Fact(site.dtype, tuple(shape), contents)


@infers("Gather")
def _gather(site: Site) -> Fact:
    data, index_shape = site.shape(), site.shape(1)
    axis = normalized(site.attribute("axis"), len(data))
    contents, indices = site.input(0).contents, dims.static(site.input(1).elements)
    if indices:
        needed = max(max(indices) + 1, -min(indices))
        site.demand(data[axis], "is at least", needed)
        if contents is not None and needed <= contents.shape[axis]:
            return Fact.holding(site.dtype, contents.take(np.reshape(indices, known(dims.static(index_shape))), axis))
    return Fact(site.dtype, (*data[:axis], *index_shape, *data[axis + 1 :]))


@infers("GatherElements")
def _gather_elements(site: Site) -> Fact:
    return Fact(site.dtype, site.input(1).shape)


@infers("GatherND")
def _gather_nd(site: Site) -> Fact:
    data, indices = site.shape(), site.shape(1, min_rank=1)
    (depth,) = known(dims.static(indices[-1:]))
    return Fact(site.dtype, (*indices[:-1], *data[site.attribute("batch_dims", 0) + depth :]))


@infers("TopK")
def _top_k(site: Site) -> list[Fact]:
    shape = list(site.shape())
    axis = normalized(site.attribute("axis"), len(shape))
    counts = [site.attribute("k")] if site.since < 10 else site.sizes("K")
    require(len(counts) == 1)
    site.demand(shape[axis], "is at least", counts[0])
    site.demand(counts[0], "is at least", 0)
    shape[axis] = counts[0] if dims.at_least(counts[0], 0) else site.unknown(axis)
    return [Fact(site.dtype, tuple(shape)), Fact(ir.DataType.INT64, tuple(shape))]


@infers("NonZero")
def _non_zero(site: Site) -> Fact:
    rank = len(site.input(0).shape or ())
    return Fact(ir.DataType.INT64, (rank or site.unknown(0), site.unknown(1)))
