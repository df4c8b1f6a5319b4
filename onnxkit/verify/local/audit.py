"""Follows the edits, and checks those that the feeds did not show, or all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnxkit.graph import edges, marks, walk
from onnxkit.rewrite import Edit, Listener
from onnxkit.rewrite.record import EditSketch, NodeSketch
from onnxkit.verify.coverage import Coverage, Unchecked
from onnxkit.verify.local.check import Finding, LocalCheck
from onnxkit.verify.reference import Reference

_MARK = f"{marks.INHERITED}unshown"
_WHOLLY, _AT_THE_OUTPUTS = "wholly", "at the outputs"


def mark_unshown(model: ir.Model, reference: Reference, agreeing: Collection[str]) -> set[str]:
    """The model is a copy of the reference's original, whose inner tensors of these names were shown too."""
    gap = reference.unshown(model)
    inner_gap = reference.unshown(model, agreeing) if agreeing else gap
    for node in gap:
        node.metadata_props[_MARK] = _WHOLLY if node in inner_gap else _AT_THE_OUTPUTS
    return {node.metadata_props[_MARK] for node in gap}


class Audit(Listener):
    def __init__(self, check: LocalCheck, checks_all: bool, gaps: Iterable[str] = ()) -> None:
        """`gaps` is what `mark_unshown` has found."""
        self.check, self._checks_all, self._anywhere = check, checks_all, set(gaps)
        self.wrong: tuple[EditSketch, str] | None = None
        """The first wrong edit, and why it is. No later one is checked."""
        self._counts: Counter[str] = Counter()
        self._unchecked: Counter[tuple[str, str, bool]] = Counter()
        self._last: Edit | None = None

    def proposed(self, edit: Edit) -> None:
        self._last, gaps = edit, self._gaps_at(edit) if edit.swaps else self._anywhere
        finding = self.check(edit) if (gaps or self._checks_all) and self.wrong is None else None
        if finding is not None and finding.status == "wrong":
            sides = (tuple(map(NodeSketch.of, side)) for side in (edit.removed, edit.added))
            self.wrong = EditSketch(edit.rule, *sides), finding.reason
        self._count(edit, gaps, finding)

    def committed(self, edit: Edit) -> None:
        if edit is self._last:
            return
        if edit.removes_dead_nodes:  # which nothing reads, whatever the inputs are
            self._count(edit, self._anywhere, Finding("right") if self._anywhere or self._checks_all else None)
        else:
            gaps = _marks_of(edit.removed) if edit.removed else self._anywhere
            finding = Finding("unknown", "it changes the model directly")
            self._count(edit, gaps, finding if gaps or self._checks_all else None)

    def missed(self, rule: str, count: int) -> None:
        """Edits of the first run that the replay lacks, as when a rule keeps a state."""
        if count:
            self._count(
                Edit(rule, count=count), self._anywhere, Finding("unknown", "it is not made again on a second run")
            )

    def coverage(self) -> Coverage:
        unchecked = [Unchecked(*key, count) for key, count in self._unchecked.most_common()]
        return Coverage(self._counts["edits"], self._counts["end to end"], self._counts["right"], unchecked)

    def _gaps_at(self, edit: Edit) -> set[str]:
        """An input or a constant has no node, so it goes by its readers."""
        nodes = [node for old in edit.swaps if (node := old.producer()) is not None]
        nodes += (node for old in edit.swaps if old.producer() is None for node in edges.readers(old))
        return _marks_of(nodes)

    def _count(self, edit: Edit, gaps: set[str], finding: Finding | None) -> None:
        self._counts["edits"] += edit.count
        self._counts["end to end"] += edit.count * (_WHOLLY not in gaps)
        if finding is not None:
            self._counts[finding.status] += edit.count
            if finding.status == "unknown":
                self._unchecked[edit.rule, finding.reason, _WHOLLY not in gaps] += edit.count


def _marks_of(nodes: Iterable[ir.Node]) -> set[str]:
    inside = (inner for node in nodes for inner in walk.with_bodies(node))
    return {mark for node in inside if (mark := node.metadata_props.get(_MARK))}
