"""Which steps lie between two opsets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.passes.opset.adapter import NodeAdapter, require

Step: TypeAlias = Callable[[NodeAdapter], ir.Value | list[ir.Value] | None]
"""Edits the adapter, or returns the values that replace its outputs."""

_STEPS: list[tuple[int, frozenset[str], str, Step]] = []


def at(version: int, ops: str | Iterable[str], way: str = "up down") -> Callable[[Step], Step]:
    """Take the step when one of `ops` crosses between `version - 1` and `version`."""

    def register(step: Step) -> Step:
        _STEPS.append((version, frozenset(ops.split() if isinstance(ops, str) else ops), way, step))
        return step

    return register


@cache
def between(op: str, source: int, opset: int) -> list[Step]:
    low, high = sorted((source, opset))
    direction = "up" if opset > source else "down"
    crossed = [row for row in _STEPS if low < row[0] <= high and op in row[1] and direction in row[2]]
    return [step for *_, step in sorted(crossed, key=lambda row: row[0], reverse=opset < source)]


def only(name: str, *allowed: object) -> Step:
    """Refuses every other value of an argument."""
    return lambda node: require(node.constant(name) in allowed, f"{name} {node.known(name)!r} does not exist there")
