"""The report's section on quantisation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from onnxkit.compress.quantize.layer_statistics import LayerStatistics
from onnxkit.compress.quantize.leftovers import Leftover
from onnxkit.compress.quantize.plan import QuantizationPlan
from onnxkit.compress.quantize.schemes import FLOAT
from onnxkit.compress.quantize.thresholds import ThresholdRow
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.scoring import Score
from onnxkit.report.section import Curve, Section, Table, finite
from onnxkit.report.table import spell_bytes

_MOST_NAMED = 12


@dataclass(frozen=True)
class QuantizationSummary:
    plan: QuantizationPlan
    score: Score | None
    """None if the result was not run."""
    budget: float | None
    metrics: Metrics
    candidates: int
    """How many layers could be quantised, with the excluded ones."""
    calibration: Calibration | None
    statistics: LayerStatistics
    opsets: tuple[int, int]
    """The model's opset before and after."""
    leftovers: Sequence[Leftover] = ()
    rows: Sequence[ThresholdRow] = ()
    weights_by_bits: Mapping[int, int] = field(default_factory=dict)
    """How many of the weights that could be quantised have each width."""
    sensitivities: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def section(self) -> Section:
        tables = [Table(("scheme", "layers"), [(name, str(count)) for name, count in self._schemes.most_common()])]
        if self.leftovers:
            tables.append(self._leftovers_table())
        curve = None
        if self.rows:
            headers = "threshold", "layers", "size", "predicted error", "measured error", ""
            tables.append(Table(headers, [_cells(row) for row in self.rows]))
            points = [(row.size_bytes / 1e6, row.predicted_error) for row in self.rows]
            curve = Curve("size (MB)", "predicted error", points, [row.chosen for row in self.rows].index(True))
        return Section("quantization", "quantisation", self._lines(), tables, curve, self._data())

    @property
    def _schemes(self) -> Counter[str]:
        return Counter(str(scheme) for scheme in self.plan.layers.values() if scheme != FLOAT)

    def _leftovers_table(self) -> Table:
        named, others = self.leftovers[:_MOST_NAMED], self.leftovers[_MOST_NAMED:]
        cells = [(weight.name, spell_bytes(weight.size_bytes), weight.reason) for weight in named]
        if others:
            size = sum(weight.size_bytes for weight in others)
            cells.append((f"{len(others)} more", spell_bytes(size), "see the JSON report"))
        return Table(("left in float", "size", "because"), cells)

    def _data(self) -> dict[str, Any]:
        score, calibration = self.score, self.calibration
        before, after = self.opsets
        return {
            "max_error": self.budget,
            "metric": self.metrics.label,
            "error": finite(score.error) if score else None,
            "held_out_error": finite(score.held_out) if score else None,
            "calibration_feeds": len(calibration.feeds) if calibration else 0,
            "held_out_feeds": calibration.held_out if calibration else 0,
            "generated_feeds": calibration.is_generated if calibration else False,
            "compensated": self.statistics.can_be_fitted,
            "quantizable_layers": self.candidates,
            "quantized_layers": self._schemes.total(),
            "equalized_inputs": self.statistics.equalized.folded,
            "schemes": dict(self._schemes.most_common()),
            "weights_by_bits": {str(bits): count for bits, count in self.weights_by_bits.items()},
            "float_weights": [asdict(weight) for weight in self.leftovers],
            "raised_opset": after if after > before else None,
            "thresholds": [{**asdict(row), "threshold": finite(row.threshold)} for row in self.rows],
            "sensitivity": {
                name: {scheme: finite(error) for scheme, error in errors.items()}
                for name, errors in self.sensitivities.items()
            },
            "plan": self.plan.to_dict(),
        }

    def _lines(self) -> list[str]:
        lines = [f"{self.candidates} layers could be quantised, and {self._schemes.total()} were"]
        if self.score is not None:
            budget = "" if self.budget is None else f", for a budget of {self.budget:g}"
            lines.append(f"the error is {self.score.error:.3g}{budget}")
        lines.append("it was not calibrated" if self.calibration is None else self.calibration.describe(self.score))
        before, after = self.opsets
        if after > before:
            lines.append(f"the opset was raised from {before} to {after} for these schemes")
        return lines


def _cells(row: ThresholdRow) -> list[str]:
    return [
        f"{row.threshold:.3g}",
        str(row.layers),
        spell_bytes(row.size_bytes),
        f"{row.predicted_error:.4f}",
        "" if row.measured_error is None else f"{row.measured_error:.4f}",
        "chosen" if row.chosen else "",
    ]
