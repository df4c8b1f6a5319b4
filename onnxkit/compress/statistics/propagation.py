"""Follows changes from one stage of a model to its outputs, several of them in one run where that will do."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from onnxkit.engines.session import Feed, Outputs, RunError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.scoring import Scorer

StageRun: TypeAlias = Callable[[Feed], Outputs]

_FEWEST_TO_SHARE = 3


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
        """The variance that each setting causes. One that may be above `notable` gets a run of its own."""
        states = {number: self._state(setting) for number, setting in settings.items()}
        sizes = {number: self._disturbance(state) for number, state in states.items()}
        found = {number: 0.0 for number, size in sizes.items() if not size}
        sharing = [number for number, size in sizes.items() if 0 < size < math.inf]
        while notable and self._far and len(sharing) >= _FEWEST_TO_SHARE:
            together = {name: data for number in sharing for name, data in settings[number].items()}
            gain = self._variance(self._state(together)) / sum(sizes[number] for number in sharing)
            small = [number for number in sharing if gain * sizes[number] <= notable]
            if small == sharing:
                found |= {number: gain * sizes[number] for number in sharing}
                break
            sharing = small
        return {number: found[number] if number in found else self._variance(states[number]) for number in settings}

    @cached_property
    def _undisturbed(self) -> list[Outputs]:
        return run_stages(self._near, self._inputs, self._neutral, self._kept)

    def _state(self, setting: Feed) -> list[Outputs] | None:
        try:
            return run_stages(self._near, self._inputs, {**self._neutral, **setting}, self._kept)
        except RunError:  # the change made a size or an index wrong
            return None

    def _disturbance(self, state: Sequence[Outputs] | None) -> float:
        if state is None:
            return math.inf
        pairs = zip(self._undisturbed, state, strict=True)
        return sum(_relative_variance(old[name], new[name]) for old, new in pairs for name in old)

    def _variance(self, state: Sequence[Outputs] | None) -> float:
        if state is None:
            return math.inf
        try:
            return self._scorer.variance(run_stages(self._far, state, {}, self._scorer.outputs))
        except RunError:
            return math.inf


def _relative_variance(old: Array, new: Array) -> float:
    """Infinite for a change that has no size. A row far longer than most, such as a first token's, counts as one."""
    are_arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
    if old is new or (are_arrays and np.array_equal(old, new, equal_nan=old.dtype.kind == "f")):
        return 0.0
    if not are_arrays or old.dtype.kind != "f" or old.shape != new.shape:
        return math.inf
    with np.errstate(all="ignore"):
        rows = old.reshape(-1, old.shape[-1] if old.ndim else 1).astype(np.float32, copy=False)
        errors = new.reshape(rows.shape) - rows
        energies = np.einsum("rc,rc->r", rows, rows)
        typical = np.median(energies) or energies.mean()
        size = float(np.mean(np.einsum("rc,rc->r", errors, errors) / np.maximum(energies, typical)))
    return size if size > 0 else math.inf
