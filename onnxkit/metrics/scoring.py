"""Turns the outputs of a candidate into the one number that a budget bounds."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.choice import DEFAULT, IGNORED, METRICS, MetricFunction, Metrics, NameOrFunction
from onnxkit.metrics.classes import ChangedElements, ChangedLabels, Top1
from onnxkit.metrics.distances import RelativeL2
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.metric import BudgetMetric, Sample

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
    feeds: Mapping[int, float] = field(default_factory=dict)
    """By the index of each feed, its error under the metrics that go by the worst feed."""

    @property
    def error(self) -> float:
        return max(self.outputs.values(), default=0.0)


UNRUN = Score({ALL_OUTPUTS: math.inf}, None, math.inf)


class Scorer:
    def __init__(
        self, metrics: Metrics, expected: Sequence[Outputs], layouts: Layouts, held_out: Collection[int] = ()
    ) -> None:
        """`held_out` has the indices of the feeds that no pass has learnt from."""
        self._power, self._expected, self._held_out = metrics.power, expected, held_out
        self._layouts = {name: layouts.of(name, [_as_array(run[name]) for run in expected]) for name in expected[0]}
        self._functions: dict[str, MetricFunction] = {}
        self._judges: list[tuple[str, BudgetMetric]] = []
        """The metric of each view, after its output's name."""
        self._guides: list[tuple[str, BudgetMetric]] = []
        """Metrics that only help to estimate a small change."""
        judged = self._judged(metrics)
        with np.errstate(all="ignore"):
            for name, metric in judged.items():
                if isinstance(metric, str):
                    self._add(name, METRICS[metric], judged)
                else:
                    self._functions[name] = metric

    def score(self, actual: Sequence[Outputs]) -> Score:
        errors = {name: self._called(name, function, actual) for name, function in self._functions.items()}
        described = [(error, "error") for error in errors.values()]
        bounds, held_out, feeds = [*errors.values()], [], dict[int, float]()
        for name, metric in self._judges:
            samples = [_sample(name, metric, index, run) for index, run in enumerate(actual)]
            fresh = [samples[index] for index in self._held_out]
            error = max(metric.error(samples), metric.error(fresh))
            errors[name] = max(error, errors.get(name, 0.0))
            described.append((error, metric.description))
            bounds += [error, metric.upper_bound(samples, fresh)]
            if fresh:
                held_out.append(metric.error(fresh))
            if not metric.is_pooled:
                for index, sample in enumerate(samples):
                    feeds[index] = max(metric.error([sample]), feeds.get(index, 0.0))
        _, description = max(described, key=lambda pair: pair[0], default=(0.0, "error"))
        return Score(errors, max(held_out, default=None), max(bounds, default=0.0), description, feeds)

    def least(self, index: int, run: Outputs) -> Score:
        """What one feed alone shows the score to be at least."""
        errors: dict[str, float] = {}
        worst, description = 0.0, "error"
        for name, metric in self._judges:
            if not metric.is_pooled:
                error = metric.error([_sample(name, metric, index, run)])
                errors[name] = max(error, errors.get(name, 0.0))
                worst, description = max((worst, description), (error, metric.description))
        return Score(errors, None, worst, description)

    def variance(self, actual: Sequence[Outputs]) -> float:
        """A smooth estimate of a small change's error, in a form that adds up over independent changes."""
        errors = [0.0]
        for name, metric in (*self._judges, *self._guides):
            samples = [_sample(name, metric, index, run, is_estimate=True) for index, run in enumerate(actual)]
            errors.append(metric.estimated_error(samples))
        return float(max(errors) ** self._power)

    def leads(self, index: int) -> Array | None:
        """How close each decision on a feed is, if decisions are all that is judged and the outputs make as many."""
        metrics = [metric for _, metric in (*self._judges, *self._guides)]
        leads = [metric.leads(index) for metric in metrics if isinstance(metric, Top1)]
        if all(metric.counts_decisions for metric in metrics) and len({*map(len, leads)}) == 1:
            return np.asarray(np.min(leads, 0))
        return None

    def _judged(self, metrics: Metrics) -> dict[str, NameOrFunction]:
        named, default = metrics.among(self._layouts), metrics.default or DEFAULT
        unnamed = self._judged_by_default(default, named) if isinstance(default, str) else [ALL_OUTPUTS]
        chosen = dict.fromkeys(unnamed, default) | named
        judged = {name: metric for name, metric in chosen.items() if metric != IGNORED}
        if self._layouts and not judged:
            raise OptionError("the metrics leave no output to judge")
        return judged

    def _judged_by_default(self, default: str, named: Mapping[str, NameOrFunction]) -> list[str]:
        """Labels flip at near ties under any rounding, so beside scores they count only if decisions are the metric."""
        names = [*self._layouts]
        if default != DEFAULT:
            names = [name for name in names if not self._layouts[name].is_cache] or names
        if default != IGNORED and METRICS[default].counts_decisions:
            return names
        return [name for name in names if self._holds_floats(name) and named.get(name) != IGNORED] or names

    def _add(self, name: str, kind: type[BudgetMetric], judged: Collection[str]) -> None:
        layout = self._layouts[name]
        if not self._holds_floats(name):
            kind = ChangedElements if kind is RelativeL2 else ChangedLabels
        elif kind.counts_decisions and layout.ranked_axis is not None:
            # TopK's first value is the best whichever class it belongs to, so only its labels show a decision.
            if any(map(self._holds_ranked_labels, judged)):
                self._guides += [(name, metric) for metric in kind.for_output(layout)]
                return
            kind = RelativeL2
        self._judges += [(name, metric) for metric in kind.for_output(layout)]

    def _holds_ranked_labels(self, name: str) -> bool:
        return name in self._layouts and not self._holds_floats(name) and self._layouts[name].ranked_axis is not None

    def _holds_floats(self, name: str) -> bool:
        return self._layouts[name].outputs[0].dtype.kind in "fc"

    def _called(self, name: str, function: MetricFunction, actual: Sequence[Outputs]) -> float:
        if name == ALL_OUTPUTS:
            error = function(self._expected, actual)
        else:
            error = function([run[name] for run in self._expected], [run[name] for run in actual])
        if not isinstance(error, Real):
            raise OptionError(f"a metric must return a number, and not a {type(error).__name__}")
        return math.inf if math.isnan(error) else max(float(error), 0.0)


def _sample(name: str, metric: BudgetMetric, index: int, run: Outputs, is_estimate: bool = False) -> Sample:
    output = _as_array(run[name]) if name in run else None
    if output is None or output.shape != metric.view.outputs[index].shape:
        return metric.unlike(index)
    measure = metric.estimate if is_estimate else metric.measure
    with np.errstate(all="ignore"):
        amount, weight = measure(index, metric.view.take(index, output))
    return Sample(float(amount), float(weight))


def _as_array(output: Any) -> Array:
    """A tensor, a sequence, a map or an optional as one array, with half floats widened."""
    if isinstance(output, Mapping):
        return np.array([[output[key] for key in sorted(output)]])
    if isinstance(output, list):
        members = [np.atleast_1d(_as_array(member)) for member in output] or [np.zeros(0)]
        is_regular = len({member.shape[1:] for member in members}) == 1
        return np.concatenate(members if is_regular else [member.ravel() for member in members])
    array = np.zeros(0) if output is None else np.asarray(output)
    return array.astype(np.float32) if "float" in array.dtype.name and array.itemsize < 4 else array
