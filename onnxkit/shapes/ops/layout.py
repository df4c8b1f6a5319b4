"""Ops that rearrange or repeat elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import MOST_CONTENTS, Fact
from onnxkit.shapes.polynomial import Dim, exact_quotient, product, symbols
from onnxkit.shapes.site import Site, infers, known, normalized, normalized_axes, require


def _reshaped(site: Site, shape: Sequence[Dim]) -> Fact:
    contents = site.input(0).contents
    if contents is None or (sizes := dims.static(shape)) is None or product(sizes) != contents.size:
        return Fact(site.dtype, tuple(shape))
    return Fact(site.dtype, tuple(shape), contents.reshape(sizes))


@infers("Reshape")
def _reshape(site: Site) -> Fact:
    source, target = site.input(0).shape, site.sizes("shape")
    require(not any(dims.at_least(-2, size) for size in target))
    shape = [_requested_size(site, source, target, axis) for axis in range(len(target))]
    if -1 not in target:
        if source is not None:
            site.demand(product(source), "equals", product(shape))
        return _reshaped(site, shape)
    require(target.count(-1) == 1)
    axis = target.index(-1)
    others = product(size for index, size in enumerate(shape) if index != axis)
    if source is None or not others:
        shape[axis] = site.unknown(axis)
    else:
        # -1 cannot be worked out from an empty rest. With `allowzero` that is invalid too, but onnxruntime guesses.
        if not site.attribute("allowzero"):
            site.facts.note_nonzero(site.node, others)
        if exact_quotient(product(source), others) is None:
            site.demand(product(source), "is a multiple of", others)
        shape[axis] = dims.floor_divide(product(source), others)
    return _reshaped(site, shape)


def _requested_size(site: Site, source: Shape | None, target: Sequence[Dim], axis: int) -> Dim:
    """One entry of a Reshape's target, where 0 copies the input's size, even when it was computed."""
    size = target[axis]
    if size == -1:
        return size
    if not dims.at_least(size, 0):
        return site.unknown(axis)
    if site.attribute("allowzero") or dims.is_nonzero(size):
        return size
    if source is None:
        return site.unknown(axis)
    if size == 0:
        require(axis < len(source))
        return source[axis]
    if axis < len(source) and dims.vanishes_with(source[axis], size):
        return size
    if axis >= len(source):
        site.facts.note_nonzero(site.node, size)
        return size
    # A copied size changes the count of elements, so the node fails, unless another size is 0 as well.
    others = [other for index, other in enumerate(target) if index != axis]
    doubtful = [other for other in others if not dims.at_least(other, 1)]
    if 0 in source or product(target) != product(source) or not all(dims.at_least(other, 0) for other in doubtful):
        return site.unknown(axis)
    if not doubtful and dims.is_nonzero(source[axis]):
        site.facts.note_nonzero(site.node, size)
    # Runs on which two unrelated sizes are both 0 are given up: see "Assumptions" in docs/guarantees.md.
    return site.unknown(axis) if any(symbols(other) & symbols(size) for other in doubtful) else size


@infers("Flatten")
def _flatten(site: Site) -> Fact:
    shape, axis = site.shape(), site.attribute("axis")
    require(-len(shape) <= axis <= len(shape))
    return _reshaped(site, (product(shape[:axis]), product(shape[axis:])))


@infers("Squeeze")
def _squeeze(site: Site) -> Fact:
    shape = site.shape()
    if axes := normalized_axes(site.ints("axes", ()), len(shape)):
        for axis in axes:
            site.demand(shape[axis], "equals", 1)
    else:
        require(all(isinstance(size, int) or dims.at_least(size, 2) for size in shape))
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    return _reshaped(site, [size for axis, size in enumerate(shape) if axis not in axes])


@infers("Unsqueeze")
def _unsqueeze(site: Site) -> Fact:
    shape, axes = list(site.shape()), site.ints("axes")
    for axis in sorted(normalized_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return _reshaped(site, shape)


@infers("Transpose")
def _transpose(site: Site) -> Fact:
    shape, contents = site.shape(), site.input(0).contents
    perm = site.ints("perm", range(len(shape))[::-1])
    require(sorted(perm) == list(range(len(shape))))
    return Fact(site.dtype, tuple(shape[axis] for axis in perm), None if contents is None else contents.transpose(perm))


@infers("Expand")
def _expand(site: Site) -> Fact:
    source, target = site.shape(), site.sizes("shape")
    shape = _natural(site, site.broadcast(source, tuple(target)))
    contents, sizes = site.input(0).contents, dims.static(shape)
    if contents is None or sizes is None or contents.size != 1 or max(sizes, default=0) ** len(sizes) > MOST_CONTENTS:
        return Fact(site.dtype, shape)
    return Fact.holding(site.dtype, np.broadcast_to(contents, sizes))


@infers("Tile")
def _tile(site: Site) -> Fact:
    shape, repeats = site.shape(), site.sizes("repeats")
    require(len(shape) == len(repeats))
    return Fact(site.dtype, _natural(site, [size * count for size, count in zip(shape, repeats, strict=True)]))


@infers("Pad")
def _pad(site: Site) -> Fact:
    shape, pads = list(site.shape()), site.sizes("pads")
    axes = normalized_axes(site.ints("axes", range(len(shape))), len(shape))
    require(len(pads) == 2 * len(axes))
    for index, axis in enumerate(axes):
        shape[axis] = shape[axis] + pads[index] + pads[index + len(axes)]
    return Fact(site.dtype, _natural(site, shape))


def _natural(site: Site, shape: Sequence[Dim]) -> Shape:
    if any(isinstance(size, int) and size < 0 for size in shape):
        site.facts.note_failure(site.node)
    return tuple(size if dims.at_least(size, 0) else site.unknown(axis) for axis, size in enumerate(shape))


@infers("Concat")
def _concat(site: Site) -> Fact:
    parts = [site.input(index) for index in range(len(site.inputs))]
    shapes = [known(part.shape) for part in parts]
    require(len({len(shape) for shape in shapes}) == 1)
    joined = normalized(site.attribute("axis"), len(shapes[0]))
    # onnxruntime skips empty parts without looking at their other sizes, so only a part with elements is a witness.
    witness = next((shape for shape in shapes if all(map(dims.is_nonzero, shape))), None)
    shape: list[Dim] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        if axis == joined:
            shape.append(sum(sizes))
            continue
        for size in sizes[1:]:
            site.demand(sizes[0], "equals", size)
        shape.append(sizes[0] if len(set(sizes)) == 1 else witness[axis] if witness else site.unknown(axis))
    arrays = [part.contents for part in parts if part.contents is not None]
    if len(arrays) == len(parts) and len({(*other[:joined], *other[joined + 1 :]) for other in shapes}) == 1:
        return Fact.holding(site.dtype, np.concatenate(arrays, joined))
    return Fact(site.dtype, tuple(shape))


@infers("Split")
def _split(site: Site) -> list[Fact]:
    shape, count = site.shape(), len(site.node.outputs)
    axis = normalized(site.attribute("axis"), len(shape))
    if sizes := list(site.sizes("split", ())):
        require(len(sizes) == count and all(dims.at_least(size, 0) for size in sizes))
        site.demand(shape[axis], "equals", sum(sizes))
    else:
        chunk = dims.ceil_divide(shape[axis], count)
        if site.since < 18:
            site.demand(shape[axis], "is a multiple of", count)
        last = shape[axis] - chunk * (count - 1) if site.since >= 18 else chunk
        sizes = [*[chunk] * (count - 1), last if dims.at_least(last, 0) else site.unknown(axis, count - 1)]
    contents, lengths = site.input(0).contents, dims.static(sizes)
    if contents is not None and lengths is not None and sum(lengths) == shape[axis]:
        return [Fact.holding(site.dtype, part) for part in np.split(contents, np.cumsum(lengths)[:-1], axis)]
    return [Fact(site.dtype, (*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]
