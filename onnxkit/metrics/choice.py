"""What an error budget is about: the metric of each output."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.select import select

Function: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], float]
"""From what the original and the result give on each feed, an error that is 0 where they are equal."""
Metric: TypeAlias = str | Function
MetricSpec: TypeAlias = Metric | Iterable[Metric] | Mapping[str, Metric]

NAMES = {
    "l2": "relative L2 error",
    "cosine": "cosine distance",
    "top1": "share of changed decisions",
    "kl": "mean KL divergence",
}
IGNORED = "none"


@dataclass(frozen=True)
class Metrics:
    default: Metric | None = None
    """For the outputs that are not named. A function gets all outputs at once."""
    by_output: Mapping[str, Metric] = field(default_factory=dict)
    """By name or glob."""

    @classmethod
    def of(cls, spec: MetricSpec | Metrics | None) -> Metrics:
        """From `top1`, `scores=top1`, a function, a list of those, or a mapping from outputs."""
        if isinstance(spec, Metrics):
            return spec
        if isinstance(spec, Mapping):
            return cls(None, {name: _known(metric) for name, metric in spec.items()})
        defaults, by_output = [], {}
        for item in (
            [] if spec is None else spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
        ):
            for word in item.split(",") if isinstance(item, str) else [item]:
                name, _, metric = word.rpartition("=") if isinstance(word, str) else ("", "", word)
                if name:
                    by_output[name] = _known(metric)
                else:
                    defaults.append(_known(metric))
        if len(set(defaults)) > 1:
            raise OptionError("only one metric can be for all outputs; give the others as OUTPUT=METRIC")
        return cls(next(iter(defaults), None), by_output)

    def __bool__(self) -> bool:
        return bool(self.default or self.by_output)

    def __str__(self) -> str:
        used = self._used
        return NAMES.get(str(used.pop()), "error") if len(used) == 1 else "error"

    @property
    def _used(self) -> set[Metric]:
        return {*self.by_output.values(), *filter(None, [self.default])} - {IGNORED} or {"l2"}

    @property
    def label(self) -> str:
        """As the flag would spell it."""
        named = (f"{name}={_spelled(metric)}" for name, metric in self.by_output.items())
        return ",".join([_spelled(self.default or "l2"), *named])

    @property
    def default_budget(self) -> float:
        return 0.05 if self._used == {"l2"} else 0.01

    @property
    def counts_decisions(self) -> bool:
        return "top1" in self._used

    @property
    def power(self) -> int:
        """The errors of independent causes add up when they are raised to this."""
        return 1 if self._used <= {"kl", "cosine"} else 2

    def defaulting_to(self, metric: str) -> Metrics:
        return replace(self, default=self.default or metric)

    @property
    def built_in(self) -> Metrics:
        """With `l2` for each function, which says nothing of a change that is small."""
        named = {name: it if isinstance(it, str) else "l2" for name, it in self.by_output.items()}
        return Metrics(self.default if isinstance(self.default, str) else None, named)

    def among(self, outputs: Collection[str]) -> dict[str, Metric]:
        """The metrics that are given by name. Raises OptionError for an output that does not exist."""
        return {name: metric for glob, metric in self.by_output.items() for name in select("output", [glob], outputs)}


def _known(metric: object) -> Metric:
    if callable(metric):
        return metric
    if not isinstance(metric, str) or metric not in (*NAMES, IGNORED):
        raise unknown_name("metric", str(metric), [*NAMES, IGNORED])
    return metric


def _spelled(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "function")


def checked_budget(max_error: float | None) -> float | None:
    if max_error is not None and not 0 < max_error < math.inf:
        raise OptionError(f"the error budget must be a number above 0, not {max_error}")
    return max_error
