"""Ops that give their result its shape: Reshapes, Expand, Tile and the generators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import onnx_ir as ir

from onnxkit.analysis.lanes import Lane
from onnxkit.graph import traits
from onnxkit.passes.bound.layouts import AxisLayout, Factor, Junk, Padded, UnpaddableError, plain, true_size
from onnxkit.passes.bound.site import Results, Site, pads
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import exact_quotient, product


@pads(*traits.RESHAPE_OPS)
def reshape(site: Site) -> Padded:
    data, shape = site.operand(), site.shape()
    axes = _regrouped(site, [factor for layout in data.layouts for factor in layout], shape)
    if axes is None:
        return _moved(site, data, shape)
    if site.node.op_type == "Reshape" or (site.node.op_type == "Squeeze" and not site.has(1)):
        value = _reshaped(site, data.value, axes)
    else:
        (value,) = site.emit.like(site.node, [site.operand(at).value for at in range(len(site.node.inputs))])
    zeros = {
        axis
        for axis, layout in enumerate(axes)
        for old in data.zeros
        if layout == data.layouts[old] and axes.count(layout) == 1
    }
    are_told_apart = all(data.layouts.count(data.layouts[old]) == 1 for old in data.zeros)
    return Padded(value, tuple(axes), data.junk, frozenset(zeros if are_told_apart else ()))


def _reshaped(site: Site, value: ir.Value, axes: Sequence[AxisLayout]) -> ir.Value:
    return site.emit.Reshape(value, site.sizes.shape(site.paddings.shape(axes)))


def _regrouped(site: Site, factors: list[Factor], shape: dims.Shape) -> list[AxisLayout] | None:
    """The result's axes, if the same elements are valid in it as they lie. A factor splits off only a fixed size."""
    axes, pending = [], factors[::-1]
    for size in shape:
        layout: list[Factor] = []
        while size != 1:
            if not pending:
                return None
            factor = pending.pop()
            if (rest := exact_quotient(size, factor.size)) is not None:
                layout.append(factor)
                size = rest
                continue
            inner = exact_quotient(factor.size, size)
            if inner is not None and factor.slots is None and not site.limits.is_bounded(inner):
                layout.append(Factor(size))
                pending.append(Factor(inner))
                size = 1
            elif pending and factor.slots is None and not site.limits.is_bounded(pending[-1].size):
                pending[-1] = Factor(product([factor.size, pending[-1].size]))
            else:
                return None
        axes.append(tuple(layout))
    return None if pending else axes


def _moved(site: Site, data: Padded, shape: dims.Shape) -> Padded:
    """The axes that both shapes start and end with stay, and the elements between them are gathered."""
    old = [true_size(layout) for layout in data.layouts]
    front = next((axis for axis, (one, other) in enumerate(zip(old, shape, strict=False)) if one != other), 0)
    pairs = zip(old[front + 1 :][::-1], shape[front + 1 :][::-1], strict=False)
    back = next(
        (count for count, (one, other) in enumerate(pairs) if one != other), min(len(old), len(shape)) - front - 1
    )
    before, after = data.layouts[:front], data.layouts[len(old) - back :]
    middle = tuple(factor for layout in data.layouts[front : len(old) - back] for factor in layout)
    flat_axes = (*before, middle, *after)
    flat = Padded(_reshaped(site, data.value, flat_axes), flat_axes, data.junk)

    new = list(map(plain, shape[front : len(shape) - back]))
    moved = site.paddings.laid_out(flat, front, tuple(factor for layout in new for factor in layout))
    axes = (*before, *new, *after)
    return Padded(_reshaped(site, moved.value, axes), axes, moved.junk)


