"""The report's section on pruning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from onnxkit.analysis.units.structure import Pool
from onnxkit.compress.prune.plan import Plan
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.scoring import Score
from onnxkit.report.section import Curve, Section, Table, finite


@dataclass(frozen=True)
class Point:
    flops: float
    predicted_error: float
    measured_error: float | None
    chosen: bool


@dataclass(frozen=True)
class Summary:
    plan: Plan
    pools: Sequence[Pool]
    left_alone: Mapping[str, str]
    """By layer, the reason."""
    calibration: Calibration
    metrics: Metrics
    budget: float | None
    flops: float = 1.0
    score: Score | None = None
    latency_ms: tuple[float, float] | None = None
    """Before and after."""
    points: Sequence[Point] = ()

    def section(self) -> Section:
        data, points, curve = self._data(), self.points, None
        rows = [(it["name"], it["kind"], str(it["kept"]), str(it["units"])) for it in data["layers"]]
        tables = [Table(("layer", "units", "kept", "of"), rows)] * bool(rows)
        if points:
            tables.append(Table(("FLOPs", "predicted error", "measured error", ""), [*map(_cells, points)]))
            marked = next((at for at, it in enumerate(points) if it.chosen), None)
            curve = Curve(
                "share of the FLOPs", "predicted error", [(it.flops, it.predicted_error) for it in points], marked
            )
        return Section("pruning", "pruning", self._lines(), tables, curve, data)

    def _data(self) -> dict[str, Any]:
        score, removed = self.score, self.plan.removed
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
                {"name": it.name, "kind": it.kind, "units": size, "kept": size - len(removed.get(it.name, ()))}
                for it in self.pools
                if (size := len(it.units))
            ],
            "left_alone": dict(self.left_alone),
            "curve": [*map(asdict, self.points)],
            "plan": self.plan.to_dict(),
        }

    def _lines(self) -> list[str]:
        if self.score is None:
            return ["nothing was removed"]
        budget = "" if self.budget is None else f", for a budget of {self.budget:g}"
        lines = [f"{self.flops:.3g} of the FLOPs are left", f"the error is {self.score.error:.3g}{budget}"]
        lines.append(self.calibration.describe(self.score))
        if self.latency_ms is not None:
            before, after = self.latency_ms
            lines.append(
                f"one feed takes {after:.3g} ms in place of {before:.3g}: {before / after:.2f} times the speed"
            )
        return lines


def _cells(point: Point) -> list[str]:
    measured = "" if point.measured_error is None else f"{point.measured_error:.4f}"
    return [f"{point.flops:.3f}", f"{point.predicted_error:.4f}", measured, "chosen" * point.chosen]
