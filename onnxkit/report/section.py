"""The part of a report that an optional step, such as half precision, adds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Curve:
    """A line chart, which only the HTML report draws."""

    x_label: str
    y_label: str
    points: Sequence[tuple[float, float]]
    marked: int | None = None
    """The index of the point that was chosen."""


@dataclass(frozen=True)
class Section:
    key: str
    """Under which the JSON report holds `data`, unless it is empty."""
    title: str
    lines: Sequence[str] = ()
    tables: Sequence[Table] = ()
    curve: Curve | None = None
    data: dict[str, Any] = field(default_factory=dict)


def finite(number: float | None) -> float | None:
    """The number if it is finite, since JSON has no others."""
    return number if number is not None and math.isfinite(number) else None