@pads("Expand")
def expand(site: Site) -> Padded:
    data, shape = site.operand(), site.shape()
    if data.is_by_row:
        raise UnpaddableError("it spreads a size, and each row has its own")
    for axis, (layout, size) in enumerate(zip(data.layouts, shape[len(shape) - len(data.layouts) :], strict=True)):
        if layout and true_size(layout) != size and (site.paddings.is_padded(layout) or site.limits.is_bounded(size)):
            # Where the sizes differ, the tensor's own is 1.
            data = site.paddings.fitted(site.paddings.with_last_repeated(data, axis), axis, plain(size))
    own = [*[()] * (len(shape) - len(data.layouts)), *data.layouts]
    is_done = [bool(layout) and true_size(layout) == size for layout, size in zip(own, shape, strict=True)]
    axes = [layout if done else plain(size) for layout, size, done in zip(own, shape, is_done, strict=True)]
    target = [1 if done else site.limits.padded(size) for size, done in zip(shape, is_done, strict=True)]
    zeros = frozenset(axis + len(shape) - len(data.layouts) for axis in data.zeros)
    junk = data.junk if site.paddings.padded_axes(data) else min(data.junk, Junk.FINITE)
    return Padded(site.emit.Expand(data.value, site.sizes.shape(target)), tuple(axes), junk, zeros)


@pads("Tile")
def tile(site: Site) -> Padded:
    data, repeats = site.operand(), site.known(site.b.sizes(site.node, "repeats"), "repeats")
    axes = tuple((*plain(count), *layout) for count, layout in zip(repeats, data.layouts, strict=True))
    return Padded(site.emit.Tile(data.value, site.sizes.shape(list(map(site.limits.padded, repeats)))), axes, data.junk)


@pads("ConstantOfShape")
def constant_of_shape(site: Site) -> Padded:
    axes = tuple(map(plain, site.shape()))
    (value,) = site.emit.like(site.node, [site.sizes.shape(site.paddings.shape(axes))])
    return Padded(value, axes)


@pads("Range")
def count(site: Site) -> Padded:
    (length,), start, step = site.shape(), site.operand(0), site.operand(2)
    if start.is_by_row or step.is_by_row:
        raise UnpaddableError("it counts from a size, and each row has its own")
    steps = site.emit.Cast(site.sizes.count_up(site.limits.padded(length)), to=site.emit.dtype(start.value))
    if site.b.scalar(site.node.inputs[2]) != 1:
        steps = site.emit.Mul(steps, step.value)
    if site.b.scalar(site.node.inputs[0]) != 0:
        steps = site.emit.Add(steps, start.value)
    return Padded(steps, (plain(length),), max(start.junk, step.junk))


@pads("Trilu", "EyeLike")
def by_position(site: Site) -> Results:
    """Their results follow from where an element stands, so the valid ones must stand first."""
    data = site.operand()
    last_two = range(len(data.layouts) - 2, len(data.layouts))
    data = reduce(site.paddings.compact, last_two, data)
    return site.copied({0: data}, more_lanes=[Lane({0: axis}, axis) for axis in last_two])


@pads("BatchNormalization", "LRN")
def by_channel(site: Site) -> Results:
    if site.b.attribute(site.node, "training_mode") or len(site.node.outputs) > 1:
        raise UnpaddableError("it is in training mode")
    return site.copied(more_lanes=[Lane({0: axis}, axis) for axis in range(2, len(site.operand().layouts))])


@pads("DepthToSpace", "SpaceToDepth")
def by_block(site: Site) -> Results:
    data = reduce(site.paddings.compact, (2, 3), site.operand())
    return [replace(result, junk=data.junk) for result in site.copied({0: data}, {0: (2, 3)})]


@pads("Div", "Mod")
def divide(site: Site) -> Results:
    """An integer division by the padding's zeros would end the run."""
    divisor, dtype = site.operand(1), site.b.dtype(site.node.outputs[0])
    if dtype is not None and dtype.is_integer() and divisor.junk is not Junk.TAME:
        return site.copied({1: site.paddings.filled(divisor, site.paddings.padded_axes(divisor), 1)})
    return site.copied()
