"""Ops that rearrange or repeat elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxkit.shapes import dims
from onnxkit.shapes.context import InferenceContext, infers, known, normalized, normalized_axes, require
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import MOST_CONTENTS, Fact
from onnxkit.shapes.polynomial import Dim, exact_quotient, product, symbols


def _reshaped(context: InferenceContext, shape: Sequence[Dim]) -> Fact:
    contents = context.input(0).contents
    if contents is None or (sizes := dims.static(shape)) is None or product(sizes) != contents.size:
        return Fact(context.dtype, tuple(shape))
    return Fact(context.dtype, tuple(shape), contents.reshape(sizes))


@infers("Reshape")
def _reshape(context: InferenceContext) -> Fact:
    source = context.input(0).shape
    target = context.sizes("shape")
    require(not any(dims.at_least(-2, size) for size in target))
    shape = [_requested_size(context, source, target, axis) for axis in range(len(target))]
    if -1 not in target:
        if source is not None:
            context.demand(product(source), "equals", product(shape))
        return _reshaped(context, shape)
    require(target.count(-1) == 1)
    axis = target.index(-1)
    others = product(size for index, size in enumerate(shape) if index != axis)
    if source is None or not others:
        shape[axis] = context.unknown(axis)
    else:
        # -1 cannot be worked out from an empty rest. With `allowzero` that is invalid too, but onnxruntime guesses.
        if not context.attribute("allowzero"):
            context.facts.note_nonzero(context.node, others)
        if exact_quotient(product(source), others) is None:
            context.demand(product(source), "is a multiple of", others)
        shape[axis] = dims.floor_divide(product(source), others)
    return _reshaped(context, shape)


def _requested_size(context: InferenceContext, source: Shape | None, target: Sequence[Dim], axis: int) -> Dim:
    """One entry of a Reshape's target, where 0 copies the input's size, even when it was computed."""
    size = target[axis]
    if size == -1:
        return size
    if not dims.at_least(size, 0):
        return context.unknown(axis)
    if context.attribute("allowzero") or dims.is_nonzero(size):
        return size
    if source is None:
        return context.unknown(axis)
    if size == 0:
        require(axis < len(source))
        return source[axis]
    if axis < len(source) and dims.vanishes_with(source[axis], size):
        return size
    if axis >= len(source):
        context.facts.note_nonzero(context.node, size)
        return size
    # A copied size changes the count of elements, so the node fails, unless another size is 0 as well.
    others = [other for index, other in enumerate(target) if index != axis]
    doubtful = [other for other in others if not dims.at_least(other, 1)]
    if 0 in source or product(target) != product(source) or not all(dims.at_least(other, 0) for other in doubtful):
        return context.unknown(axis)
    if not doubtful and dims.is_nonzero(source[axis]):
        context.facts.note_nonzero(context.node, size)
    # Runs on which two unrelated sizes are both 0 are given up: see "Assumptions" in docs/reference/guarantees.md.
    return context.unknown(axis) if any(_may_be_related(context, size, other) for other in doubtful) else size


def _may_be_related(context: InferenceContext, one: Dim, other: Dim) -> bool:
    """A size that inference could not derive may follow from any other."""
    origins = (context.facts.origins[atom][0] for atom in symbols(one) | symbols(other))
    return bool(symbols(one) & symbols(other)) or not all(value.is_graph_input() for value in origins)


@infers("Flatten")
def _flatten(context: InferenceContext) -> Fact:
    shape = context.shape()
    axis = context.attribute("axis")
    require(-len(shape) <= axis <= len(shape))
    return _reshaped(context, (product(shape[:axis]), product(shape[axis:])))


@infers("Squeeze")
def _squeeze(context: InferenceContext) -> Fact:
    shape = context.shape()
    if axes := normalized_axes(context.ints("axes", ()), len(shape)):
        for axis in axes:
            context.demand(shape[axis], "equals", 1)
    else:
        require(all(isinstance(size, int) or dims.at_least(size, 2) for size in shape))
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    return _reshaped(context, [size for axis, size in enumerate(shape) if axis not in axes])


@infers("Unsqueeze")
def _unsqueeze(context: InferenceContext) -> Fact:
    shape = list(context.shape())
    axes = context.ints("axes")
    for axis in sorted(normalized_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return _reshaped(context, shape)


@infers("Transpose")
def _transpose(context: InferenceContext) -> Fact:
    shape = context.shape()
    contents = context.input(0).contents
    perm = context.ints("perm", range(len(shape))[::-1])
    require(sorted(perm) == list(range(len(shape))))
    return Fact(
        context.dtype, tuple(shape[axis] for axis in perm), None if contents is None else contents.transpose(perm)
    )


@infers("Expand")
def _expand(context: InferenceContext) -> Fact:
    source = context.shape()
    target = context.sizes("shape")
    shape = _natural(context, context.broadcast(source, tuple(target)))
    contents = context.input(0).contents
    sizes = dims.static(shape)
    if contents is None or sizes is None or contents.size != 1 or max(sizes, default=0) ** len(sizes) > MOST_CONTENTS:
        return Fact(context.dtype, shape)
    return Fact.holding(context.dtype, np.broadcast_to(contents, sizes))


@infers("Tile")
def _tile(context: InferenceContext) -> Fact:
    shape = context.shape()
    repeats = context.sizes("repeats")
    require(len(shape) == len(repeats))
    return Fact(context.dtype, _natural(context, [size * count for size, count in zip(shape, repeats, strict=True)]))


@infers("Pad")
def _pad(context: InferenceContext) -> Fact:
    shape = list(context.shape())
    pads = context.sizes("pads")
    axes = normalized_axes(context.ints("axes", range(len(shape))), len(shape))
    require(len(pads) == 2 * len(axes))
    for index, axis in enumerate(axes):
        shape[axis] = shape[axis] + pads[index] + pads[index + len(axes)]
    return Fact(context.dtype, _natural(context, shape))


def _natural(context: InferenceContext, shape: Sequence[Dim]) -> Shape:
    if any(isinstance(size, int) and size < 0 for size in shape):
        context.facts.note_failure(context.node)
    return tuple(size if dims.at_least(size, 0) else context.unknown(axis) for axis, size in enumerate(shape))


@infers("Concat")
def _concat(context: InferenceContext) -> Fact:
    parts = [context.input(index) for index in range(len(context.inputs))]
    shapes = [known(part.shape) for part in parts]
    require(len({len(shape) for shape in shapes}) == 1)
    joined = normalized(context.attribute("axis"), len(shapes[0]))
    # onnxruntime skips empty parts without looking at their other sizes, so only a part with elements is a witness.
    witness = next((shape for shape in shapes if all(map(dims.is_nonzero, shape))), None)
    shape: list[Dim] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        if axis == joined:
            shape.append(sum(sizes))
            continue
        for size in sizes[1:]:
            context.demand(sizes[0], "equals", size)
        shape.append(sizes[0] if len(set(sizes)) == 1 else witness[axis] if witness else context.unknown(axis))
    arrays = [part.contents for part in parts if part.contents is not None]
    if len(arrays) == len(parts) and len({(*other[:joined], *other[joined + 1 :]) for other in shapes}) == 1:
        return Fact.holding(context.dtype, np.concatenate(arrays, joined))
    return Fact(context.dtype, tuple(shape))


@infers("Split")
def _split(context: InferenceContext) -> list[Fact]:
    shape = context.shape()
    count = len(context.node.outputs)
    axis = normalized(context.attribute("axis"), len(shape))
    if sizes := list(context.sizes("split", ())):
        require(len(sizes) == count and all(dims.at_least(size, 0) for size in sizes))
        context.demand(shape[axis], "equals", sum(sizes))
    else:
        chunk = dims.ceil_divide(shape[axis], count)
        if context.since < 18:
            context.demand(shape[axis], "is a multiple of", count)
        last = shape[axis] - chunk * (count - 1) if context.since >= 18 else chunk
        sizes = [*[chunk] * (count - 1), last if dims.at_least(last, 0) else context.unknown(axis, count - 1)]
    contents = context.input(0).contents
    lengths = dims.static(sizes)
    if contents is not None and lengths is not None and sum(lengths) == shape[axis]:
        return [Fact.holding(context.dtype, part) for part in np.split(contents, np.cumsum(lengths)[:-1], axis)]
    return [Fact(context.dtype, (*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
