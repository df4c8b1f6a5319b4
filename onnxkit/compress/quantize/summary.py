"""The report's section on quantisation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from onnxkit.compress.options import Trial
from onnxkit.compress.quantize.findings import Findings
from onnxkit.compress.quantize.leftovers import Leftover
from onnxkit.compress.quantize.plan import Plan
from onnxkit.compress.quantize.schemes import FLOAT
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.metrics.choice import Metrics
from onnxkit.report.section import Curve, Section, Table, finite
from onnxkit.report.table import spell_bytes

_MOST_NAMED = 12


@dataclass(frozen=True)
class Row:
    threshold: float
    layers: int
    size_bytes: int
    predicted_error: float
    measured_error: float | None
    chosen: bool


@dataclass(frozen=True)
class Summary:
    plan: Plan
    trial: Trial | None
    budget: float | None
    metrics: Metrics
    candidates: int
    """How many layers could be quantised, with the excluded ones."""
    calibration: Calibration | None
    findings: Findings
    opsets: tuple[int, int]
    """Before and after."""
    leftovers: Sequence[Leftover]
    rows: Sequence[Row] = ()
    sensitivities: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def section(self) -> Section:
        data, rows, curve = self._data(), self.rows, None
        tables = [Table(("scheme", "layers"), [(name, str(count)) for name, count in data["schemes"].items()])]
        if named := self.leftovers[:_MOST_NAMED]:
            cells = [(it.name, spell_bytes(it.size_bytes), it.reason) for it in named]
            if rest := self.leftovers[_MOST_NAMED:]:
                cells.append(
                    (f"{len(rest)} more", spell_bytes(sum(it.size_bytes for it in rest)), "see the JSON report")
                )
            tables.append(Table(("left in float", "size", "because"), cells))
        if rows:
            headers = "threshold", "layers", "size", "predicted error", "measured error", ""
            tables.append(Table(headers, [_cells(row) for row in rows]))
            points = [(row.size_bytes / 1e6, row.predicted_error) for row in rows]
            curve = Curve("size (MB)", "predicted error", points, [row.chosen for row in rows].index(True))
        return Section("quantization", "quantisation", self._lines(data), tables, curve, data)

    def _data(self) -> dict[str, Any]:
        score, calibration, (before, after) = self.trial.score if self.trial else None, self.calibration, self.opsets
        schemes = Counter(str(scheme) for scheme in self.plan.layers.values() if scheme != FLOAT)
        return {
            "max_error": self.budget,
            "metric": self.metrics.label,
            "error": finite(score.error) if score else None,
            "held_out_error": finite(score.held_out) if score else None,
            "calibration_feeds": len(calibration.feeds) if calibration else 0,
            "held_out_feeds": calibration.held_out if calibration else 0,
            "generated_feeds": calibration.is_generated if calibration else False,
            "compensated": self.findings.can_be_fitted,
            "quantizable_layers": self.candidates,
            "quantized_layers": schemes.total(),
            "equalized_inputs": self.findings.equalized.folded,
            "schemes": dict(schemes.most_common()),
            "float_weights": [asdict(it) for it in self.leftovers],
            "raised_opset": after if after > before else None,
            "thresholds": [{**asdict(row), "threshold": finite(row.threshold)} for row in self.rows],
            "sensitivity": {
                name: {scheme: finite(error) for scheme, error in errors.items()}
                for name, errors in self.sensitivities.items()
            },
            "plan": self.plan.to_dict(),
        }

    def _lines(self, data: dict[str, Any]) -> list[str]:
        lines = [f"{self.candidates} layers could be quantised, and {data['quantized_layers']} were"]
        score = self.trial.score if self.trial else None
        if score is not None:
            budget = "" if self.budget is None else f", for a budget of {self.budget:g}"
            lines.append(f"the error is {score.error:.3g}{budget}")
        lines.append("it was not calibrated" if self.calibration is None else self.calibration.describe(score))
        if data["raised_opset"]:
            lines.append(f"the opset was raised from {self.opsets[0]} to {self.opsets[1]} for these schemes")
        return lines


def _cells(row: Row) -> list[str]:
    measured = "" if row.measured_error is None else f"{row.measured_error:.4f}"
    figures = f"{row.threshold:.3g}", str(row.layers), spell_bytes(row.size_bytes), f"{row.predicted_error:.4f}"
    return [*figures, measured, "chosen" * row.chosen]
