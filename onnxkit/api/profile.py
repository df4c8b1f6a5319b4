"""Where the time of a run goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onnxkit.engines.session import NodeTime, ProfiledSession, Session
from onnxkit.errors import OptionError
from onnxkit.report import table
from onnxkit.terminal import printable

_SLOWEST_SHOWN = 10
_LONGEST_NAME = 60
_PRODUCTS = ("MatMul", "Gemm", "Conv", "FullyConnected", "Deconvolution", "Einsum", "LSTM", "GRU", "Attention")
"""The runtimes' fused and quantised forms have these in their names. Attention is mostly two products."""


@dataclass(frozen=True)
class Profile:
    model: str
    provider: str
    batch_size: int | None
    ops: dict[str, float]
    """Milliseconds a run, the slowest first."""
    nodes: list[NodeTime]
    context: int | None = None
    """For a step of generation."""

    @classmethod
    def of(cls, model: str, session: Session, batch_size: int | None, context: int | None = None) -> Profile:
        if not isinstance(session, ProfiledSession):
            raise OptionError(f"{session.provider} has no profiler")
        nodes, ops = sorted(session.node_times(), key=lambda it: -it.ms), defaultdict[str, float](float)
        for node in nodes:
            ops[node.op] += node.ms
        return cls(
            model, session.provider, batch_size, dict(sorted(ops.items(), key=lambda it: -it[1])), nodes, context
        )

    @property
    def total(self) -> float:
        return sum(self.ops.values())

    @property
    def outside_products(self) -> float:
        return sum(ms for op, ms in self.ops.items() if not any(name in op for name in _PRODUCTS))

    def __str__(self) -> str:
        sizes = [f"{name} {size}" for name, size in (("batch", self.batch_size), ("context", self.context)) if size]
        return ", ".join([self.model, self.provider.removesuffix("ExecutionProvider"), *sizes])


def render(profiles: Sequence[Profile]) -> str:
    """The ops side by side, and then the slowest nodes of each."""
    ops = sorted(
        {op for it in profiles for op in it.ops}, key=lambda op: (-max(it.ops.get(op, 0) for it in profiles), op)
    )
    rows: list[Sequence[str]] = [
        *([op, *(_share(it.ops.get(op), it) for it in profiles)] for op in ops),
        table.RULE,
        ["all nodes", *(f"{it.total:.3f}" for it in profiles)],
        ["outside products", *(_share(it.outside_products, it) for it in profiles)],
    ]
    parts = [table.grid(["ms by op", *(f"({number})" for number in range(1, len(profiles) + 1))], rows)]
    for number, it in enumerate(profiles, 1):
        slowest = [[node.node[-_LONGEST_NAME:], node.op, _share(node.ms, it)] for node in it.nodes[:_SLOWEST_SHOWN]]
        parts.append(f"({number}) {printable(str(it))}\n{table.grid(['node', 'op', 'ms'], slowest, 2)}")
    return "\n\n".join(parts)


def _share(ms: float | None, profile: Profile) -> str:
    return "" if ms is None else f"{ms:.3f} {ms / (profile.total or 1):4.0%}"
