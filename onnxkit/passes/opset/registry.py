"""Which adapters lie between two opsets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.passes.opset.adapter import NodeAdapter, require

Adapter: TypeAlias = Callable[[NodeAdapter], ir.Value | list[ir.Value] | None]
"""Edits the call, or returns the values that replace its outputs."""

_ADAPTERS: list[tuple[int, frozenset[str], str, Adapter]] = []


def at(version: int, ops: str | Iterable[str], way: str = "up down") -> Callable[[Adapter], Adapter]:
    """Run the adapter when one of `ops` crosses between `version - 1` and `version`."""

    def register(adapter: Adapter) -> Adapter:
        _ADAPTERS.append((version, frozenset(ops.split() if isinstance(ops, str) else ops), way, adapter))
        return adapter

    return register


@cache
def between(op: str, source: int, opset: int) -> list[Adapter]:
    low, high = sorted((source, opset))
    direction = "up" if opset > source else "down"
    crossed = [row for row in _ADAPTERS if low < row[0] <= high and op in row[1] and direction in row[2]]
    return [adapter for *_, adapter in sorted(crossed, key=lambda row: row[0], reverse=opset < source)]


def only(name: str, *allowed: object) -> Adapter:
    """Refuses every other value of an argument."""
    return lambda call: require(call.constant(name) in allowed, f"{name} {call.known(name)!r} does not exist there")
