"""What a verification has shown, and what it has not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Unchecked:
    """Rewrites that could not be checked where they were made."""

    rule: str
    reason: str
    end_to_end: bool
    """Whether the feeds covered them all the same."""
    count: int


@dataclass(frozen=True)
class Coverage:
    edits: int = 0
    end_to_end: int = 0
    """How many of the edits the feeds ran through, to a tensor that responds to them."""
    locally: int = 0
    """How many of the edits were checked alone. An edit may count in both ways."""
    unchecked: list[Unchecked] = field(default_factory=list)
    branches_not_run: list[str] = field(default_factory=list)
    silent_outputs: list[str] = field(default_factory=list)
    """The outputs that were empty on every feed, or did not respond to the inputs."""

    @property
    def uncovered(self) -> list[Unchecked]:
        """The rewrites that were checked in neither way."""
        return [rewrites for rewrites in self.unchecked if not rewrites.end_to_end]

    @classmethod
    def total(cls, parts: Iterable[Coverage]) -> Coverage:
        """The sum of the counts of edits."""
        parts = list(parts)
        return cls(
            sum(part.edits for part in parts),
            sum(part.end_to_end for part in parts),
            sum(part.locally for part in parts),
            [rewrites for part in parts for rewrites in part.unchecked],
        )

    def gap(self) -> str:
        """What the feeds failed to reach, as a clause; empty if nothing."""
        clauses = []
        if self.silent_outputs:
            names = _first_and_count([repr(name) for name in self.silent_outputs])
            clauses.append(f"output {names} was empty or did not respond to the feeds")
        if self.branches_not_run:
            clauses.append(f"{_first_and_count(self.branches_not_run)} never ran")
        return ", and ".join(clauses)

    def __str__(self) -> str:
        """The line in the normal output."""
        clauses = []
        if self.edits:
            clauses.append(self._edits_clause())
        if self.branches_not_run:
            clauses.append(f"{_counted(len(self.branches_not_run), 'branch', 'branches')} never ran")
        if self.silent_outputs:
            clauses.append(f"{_counted(len(self.silent_outputs), 'output', 'outputs')} proved nothing")
        return "; ".join(clauses)

    def _edits_clause(self) -> str:
        clause = f"of {_counted(self.edits, 'edit', 'edits')}, {self.end_to_end} ran end to end"
        if self.locally:
            clause += f", {self.locally} checked locally"
        if uncovered := sum(rewrites.count for rewrites in self.uncovered):
            clause += f", {uncovered} not checked"
        return clause


def _first_and_count(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count} {singular if count == 1 else plural}"
