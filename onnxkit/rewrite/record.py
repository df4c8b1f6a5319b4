"""What is kept of a rewriter's work once its nodes are gone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.errors import OnnxkitError
from onnxkit.graph import walk
from onnxkit.rewrite.listener import Edit, Listener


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
    def of(cls, node: ir.Node) -> NodeSketch:
        given = [value for value in node.inputs if value is not None]
        inputs, outputs = (tuple(value.name or "" for value in values) for values in (given, node.outputs))
        fixed = frozenset(value.name or "" for value in given if value.const_value is not None)
        return cls(walk.op_name(node), walk.describe(node), inputs, outputs, fixed)


@dataclass(frozen=True)
class EditSketch:
    """An edit as text. Both lists are in the graph's order, and empty where a pass changed the model directly."""

    rule: str
    removed: tuple[NodeSketch, ...] = ()
    added: tuple[NodeSketch, ...] = ()

    def __str__(self) -> str:
        nodes = [node.description for node in self.removed or self.added]
        place = f" at {', '.join(nodes[-4:])}" if nodes else ""
        return f"rule {self.rule}{place}" + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "")


@dataclass(frozen=True)
class Refusal:
    """Why a rule left a node alone."""

    rule: str
    node: str
    reason: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.rule} at {self.node}: {self.reason}"


class Tally(Listener):
    """Counts the edits, and keeps the first of each rule."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.edits = 0
        """How many steps a replay can stop after."""
        self.examples: dict[str, EditSketch] = {}
        self._removed: tuple[NodeSketch, ...] = ()

    def proposed(self, edit: Edit) -> None:
        self._removed = tuple(map(NodeSketch.of, edit.removed)) if self._is_wanted(edit) else ()

    def committed(self, edit: Edit) -> None:
        if self._is_wanted(edit):
            self.examples[edit.rule] = EditSketch(edit.rule, self._removed, tuple(map(NodeSketch.of, edit.added)))
        self.counts[edit.rule] += edit.count
        self.edits, self._removed = self.edits + 1, ()

    def _is_wanted(self, edit: Edit) -> bool:
        return edit.rule not in self.examples


class EditCounter(Listener):
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def committed(self, edit: Edit) -> None:
        self.counts[edit.rule] += edit.count


class StoppedError(OnnxkitError):
    def __init__(self, last: EditSketch) -> None:
        self.last = last


class StopAfter(Tally):
    """Raises StoppedError once that many edits are made, so that a wrong one can be found by bisection."""

    def __init__(self, edits: int) -> None:
        super().__init__()
        self._limit = edits

    def committed(self, edit: Edit) -> None:
        super().committed(edit)
        if self.edits == self._limit:
            raise StoppedError(self.examples[edit.rule])

    def _is_wanted(self, edit: Edit) -> bool:
        return self.edits + 1 == self._limit
