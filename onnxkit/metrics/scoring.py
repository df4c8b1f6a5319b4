"""Turns the outputs of a candidate into the one number that a budget bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.names import cache_key
from onnxkit.graph.tensors import Array
from onnxkit.metrics import meters, parts
from onnxkit.metrics.choice import IGNORED, Function, Metric, Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.padding import Padding
from onnxkit.shapes.concrete import ConcreteShapes
from onnxkit.shapes.facts import Facts

ALL_OUTPUTS = "all outputs"
_BY_ROW: dict[str, Callable[[Sequence[Array], bool], meters.Meter]] = {
    "cosine": meters.Cosine,
    "top1": meters.Decisions,
    "kl": meters.Divergence,
}


@dataclass(frozen=True)
class Score:
    outputs: Mapping[str, float] = field(default_factory=dict)
    """The error of each that is judged: on all feeds, or on those held out if that is more than chance explains."""
    held_out: float | None = None
    upper_bound: float = 0.0
    """The error with the doubt that a small sample leaves. Searches keep this one within the budget."""

    @property
    def error(self) -> float:
        return max(self.outputs.values(), default=0.0)


UNRUN = Score({ALL_OUTPUTS: math.inf}, None, math.inf)


class Scorer:
    def __init__(
        self,
        metrics: Metrics,
        expected: Sequence[Outputs],
        layouts: Layouts,
        held_out: Collection[int] = (),
    ) -> None:
        """`model` is the original, and `held_out` numbers the feeds that no pass has learnt from."""
        self._metrics, self._feeds, self._expected, self._model = metrics, layouts.feeds, expected, layouts.model
        self._held_out = held_out
        self._arrays = {name: [_as_array(run[name]) for run in expected] for name in expected[0]}
        self._paddings: dict[str, Padding] = {}
        judged = self._judged()
        with np.errstate(all="ignore"):
            self._meters = {name: self._meter(name, it) for name, it in judged.items() if isinstance(it, str)}
        self._functions = {name: it for name, it in judged.items() if not isinstance(it, str)}

    def score(self, actual: Sequence[Outputs]) -> Score:
        errors = {name: self._called(name, function, actual) for name, function in self._functions.items()}
        upper_bound, held_out = [*errors.values()], []
        for name, meter in self._meters.items():
            readings = self._readings(name, actual)
            held_out.append(meter.error(fresh := [readings[index] for index in self._held_out]))
            errors[name] = max(meter.error(readings), held_out[-1] - meter.chance(fresh))
            upper_bound += [errors[name], meter.error(readings) + meter.doubt(readings)]
        return Score(errors, max(held_out) if self._held_out and held_out else None, max(upper_bound, default=0.0))

    def least(self, index: int, run: Outputs) -> Score:
        """What one feed alone shows the score to be at least."""
        errors = {
            name: it.error([self._reading(name, index, run)]) for name, it in self._meters.items() if not it.is_pooled
        }
        return Score(errors, None, max(errors.values(), default=0.0))

    def variance(self, actual: Sequence[Outputs]) -> float:
        """For a small change: a smooth estimate of its error, in a form that adds up over independent changes."""
        errors = (it.foreseen(self._readings(name, actual, is_foreseen=True)) for name, it in self._meters.items())
        return float(max(errors, default=0.0) ** self._metrics.power)

    def leads(self, index: int) -> Array | None:
        """How close each decision on a feed is, if decisions are all that is judged and the outputs make as many."""
        each = [it.leads(index) for it in self._meters.values() if isinstance(it, meters.Decisions)]
        return np.min(each, 0) if len(each) == len(self._meters) and len({*map(len, each)}) == 1 else None

    def _judged(self) -> dict[str, Metric]:
        """Labels flip at near ties under any rounding, so where there are scores, only the scores are judged."""
        named, default = self._metrics.among(self._arrays), self._metrics.default or "l2"
        if not isinstance(default, str):
            return {ALL_OUTPUTS: default} | {name: it for name, it in named.items() if it != IGNORED}
        rest = [name for name in self._arrays if default == "l2" or not self._is_cache(name)] or [*self._arrays]
        rest = [name for name in rest if _holds_floats(self._arrays[name][0]) and named.get(name) != IGNORED] or rest
        judged = {name: it for name, it in (dict.fromkeys(rest, default) | named).items() if it != IGNORED}
        if self._arrays and not judged:
            raise OptionError("the metrics leave no output to judge")
        return judged

    def _is_cache(self, name: str) -> bool:
        return cache_key(name) is not None and self._arrays[name][0].ndim > 2

    def _has_lone_scores(self, name: str) -> bool:
        """Whether its one axis counts the samples of a batch, and not classes."""
        pairs = zip(self._feeds, self._arrays[name], strict=True)
        return all(
            array.ndim == 1 and any(getattr(it, "ndim", 0) > 1 and len(it) == len(array) for it in feed.values())
            for feed, array in pairs
        )

    def _meter(self, name: str, metric: str) -> meters.Meter:
        whole = self._arrays[name]
        self._paddings[name] = padding = Padding(self._feeds, whole, metric == "l2" or not _holds_floats(whole[0]))
        arrays = [padding.removed(index, array) for index, array in enumerate(whole)]
        if not _holds_floats(whole[0]):
            return meters.Changes(arrays, is_pooled=metric != "l2")
        if metric != "l2":
            return _BY_ROW[metric](arrays, metric != "cosine" and self._has_lone_scores(name))
        value = next((it for it in self._model.graph.outputs if it.name == name), None) if self._model else None
        if value is None or self._is_cache(name) or not parts.is_joined(value):
            return meters.L2(arrays)
        numbers = (
            parts.part_numbers(value, array.shape, ConcreteShapes(self._facts, feed))
            for feed, array in zip(self._feeds, whole, strict=True)
        )
        return meters.L2(arrays, [padding.removed(index, it) for index, it in enumerate(numbers)])

    @cached_property
    def _facts(self) -> Facts:
        assert self._model is not None
        return Facts(self._model.graph)

    def _readings(self, name: str, actual: Sequence[Outputs], is_foreseen: bool = False) -> list[tuple[float, float]]:
        return [self._reading(name, index, run, is_foreseen) for index, run in enumerate(actual)]

    def _reading(self, name: str, index: int, run: Outputs, is_foreseen: bool = False) -> tuple[float, float]:
        meter, want = self._meters[name], self._arrays[name][index]
        if name not in run or (got := _as_array(run[name])).shape != want.shape:
            return (1.0 * want.size, want.size) if isinstance(meter, meters.Changes) else (math.inf, 1)
        with np.errstate(all="ignore"):
            amount, weight = (meter.foresee if is_foreseen else meter.read)(
                index, self._paddings[name].removed(index, got)
            )
        return float(amount), float(weight)

    def _called(self, name: str, function: Function, actual: Sequence[Outputs]) -> float:
        sides = (runs if name == ALL_OUTPUTS else [run[name] for run in runs] for runs in (self._expected, actual))
        if not isinstance(error := function(*sides), Real):
            raise OptionError(f"a metric must return a number, and not a {type(error).__name__}")
        return math.inf if math.isnan(error) else max(float(error), 0.0)


def _holds_floats(array: Array) -> bool:
    return array.dtype.kind in "fc"


def _as_array(output: Any) -> Array:
    """Also of a sequence, a map or an optional."""
    if isinstance(output, Mapping):
        return np.array([[output[key] for key in sorted(output)]])
    if isinstance(output, list):
        members = [np.atleast_1d(_as_array(member)) for member in output] or [np.zeros(0)]
        is_regular = len({member.shape[1:] for member in members}) == 1
        return np.concatenate(members if is_regular else [member.ravel() for member in members])
    array = np.zeros(0) if output is None else np.asarray(output)
    return array.astype(np.float32) if "float" in array.dtype.name and array.itemsize < 4 else array
