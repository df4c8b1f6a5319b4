"""Where the valid elements of a padded tensor lie, and what its padding holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.shapes.polynomial import Dim, product


class UnpaddableError(Exception):
    """Why a node cannot work on padded tensors."""


@dataclass(frozen=True)
class Slots:
    """Places of which a mask marks the valid ones, as in a cache. Equal `parts` mean equal masks."""

    parts: tuple[object, ...]
    count: int = field(compare=False)
    mask: ir.Value = field(compare=False)
    """A vector of `count` booleans."""


@dataclass(frozen=True)
class Factor:
    """One of the axes that Reshapes have merged into an axis. Its valid elements come first, unless it has slots."""

    size: Dim
    """The true one."""
    slots: Slots | None = None


AxisLayout: TypeAlias = tuple[Factor, ...]
"""The outermost factor comes first. Merging axes thus moves no data, and nor does splitting them again."""


def plain(size: Dim) -> AxisLayout:
    return () if size == 1 else (Factor(size),)


def true_size(layout: AxisLayout) -> Dim:
    return product(factor.size for factor in layout)


class Junk(IntEnum):
    """What may stand in the padding."""

    TAME = 0
    """What the model computes there at the bound, so that even an index is in range."""
    FINITE = 1
    ANYTHING = 2


@dataclass(frozen=True)
class Padded:
    value: ir.Value
    axes: tuple[AxisLayout, ...] | None
    """None if the rank is not known, which only a tensor without padding may be."""
    junk: Junk = Junk.TAME
    zeros: frozenset[int] = frozenset()
    """The axes along which all padding is 0."""
    is_by_row: bool = False
    """Whether the original's one number is a vector here, since it follows from a size that each row has of its own."""

    @property
    def layouts(self) -> tuple[AxisLayout, ...]:
        if self.axes is None:
            raise UnpaddableError("the rank of its input is not known")
        return self.axes

    def with_axis(self, value: ir.Value, axis: int, layout: AxisLayout) -> Padded:
        """The tensor after its elements have moved along this axis."""
        return replace(self, value=value, axes=with_item(self.layouts, axis, layout), zeros=self.zeros - {axis})


def with_item(layouts: Sequence[AxisLayout], axis: int, layout: AxisLayout) -> tuple[AxisLayout, ...]:
    return (*layouts[:axis], layout, *layouts[axis + 1 :])
