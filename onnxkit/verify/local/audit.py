"""Follows the rewrites, and checks alone those that the feeds did not cover or that must always be checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnxkit.graph import edges, marks, walk
from onnxkit.rewrite import Edit, Listener
from onnxkit.rewrite.record import EditSketch, NodeSketch
from onnxkit.verify.coverage import Coverage, Unchecked
from onnxkit.verify.local.check import LocalCheck, LocalResult
from onnxkit.verify.reference import Reference, VerificationOptions

_MARK = f"{marks.INHERITED}uncovered"
_WHOLLY, _AT_THE_OUTPUTS = "wholly", "at the outputs"


def mark_uncovered(model: ir.Model, reference: Reference, agreeing: Collection[str]) -> set[str]:
    """Mark the nodes that the feeds did not cover, in a copy of the original, and return the kinds of mark used.

    `agreeing` names the inner tensors that were compared too.
    """
    at_the_outputs = reference.uncovered(model)
    wholly = reference.uncovered(model, agreeing) if agreeing else at_the_outputs
    for node in at_the_outputs:
        node.metadata_props[_MARK] = _WHOLLY if node in wholly else _AT_THE_OUTPUTS
    return {node.metadata_props[_MARK] for node in at_the_outputs}


def blame(rewrite: EditSketch) -> str:
    """The sentence that names a wrong rewrite."""
    if " " in rewrite.rule:  # a conversion, which is no rule
        return f"The first wrong edit is by {str(rewrite).removeprefix('rule ')}."
    return f"The first wrong edit is by {rewrite}; --skip {rewrite.rule} avoids it."


class Audit(Listener):
    def __init__(self, check: LocalCheck, conditions: VerificationOptions, gaps: Iterable[str] = ()) -> None:
        """`gaps` is what `mark_uncovered` has returned."""
        self.check = check
        self.wrong: tuple[EditSketch, str] | None = None
        """The first wrong rewrite, and why it is. No later one is checked."""
        self._conditions = conditions
        self._gaps_anywhere = set(gaps)
        self._counts: Counter[str] = Counter()
        self._unchecked: Counter[tuple[str, str, bool]] = Counter()
        self._last: Edit | None = None

    def proposed(self, edit: Edit) -> None:
        self._last = edit
        gaps = self._gaps_at(edit) if edit.swaps else self._gaps_anywhere
        result = self.check(edit) if self._needs_check(edit, gaps) and self.wrong is None else None
        if result is not None and result.outcome == "wrong":
            removed, added = (tuple(map(NodeSketch.of, nodes)) for nodes in (edit.removed, edit.added))
            self.wrong = EditSketch(edit.rule, removed, added), result.reason
        self._count(edit, gaps, result)

    def committed(self, edit: Edit) -> None:
        """A rewrite that was never proposed has changed the model directly."""
        if edit is self._last:
            return
        if edit.removes_dead_nodes:  # which nothing reads, whatever the inputs are
            gaps, result = self._gaps_anywhere, LocalResult("right")
        else:
            gaps = _marks_of(edit.removed) if edit.removed else self._gaps_anywhere
            result = LocalResult("unknown", "it changes the model directly")
        self._count(edit, gaps, result if self._needs_check(edit, gaps) else None)

    def missed(self, rule: str, count: int) -> None:
        """Count rewrites of the first run that the replay lacks, as when a rule keeps a state."""
        result = LocalResult("unknown", "it is not made again on a second run")
        self._count(Edit(rule, count=count), self._gaps_anywhere, result)

    def coverage(self) -> Coverage:
        unchecked = [Unchecked(*key, count) for key, count in self._unchecked.most_common()]
        return Coverage(self._counts["edits"], self._counts["end to end"], self._counts["right"], unchecked)

    def _needs_check(self, edit: Edit, gaps: set[str]) -> bool:
        return bool(gaps) or self._conditions.checks_locally(edit.rule)

    def _gaps_at(self, edit: Edit) -> set[str]:
        """An input or a constant has no node, so it goes by its readers."""
        nodes: list[ir.Node] = []
        for old in edit.swaps:
            producer = old.producer()
            nodes += edges.readers(old) if producer is None else [producer]
        return _marks_of(nodes)

    def _count(self, edit: Edit, gaps: set[str], result: LocalResult | None) -> None:
        is_covered = _WHOLLY not in gaps
        self._counts["edits"] += edit.count
        if is_covered:
            self._counts["end to end"] += edit.count
        if result is None:
            return
        self._counts[result.outcome] += edit.count
        if result.outcome == "unknown":
            self._unchecked[edit.rule, result.reason, is_covered] += edit.count


def _marks_of(nodes: Iterable[ir.Node]) -> set[str]:
    inside = (inner for node in nodes for inner in walk.with_bodies(node))
    return {node.metadata_props[_MARK] for node in inside if _MARK in node.metadata_props}
