"""Ops that slide along an axis: convolutions, pools, Resize, STFT and recurrent layers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

import onnx_ir as ir

from onnxkit.analysis.lanes import Lane
from onnxkit.graph import traits
from onnxkit.passes.bound.layouts import Junk, Padded, UnpaddableError, plain, true_size
from onnxkit.passes.bound.ops.cutting import extended
from onnxkit.passes.bound.padding import LOWEST
from onnxkit.passes.bound.site import UNKNOWN, Results, Site, pads
from onnxkit.passes.bound.sizes import INDEX, Frame
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, exact_quotient


@dataclass(frozen=True)
class _Slide:
    """How the windows move along one axis."""

    axis: int
    size: Dim
    count: Dim
    extent: int
    stride: int
    before: Dim
    after: Dim
    """The op's own padding, which under SAME follows from the true size."""

    @property
    def overhang(self) -> Dim:
        """How far the last window reaches past the valid elements."""
        return (self.count - 1) * self.stride + self.extent - self.before - self.size


def _sweeps(site: Site, data: Padded) -> list[_Slide]:
    node, spatial = site.node, len(data.layouts) - 2

    def setting(name: str, default: int, count: int = spatial) -> list[int]:
        return list(site.b.attribute(node, name) or [default] * count)

    kernel = site.b.attribute(node, "kernel_shape") or [true_size(layout) for layout in site.operand(1).layouts[2:]]
    amounts, auto_pad, sweeps = setting("pads", 0, 2 * spatial), site.b.attribute(node, "auto_pad"), []
    for index, (stride, dilation) in enumerate(zip(setting("strides", 1), setting("dilations", 1), strict=True)):
        size, count = true_size(data.layouts[2 + index]), site.shape()[2 + index]
        extent = (kernel[index] - 1) * dilation + 1
        before: Dim = amounts[index]
        after: Dim = amounts[index + spatial]
        if auto_pad.startswith("SAME"):
            total = dims.maximum((count - 1) * stride + extent - size, 0)
            before = _settled(site, dims.floor_divide(total + (auto_pad == "SAME_LOWER"), 2))
            after = _settled(site, total - before)
        if stride > 1 and site.limits.is_bounded(size):
            site.strides.add((size, stride))
        sweeps.append(_Slide(2 + index, size, count, extent, stride, before, after))
    return sweeps


def _settled(site: Site, size: Dim) -> Dim:
    """A number, if the size is the same at every remainder."""
    return next(iter(values)) if site.limits.is_closed(size) and len(values := site.limits.values(size)) == 1 else size


def _prepared(site: Site) -> tuple[Padded, list[_Slide], list[int]]:
    """The data with its valid elements first, its sweeps, and the padded axes on which a window meets the padding."""
    data = site.operand()
    spatial = site.paddings.padded_axes(data, range(2, len(data.layouts)))
    data = reduce(site.paddings.compact, spatial, data)
    sweeps = _sweeps(site, data)
    return (
        data,
        sweeps,
        [sweep.axis for sweep in sweeps if sweep.axis in spatial and not dims.at_least(0, sweep.overhang)],
    )


def _swept(site: Site, data: Padded, sweeps: list[_Slide], filler: ir.Value | None = None, **changes: object) -> Padded:
    """The op on data whose padding is filled. Padding in front that follows the true size becomes part of the data."""
    changes = dict(changes)
    spatial = range(2, len(data.layouts))
    if site.b.attribute(site.node, "auto_pad").startswith("SAME") and site.paddings.padded_axes(data, spatial):
        befores, afters = [], []
        for sweep in sweeps:
            is_own = isinstance(sweep.before, int) and isinstance(after := site.limits.padded(sweep.after), int)
            if not is_own:
                data = extended(site, data, sweep.axis, sweep.before, sweep.after, filler)
            befores.append(sweep.before if is_own else 0)
            afters.append(after if is_own else 0)
        changes |= {"auto_pad": None, "pads": [*befores, *afters]}
    channels = [Lane({0: 1}, 1)] if site.node.op_type in traits.POOL_OPS else []
    result, *others = site.copied({0: data}, {0: spatial}, channels, **changes)
    if any(site.b.is_used(value) for value in site.node.outputs[1:]) and others:
        raise UnpaddableError("its indices count the padding too")
    for axis in site.paddings.padded_axes(result, spatial):
        length = (site.emit.facts[result.value].shape or site.paddings.shape(result.layouts))[axis]
        result = site.paddings.fitted(result, axis, result.layouts[axis], length if isinstance(length, int) else None)
    return result


