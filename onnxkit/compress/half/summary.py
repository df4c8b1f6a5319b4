"""What a conversion did, and the report's section on it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from onnxkit.compress.half.plan import HalfPlan
from onnxkit.graph import walk
from onnxkit.report.section import Curve, Section, Table

SEARCH_REASON = "--max-error"
_MOST_EXAMPLES = 2
_RANGES = {
    "user": "ranges were measured on your feeds",
    "generated": "ranges were measured on generated feeds; real data, given with --feed, is safer",
    "none": "no ranges were measured",
}


@dataclass
class Conversion:
    """What a conversion did."""

    dtype: str
    converted: int = 0
    """How many nodes became half."""
    kept: dict[str, list[str]] = field(default_factory=dict)
    """The nodes, inputs and outputs that stayed float32, by the reason."""
    ranges: str = "none"
    """Where the ranges came from: `user` feeds, `generated` ones, or `none`."""
    error: float | None = None
    """The error that the search for `max_error` reached."""
    error_name: str = "relative L2 error"
    """What the metric that measured it calls it."""
    trials: list[tuple[int, float]] = field(default_factory=list)
    """The least error that the search saw for each number of further nodes."""
    warnings: list[str] = field(default_factory=list)
    changed: bool = False

    def record(self, plan: HalfPlan, asked_for: Collection[object]) -> None:
        units = plan.units
        ports = {unit: f"input {value.name!r}" for value, unit in units.inputs.items()}
        ports.update({unit: f"output {value.name!r}" for value, unit in units.outputs.items()})
        kept: dict[str, dict[str, None]] = {}
        for unit in units:
            if reason := plan.kept.get(unit):
                kept.setdefault(reason, {})[ports[unit] if unit.node is None else walk.describe(unit.node)] = None
            if unit in ports and unit in plan.kept and unit not in asked_for:
                self.warnings.append(f"{ports[unit]} stays float32: {reason}")
        self.kept = {reason: list(names) for reason, names in kept.items()}
        self.converted = len({unit.node for unit in units if unit.node is not None and plan.is_half(unit)})
        self.changed = any(plan.is_half(unit) for unit in units)

    def record_trials(self, trials: Iterable[tuple[int, float]]) -> None:
        """Keep those trials, each a count of further nodes and an error, that beat all with fewer nodes."""
        least = math.inf
        for count, error in sorted(trials):
            if error < least:
                self.trials.append((count, error))
                least = error

    def section(self) -> Section:
        lines = [f"{self.converted} nodes became {self.dtype}", _RANGES[self.ranges]]
        if not self.changed:
            lines = [f"nothing more can become {self.dtype}"]
        curve = None
        if self.error is not None:
            further = len(self.kept.get(SEARCH_REASON, ()))
            lines.append(f"--max-error kept {further} more in float32, for a {self.error_name} of {self.error:.2g}")
            counts = [count for count, _ in self.trials]
            marked = counts.index(further) if further in counts else None
            curve = Curve("further nodes in float32", self.error_name, self.trials, marked)
        rows = [(reason, str(len(names)), _examples(names)) for reason, names in self.kept.items()]
        data = {"dtype": self.dtype, "converted_nodes": self.converted, "kept": self.kept, "ranges": self.ranges}
        tables = [Table(("kept in float32", "count", "such as"), rows)] if rows else []
        return Section("precision", "half precision", lines, tables, curve, {**data, "search_error": self.error})


def _examples(names: list[str]) -> str:
    return ", ".join(names[:_MOST_EXAMPLES]) + (", ..." if len(names) > _MOST_EXAMPLES else "")
