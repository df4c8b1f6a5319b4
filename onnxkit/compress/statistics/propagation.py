"""Follows changes from one stage of a model to its outputs, several of them in one run where that will do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from onnxkit.engines.session import Feed, Outputs, RunError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.scoring import Scorer

StageRun: TypeAlias = Callable[[Feed], Outputs]

_ALIKE = 3
"""Changes whose sizes are within this factor of each other share a run, however large they are."""


def run_stages(
    stages: Sequence[StageRun], inputs: Sequence[Feed], setting: Feed, kept: Collection[str]
) -> list[Outputs]:
    runs = []
    for feed in inputs:
        known = {**feed, **setting}
        for run_stage in stages:
            known |= run_stage(known)
        runs.append({name: data for name, data in known.items() if name in kept})
    return runs


class Propagation:
    """Each change runs alone through the near stages, which shows its size beside the others'.

    By then the errors are much alike, so one run of all the changes shows how much of them arrives at the outputs.
    """

    def __init__(
        self,
        near: Sequence[StageRun],
        far: Sequence[StageRun],
        inputs: Sequence[Feed],
        neutral: Feed,
        handed_on: Collection[str],
        scorer: Scorer,
    ) -> None:
        """`neutral` leaves the first stage as it was. `handed_on` names what the far stages read."""
        self._near, self._far, self._inputs, self._neutral, self._scorer = near, far, inputs, neutral, scorer
        self._kept = {*handed_on, *scorer.outputs}

    def effects(self, settings: Mapping[int, Feed], notable: float) -> dict[int, float]:
        """The variance that each setting causes. With 0 as `notable`, each gets a whole run of its own."""
        may_share = notable and self._far and len(settings) > 1
        found, sizes = {}, {}
        for number, setting in settings.items():
            state = self._state(setting)
            size = self._disturbance(state)
            if may_share and 0 < size < math.inf:
                sizes[number] = size
            else:
                found[number] = self._variance(state) if size else 0.0
        return found | (self._shared(settings, sizes, notable) if sizes else {})

    def _shared(self, settings: Mapping[int, Feed], sizes: Mapping[int, float], notable: float) -> dict[int, float]:
        """Large changes would drown the others, which then run again without them. The difference is theirs."""

        def together(numbers: Collection[int]) -> float:
            return self._variance(self._state({name: data for it in numbers for name, data in settings[it].items()}))

        def apportioned(variance: float, numbers: Collection[int]) -> dict[int, float]:
            return {number: variance * sizes[number] / sum(sizes[it] for it in numbers) for number in numbers}

        total = together(sizes)
        if not math.isfinite(total):
            return {number: together([number]) for number in sizes}
        found: dict[int, float] = {}
        shares = apportioned(total, sizes)
        while True:
            least = max(notable, max(shares.values()) / _ALIKE)
            large = [number for number, share in shares.items() if share > least]
            small = [number for number in shares if number not in large]
            if not (large and small):
                return found | shares
            rest = together(small)
            found |= apportioned(max(total - rest, least), large)
            total, shares = rest, apportioned(rest, small)

    @cached_property
    def _undisturbed(self) -> list[dict[str, _Baseline]]:
        state = run_stages(self._near, self._inputs, self._neutral, self._kept)
        return [{name: _Baseline(data) for name, data in run.items()} for run in state]

    def _state(self, setting: Feed) -> list[Outputs] | None:
        try:
            return run_stages(self._near, self._inputs, {**self._neutral, **setting}, self._kept)
        except RunError:  # the change made a size or an index wrong
            return None

    def _disturbance(self, state: Sequence[Outputs] | None) -> float:
        if state is None:
            return math.inf
        pairs = zip(self._undisturbed, state, strict=True)
        return sum(old[name].relative_variance(new[name]) for old, new in pairs for name in old)

    def _variance(self, state: Sequence[Outputs] | None) -> float:
        if state is None:
            return math.inf
        try:
            return self._scorer.variance(run_stages(self._far, state, {}, self._scorer.outputs))
        except RunError:
            return math.inf


class _Baseline:
    """A tensor as it is without any change."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def relative_variance(self, changed: Any) -> float:
        """Infinite for a change that has no size."""
        old = self._data
        if old is changed:
            return 0.0
        if not (isinstance(old, np.ndarray) and isinstance(changed, np.ndarray) and old.shape == changed.shape):
            return math.inf
        if old.dtype.kind == "f" and old.size:
            with np.errstate(all="ignore"):
                size = float(np.mean(_row_energies(np.subtract(changed, old, dtype=np.float32)) / self._energies))
            if size > 0:
                return size
        return 0.0 if np.array_equal(old, changed, equal_nan=old.dtype.kind == "f") else math.inf

    @cached_property
    def _energies(self) -> Array:
        """A row far longer than most, such as a first token's, counts as one."""
        energies = _row_energies(self._data.astype(np.float32, copy=False))
        return np.asarray(np.maximum(energies, np.median(energies) or energies.mean()))


def _row_energies(array: Array) -> Array:
    rows = np.reshape(array, (-1, array.shape[-1] if array.ndim else 1))
    return np.asarray(np.einsum("rc,rc->r", rows, rows))
