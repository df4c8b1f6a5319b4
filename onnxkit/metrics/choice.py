"""Which metric the user has chosen for each output."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, TypeAlias, TypeVar

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.select import select
from onnxkit.metrics.classes import KLDivergence, Top1
from onnxkit.metrics.detections import Detections
from onnxkit.metrics.distances import CosineDistance, RelativeL2
from onnxkit.metrics.metric import BudgetMetric
from onnxkit.metrics.ranking import ChangedOrder
from onnxkit.metrics.spectra import SpectralDistance
from onnxkit.pairs import pair

METRICS: dict[str, type[BudgetMetric]] = {
    "l2": RelativeL2,
    "cosine": CosineDistance,
    "top1": Top1,
    "kl": KLDivergence,
    "detections": Detections,
    "spectral": SpectralDistance,
    "ranking": ChangedOrder,
}
DEFAULT = "l2"
IGNORED = "none"
_WITH_SETTINGS = re.compile(rf"(?:(.+)=)?((?:{'|'.join(METRICS)})(?::\w+=[^:=]+)+)")

Setting = TypeVar("Setting")
MetricFunction: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], float]
"""From what the original and the result give on each feed, an error that is 0 where they are equal."""
NameOrFunction: TypeAlias = str | MetricFunction
MetricSpec: TypeAlias = NameOrFunction | Iterable[NameOrFunction] | Mapping[str, NameOrFunction]
BudgetSpec: TypeAlias = float | str | Iterable[float | str] | Mapping[str, float]


@dataclass(frozen=True)
class Metrics:
    default: NameOrFunction | None = None
    """The metric of the outputs that are not named. A function gets all outputs at once."""
    by_output: Mapping[str, NameOrFunction] = field(default_factory=dict)
    """The metrics of the others, by name or glob."""
    budget: float | None = None
    """The one that the user has given for all outputs."""
    own_budgets: Mapping[str, float] = field(default_factory=dict)
    """Those of single outputs, by name or glob."""

    @classmethod
    def of(cls, spec: MetricSpec | Metrics | None) -> Metrics:
        """Reads `top1`, `scores=top1`, a function, a list of those, or a mapping from outputs."""
        if isinstance(spec, Metrics):
            return spec
        if spec is None:
            return cls()
        if isinstance(spec, Mapping):
            return cls(None, {name: _known(metric) for name, metric in spec.items()})
        defaults, by_output = set(), {}
        for output, metric in _entries(spec):
            if output:
                by_output[output] = _known(metric)
            else:
                defaults.add(_known(metric))
        if len(defaults) > 1:
            raise OptionError("only one metric can be for all outputs; give the others as OUTPUT=METRIC")
        return cls(next(iter(defaults), None), by_output)

    def held_to(self, spec: BudgetSpec | None) -> Metrics:
        """Reads a number, `boxes=0.1`, a list of those, or a mapping from outputs."""
        entries = spec.items() if isinstance(spec, Mapping) else _entries([] if spec is None else spec)
        budgets = {output: _as_budget(number) for output, number in entries}
        return replace(self, budget=budgets.pop("", None), own_budgets=budgets)

    def __bool__(self) -> bool:
        return bool(self.default or self.by_output or self.own_budgets)

    @property
    def common_budget(self) -> float:
        """That of the outputs without one of their own. A search counts all errors against it."""
        without_their_own = {name: metric for name, metric in self.by_output.items() if name not in self.own_budgets}
        return self.budget or min(kind.default_budget for kind in replace(self, by_output=without_their_own)._kinds)

    def budgets_among(self, outputs: Collection[str]) -> dict[str, float]:
        return _by_name(self.own_budgets, outputs)

    @property
    def label(self) -> str:
        """The choice as the flag would spell it."""
        named = (f"{name}={_spelled(metric)}" for name, metric in self.by_output.items())
        return ",".join([_spelled(self.default or DEFAULT), *named])

    @property
    def counts_decisions(self) -> bool:
        return any(kind.counts_decisions for kind in self._kinds)

    @property
    def power(self) -> int:
        """The errors of independent causes add up when they are raised to this."""
        return max(kind.power for kind in self._kinds)

    @property
    def built_in(self) -> Metrics:
        """The same choice with `l2` for each function, since a function says nothing of a change that is small."""
        named = {name: metric if isinstance(metric, str) else DEFAULT for name, metric in self.by_output.items()}
        return replace(self, default=self.default if isinstance(self.default, str) else None, by_output=named)

    def defaulting_to(self, metric: str) -> Metrics:
        return replace(self, default=self.default or metric)

    def among(self, outputs: Collection[str]) -> dict[str, NameOrFunction]:
        """The metrics that are given by name. Raises OptionError for an output that does not exist."""
        return _by_name(self.by_output, outputs)

    @property
    def _kinds(self) -> list[type[BudgetMetric]]:
        """The classes of the metrics that were asked for. A function has the base class's settings."""
        asked = [metric for metric in (*self.by_output.values(), self.default) if metric not in (None, IGNORED)]
        base: Any = BudgetMetric
        return [kind_of(metric) if isinstance(metric, str) else base for metric in asked or [DEFAULT]]


def _by_name(by_glob: Mapping[str, Setting], outputs: Collection[str]) -> dict[str, Setting]:
    """An output's own name wins over a glob, and a later glob over an earlier one."""
    matched = {name: setting for glob, setting in by_glob.items() for name in select("output", [glob], outputs)}
    return {name: by_glob.get(name, setting) for name, setting in matched.items()}


def kind_of(metric: str) -> type[BudgetMetric]:
    return METRICS[metric.partition(":")[0]]


def settings_of(metric: str) -> dict[str, Any]:
    """What follows the metric's name, as in `detections:score=0.3`."""
    (name, *given), known, settings = metric.split(":"), kind_of(metric).settings, {}
    for key, _, text in (setting.partition("=") for setting in given):
        if key not in known:
            raise unknown_name(f"setting of {name}", key, known)
        try:
            settings[key] = known[key](text)
        except ValueError:
            raise OptionError(f"cannot read {text!r} as the {key} of {name}") from None
    return settings


def _as_budget(number: object) -> float:
    try:
        budget = float(number) if isinstance(number, (str, Real)) else math.nan
    except ValueError:
        raise OptionError(f"the error budget must be a number or OUTPUT=NUMBER, not {number!r}") from None
    if not 0 < budget < math.inf:
        raise OptionError(f"the error budget must be a number above 0, not {number}")
    return budget


def checked_budget(max_error: float | None) -> float | None:
    return None if max_error is None else _as_budget(max_error)


def _entries(spec: object) -> Iterator[tuple[str, object]]:
    """Each metric or budget in the spec, after the name of its output, which is empty for the default."""
    for item in spec if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]:
        if not isinstance(item, str):
            yield "", item
            continue
        for word in item.split(","):
            if found := _WITH_SETTINGS.fullmatch(word):
                yield found[1] or "", found[2]
                continue
            try:
                yield pair(word)
            except ValueError:  # it names no output
                yield "", word


def _known(metric: object) -> NameOrFunction:
    if callable(metric):
        return metric
    if metric == IGNORED:
        return IGNORED
    if not isinstance(metric, str) or metric.partition(":")[0] not in METRICS:
        raise unknown_name("metric", str(metric), [*METRICS, IGNORED])
    settings_of(metric)
    return metric


def _spelled(metric: NameOrFunction) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "function")
