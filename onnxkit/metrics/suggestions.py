"""Says which metric would suit outputs that the relative L2 error judges badly."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.boxes import BoxSettings, box_reader
from onnxkit.metrics.choice import DEFAULT, Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.metric import as_array

_FEWEST_SAMPLES = 2048
_LEAST_SMOOTHNESS = 0.5
"""The correlation between neighbouring samples of sound. Features have none."""


def metric_hints(metrics: Metrics, expected: Sequence[Outputs], layouts: Layouts) -> list[str]:
    """For a search that its budget has held back."""
    if metrics.by_output or metrics.default not in (None, DEFAULT) or not expected:
        return []
    runs = [{name: as_array(output) for name, output in run.items()} for run in expected]
    for name in runs[0]:
        outputs = [run[name] for run in runs]
        if _holds_boxes(name, runs, layouts):
            return [_hint(name, "detections", "every candidate, however unlikely", "detections")]
        if all(map(_is_waveform, outputs)):
            return [_hint(name, "sound", "a shift of phase", "spectral")]
        if len(runs[0]) == 1 and all(map(_has_a_score_for_each_sample, outputs)):
            return [_hint(name, "a reranker's scores", "changes that keep their order", "ranking")]
    return []


def _hint(name: str, kind: str, counted: str, metric: str) -> str:
    return f"{name!r} looks like {kind}, and l2 counts {counted}; --metric {metric} may allow a smaller model"


def _holds_boxes(name: str, runs: Sequence[Outputs], layouts: Layouts) -> bool:
    """Probabilities alone fit a detector's layout too, but its boxes do not add up with its scores."""
    if np.allclose(runs[0][name].sum(-1) if runs[0][name].dtype.kind == "f" and runs[0][name].ndim else 0, 1):
        return False
    try:
        return box_reader(name, runs, layouts, BoxSettings()) is not None
    except OptionError:
        return False


def _is_waveform(output: Array) -> bool:
    if output.dtype.kind != "f" or output.ndim == 0 or output.shape[-1] < _FEWEST_SAMPLES:
        return False
    sound = output.astype(np.float64)
    energy = np.square(sound).mean()
    is_centred = abs(sound.mean()) < np.sqrt(energy) / 4
    return bool(is_centred and (sound[..., 1:] * sound[..., :-1]).mean() > _LEAST_SMOOTHNESS * energy)


def _has_a_score_for_each_sample(output: Array) -> bool:
    return output.dtype.kind == "f" and output.ndim > 0 and output.size == len(output) > 1
