"""Turns the outputs of a candidate into the one number that a budget bounds."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.choice import DEFAULT, IGNORED, METRICS, MetricFunction, Metrics, NameOrFunction
from onnxkit.metrics.classes import ChangedElements, ChangedLabels, Top1
from onnxkit.metrics.distances import RelativeL2
from onnxkit.metrics.layout import Layouts, OutputLayout
from onnxkit.metrics.metric import BudgetMetric, Sample, as_array

ALL_OUTPUTS = "all outputs"


@dataclass(frozen=True)
class Score:
    outputs: Mapping[str, float] = field(default_factory=dict)
    """The error of each output that is judged: on all feeds, or on those held out if that is more."""
    held_out: float | None = None
    upper_bound: float = 0.0
    """The error with a margin for what a small sample leaves open. Searches keep this within the budget."""
    description: str = "error"
    """What the metric that measured the largest error calls it, such as `cosine distance`."""

    @property
    def error(self) -> float:
        return max(self.outputs.values(), default=0.0)


UNRUN = Score({ALL_OUTPUTS: math.inf}, None, math.inf)


def _worst_of(scores: Sequence[Score]) -> Score:
    """The largest of each figure."""
    outputs: dict[str, float] = {}
    for score in scores:
        for name, error in score.outputs.items():
            outputs[name] = max(error, outputs.get(name, 0.0))
    return Score(
        outputs,
        held_out=max((score.held_out for score in scores if score.held_out is not None), default=None),
        upper_bound=max((score.upper_bound for score in scores), default=0.0),
        description=max(scores, key=lambda score: score.error, default=Score()).description,
    )


class Scorer:
    """Gives each output its metrics, and scores any number of candidates against one original."""

    def __init__(
        self, metrics: Metrics, expected: Sequence[Outputs], layouts: Layouts, held_out: Collection[int] = ()
    ) -> None:
        """`held_out` has the indices of the feeds that no pass has learnt from."""
        self._power, self._expected, self._held_out = metrics.power, expected, held_out
        arrays = [{name: as_array(output) for name, output in run.items()} for run in expected]
        self._layouts = {name: layouts.of(name, arrays) for name in expected[0]}
        self._functions: dict[str, MetricFunction] = {}
        self._judges: list[BudgetMetric] = []
        self._guides: list[BudgetMetric] = []
        """Metrics that only help to estimate a small change."""
        judged = self._judged(metrics)
        with np.errstate(all="ignore"):
            for name, metric in judged.items():
                if isinstance(metric, str):
                    self._add(self._layouts[name], METRICS[metric], judged)
                else:
                    self._functions[name] = metric

    def score(self, actual: Sequence[Outputs]) -> Score:
        scores = [self._by_function(name, function, actual) for name, function in self._functions.items()]
        scores += [self._by_metric(metric, actual) for metric in self._judges]
        return _worst_of(scores)

    def least(self, index: int, run: Outputs) -> Score:
        """What one feed alone shows the score to be at least."""
        scores = []
        for metric in self._judges:
            if not metric.is_pooled:
                error = metric.error([_sample(metric, index, run)])
                scores.append(Score({metric.view.name: error}, None, error, metric.description))
        return _worst_of(scores)

    def variance(self, actual: Sequence[Outputs]) -> float:
        """A smooth estimate of a small change's error, in a form that adds up over independent changes."""
        errors = [0.0]
        for metric in (*self._judges, *self._guides):
            samples = [_sample(metric, index, run, is_estimate=True) for index, run in enumerate(actual)]
            errors.append(metric.estimated_error(samples))
        return float(max(errors) ** self._power)

    def leads(self, index: int) -> Array | None:
        """How close each decision on a feed is, if decisions are all that is judged and the outputs make as many."""
        metrics = [*self._judges, *self._guides]
        leads = [metric.leads(index) for metric in metrics if isinstance(metric, Top1)]
        if all(metric.counts_decisions for metric in metrics) and len({len(own) for own in leads}) == 1:
            return np.asarray(np.min(leads, 0))
        return None

    def _judged(self, metrics: Metrics) -> dict[str, NameOrFunction]:
        """The metric of each output that is judged. A function for all outputs comes under `ALL_OUTPUTS`."""
        named, default = metrics.among(self._layouts), metrics.default or DEFAULT
        unnamed = self._judged_by_default(default, named) if isinstance(default, str) else [ALL_OUTPUTS]
        chosen = dict.fromkeys(unnamed, default) | named
        judged = {name: metric for name, metric in chosen.items() if metric != IGNORED}
        if self._layouts and not judged:
            raise OptionError("the metrics leave no output to judge")
        return judged

    def _judged_by_default(self, default: str, named: Mapping[str, NameOrFunction]) -> list[str]:
        """Labels flip at near ties under any rounding, so beside scores they count only if decisions are the metric."""
        names = list(self._layouts)
        if default != DEFAULT:
            names = [name for name in names if not self._layouts[name].is_cache] or names
        if default != IGNORED and METRICS[default].counts_decisions:
            return names
        return [name for name in names if self._layouts[name].holds_floats and named.get(name) != IGNORED] or names

    def _add(self, layout: OutputLayout, kind: type[BudgetMetric], judged: Collection[str]) -> None:
        if not layout.holds_floats:
            kind = ChangedLabels if kind.is_pooled else ChangedElements
        elif kind.counts_decisions and layout.ranked_axis is not None:
            # TopK's first value is the best whichever class it belongs to, so only its labels show a decision.
            if any(map(self._holds_ranked_labels, judged)):
                self._guides += kind.for_output(layout)
                return
            kind = RelativeL2
        self._judges += kind.for_output(layout)

    def _holds_ranked_labels(self, name: str) -> bool:
        layout = self._layouts.get(name)
        return layout is not None and not layout.holds_floats and layout.ranked_axis is not None

    def _by_metric(self, metric: BudgetMetric, actual: Sequence[Outputs]) -> Score:
        samples = [_sample(metric, index, run) for index, run in enumerate(actual)]
        held_out = [samples[index] for index in self._held_out]
        error = max(metric.error(samples), metric.error(held_out))
        return Score(
            {metric.view.name: error},
            held_out=metric.error(held_out) if held_out else None,
            upper_bound=max(error, metric.upper_bound(samples, held_out)),
            description=metric.description,
        )

    def _by_function(self, name: str, function: MetricFunction, actual: Sequence[Outputs]) -> Score:
        if name == ALL_OUTPUTS:
            returned = function(self._expected, actual)
        else:
            returned = function([run[name] for run in self._expected], [run[name] for run in actual])
        if not isinstance(returned, Real):
            raise OptionError(f"a metric must return a number, and not a {type(returned).__name__}")
        error = math.inf if math.isnan(returned) else max(float(returned), 0.0)
        return Score({name: error}, upper_bound=error)


def _sample(metric: BudgetMetric, index: int, run: Outputs, is_estimate: bool = False) -> Sample:
    with np.errstate(all="ignore"):
        amount, weight = metric.sample(index, run, is_estimate)
    return Sample(float(amount), float(weight))
