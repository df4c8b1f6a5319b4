"""What half precision offers to the search: runs of neighbouring nodes, each of which is half or stays float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.compress.search.climb import Budget
from onnxkit.compress.search.compressor import Compressor
from onnxkit.compress.search.frontier import Frontier, PartOption
from onnxkit.compress.search.trials import Trials

MOST_TRIALS = 96
"""Each trial converts and runs the model."""
_CLIMBING_TRIALS = 24
_LEAST_SHARE = 1e-3
"""All nodes together are taken to spend at least this share of the budget, so that harmless runs have an order too."""
_NEGLIGIBLE_SHARE = 1 / 8
_UNEXPLAINED = 4
"""A run that does so many times the harm of its halves does it through their interplay."""


@dataclass(frozen=True)
class _NodeRun:
    nodes: range
    variance: float
    """What halving these nodes adds."""
    beside: tuple[range, ...]
    """The other nodes that were half while that was measured."""


@dataclass
class HalfCompressor(Compressor[range, bool]):
    """A part is a range of the nodes that could be half, and its choice says whether it is.

    Nodes are too many to probe one by one, and a few of them cause most of the error. So the parts are found by
    bisection, and are short only where the error is.
    """

    nodes: int
    convert: Callable[[ir.Model, Mapping[range, bool]], None]
    """Halves the chosen runs, and leaves all other nodes in float32."""
    trials: Trials[range, bool]
    budget: Budget
    always_loses = True  # the inputs and outputs are rounded
    stops_early = False  # the report draws every trial's error

    def apply(self, model: ir.Model, choices: Mapping[range, bool]) -> None:
        self.convert(model, choices)

    def cheapest(self, variance: float = math.inf) -> dict[range, bool]:
        return {range(self.nodes): True}

    def most_trials(self) -> int:
        return _CLIMBING_TRIALS

    def frontier(self, notable: float = 0.0) -> Frontier[range, bool]:
        room = self.budget.limit**self.budget.power - self._variance([])
        options = {}
        for run in self._bisected(room):
            share = len(run.nodes) / self.nodes
            halved = PartOption(True, 0.0, max(run.variance, _LEAST_SHARE * room * share))
            options[run.nodes] = [PartOption(False, share, 0.0), halved]
        return Frontier(options)

    def kept(self, choices: Mapping[range, bool]) -> int:
        """How many nodes stay float32."""
        return self.nodes - sum(len(run) for run, is_half in choices.items() if is_half)

    def _bisected(self, room: float) -> list[_NodeRun]:
        """Runs that cover all nodes. The one that does the most harm is always split next."""
        runs = [self._measured(range(self.nodes), beside=())]
        while len(self.trials.results) + 3 <= MOST_TRIALS - _CLIMBING_TRIALS:
            divisible = [run for run in runs if len(run.nodes) > 1]
            if sum(run.variance for run in divisible) <= _NEGLIGIBLE_SHARE * room:
                break  # splitting them could not change the choice
            worst = max(divisible, key=lambda run: run.variance)
            runs.remove(worst)
            runs += self._halves(worst)
        return runs

    def _halves(self, run: _NodeRun) -> tuple[_NodeRun, _NodeRun]:
        middle = len(run.nodes) // 2
        first = self._measured(run.nodes[:middle], run.beside)
        second = self._measured(run.nodes[middle:], run.beside)
        if _UNEXPLAINED * (first.variance + second.variance) < run.variance:
            # The harm takes a node of each half, so the second is blamed for it, and from now on run beside the first.
            second = _NodeRun(second.nodes, run.variance - first.variance, (*run.beside, first.nodes))
        return first, second

    def _measured(self, nodes: range, beside: tuple[range, ...]) -> _NodeRun:
        return _NodeRun(nodes, max(self._variance([*beside, nodes]) - self._variance(beside), 0.0), beside)

    def _variance(self, halved: Iterable[range]) -> float:
        return float(self.trials.run(dict.fromkeys(halved, True)).score.error ** self.budget.power)
