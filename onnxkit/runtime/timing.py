"""Times calls. They take turns, so that a change in the machine's load hits all of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.errors import OptionError
from onnxkit.terminal import progress

_TURNS = 5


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
                for _ in share:
                    start = time.perf_counter()
                    call()
                    seconds[name].append(time.perf_counter() - start)
                bar.update(len(share))
    return {name: Timing.of(samples) for name, samples in seconds.items()}
