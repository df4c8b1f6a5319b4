"""Makes up the inputs of a region, so that they satisfy all that is known about them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array
from onnxkit.shapes import dims
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import Atom, symbols
from onnxkit.verify.feeds.values import padded_mask
from onnxkit.verify.local.region import Region

MOST_ELEMENTS = 1 << 24
_MANY_ELEMENTS = 1 << 14
_LONGEST_DRAW = 16381
"""Larger operands repeat their numbers. It is a prime, so that rows and channels still differ."""
_GUESSED_TYPES = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL)
_LARGE_SCALES = (1e2, 1e5)
_GUESSED_RANKS = (2, 4, 3, 1)


class _NumberStyle(Enum):
    """The kinds of made-up numbers, each with its range of integers."""

    ORDINARY = (0, 2)
    WHOLE = (-9, 10)
    POSITIVE = (1, 4)
    SMALL = (0, 1)


@dataclass(frozen=True)
class RegionInput:
    shape: tuple[int, ...]
    contents: tuple[int, ...] | None = None


Sizing = tuple[RegionInput, ...]
"""The form of each input of a region, at one setting of the sizes."""


def typings(facts: Sequence[Fact]) -> list[list[ir.DataType]]:
    """The inputs' types. Those that are not known, as after a custom op, are guessed."""
    guesses = _GUESSED_TYPES if any(fact.dtype is None for fact in facts) else _GUESSED_TYPES[:1]
    return [[fact.dtype or guess for fact in facts] for guess in guesses]


def sizings(region: Region, facts: Sequence[Fact], solved: Sequence[Mapping[str, int]]) -> Iterator[Sizing]:
    """Sizings of the region's inputs, the likeliest first. `solved` holds sizes that suit the model's inputs."""
    sizes = [size for fact in facts for size in (*(fact.shape or ()), *(fact.elements or ()))]
    atoms = list(dict.fromkeys(atom for size in sizes for atom in sorted(symbols(size), key=lambda atom: atom.key)))
    shapes = [*(fact.shape or () for fact in facts), *map(tensors.shape_of, region.constants.values())]
    widths = dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, int) and size > 1)
    seen: set[Sizing] = set()
    lacks_rank = any(fact.shape is None for fact in facts)
    targets = [
        tensor.numpy().tolist()
        for tensor in region.constants.values()
        if tensor.dtype == ir.DataType.INT64 and len(tensor.shape) == 1 and lacks_rank
    ]
    for fill in (None, 4, 6, *list(widths)[:4], 16, 64, 1):
        for turn, given in enumerate([*solved, {}] if fill is None else [*solved[:1], {}]):
            chosen = {atom: given.get(atom.key, fill or 3 + (at + 2 * turn) % 5) for at, atom in enumerate(atoms)}
            for unknown in _guessed_shapes(fill, turn, targets) if lacks_rank else [()]:
                if (sizing := _sized(facts, chosen, unknown)) is not None and sizing not in seen:
                    seen.add(sizing)
                    yield sizing


