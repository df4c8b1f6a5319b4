"""Turns the outputs of a candidate into the one number that a budget bounds."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.choice import DEFAULT, IGNORED, MetricFunction, Metrics, NameOrFunction, kind_of, settings_of
from onnxkit.metrics.classes import ChangedElements, ChangedLabels, Top1
from onnxkit.metrics.distances import RelativeL2
from onnxkit.metrics.layout import Layouts, OutputLayout
from onnxkit.metrics.metric import BudgetMetric, Sample, as_array

ALL_OUTPUTS = "all outputs"


@dataclass(frozen=True)
class OutputError:
    """One output's error: on all feeds, or on those held out if that is more."""

    output: str
    value: float
    description: str = "error"
    """What its metric calls it, such as `cosine distance`."""
    own_budget: float | None = None
    scale: float = 1.0
    """The common budget over its own."""

    @property
    def scaled(self) -> float:
        return self.value * self.scale


@dataclass(frozen=True)
class Score:
    """Its figures count against the common budget, so an output with a budget of its own is scaled to that."""

    errors: Sequence[OutputError] = ()
    held_out: float | None = None
    upper_bound: float = 0.0
    """The error with a margin for what a small sample leaves open. Searches keep this within the budget."""

    @property
    def worst(self) -> OutputError:
        return max(self.errors, key=lambda error: error.scaled, default=OutputError(ALL_OUTPUTS, 0.0))

    @property
    def error(self) -> float:
        return self.worst.scaled

    @property
    def outputs(self) -> dict[str, float]:
        return {error.output: error.value for error in self.errors}

    def described(self, budget: float | None) -> str:
        """What was held to what: the worst output of each metric and budget."""
        worst = {(it.description, it.own_budget): it for it in sorted(self.errors, key=lambda error: error.value)}
        clauses = []
        for error in sorted(worst.values(), key=lambda error: -error.scaled) or [self.worst]:
            subject = f"the {error.description}" + (f" of {error.output!r}" if len(worst) > 1 else "")
            clause, limit = f"{subject} is {error.value:.3g}", error.own_budget or budget
            if limit is not None:
                clause += f", {'which exceeds' if error.value > limit else 'within'} the budget of {limit:g}"
            clauses.append(clause)
        return "; ".join(clauses)


UNRUN = Score([OutputError(ALL_OUTPUTS, math.inf)], None, math.inf)