@pads("Conv", "LpPool")
def convolution(site: Site) -> Padded:
    """Some algorithms spread NaN past a window, so the padding is finite even where none reaches it."""
    data, sweeps, reached = _prepared(site)
    data = site.paddings.finite(site.paddings.filled(data, reached), range(2, len(data.layouts)))
    return _swept(site, data, sweeps)


@pads("MaxPool")
def max_pool(site: Site) -> Padded:
    data, sweeps, reached = _prepared(site)
    dtype = site.known(site.emit.dtype(data.value), "type")
    result = _swept(site, site.paddings.filled(data, reached, LOWEST), sweeps, site.emit.constant(dtype.min, dtype))
    return replace(result, junk=Junk.ANYTHING) if reached else result


def _stays_in_own_padding(site: Site, sweep: _Slide) -> bool:
    room = sweep.after - sweep.overhang
    return min(site.limits.values(room)) >= 0 if site.limits.is_closed(room) else dims.at_least(room, 0)


@pads("AveragePool")
def average_pool(site: Site) -> Padded:
    """Where windows meet the padding, the same pool on a mask says what share of each counts."""
    data, sweeps, reached = _prepared(site)
    node, emit = site.node, site.emit
    counts_own_padding = site.b.attribute(node, "count_include_pad")
    data = site.paddings.filled(data, reached)
    is_same = site.b.attribute(node, "auto_pad").startswith("SAME")
    if not (reached or is_same) or (counts_own_padding and all(_stays_in_own_padding(site, sweep) for sweep in sweeps)):
        return _swept(site, data, sweeps)

    rank, dtype = len(data.layouts), emit.dtype(data.value)
    frame, counted = site.paddings.frame(data), []
    for sweep in sweeps:
        data = extended(site, data, sweep.axis, sweep.before, dims.maximum(sweep.overhang, 0))
        positions = frame.positions(sweep.axis, site.sizes.length(data.layouts[sweep.axis]))
        start, end = (0, sweep.after) if counts_own_padding else (sweep.before, 0)
        counted.append(emit.GreaterOrEqual(positions, frame.size(start)))
        counted.append(emit.Less(positions, frame.size(sweep.before + sweep.size + end)))
    weights = emit.Cast(emit.Expand(reduce(emit.And, counted), [1] * rank), to=dtype)
    plainly = {"auto_pad": None, "pads": None, "ceil_mode": None, "count_include_pad": None}
    window = {name: site.b.attributes(node).get(name) for name in ("kernel_shape", "strides", "dilations")}
    (sums,) = site.copied({0: data}, {0: range(2, rank)}, [Lane({0: 1}, 1)], **plainly)
    least_share = 0.5 / math.prod(site.b.attribute(node, "kernel_shape"))
    result = replace(sums, value=emit.Div(sums.value, emit.Max(emit.AveragePool(weights, **window), least_share)))
    for sweep in sweeps:
        length = dims.floor_divide(site.sizes.length(data.layouts[sweep.axis]) - sweep.extent, sweep.stride) + 1
        result = site.paddings.fitted(result, sweep.axis, plain(sweep.count), length)
    return result


@pads("ConvTranspose")
def transposed_convolution(site: Site) -> Results:
    """Each input spreads over the outputs, and the first of the padding would reach valid ones."""
    data = site.operand()
    spatial = site.paddings.padded_axes(data, range(2, len(data.layouts)))
    return site.copied({0: site.paddings.filled(reduce(site.paddings.compact, spatial, data), spatial)}, {0: spatial})


@pads("STFT")
def short_time_transform(site: Site) -> Results:
    data = site.paddings.compact(site.operand(), 1)
    if site.paddings.is_padded(data.layouts[1]) and (step := site.b.scalar(site.node.inputs[1])):
        site.strides.add((true_size(data.layouts[1]), int(step)))
    return site.copied({0: data}, {0: [1]})


