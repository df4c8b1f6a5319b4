"""The report's section on pruning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from onnxkit.analysis.units.structure import PrunableGroup
from onnxkit.compress.prune.plan import PruningPlan
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.scoring import Score
from onnxkit.report.section import Curve, Section, Table, finite


@dataclass(frozen=True)
class FlopsPoint:
    flops: float
    predicted_error: float
    measured_error: float | None
    chosen: bool


@dataclass(frozen=True)
class PruningSummary:
    plan: PruningPlan
    groups: Sequence[PrunableGroup]
    left_alone: Mapping[str, str]
    """By layer, why nothing can go from it."""
    calibration: Calibration
    metrics: Metrics
    budget: float | None
    flops: float
    """The share of the FLOPs that is left."""
    score: Score | None
    curve: Sequence[FlopsPoint]
    latency_ms: tuple[float, float] | None = None
    """The time of one feed, before and after."""

    def section(self) -> Section:
        tables, drawing = [], None
        if self.groups:
            rows = [(group.name, group.kind, str(self._kept(group)), str(group.size)) for group in self.groups]
            tables.append(Table(("layer", "units", "kept", "of"), rows))
        if self.curve:
            tables.append(Table(("FLOPs", "predicted error", "measured error", ""), list(map(_cells, self.curve))))
            points = [(point.flops, point.predicted_error) for point in self.curve]
            marked = next((index for index, point in enumerate(self.curve) if point.chosen), None)
            drawing = Curve("share of the FLOPs", "predicted error", points, marked)
        return Section("pruning", "pruning", self._lines(), tables, drawing, self._data())

    def _kept(self, group: PrunableGroup) -> int:
        return group.size - len(self.plan.removed.get(group.name, ()))

    def _data(self) -> dict[str, Any]:
        score = self.score
        return {
            "max_error": self.budget,
            "metric": self.metrics.label,
            "error": finite(score.error) if score else 0.0,
            "held_out_error": finite(score.held_out) if score else None,
            "calibration_feeds": len(self.calibration.feeds),
            "held_out_feeds": self.calibration.held_out,
            "flops": self.flops,
            "latency_ms": self.latency_ms and dict(zip(("before", "after"), self.latency_ms, strict=True)),
            "layers": [
                {"name": group.name, "kind": group.kind, "units": group.size, "kept": self._kept(group)}
                for group in self.groups
            ],
            "left_alone": dict(self.left_alone),
            "curve": [asdict(point) for point in self.curve],
            "plan": self.plan.to_dict(),
        }

    def _lines(self) -> list[str]:
        if self.score is None:
            return ["nothing was removed"]
        budget = "" if self.budget is None else f", for a budget of {self.budget:g}"
        lines = [
            f"{self.flops:.3g} of the FLOPs are left",
            f"the error is {self.score.error:.3g}{budget}",
            self.calibration.describe(self.score),
        ]
        if self.latency_ms is not None:
            before, after = self.latency_ms
            speed = f"{before / after:.2f} times the speed"
            lines.append(f"one feed takes {after:.3g} ms in place of {before:.3g}: {speed}")
        return lines


def _cells(point: FlopsPoint) -> list[str]:
    measured = "" if point.measured_error is None else f"{point.measured_error:.4f}"
    return [f"{point.flops:.3f}", f"{point.predicted_error:.4f}", measured, "chosen" if point.chosen else ""]
