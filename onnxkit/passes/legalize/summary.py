"""What the report says of a target: what was lowered, and which nodes are left."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxkit.diagnosis.trial import Symptom
from onnxkit.passes.legalize.adviser import Adviser
from onnxkit.passes.legalize.leftovers import IllegalNode
from onnxkit.passes.legalize.search import Candidate
from onnxkit.report.section import Section, Table
from onnxkit.targets.limits import StoredTable, stored_table
from onnxkit.targets.target import Target
from onnxkit.verify.findings import Finding, Gap

_MOST_WARNINGS = 12
_MOST_EXAMPLES = 3


@dataclass(frozen=True)
class LegalitySummary:
    target: Target
    adviser: Adviser | None
    first_opset: int
    chosen: Candidate
    lowered: Counter[tuple[str, str]]
    """By op and lowering."""

    @property
    def has_lowered(self) -> bool:
        return bool(self.lowered) or self.chosen.attempt.opset != self.first_opset

    def warnings(self) -> list[str]:
        lines = [f"{line}; {nodes[0].why_left}" for line, nodes in grouped(self.chosen.left)]
        if len(lines) > _MOST_WARNINGS:
            return [
                *lines[:_MOST_WARNINGS],
                f"{len(lines) - _MOST_WARNINGS} further kinds of node are left; --report lists them",
            ]
        symptom = self.chosen.answer and self.chosen.answer.symptom
        if symptom and not lines:
            return [spell_symptom(self._judge, symptom)]
        return lines

    def findings(self) -> list[Finding]:
        return [
            Gap(f"a node is left that is not legal: {line}" if self.chosen.left else line)
            for line in self.warnings()[:1]
        ]

    def section(self, partitions_before: int | None, partitions_after: int | None) -> Section:
        """No count of partitions means that the engine refuses the model."""
        lines, data = self._opset_lines(), self._data()
        if (basis := basis_of(self.target, self.adviser)) is not None:
            if self.chosen.answer is not None and partitions_after is not None:
                basis += ", which ran it" if self.chosen.answer.runs else ", which only loaded it"
            before, after = spell_partitions(partitions_before), spell_partitions(partitions_after)
            lines.append(f"{after}, {basis}" if before == after else f"{before} before, and {after} now, {basis}")
            data["partitions"] = {"before": partitions_before, "after": partitions_after}
        return Section("target", f"Target {self._judge}", lines, self._tables(), data=data)

    def section_before_compression(self) -> Section | None:
        if not self.has_lowered:
            return None
        return Section("float_target", "Before compression", self._opset_lines(), self._tables(), data=self._data())

    @property
    def _judge(self) -> str:
        return self.target.name if self.adviser is None else self.adviser.engine.name

    def _opset_lines(self) -> list[str]:
        opset = self.chosen.attempt.opset
        return [] if opset == self.first_opset else [f"converted from opset {self.first_opset} to {opset}"]

    def _tables(self) -> list[Table]:
        rows = [[op, str(count), lowering] for (op, lowering), count in self.lowered.most_common()]
        return [Table(["lowered", "nodes", "by"], rows)] if rows else []

    def _data(self) -> dict[str, Any]:
        answer = self.chosen.answer
        return {
            "name": self.target.name,
            "engine": self.adviser and self.adviser.engine.name,
            "was_run": bool(answer and answer.runs),
            "opset": self.chosen.attempt.opset,
            "lowered": [{"op": op, "lowering": name, "nodes": count} for (op, name), count in self.lowered.items()],
            "left": [as_data(node) for node in self.chosen.left],
        }


def basis_of(target: Target, adviser: Adviser | None) -> str | None:
    """Who says how the model would run."""
    if adviser is not None:
        return f"says {adviser.engine.name}"
    tables = [stored_table(limits.engine) for limits in target.limits if isinstance(limits, StoredTable)]
    return f"by the table of {tables[0].origin}" if tables else None


def spell_partitions(count: int | None) -> str:
    if count is None:
        return "refused"
    return {0: "all on the CPU", 1: "1 partition"}.get(count, f"{count} partitions")


def spell_symptom(engine: str, symptom: Symptom) -> str:
    return f"{engine} {symptom.fault.said_of('the model')}, and no node is to blame: {symptom.words}"


def as_data(node: IllegalNode) -> dict[str, Any]:
    fault = node.limit.fault.name.lower()
    return {"node": node.name, "op": node.op, "fault": fault, "reason": str(node.limit), "obstacle": node.obstacle}


def grouped(nodes: Iterable[IllegalNode]) -> list[tuple[str, Sequence[IllegalNode]]]:
    """A line for each op and cause, with its nodes. The largest group comes first."""
    groups: defaultdict[tuple[str, str, str | None], list[IllegalNode]] = defaultdict(list)
    for node in nodes:
        groups[node.op, str(node.limit), node.obstacle].append(node)
    ordered = sorted(groups.values(), key=len, reverse=True)
    return [(f"{_listed(group)}: {group[0].limit}", group) for group in ordered]


def _listed(nodes: Sequence[IllegalNode]) -> str:
    names = ", ".join(repr(node.name) for node in nodes[:_MOST_EXAMPLES])
    more = f" and {len(nodes) - _MOST_EXAMPLES} more" if len(nodes) > _MOST_EXAMPLES else ""
    return f"{nodes[0].op} {names}{more}"
