"""The metric for sound: the distance of log spectra, which ignores the phase and allows for another length."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.distances import RelativeL2, with_spread
from onnxkit.metrics.layout import OutputLayout, OutputView
from onnxkit.metrics.metric import BudgetMetric, Sample, as_array

_WINDOW, _HOPS_A_WINDOW, _BANDS = 1024, 4, 64
_FEWEST_SAMPLES = 64
_RANGE = 8
"""In bels. What lies further below the original's loudest band is silence."""
_INAUDIBLE = 1e-12
"""So is this power, however quiet the original."""
_REACH = 64
"""In frames, how far a sound may move beyond what the lengths' difference explains."""


class SpectralDistance(BudgetMetric):
    """The relative L2 error of the levels above silence, once the frames of the two sounds are aligned."""

    description = "spectral distance"
    default_budget = 0.08
    """A voice's 8-bit weights move some sounds by a frame, and give up to 0.07. Its 4-bit weights give twice that."""
    reads_any_type = True

    def __init__(self, view: OutputView) -> None:
        super().__init__(view)
        self._axis = _time_axis(view.outputs)
        self._window = min(_WINDOW, 1 << int(math.log2(max(it.shape[self._axis] for it in view.outputs) // 4)))
        powers = [self._powers(np.nan_to_num(output)) for output in view.outputs]
        self._silence = max(max(float(own.max(initial=0)) for own in powers) / 10**_RANGE, _INAUDIBLE)
        self._expected = list(map(self._levels, powers))

    @classmethod
    def for_output(cls, layout: OutputLayout) -> Sequence[BudgetMetric]:
        """Beside the sound, any other output is held to its relative L2 error."""
        if is_sound([run[layout.name] for run in layout.runs]):
            return [cls(layout.elements())]
        if not any(is_sound([run[name] for run in layout.runs]) for name in layout.runs[0]):
            raise OptionError(f"the metric spectral needs an output with {_FEWEST_SAMPLES} or more samples of sound")
        return RelativeL2.for_output(layout) if layout.holds_floats else []

    def sample(self, index: int, run: Outputs, is_estimate: bool = False) -> Sample:
        want, got = self.view.outputs[index], as_array(run.get(self.view.name))
        if got.ndim != want.ndim or np.delete(np.subtract(got.shape, want.shape), self._axis).any():
            return self.unlike(index)
        return self.measure(index, np.where(np.isnan(want), 0, got) if got.shape == want.shape else got)

    def measure(self, index: int, actual: Array) -> Sample:
        want, got = self._expected[index], self._levels(self._powers(actual))
        if not np.isfinite(got).all():
            return Sample(math.inf)
        pairs = zip(want, got, strict=True)
        squares = np.mean([max(_aligned(ours, theirs), _aligned(theirs, ours)) for ours, theirs in pairs])
        # A silent original counts as one that is a bel above silence.
        distance = math.sqrt(squares / max(float(np.square(want).mean()), 1))
        return Sample(math.hypot(distance, math.log(got.shape[1] / want.shape[1]) / 2))

    def upper_bound(self, samples: Sequence[Sample], held_out: Sequence[Sample]) -> float:
        return with_spread(self.error(samples), samples)

    def _powers(self, sound: Array) -> Array:
        """The power in each band, as [rows, frames, bands]. Bands widen with the frequency, as the ear's do."""
        rows = np.moveaxis(sound, self._axis, -1).reshape(math.prod(np.delete(sound.shape, self._axis)), -1)
        padded = np.pad(rows.astype(np.float32), [(0, 0), (self._window // 2,) * 2])
        frames = sliding_window_view(padded, self._window, 1)[:, :: self._window // _HOPS_A_WINDOW]
        power = np.square(np.abs(np.fft.rfft(frames * np.hanning(self._window).astype(np.float32))))
        starts = np.unique((np.geomspace(1, 17, _BANDS, endpoint=False) - 1) * self._window // 32).astype(int)
        bands = np.pad(np.add.reduceat(power, starts, -1), [(0, 0), (1, 1), (0, 0)], "edge")
        # In one frame the power of a hiss is a matter of chance.
        return np.asarray(sliding_window_view(bands, 3, 1).mean(-1))

    def _levels(self, powers: Array) -> Array:
        return np.asarray(np.log10(1 + powers / self._silence))


def is_sound(outputs: Sequence[Array]) -> bool:
    if not (outputs[0].dtype.kind == "f" or outputs[0].dtype == np.int16) or not outputs[0].ndim:
        return False
    return any(output.shape[_time_axis(outputs)] >= _FEWEST_SAMPLES for output in outputs)


def _time_axis(outputs: Sequence[Array]) -> int:
    """The longest axis, and of several the last."""
    lengths = np.sum([output.shape for output in outputs], 0)
    return len(lengths) - 1 - int(lengths[::-1].argmax())


def _aligned(frames: Array, others: Array) -> float:
    """The least mean square between each frame and one of the others, which advance by 0, 1 or 2 at each step."""
    reach = _REACH + abs(len(frames) - len(others))
    totals = np.full(len(others) + 2, np.inf)  # by the other frame that the path has come to, after two that are none
    totals[1] = 0
    for index, frame in enumerate(frames):
        start, end = max(index - reach, 0), min(index + reach, len(others))
        before = np.min([totals[start + step : end + step] for step in range(3)], 0)
        totals[: start + 2] = np.inf
        totals[start + 2 : end + 2] = before + np.square(others[start:end] - frame).mean(1)
    return float(totals[-2:].min()) / len(frames)
