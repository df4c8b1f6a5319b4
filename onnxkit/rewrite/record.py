"""What the driver reports about its work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts


@dataclass(frozen=True)
class NodeSketch:
    """A node as text, which outlives it."""

    op: str
    description: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: frozenset[str]
    """Those of the inputs that are constants."""

    @classmethod
    def of(cls, node: ir.Node, inputs: Sequence[ir.Value | None], outputs: Sequence[str]) -> NodeSketch:
        given = [value for value in inputs if value is not None]
        label = walk.describe(node) if node.name or not outputs else f"{walk.op_name(node)} -> {outputs[0]!r}"
        fixed = frozenset(value.name or "" for value in given if value.const_value is not None)
        return cls(walk.op_name(node), label, tuple(value.name or "" for value in given), tuple(outputs), fixed)


@dataclass(frozen=True)
class Edit:
    """One application of a rule. Both lists are in the graph's order, and empty for a whole-model pass."""

    rule: str
    removed: tuple[NodeSketch, ...] = ()
    added: tuple[NodeSketch, ...] = ()


@dataclass(frozen=True)
class Refusal:
    """Why a rule left a node alone."""

    rule: str
    node: str
    reason: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.rule} at {self.node}: {self.reason}"


@dataclass
class Record:
    counts: Counter[str] = field(default_factory=Counter)
    edits: int = 0
    """How many steps a replay can stop after. A whole-model pass is one step."""
    examples: dict[str, Edit] = field(default_factory=dict)
    """The first edit of each rule."""
    last_edit: Edit | None = None
    """The edit at which a replay was told to stop."""
    refusals: list[Refusal] = field(default_factory=list)
    """About the nodes that are left."""
    facts: Facts | None = None
    """About the main graph, as it is at the fixed point."""
