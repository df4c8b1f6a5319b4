"""Which steps lie between two opsets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnxkit.passes.opset.adapter import NodeAdapter, require

Step: TypeAlias = Callable[[NodeAdapter], ir.Value | list[ir.Value] | None]
"""Edits the adapter, or returns the values that replace its outputs."""


class _Crossing(NamedTuple):
    version: int
    ops: frozenset[str]
    ways: str
    step: Step


_STEPS: list[_Crossing] = []


def at(version: int, ops: str | Iterable[str], way: str = "up down") -> Callable[[Step], Step]:
    """Take the step when one of `ops` crosses between `version - 1` and `version`."""

    def register(step: Step) -> Step:
        _STEPS.append(_Crossing(version, frozenset(ops.split() if isinstance(ops, str) else ops), way, step))
        return step

    return register


@cache
def between(op: str, source: int, opset: int) -> list[Step]:
    """The steps that take the op from the source opset to the other, in the order in which they are crossed."""
    low, high = sorted((source, opset))
    direction = "up" if opset > source else "down"
    crossed = [row for row in _STEPS if low < row.version <= high and op in row.ops and direction in row.ways]
    crossed.sort(key=lambda row: row.version, reverse=opset < source)
    return [row.step for row in crossed]


def only(name: str, *allowed: object) -> Step:
    """A step that refuses every other value of an argument."""
    return lambda node: require(node.constant(name) in allowed, f"{name} {node.known(name)!r} does not exist there")
