"""Ops with indices. One in the padding may be out of range, and a negative one counts from the true end."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.lanes import Lane
from onnxkit.passes.bound.layouts import AxisLayout, Junk, Padded, UnpaddableError, plain, true_size
from onnxkit.passes.bound.site import UNKNOWN, Results, Site, pads
from onnxkit.passes.bound.sizes import Frame
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim


@pads("Gather", "com.microsoft::GatherBlockQuantized")
def gather(site: Site) -> Results:
    data = site.operand()
    axis = int(site.b.attribute(site.node, "axis", 0)) % len(data.layouts)
    if site.paddings.is_padded(data.layouts[axis]):
        data, size = site.paddings.compact(data, axis), true_size(data.layouts[axis])
        picked = site.b.sizes(site.node, "indices") or []
        if len(picked) == 1 and (index := _from_the_front(picked[0], size)) is not None:
            return _one_slice(site, data, axis, index)
        indices = _in_range(site, site.operand(1), size)
        results = site.copied({0: data, 1: indices}, {0: [axis]})
    else:
        results = site.copied({1: _in_range(site, site.operand(1))})
    junk = max(data.junk if site.paddings.padded_axes(data) else Junk.TAME, min(site.operand(1).junk, Junk.FINITE))
    return [replace(result, junk=junk) for result in results]


def _from_the_front(index: Dim, size: Dim) -> Dim | None:
    return index if dims.at_least(index, 0) else index + size if dims.at_least(-1, index) else None


def _one_slice(site: Site, data: Padded, axis: int, index: Dim) -> Padded:
    """As in `x[:, -1]`."""
    if isinstance(index, int):
        taken = data.with_axis(site.emit.Slice(data.value, [index], [index + 1], axes=[axis]), axis, ())
    else:
        taken = site.paddings.taken(data, axis, (), lambda frame, position: site.emit.Add(position, frame.size(index)))
    count = len(site.shape()) - len(data.layouts) + 1
    axes = (*taken.layouts[:axis], *[()] * count, *taken.layouts[axis + 1 :])
    return Padded(site.emit.Reshape(taken.value, site.sizes.shape(site.paddings.shape(axes))), axes, taken.junk)


def _in_range(site: Site, indices: Padded, size: Dim | None = None, frame: Frame | None = None) -> Padded:
    """`size` is the true one of the axis that they index, if that is padded."""
    if indices.junk is not Junk.TAME:
        indices = site.paddings.filled(indices, site.paddings.padded_axes(indices))
    known = site.b.array(site.node.inputs[1])
    if size is None or (known is not None and (known >= 0).all()):
        return indices
    if frame is None and site.sizes.rows_of(size) is not None:
        raise UnpaddableError("its indices may count from the end, which each row has of its own")
    emit, dtype = site.emit, site.emit.dtype(indices.value)
    true = frame.size(size) if frame else emit.Squeeze(site.sizes.value(size), axes=[0])
    wrapped = emit.Mul(emit.Cast(emit.Less(indices.value, 0), to=dtype), emit.Cast(true, to=dtype))
    return replace(indices, value=emit.Add(indices.value, wrapped), junk=Junk.FINITE)


@pads("GatherElements")
def gather_elements(site: Site) -> Results:
    data, indices = site.operand(0), site.operand(1)
    axis = site.axis(len(data.layouts))
    others = [other for other in range(len(data.layouts)) if other != axis]
    data = reduce(site.paddings.compact, range(len(data.layouts)), data)
    indices = reduce(site.paddings.compact, others, indices)
    size = true_size(data.layouts[axis]) if site.paddings.is_padded(data.layouts[axis]) else None
    indices = _in_range(site, indices, size, site.paddings.frame(indices))
    (value,) = site.emit.like(site.node, [data.value, indices.value])
    return Padded(value, indices.axes, max(data.junk, Junk.FINITE))


@pads("GatherND")
def gather_nd(site: Site) -> Results:
    data, indices = site.operand(0), site.operand(1)
    shared, depth = site.b.attribute(site.node, "batch_dims"), _depth(indices)
    indexed = range(shared, shared + depth)
    data = reduce(site.paddings.compact, indexed, data)
    indices = _tuples_in_range(site, indices, data.layouts[shared : shared + depth])
    offset = len(indices.layouts) - 1 - shared - depth
    slices = [Lane({0: axis}, axis + offset) for axis in range(shared + depth, len(data.layouts))]
    return site.copied({0: data, 1: indices}, {0: indexed}, slices)


def _depth(indices: Padded) -> int:
    if not isinstance(depth := true_size(indices.layouts[-1]), int):
        raise UnpaddableError(UNKNOWN)
    return depth


def _tuples_in_range(site: Site, indices: Padded, indexed: tuple[AxisLayout, ...]) -> Padded:
    """Each tuple has an index for each of these axes."""
    indices, emit = _in_range(site, indices), site.emit
    if not any(map(site.paddings.is_padded, indexed)):
        return indices
    sizes = [true_size(layout) for layout in indexed]
    if any(site.sizes.rows_of(size) is not None for size in sizes):
        raise UnpaddableError("its indices may count from the end, which each row has of its own")
    wrapped = emit.Mul(emit.Cast(emit.Less(indices.value, 0), to=ir.DataType.INT64), site.sizes.shape(sizes))
    return replace(indices, value=emit.Add(indices.value, wrapped), junk=Junk.FINITE)


@pads("ScatterND")
def scatter_nd(site: Site) -> Padded:
    """The updates in the padding go to a further slice, which is then cut off."""
    data, indices, updates = (site.operand(position) for position in range(3))
    depth, lead = _depth(indices), len(indices.layouts) - 1
    data = reduce(site.paddings.compact, range(len(data.layouts)), data)
    indices = _tuples_in_range(site, indices, data.layouts[:depth])
    for axis, layout in enumerate([*indices.layouts[:lead], *data.layouts[depth:]]):
        if site.paddings.is_padded(layout):
            updates = site.paddings.laid_out(updates, axis, layout)
    spare = [site.sizes.length(data.layouts[0]), *[0] * (depth - 1)]
    return _scattered(site, data, indices, updates, 0, site.sizes.shape(spare))


@pads("ScatterElements")
def scatter_elements(site: Site) -> Padded:
    every = range(len(site.shape()))
    data, indices, updates = (reduce(site.paddings.compact, every, site.operand(position)) for position in range(3))
    axis = site.axis(len(every))
    size = true_size(data.layouts[axis]) if site.paddings.is_padded(data.layouts[axis]) else None
    indices = _in_range(site, indices, size, site.paddings.frame(indices))
    spare = site.emit.Cast(site.sizes.value(site.sizes.length(data.layouts[axis])), to=site.emit.dtype(indices.value))
    return _scattered(site, data, indices, updates, axis, spare)


def _scattered(site: Site, data: Padded, indices: Padded, updates: Padded, axis: int, spare: ir.Value) -> Padded:
    emit, junk = site.emit, max(data.junk, updates.junk, Junk.FINITE)
    if not (padded := site.paddings.padded_axes(indices)):
        return Padded(emit.like(site.node, [data.value, indices.value, updates.value])[0], data.axes, junk)
    length = site.sizes.length(data.layouts[axis])
    # A negative index must not count the further slice.
    is_negative = emit.Cast(emit.Less(indices.value, 0), to=emit.dtype(indices.value))
    on_the_axis = np.eye(1, _depth(indices), dtype=np.int64)[0] if site.node.op_type == "ScatterND" else 1
    places = emit.Where(
        site.paddings.frame(indices).is_valid(padded),
        emit.Sub(indices.value, emit.Mul(is_negative, on_the_axis)),
        spare,
    )
    longer = site.paddings.fitted(data, axis, plain(length + 1))
    (value,) = emit.like(site.node, [longer.value, places, updates.value])
    return Padded(emit.Slice(value, [0], [-1], axes=[axis]), data.axes, junk)
