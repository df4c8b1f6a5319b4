"""Makes up data that suits the way in which the graph uses an input."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.graph import edges, traits
from onnxkit.graph.tensors import Array
from onnxkit.shapes.facts import Facts

_KEEPS_VALUES = traits.VIEW_OPS | {
    "Identity",
    "Cast",
    "Slice",
    "Expand",
    "Concat",
    "Split",
    "Gather",
    "Tile",
    "Squeeze",
}
_WORDS = ("alpha", "Beta", "gamma delta", "", "the", "1", "2.5")


class Style(Enum):
    """Tamer styles are tried when the original fails, or gives NaN, on a wilder one."""

    VARIED = auto()
    POSITIVE = auto()
    ONES = auto()
    ZEROS = auto()


class ValueMaker:
    def __init__(self, facts: Facts, value: ir.Value) -> None:
        self._name = (value.name or "").lower()
        self._table_rows: int | None = None
        self._is_target = False
        self._follow(facts, value)

    def _follow(self, facts: Facts, start: ir.Value) -> None:
        reached = [start]
        for value in reached:
            for node in edges.readers(value):
                is_second = node.inputs[1:2] == (value,)
                if (
                    node.op_type in ("Gather", "GatherElements", "GatherBlockQuantized")
                    and is_second
                    and node.inputs[0]
                ):
                    axis = node.attributes.get_int("axis", 0)
                    self._limit((facts[node.inputs[0]].shape or ())[axis:][:1])
                elif node.op_type == "EmbedLayerNormalization" and value in node.inputs[:2]:
                    table = node.inputs[4:5] if is_second else node.inputs[2:3]
                    self._limit(table and table[0] and (facts[table[0]].shape or ())[:1])
                elif node.op_type == "Reshape" and is_second:
                    self._is_target |= value is start
                elif node.op_type in _KEEPS_VALUES and len(reached) < 256:
                    reached += [output for output in node.outputs if output not in reached]

    def _limit(self, rows: Sequence[object] | ir.Value | None) -> None:
        if isinstance(rows, tuple) and rows and isinstance(rows[0], int) and rows[0] > 0:
            self._table_rows = min(rows[0], self._table_rows or rows[0])

    def make(
        self, dtype: ir.DataType, shape: Sequence[int], feed: int, style: Style, length: int, rng: np.random.Generator
    ) -> Array:
        """`length` is that of the model's sequences, which an input of lengths must not exceed."""
        if dtype == ir.DataType.STRING:
            return np.array(rng.choice(_WORDS if style is Style.VARIED else _WORDS[-2:], shape), object)
        return np.asarray(self._numbers(dtype, tuple(shape), feed, style, length, rng)).astype(dtype.numpy())

    def _numbers(
        self, dtype: ir.DataType, shape: tuple[int, ...], feed: int, style: Style, length: int, rng: np.random.Generator
    ) -> Any:
        is_float = dtype.is_floating_point()
        if style is Style.ZEROS or (style is Style.ONES and not is_float):
            return np.full(shape, style is Style.ONES)
        if dtype == ir.DataType.BOOL and len(shape) < 2:
            return np.arange(np.prod(shape, dtype=int)).reshape(shape) % 2 == feed % 2
        if "mask" in self._name and shape and self._table_rows in (None, 2):
            return padded_mask(shape, feed, rng)
        if is_float:
            return _floats(shape, feed, style, rng)
        if self._table_rows is not None:
            return rng.integers(0, self._table_rows, shape)
        if self._is_target:
            return np.array([*[1] * (shape[0] - 1), -1][: shape[0]]) if len(shape) == 1 else np.ones(shape)
        if "len" in self._name:
            return np.maximum(1, length - np.arange(np.prod(shape, dtype=int))).reshape(shape)
        if "position" in self._name and shape:
            # One token in each row stands further on, as it does after a cache.
            return np.broadcast_to(np.arange(shape[-1]) + (feed + 1) * (shape[-1] == 1 and feed < 2), shape)
        if dtype == ir.DataType.BOOL:
            return rng.integers(0, 2, shape)
        if style is Style.VARIED and dtype.bitwidth == 8:
            return rng.integers(0, 256, shape)
        return (
            rng.integers(1, 4, shape) if len(shape) < 2 else rng.integers(0, 2 if style is Style.POSITIVE else 4, shape)
        )


def _floats(shape: tuple[int, ...], feed: int, style: Style, rng: np.random.Generator) -> Array:
    """A few numbers are often settings, such as a temperature, so only every other feed makes some negative."""
    is_setting = len(shape) <= 1 and np.prod(shape) <= 4
    if style is Style.VARIED and not is_setting:
        return rng.standard_normal(shape)
    numbers = np.array(rng.uniform(0.5, 1, shape))
    if style is Style.VARIED and feed % 2:
        numbers.reshape(-1)[::2] *= -1
    return numbers


def padded_mask(shape: tuple[int, ...], feed: int, rng: np.random.Generator) -> Array:
    """The first row is full. The others are padded, on the left and the right by turns."""
    mask = np.ones(shape, bool)
    rows, length = mask.reshape(int(np.prod(shape[:-1])), shape[-1]), shape[-1]
    for index in range(1 if len(rows) > 1 else 1 - feed % 2, len(rows) if length > 1 else 0):
        padding = rng.integers(1, length // 2 + 1)
        rows[index, slice(padding) if (index + feed) % 2 else slice(length - padding, None)] = False
    return mask