def _guessed_shapes(fill: int | None, turn: int, targets: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Shapes of each usual rank, and like each list that may be a Reshape's target."""
    shapes = [
        (*range(2 + turn, 1 + turn + rank), fill or 17 + turn) if fill != 4 else (fill,) * rank
        for rank in _GUESSED_RANKS
    ]
    shapes += [tuple(size if size > 0 else 2 + turn for size in target) for target in targets if len(target) <= 8]
    return [shape for shape in shapes if prod(shape) <= MOST_ELEMENTS >> 6]


def _sized(facts: Sequence[Fact], chosen: Mapping[Atom, int], unknown: tuple[int, ...]) -> Sizing | None:
    sizes = {atom: int(min(max(size, atom.low), atom.high)) for atom, size in chosen.items()}
    try:
        operands = tuple(
            RegionInput(
                unknown if fact.shape is None else tuple(dims.evaluate(size, sizes) for size in fact.shape),
                None if fact.elements is None else tuple(dims.evaluate(size, sizes) for size in fact.elements),
            )
            for fact in facts
        )
    except ZeroDivisionError:
        return None
    is_valid = all(size >= 0 for operand in operands for size in operand.shape)
    is_valid = is_valid and all(-(2**63) <= size < 2**63 for operand in operands for size in operand.contents or ())
    return operands if is_valid and _count(operands) <= MOST_ELEMENTS else None


def feeds(sizing: Sizing, types: Sequence[ir.DataType], turn: int, thresholds: Sequence[float]) -> Iterator[Feed]:
    """Ordinary numbers with padded masks, whole numbers, positive ones, and small ones, at which an epsilon counts.

    Large sizings share the first three between them. A last feed lies at and past the thresholds.
    """
    rng = np.random.default_rng(turn)
    styles: Sequence[_NumberStyle] = list(_NumberStyle)
    if _count(sizing) > _MANY_ELEMENTS:
        styles = [_NumberStyle.ORDINARY] if turn % 2 else [_NumberStyle.WHOLE, _NumberStyle.POSITIVE]
    for style in styles:
        arrays = (_array(operand, dtype, style, rng) for operand, dtype in zip(sizing, types, strict=True))
        yield {f"in{index}": array for index, array in enumerate(arrays)}
    if thresholds:
        arrays = (_around(thresholds, operand, dtype, rng) for operand, dtype in zip(sizing, types, strict=True))
        yield {f"in{index}": array for index, array in enumerate(arrays)}


def large_feeds(sizing: Sizing, types: Sequence[ir.DataType], turn: int) -> Iterator[Feed]:
    """Feeds of large floats. Small weights keep ordinary ones short of a later threshold, which real data may pass."""
    rng = np.random.default_rng(turn)
    for scale in _LARGE_SCALES:
        feed = {}
        for index, (operand, dtype) in enumerate(zip(sizing, types, strict=True)):
            array = _array(operand, dtype, _NumberStyle.ORDINARY, rng)
            if dtype.is_floating_point() and operand.contents is None:
                array = np.asarray(array * (scale if dtype.itemsize > 2 else _LARGE_SCALES[0]), array.dtype)
            feed[f"in{index}"] = array
        yield feed


def _around(thresholds: Sequence[float], operand: RegionInput, dtype: ir.DataType, rng: np.random.Generator) -> Array:
    if operand.contents is not None or not (dtype.is_floating_point() or dtype.is_integer()):
        return _array(operand, dtype, _NumberStyle.WHOLE, rng)
    numbers = rng.permutation([factor * limit for limit in thresholds for factor in (1, 2, 0.5, -2, 4)])
    with np.errstate(all="ignore"):
        return np.resize(numbers, operand.shape).astype(dtype.numpy())


def _count(sizing: Sizing) -> int:
    return sum(prod(operand.shape) for operand in sizing)


def _floats(normal: Array, style: _NumberStyle) -> Array:
    if style is _NumberStyle.WHOLE:
        return np.asarray(np.rint(4 * normal))
    if style is _NumberStyle.POSITIVE:
        return np.asarray(np.abs(normal) + 0.1)
    return normal / 64 if style is _NumberStyle.SMALL else normal


def _array(operand: RegionInput, dtype: ir.DataType, style: _NumberStyle, rng: np.random.Generator) -> Array:
    shape = operand.shape
    numbers: Array
    if operand.contents is not None:
        numbers = np.reshape(np.array(operand.contents, np.int64), shape)
    elif dtype == ir.DataType.STRING:
        return np.array(rng.choice(["a", "B", "1"], shape), object)
    elif dtype.is_floating_point():
        normal = np.resize(rng.standard_normal(min(prod(shape), _LONGEST_DRAW), np.float32), shape)
        numbers = _floats(normal, style)
    elif style is _NumberStyle.ORDINARY and shape:
        numbers = padded_mask(shape, 1, rng)
    else:
        low, high = (0, 2) if dtype == ir.DataType.BOOL else style.value
        numbers = rng.integers(low, high, shape)
    return np.asarray(numbers).astype(dtype.numpy())
