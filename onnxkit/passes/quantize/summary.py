"""The report's section on quantisation."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from onnxkit.passes.quantize.calibration import Calibration
from onnxkit.passes.quantize.equalization import Equalized
from onnxkit.passes.quantize.plan import plan_of
from onnxkit.passes.quantize.schemes import FLOAT, Assignment
from onnxkit.passes.quantize.sensitivity import Sensitivities
from onnxkit.report.section import Curve, Section, Table
from onnxkit.report.table import spell_bytes


@dataclass(frozen=True)
class Trial:
    """An assignment that was written and run."""

    assignment: Assignment
    size: int
    opset: int
    errors: list[float]
    """For each checked feed."""

    @property
    def error(self) -> float:
        return max(self.errors)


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
    trial: Trial
    budget: float | None
    candidates: int
    """How many layers could be quantised, with the excluded ones."""
    calibration: Calibration
    equalized: Equalized
    opset_before: int
    rows: list[Row]
    sensitivities: Sensitivities

    def section(self) -> Section:
        data, rows = self._data(), self.rows
        tables = [Table(("scheme", "layers"), [(name, str(count)) for name, count in data["schemes"].items()])]
        if not rows:
            return Section("quantization", "quantisation", self._lines(data), tables, None, data)
        headers = "threshold", "layers", "size", "predicted error", "measured error", ""
        tables.append(Table(headers, [_cells(row) for row in rows]))
        points = [(row.size_bytes / 1e6, row.predicted_error) for row in rows]
        curve = Curve("size (MB)", "predicted error", points, [row.chosen for row in rows].index(True))
        return Section("quantization", "quantisation", self._lines(data), tables, curve, data)

    def _data(self) -> dict[str, Any]:
        trial, calibration, opset = self.trial, self.calibration, self.trial.opset
        held_out = calibration.held_out_of(trial.errors)
        return {
            "max_error": self.budget,
            "error": finite(trial.error),
            "held_out_error": finite(max(held_out, default=math.inf)),
            "calibration_feeds": len(calibration.feeds),
            "held_out_feeds": len(calibration.held_out),
            "generated_feeds": calibration.is_generated,
            "quantizable_layers": self.candidates,
            "quantized_layers": count_quantized(trial.assignment),
            "equalized_inputs": self.equalized.folded,
            "schemes": dict(
                Counter(str(scheme) for scheme in trial.assignment.values() if scheme != FLOAT).most_common()
            ),
            "raised_opset": opset if opset > self.opset_before else None,
            "thresholds": [asdict(row) for row in self.rows],
            "sensitivity": {
                layer.name: {str(scheme): finite(error) for scheme, error in errors.items()}
                for layer, errors in self.sensitivities.items()
            },
            "plan": plan_of(trial.assignment),
        }

    def _lines(self, data: dict[str, Any]) -> list[str]:
        count, held_out = data["calibration_feeds"], data["held_out_error"]
        lines = [
            f"{self.candidates} layers could be quantised, and {data['quantized_layers']} were",
            f"the error is {self.trial.error:.3g}"
            + ("" if self.budget is None else f", for a budget of {self.budget:g}"),
            f"calibrated on {count} {'generated ' * data['generated_feeds']}feed{'s' * (count != 1)}; "
            + (
                "too little data to hold any out"
                if held_out is None
                else f"the error on held-out data is {held_out:.3g}"
            ),
        ]
        if data["raised_opset"]:
            lines.append(f"the opset was raised from {self.opset_before} to {data['raised_opset']} for these schemes")
        return lines


def _cells(row: Row) -> list[str]:
    measured = "" if row.measured_error is None else f"{row.measured_error:.4f}"
    figures = f"{row.threshold:.3g}", str(row.layers), spell_bytes(row.size_bytes), f"{row.predicted_error:.4f}"
    return [*figures, measured, "chosen" * row.chosen]


def count_quantized(assignment: Assignment) -> int:
    return sum(scheme != FLOAT for scheme in assignment.values())


def finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
