"""Builds the cheapest nodes that give a list of sizes at run time, and the cheapest reshape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import groupby

import numpy as np
import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.rewrite import Builder, Listener
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Atom, Dim, Polynomial, lone_atom, product
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME

_INT64 = ir.DataType.INT64
_DEEPEST_FORMULA = 3


def size_list(b: Builder, sizes: Sequence[Dim], depth: int = 0) -> ir.Value | None:
    """An int64 vector with these elements, or None if nothing before the current node gives them."""
    if (numbers := dims.static(sizes)) is not None:
        return b.constant(np.array(numbers, np.int64)) if all(abs(number) < 2**63 for number in numbers) else None
    if (whole := b.earlier_value(_INT64, (len(sizes),), sizes) or _axes_of_one_tensor(b, sizes)) is not None:
        return whole
    if len(sizes) == 1:
        return _computed(b, sizes[0], depth)
    parts: list[ir.Value | None] = []
    for is_number, group in groupby(sizes, key=lambda size: isinstance(size, int)):
        run = list(group)
        if is_number:
            parts.append(size_list(b, run))
        elif (joint := b.earlier_value(_INT64, (len(run),), run) or _axes_of_one_tensor(b, run)) is not None:
            parts.append(joint)
        else:
            parts += [size_list(b, [size], depth) for size in run]
    return None if None in parts else b.Concat(*parts, axis=0)


def size_scalar(b: Builder, size: Dim) -> ir.Value | None:
    if isinstance(size, int):
        return b.constant(np.array(size, np.int64))
    if (held := b.earlier_value(_INT64, (), [size])) is not None:
        return held
    if (vector := b.earlier_value(_INT64, (1,), [size])) is None and (found := b.earlier_axis(size)) is not None:
        return b.Gather(b.Shape(found[0]), np.array(found[1], np.int64))
    vector = vector or _computed(b, size, 0)
    return vector and b.Squeeze(vector)


class _PartialShapes(Listener):
    """OpenCV 4 ignores the `start` and `end` of Shape, so only a model that relies on them already gets more."""

    def __init__(self, model: ir.Model) -> None:
        shapes = (node for node in walk.model_nodes(model) if node.op_type == "Shape")
        self.are_in_use = any(_is_partial(node) for node in shapes)


def _is_partial(shape: ir.Node) -> bool:
    start = shape.attributes.get("start")
    return "end" in shape.attributes or (start is not None and start.value != 0)


def _axes_of_one_tensor(b: Builder, sizes: Sequence[Dim]) -> ir.Value | None:
    carriers = (b.earlier_axis(size) for size in sizes if not isinstance(size, int))
    for value in dict.fromkeys(pair[0] for pair in carriers if pair is not None):
        shape = b.shape(value) or ()
        if list(shape) == list(sizes):
            return b.Shape(value)
        for start in range(len(shape) - len(sizes) + 1):
            end = start + len(sizes)
            if list(shape[start:end]) == list(sizes) and b.opset >= 15 and b.analysis(_PartialShapes).are_in_use:
                return b.Shape(value, start=start or None, end=end if end < len(shape) else None)
        if all(size in shape for size in sizes):
            return b.Gather(b.Shape(value), [shape.index(size) for size in sizes])
    return None


def _computed(b: Builder, size: Dim, depth: int) -> ir.Value | None:
    """A vector of one element, from a scalar or by arithmetic."""
    assert isinstance(size, Polynomial)
    if (scalar := b.earlier_value(_INT64, (), [size])) is not None:
        return b.Unsqueeze(scalar, axes=[0])
    if depth > _DEEPEST_FORMULA:
        return None
    if (atom := lone_atom(size)) is not None:
        return _quotient(b, atom, depth)
    terms = []
    for atoms, factor in sorted(size.terms.items(), key=lambda term: (not term[0], [atom.key for atom in term[0]])):
        factors: list[Dim] = [*(atom.as_dim() for atom in atoms), *([factor] if factor != 1 or not atoms else [])]
        if None in (values := [size_list(b, [item], depth + 1) for item in factors]):
            return None
        terms.append(reduce(b.Mul, values))
    return reduce(b.Add, terms)


def _quotient(b: Builder, atom: Atom, depth: int) -> ir.Value | None:
    if (
        atom.function != "floordiv"
        or not dims.at_least(atom.arguments[0], 0)
        or not dims.at_least(atom.arguments[1], 1)
    ):
        return None
    operands = [size_list(b, [size], depth + 1) for size in atom.arguments]
    return None if None in operands else b.Div(*operands)


def constant_target(source: Shape | None, shape: Shape) -> list[int] | None:
    """A Reshape target that gives `shape` at every size: 0 copies an axis, and -1 needs the others to be nonzero."""
    target = [
        size if isinstance(size, int) and size else 0 if source and source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    if -1 not in target:
        return target
    others = [size for size, entry in zip(shape, target, strict=True) if entry != -1]
    return target if target.count(-1) == 1 and all(map(dims.is_nonzero, others)) else None


def reshape(b: Builder, value: ir.Value, shape: Sequence[Dim]) -> ir.Value | None:
    """The value in another shape of as many elements, by one node and no computed target where possible."""
    source = b.shape(value)
    shape = tuple(shape)
    if source == shape:
        return value
    if (target := constant_target(source, shape)) is not None:
        return b.Reshape(value, b.constant(np.array(target, np.int64)))
    if source is not None and (simple := _without_target(b, value, source, shape)) is not None:
        return simple
    needs_allowzero = not all(_survives_zero(source, axis, size) for axis, size in enumerate(shape))
    if needs_allowzero and b.opset < 14:
        return None
    computed = size_list(b, shape)
    return computed and b.Reshape(value, computed, allowzero=int(needs_allowzero) or None)


def _survives_zero(source: Shape | None, axis: int, size: Dim) -> bool:
    """Whether the size may be written without `allowzero`, where a 0 is replaced by the input's size."""
    return dims.is_nonzero(size) or (
        source is not None and axis < len(source) and dims.vanishes_with(source[axis], size)
    )


def _without_target(b: Builder, value: ir.Value, source: Shape, shape: Shape) -> ir.Value | None:
    if (axes := _extra_ones(shape, source)) is not None:
        return b.Unsqueeze(value, axes=axes)
    if (axes := _extra_ones(source, shape)) is not None:
        return b.Squeeze(value, axes=axes)
    if may_flatten(b, source):
        for axis in range(len(source) + 1):
            if shape == (product(source[:axis]), product(source[axis:])):
                return b.Flatten(value, axis=axis)
    return None


def may_flatten(b: Builder, shape: Shape) -> bool:
    """Whether a Flatten of this shape suits the target. tract refuses one with two dynamic sizes."""
    return b.wants(ONLY_ONNXRUNTIME) or sum(not isinstance(size, int) for size in shape) < 2


def _extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of size 1 without which `longer` is `shorter`."""
    axes = []
    rest = list(shorter)
    for axis, size in enumerate(longer):
        if rest and rest[0] == size:
            rest.pop(0)
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes
