"""Times calls. They take turns, so that a change in the machine's load hits all of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxkit.errors import OptionError
from onnxkit.terminal import progress

_TURNS = 5
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 200
_THREE_ERRORS = 2.8
"""A median's standard error is 0.93 of the quartiles' distance, over the root of the count. Many leads are tested."""
_LEAST_NOISE = 0.015
"""Two sessions of one model differ by this much, however often they run."""


@dataclass(frozen=True)
class Timing:
    median_ms: float
    spread_ms: float
    """From the first quartile to the third."""
    min_ms: float
    runs: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Timing:
        least, low, median, high = (1000 * np.percentile(seconds, [0, 25, 50, 75])).tolist()
        return cls(median, high - low, least, len(seconds))


class TimedOutputs(dict[str, Any]):
    """The outputs of a run in another process, with the time that it took there, without their way here."""

    seconds: float

    @classmethod
    def of(cls, run: Callable[[], Mapping[str, Any]]) -> TimedOutputs:
        start = time.perf_counter()
        outputs = cls(run())
        outputs.seconds = time.perf_counter() - start
        return outputs


def _seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = call()
    return result.seconds if isinstance(result, TimedOutputs) else time.perf_counter() - start


def time_in_turns(calls: Mapping[str, Callable[[], object]], *, runs: int = 30, warmup: int = 3) -> dict[str, Timing]:
    """Time each call `runs` times, after `warmup` calls that do not count."""
    if runs < 1 or warmup < 0:
        raise OptionError(f"runs must be 1 or more and warmup 0 or more, not {runs} and {warmup}")
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    with progress("timing", runs * len(calls), "run") as bar:
        for turn, share in enumerate(np.array_split(range(runs), min(runs, _TURNS))):
            for name, call in calls.items():
                # A turn starts with cold caches, and with the last contestant's threads still spinning.
                for _ in range(min(warmup, 1) if turn else warmup):
                    call()
                seconds[name] += (_seconds_of(call) for _ in share)
                bar.update(len(share))
    return {name: Timing.of(samples) for name, samples in seconds.items()}


@dataclass(frozen=True)
class Lead:
    """Of one call over another."""

    speedup: float
    noise: float
    """How far the speed-up may be from the truth, as a share."""

    @property
    def is_real(self) -> bool:
        return self.speedup > 1 + self.noise

    @classmethod
    def of(cls, rival: Sequence[float], holder: Sequence[float]) -> Lead:
        """From seconds that pair up by round, so that a drift in the machine's speed cancels."""
        low, median, high = np.percentile(np.log(np.divide(holder, rival)), [25, 50, 75])
        return cls(float(np.exp(median)), max(_LEAST_NOISE, float(_THREE_ERRORS * (high - low) / np.sqrt(len(rival)))))


def race(holder: Callable[[], object], rivals: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Lead]:
    """Each rival's lead. Rounds go on for about that long, or for twice that while a lead might be real."""
    calls: dict[str | None, Callable[[], object]] = {None: holder}
    calls.update(rivals.items())
    start = time.perf_counter()
    times: dict[str | None, list[float]] = {name: [] for name in calls}
    leads: dict[str, Lead] = {}
    for number in range(1, _MOST_ROUNDS + 1):
        for name in [*calls][:: 1 if number % 2 else -1]:
            times[name].append(_seconds_of(calls[name]))
        if number < _FEWEST_ROUNDS or number % 2:
            continue
        leads |= {name: Lead.of(times[name], times[None]) for name in rivals if name in calls}
        is_late = time.perf_counter() - start > seconds
        for name, lead in leads.items():
            if lead.speedup < 1 - lead.noise or (is_late and lead.speedup < 1 + _LEAST_NOISE):
                calls.pop(name, None)
        if len(calls) == 1 or time.perf_counter() - start > 2 * seconds:
            break
    return leads
