"""Facts about the whole model, which are computed when a rule first asks and then kept up to date."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import onnx_ir as ir


class Analysis(Protocol):
    def committed(self, nodes: Sequence[ir.Node], swaps: Mapping[ir.Value, ir.Value]) -> None:
        """An edit has added these nodes, and replaced each old value by its new one."""


A = TypeVar("A", bound=Analysis)


class Analyses:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._computed: dict[object, Any] = {}

    def get(self, kind: Callable[[ir.Model], A]) -> A:
        if kind not in self._computed:
            self._computed[kind] = kind(self._model)
        found: A = self._computed[kind]
        return found

    def committed(self, nodes: Sequence[ir.Node], swaps: Mapping[ir.Value, ir.Value]) -> None:
        for analysis in self._computed.values():
            analysis.committed(nodes, swaps)