@pads("DFT")
def transform(site: Site) -> Results:
    rank = len(site.operand().layouts)
    axis = site.b.scalar(site.node.inputs[2]) if site.has(2) else site.b.attribute(site.node, "axis", -2)
    others = set(range(1, rank - 1)) - {site.known(axis, "axis") % rank}
    return site.copied(more_lanes=[Lane({0: other}, other) for other in others])


@pads("Resize")
def resize(site: Site) -> Padded:
    """Under a fixed factor each result lies where it does at the bound. It is only the last that reads further."""
    data, node, shape = site.operand(), site.node, site.shape()
    old = [true_size(layout) for layout in data.layouts]
    changed = [axis for axis, size in enumerate(shape) if size != old[axis]]
    moving = [axis for axis in changed if site.limits.is_bounded(old[axis]) or site.limits.is_bounded(shape[axis])]
    mode, coordinates = site.b.attribute(node, "mode"), site.b.attribute(node, "coordinate_transformation_mode")
    is_by_sizes = bool(site.b.sizes(node, "sizes"))
    if moving and (coordinates not in ("asymmetric", "half_pixel", "pytorch_half_pixel") or _drops_taps(site)):
        raise UnpaddableError(UNKNOWN)
    for axis in moving:
        factor = exact_quotient(shape[axis], old[axis])
        if not isinstance(factor, int) and (is_by_sizes or coordinates == "pytorch_half_pixel"):
            raise UnpaddableError(UNKNOWN)
        if not is_by_sizes and not _is_scaled_alike(site, axis, old[axis]):
            raise UnpaddableError("at the bound, onnx and onnxruntime round its size differently; choose another")
        data = site.paddings.compact(data, axis)
        rounding = site.b.attribute(node, "nearest_mode")
        is_inside = rounding == "floor" or (coordinates != "asymmetric" and rounding != "ceil")
        if mode != "nearest" or not is_inside:
            data = site.paddings.with_last_repeated(data, axis)

    axes = tuple(plain(shape[axis]) if axis in changed else layout for axis, layout in enumerate(data.layouts))
    inputs = [data.value, *(site.operand(at).value if site.has(at) else None for at in (1, 2))]
    if is_by_sizes:
        lengths = site.paddings.shape(axes)
        inputs.append(
            site.sizes.shape([lengths[axis] for axis in site.b.axes(node, len(axes), range(len(axes))) or ()])
        )
    (value,) = site.emit.like(node, inputs)
    return Padded(value, axes, data.junk, data.zeros - set(moving))


def _is_scaled_alike(site: Site, axis: int, size: Dim) -> bool:
    """The runtime multiplies in float32, and the checker in float64."""
    rank, length = len(site.shape()), site.limits.padded(size)
    axes = site.known(site.b.axes(site.node, rank, range(rank)), "axes")
    scale = float(site.known(site.b.array(site.node.inputs[2]), "scales")[axes.index(axis)])
    return not isinstance(length, int) or int(length * scale) == site.limits.padded(site.shape()[axis])


def _drops_taps(site: Site) -> bool:
    return bool(site.b.attribute(site.node, "antialias") or site.b.attribute(site.node, "exclude_outside"))


@pads(*traits.RECURRENT_OPS)
def recurrent(site: Site) -> Results:
    """Going forwards, the steps in the padding come too late to matter, except to the last state."""
    node, layout = site.node, site.b.attribute(site.node, "layout", 0)
    data, time, batch = site.paddings.compact(site.operand(), layout), layout, 1 - layout
    prepared: dict[int, Padded | None] = {0: data}
    if site.has(4):
        lengths = site.operand(4)
        prepared[4] = site.paddings.filled(lengths, site.paddings.padded_axes(lengths), 1)
    elif site.paddings.is_padded(data.layouts[time]):
        is_forward = site.b.attribute(node, "direction") == "forward"
        if not is_forward or any(site.b.is_used(value) for value in node.outputs[1:]):
            rows = data.layouts[batch]
            size = Frame(site.sizes, [rows]).size(true_size(data.layouts[time]))
            by_row = site.emit.Expand(site.emit.Cast(size, to=INDEX), site.sizes.shape([site.sizes.length(rows)]))
            prepared[4] = Padded(by_row, (rows,), Junk.FINITE)
    return site.copied(prepared, {0: [time]})
