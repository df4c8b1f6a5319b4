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
        nodes = sorted(session.node_times(), key=lambda node: -node.ms)
        ops = defaultdict[str, float](float)
        for node in nodes:
            ops[node.op] += node.ms
        return cls(
            model, session.provider, batch_size, dict(sorted(ops.items(), key=lambda entry: -entry[1])), nodes, context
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
        {op for profile in profiles for op in profile.ops},
        key=lambda op: (-max(profile.ops.get(op, 0) for profile in profiles), op),
    )
    rows: list[Sequence[str]] = [
        *([op, *(_share(profile.ops.get(op), profile) for profile in profiles)] for op in ops),
        table.RULE,
        ["all nodes", *(f"{profile.total:.3f}" for profile in profiles)],
        ["outside products", *(_share(profile.outside_products, profile) for profile in profiles)],
    ]
    parts = [table.grid(["ms by op", *(f"({number})" for number in range(1, len(profiles) + 1))], rows)]
    for number, profile in enumerate(profiles, 1):
        slowest = [
            [node.node[-_LONGEST_NAME:], node.op, _share(node.ms, profile)] for node in profile.nodes[:_SLOWEST_SHOWN]
        ]
        parts.append(f"({number}) {printable(str(profile))}\n{table.grid(['node', 'op', 'ms'], slowest, 2)}")
    return "\n\n".join(parts)


def _share(ms: float | None, profile: Profile) -> str:
    return "" if ms is None else f"{ms:.3f} {ms / (profile.total or 1):4.0%}"
