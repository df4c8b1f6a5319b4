"""Ops that cut, join and extend an axis."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

import onnx_ir as ir

from onnxkit.analysis.lanes import slice_windows
from onnxkit.passes.bound.layouts import Factor, Junk, Padded, plain, true_size
from onnxkit.passes.bound.site import Results, Site, pads
from onnxkit.passes.bound.sizes import Frame
from onnxkit.shapes import dims
from onnxkit.shapes.ops.indexing import Window
from onnxkit.shapes.polynomial import Dim, lone_atom


@pads("Slice")
def slice_(site: Site) -> Padded:
    data = site.operand()
    windows = slice_windows(site.b, site.node, tuple(map(true_size, data.layouts)))
    for axis, window in site.known(windows, "bounds").items():
        data = _window(site, data, axis, site.known(window, "bounds"))
    return data


@pads("Split")
def split(site: Site) -> Results:
    data = site.operand()
    axis = site.axis(len(data.layouts))
    lengths = [site.shape(index)[axis] for index in range(len(site.node.outputs))]
    if not any(map(site.limits.is_bounded, [*lengths, true_size(data.layouts[axis])])):
        return site.copied()
    starts = accumulate(lengths, initial=0)
    return [_window(site, data, axis, Window(start, length, 1)) for start, length in zip(starts, lengths, strict=False)]


def _window(site: Site, data: Padded, axis: int, window: Window) -> Padded:
    size, layout = true_size(data.layouts[axis]), plain(window.length)
    if window == Window(0, size, 1):
        return data
    data, first = site.paddings.compact(data, axis), _unclamped(window, size)
    if abs(window.step) > 1:
        site.strides.add((size, abs(window.step)))
    has, length = site.sizes.length(data.layouts[axis]), site.sizes.length(layout)
    last = first + (length - 1) * window.step
    if site.limits.is_bounded(first) or not dims.at_least(last, 0) or dims.at_least(last, has):

        def source(frame: Frame, position: ir.Value) -> ir.Value:
            return site.emit.Add(site.emit.Mul(position, window.step), frame.size(first))

        return site.paddings.taken(data, axis, layout, source)
    end = last + 1 if window.step > 0 else last - 1 - has  # counted from the back, since -1 would wrap round
    bounds = (site.sizes.shape([bound]) for bound in (first, end))
    cut = data.with_axis(site.emit.Slice(data.value, *bounds, axes=[axis], steps=[window.step]), axis, layout)
    is_to_the_end = window.step == 1 and first + window.length == size
    return replace(cut, zeros=data.zeros) if is_to_the_end else cut


def _unclamped(window: Window, size: Dim) -> Dim:
    """A start is cut down to the size only where nothing is taken anyway."""
    atom = lone_atom(window.first)
    if window.step > 0 and atom is not None and atom.function == "min" and size in atom.arguments:
        return next(argument for argument in atom.arguments if argument != size)
    return window.first


@pads("Concat")
def concat(site: Site) -> Padded:
    rank = len(site.shape())
    axis = site.axis(rank)
    parts = [site.operand(position) for position in range(len(site.node.inputs))]
    if not any(site.paddings.is_padded(part.layouts[axis]) for part in parts):
        return site.copied()[0]
    has_slots = any(factor.slots for part in parts for factor in part.layouts[axis])
    if not has_slots:
        parts = [site.paddings.compact(part, axis) for part in parts]
    (joined,) = site.copied(dict(enumerate(parts)), dict.fromkeys(range(len(parts)), (axis,)))
    joined = replace(joined, junk=max(part.junk for part in parts))
    if has_slots:
        return joined.with_axis(
            joined.value,
            axis,
            (Factor(site.shape()[axis], site.paddings.joined_slots([part.layouts[axis] for part in parts])),),
        )

    sizes = [true_size(part.layouts[axis]) for part in parts]
    lengths = [site.sizes.length(part.layouts[axis]) for part in parts]
    total, layout = sum(lengths, start=0), joined.layouts[axis]
    if sizes[:-1] == lengths[:-1]:
        return site.paddings.fitted(joined, axis, layout, total)

    def source(frame: Frame, position: ir.Value) -> ir.Value:
        """A position past a part's valid elements skips that part's padding."""
        index = position
        for end, size, length in zip(accumulate(sizes[:-1]), sizes, lengths, strict=False):
            if size != length:
                is_past = site.emit.Cast(site.emit.GreaterOrEqual(position, frame.size(end)), to=ir.DataType.INT32)
                index = site.emit.Add(index, site.emit.Mul(is_past, frame.size(length - size)))
        return index

    return site.paddings.taken(joined.with_axis(joined.value, axis, plain(total)), axis, layout, source)


@pads("Pad")
def pad(site: Site) -> Padded:
    data, node, mode = site.operand(), site.node, site.b.attribute(site.node, "mode")
    rank = len(data.layouts)
    amounts = site.known(site.b.sizes(node, "pads"), "pads")
    axes = site.known(site.b.axes(node, rank, range(rank)), "axes")
    befores, afters = (
        [dict(zip(axes, side, strict=False)).get(axis, 0) for axis in range(rank)]
        for side in (amounts, amounts[len(axes) :])
    )
    filler = site.operand(2).value if site.has(2) else None
    is_zero = filler is None or site.b.scalar(node.inputs[2]) == 0

    fixed = [[0] * rank, [0] * rank]
    for axis, (before, after) in enumerate(zip(befores, afters, strict=True)):
        if not any(map(site.limits.is_bounded, (true_size(data.layouts[axis]), before, after))):
            fixed[0][axis], fixed[1][axis] = before, after
        elif before or after:
            data = site.paddings.compact(data, axis)
            if mode != "constant":
                data = _repeating(site, data, axis, before, mode)
            else:
                data = extended(site, data, axis, before, after, None if is_zero else filler)
    if not any((*fixed[0], *fixed[1])):
        return data
    value = site.emit.Pad(data.value, site.sizes.shape([*fixed[0], *fixed[1]]), filler, mode=mode)
    layouts = [
        plain(size) if fixed[0][axis] or fixed[1][axis] else data.layouts[axis]
        for axis, size in enumerate(site.shape())
    ]
    return Padded(
        value, tuple(layouts), data.junk if is_zero else Junk.ANYTHING, data.zeros if is_zero else frozenset()
    )


def extended(site: Site, data: Padded, axis: int, before: Dim, after: Dim, filler: ir.Value | None = None) -> Padded:
    """The data with zeros, or the filler, before and after the valid elements of an axis."""
    emit, size = site.emit, true_size(data.layouts[axis])
    if filler is None:
        data = site.paddings.filled(data, [axis]) if not dims.at_least(0, after) else data
    elif site.paddings.padded_axes(data, [axis]):
        chosen = emit.Where(site.paddings.frame(data).is_valid([axis]), data.value, filler)
        data = Padded(chosen, data.axes, Junk.ANYTHING)

    layout, has = plain(before + size + after), site.sizes.length(data.layouts[axis])
    is_shifted, length = site.limits.is_bounded(before), site.sizes.length(layout)
    front, back = (1, 1) if is_shifted else (before, length - before - has)
    amounts: list[Dim] = [0 for _ in range(2 * len(data.layouts))]
    amounts[axis], amounts[axis + len(data.layouts)] = front, back
    value = emit.Pad(data.value, site.sizes.shape(amounts), filler)
    junk, zeros = (data.junk, data.zeros) if filler is None else (Junk.ANYTHING, frozenset[int]())
    if not is_shifted:
        result = data.with_axis(value, axis, layout)
        return replace(result, junk=junk, zeros=zeros if dims.at_least(after, 0) else zeros - {axis})
    framed = replace(data.with_axis(value, axis, plain(has + 2)), junk=junk, zeros=zeros - {axis})
    return site.paddings.taken(framed, axis, layout, lambda frame, position: emit.Add(position, frame.size(1 - before)))


def _repeating(site: Site, data: Padded, axis: int, before: Dim, mode: str) -> Padded:
    emit, size = site.emit, true_size(data.layouts[axis])

    def source(frame: Frame, position: ir.Value) -> ir.Value:
        place, last = emit.Sub(position, frame.size(before)), frame.size(size - 1)
        if mode == "edge":
            return emit.Min(place, last)
        if mode == "wrap":
            return emit.Mod(place, frame.size(dims.maximum(size, 1)))
        return emit.Sub(last, emit.Abs(emit.Sub(last, emit.Abs(place))))

    return site.paddings.taken(data, axis, plain(site.shape()[axis]), source)
