"""What a verification has shown, and what it has not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Unchecked:
    """Edits that could not be checked where they were made."""

    rule: str
    reason: str
    end_to_end: bool
    """Whether the feeds showed them all the same."""
    count: int


@dataclass(frozen=True)
class Coverage:
    edits: int = 0
    end_to_end: int = 0
    """How many of the edits the feeds ran through, to a tensor that responds to them."""
    locally: int = 0
    """How many were checked alone. An edit may count in both ways."""
    unchecked: list[Unchecked] = field(default_factory=list)
    branches_not_run: list[str] = field(default_factory=list)
    silent_outputs: list[str] = field(default_factory=list)
    """Those that were empty on every feed, or did not respond to the inputs."""

    @property
    def unshown(self) -> list[Unchecked]:
        return [it for it in self.unchecked if not it.end_to_end]

    @classmethod
    def total(cls, parts: Iterable[Coverage]) -> Coverage:
        """Of exact stretches that follow each other."""
        first, *_ = listed = [*parts] or [cls()]
        return cls(
            sum(it.edits for it in listed),
            sum(it.end_to_end for it in listed),
            sum(it.locally for it in listed),
            [unchecked for it in listed for unchecked in it.unchecked],
            first.branches_not_run,
            first.silent_outputs,
        )

    def gap(self) -> str:
        """What the feeds failed to show, as a clause; empty if nothing."""
        parts = (
            _some([repr(name) for name in self.silent_outputs], "output {} was empty or did not respond to the feeds"),
            _some(self.branches_not_run, "{} never ran"),
        )
        return ", and ".join(filter(None, parts))

    def __str__(self) -> str:
        """The line in the normal output."""
        unshown, branches = sum(it.count for it in self.unshown), len(self.branches_not_run)
        edits = f"of {_counted(self.edits, 'edit')}, {self.end_to_end} ran end to end"
        edits += f", {self.locally} checked locally" * bool(self.locally) + f", {unshown} not checked" * bool(unshown)
        parts = [edits] * bool(self.edits) + [f"{_counted(branches, 'branch', 'es')} never ran"] * bool(branches)
        parts += [f"{_counted(len(self.silent_outputs), 'output')} proved nothing"] * bool(self.silent_outputs)
        return "; ".join(parts)


def _some(names: list[str], clause: str) -> str:
    return clause.format(names[0] + f" (and {len(names) - 1} more)" * (len(names) > 1)) if names else ""


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"