def _worst_of(scores: Sequence[Score]) -> Score:
    """The largest of each figure."""
    errors: dict[str, OutputError] = {}
    for error in (error for score in scores for error in score.errors):
        errors[error.output] = max(errors.get(error.output, error), error, key=lambda error: error.value)
    return Score(
        list(errors.values()),
        held_out=max((score.held_out for score in scores if score.held_out is not None), default=None),
        upper_bound=max((score.upper_bound for score in scores), default=0.0),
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
        self._own_budgets, self._budget = metrics.budgets_among(self._layouts), metrics.common_budget
        judged = self._judged(metrics)
        with np.errstate(all="ignore"):
            for name, metric in judged.items():
                if isinstance(metric, str):
                    self._add(self._layouts[name], metric, judged)
                else:
                    self._functions[name] = metric
        for judge in self._judges:  # one that reads several outputs has one budget for them all
            if own := [self._own_budgets[name] for name in judge.outputs if name in self._own_budgets]:
                self._own_budgets |= dict.fromkeys(judge.outputs, min(own))

    @property
    def outputs(self) -> set[str]:
        """The outputs that `variance` reads."""
        return {name for metric in (*self._judges, *self._guides) for name in metric.outputs}

    def score(self, actual: Sequence[Outputs], known: Sequence[Sequence[Sample]] = ()) -> Score:
        """`known` has the samples on these outputs, if they have been taken already."""
        by_feed = known or [self.samples(index, run) for index, run in enumerate(actual)]
        scores = [self._by_function(name, function, actual) for name, function in self._functions.items()]
        for number, metric in enumerate(self._judges):
            scores.append(self._by_metric(metric, [samples[number] for samples in by_feed]))
        return _worst_of(scores)

    def samples(self, index: int, run: Outputs) -> list[Sample]:
        """What one feed adds to the error of each judge."""
        return [_sample(metric, index, run) for metric in self._judges]

    @property
    def judges_the_worst_feed(self) -> bool:
        """Whether no error is a mean over feeds, which the first few foretell only if they are a fair sample."""
        return not any(metric.is_pooled for metric in self._judges)

    def on_one_feed(self, samples: Sequence[Sample]) -> float:
        pairs = zip(self._judges, samples, strict=True)
        return max((self._error(judge.view.name, judge.error([own])).scaled for judge, own in pairs), default=0.0)

    def beyond(self, so_far: Sequence[Sequence[Sample]], limit: float) -> Score | None:
        """The score on the first feeds, if their samples have decided that it is past the limit."""
        for metric, samples in zip(self._judges, zip(*so_far, strict=True), strict=True):
            error = self._error(metric.view.name, metric.error(samples), metric.description)
            if metric.is_past(samples, limit / error.scale):
                return Score([error], None, error.scaled)
        return None

    def variance(self, actual: Sequence[Outputs]) -> float:
        """A smooth estimate of a small change's error, in a form that adds up over independent changes."""
        errors = [0.0]
        for metric in (*self._judges, *self._guides):
            samples = [_sample(metric, index, run, is_estimate=True) for index, run in enumerate(actual)]
            errors.append(self._error(metric.view.name, metric.estimated_error(samples)).scaled)
        return float(max(errors) ** self._power)

    def leads(self, index: int) -> Array | None:
        """How close each decision on a feed is, if decisions are all that is judged and the outputs make as many."""
        metrics = [*self._judges, *self._guides]
        leads = [metric.leads(index) for metric in metrics if isinstance(metric, Top1)]
        if (
            all(isinstance(metric, (Top1, ChangedLabels)) for metric in metrics)
            and len({len(own) for own in leads}) == 1
        ):
            return np.asarray(np.min(leads, 0))
        return None

    def _judged(self, metrics: Metrics) -> dict[str, NameOrFunction]:
        """The metric of each output that is judged. A function for all outputs comes under `ALL_OUTPUTS`."""
        named, default = metrics.among(self._layouts), metrics.default or DEFAULT
        unnamed = self._judged_by_default(default, named) if isinstance(default, str) else [ALL_OUTPUTS]
        with_own_budget = dict.fromkeys(self._own_budgets, default if isinstance(default, str) else DEFAULT)
        chosen = dict.fromkeys(unnamed, default) | with_own_budget | named
        judged = {name: metric for name, metric in chosen.items() if metric != IGNORED}
        if ignored := [name for name in metrics.own_budgets if chosen.get(name) == IGNORED]:
            raise OptionError(f"output {ignored[0]!r} has a budget, but its metric is {IGNORED}")
        if self._layouts and not judged:
            raise OptionError("the metrics leave no output to judge")
        return judged

    def _judged_by_default(self, default: str, named: Mapping[str, NameOrFunction]) -> list[str]:
        """Labels flip at near ties under any rounding, so beside scores they count only if decisions are the metric."""
        names = list(self._layouts)
        if default != DEFAULT:
            names = [name for name in names if not self._layouts[name].is_cache] or names
        if default != IGNORED and kind_of(default).counts_decisions:
            return names
        return [name for name in names if self._layouts[name].holds_floats and named.get(name) != IGNORED] or names

    def _add(self, layout: OutputLayout, metric: str, judged: Collection[str]) -> None:
        kind = kind_of(metric)
        if kind.reads_any_type:
            self._judges += kind.for_output(layout, **settings_of(metric))
            return
        if not layout.holds_floats:
            kind = ChangedLabels if kind.is_pooled else ChangedElements
        elif kind is Top1 and layout.ranked_axis is not None:
            # TopK's first value is the best whichever class it belongs to, so only its labels show a decision.
            if any(map(self._holds_ranked_labels, judged)):
                self._guides += kind.for_output(layout)
                return
            kind = RelativeL2
        self._judges += kind.for_output(layout)

    def _holds_ranked_labels(self, name: str) -> bool:
        layout = self._layouts.get(name)
        return layout is not None and not layout.holds_floats and layout.ranked_axis is not None

    def _error(self, name: str, value: float, description: str = "error") -> OutputError:
        own = self._own_budgets.get(name)
        return OutputError(name, value, description, own, self._budget / own if own else 1.0)

    def _by_metric(self, metric: BudgetMetric, samples: Sequence[Sample]) -> Score:
        held_out = [samples[index] for index in self._held_out]
        error = self._error(metric.view.name, max(metric.error(samples), metric.error(held_out)), metric.description)
        return Score(
            [error],
            held_out=error.scale * metric.error(held_out) if held_out else None,
            upper_bound=error.scale * max(error.value, metric.upper_bound(samples, held_out)),
        )

    def _by_function(self, name: str, function: MetricFunction, actual: Sequence[Outputs]) -> Score:
        if name == ALL_OUTPUTS:
            returned = function(self._expected, actual)
        else:
            returned = function([run[name] for run in self._expected], [run[name] for run in actual])
        if not isinstance(returned, Real):
            raise OptionError(f"a metric must return a number, and not a {type(returned).__name__}")
        error = self._error(name, math.inf if math.isnan(returned) else max(float(returned), 0.0))
        return Score([error], upper_bound=error.scaled)


def _sample(metric: BudgetMetric, index: int, run: Outputs, is_estimate: bool = False) -> Sample:
    with np.errstate(all="ignore"):
        amount, weight = metric.sample(index, run, is_estimate)
    return Sample(float(amount), float(weight))
