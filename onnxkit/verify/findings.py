"""The facts that checks find. A check never gives a status: `verdict.decide` makes one of its findings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from onnxkit.engines.session import Outputs
from onnxkit.metrics.tolerance import Difference
from onnxkit.verify.coverage import Coverage


@dataclass(frozen=True)
class Finding:
    reason: str = ""
    """The fact in words. It names the output, tensor, node or edit that it is about."""
    place: str = field(default="", kw_only=True)
    """The model or the chain of models that it is about, where a run has several."""


@dataclass(frozen=True)
class Fault(Finding):
    """The result is wrong."""

    names_cause: bool = False
    """Whether the reason already says which rewrite is wrong, so that no search for it is needed."""


@dataclass(frozen=True)
class Gap(Finding):
    """Something was not shown to be right."""


@dataclass(frozen=True)
class Unreached(Gap):
    """The feeds missed a branch, or an output did not respond to them, and the models differ there."""


@dataclass(frozen=True)
class Inconclusive(Finding):
    """Running the models showed nothing. It counts as a gap unless a `Proof` answers it."""

    key: object = field(default_factory=object, repr=False)
    """Tells this finding from others in the same words."""


@dataclass(frozen=True)
class Remark(Finding):
    """Something that the user should know of a right result, such as why a difference is no fault."""


@dataclass(frozen=True)
class Proof(Remark):
    """The result was shown to be right without running it whole."""

    answers: object = None
    """The key of the `Inconclusive` finding that it makes up for."""


@dataclass(frozen=True)
class Measured(Finding):
    """How far the outputs were from the right ones, and on what."""

    outputs: Mapping[str, Difference] = field(default_factory=dict)
    """Empty if the result did not run."""
    provider: str | None = None
    feeds: Sequence[dict[str, list[int]]] = ()
    flipped_share: float | None = None
    errors: Mapping[str, float | None] = field(default_factory=dict)
    runs: Sequence[Outputs] = field(default=(), repr=False)
    """What the result gave on each feed."""


@dataclass(frozen=True)
class Covered(Finding):
    """How many rewrites were shown to be right, and what the feeds did not reach."""

    coverage: Coverage = field(default_factory=Coverage)


Kind = TypeVar("Kind", bound=Finding)


def all_of(kind: type[Kind], findings: Iterable[Finding]) -> list[Kind]:
    return [finding for finding in findings if isinstance(finding, kind)]


def first_of(kind: type[Kind], findings: Iterable[Finding]) -> Kind | None:
    return next(iter(all_of(kind, findings)), None)


def has_fault(findings: Iterable[Finding]) -> bool:
    return first_of(Fault, findings) is not None


def is_clear(findings: Iterable[Finding]) -> bool:
    """Whether nothing that was found speaks against the result, or leaves a doubt."""
    return not any(isinstance(finding, (Fault, Gap, Inconclusive)) for finding in findings)


def without(kinds: type[Finding] | tuple[type[Finding], ...], findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if not isinstance(finding, kinds)]


def superseded(findings: Iterable[Finding], by: Sequence[Finding]) -> list[Finding]:
    """Both lists of findings. If the second has measurements, they take the place of the first's."""
    has_figures = any(measured.outputs for measured in all_of(Measured, by))
    return [*(without(Measured, findings) if has_figures else findings), *by]


def without_runs(findings: Iterable[Finding]) -> list[Finding]:
    """The findings without the outputs that were measured, which are too large to keep for a report."""
    return [replace(finding, runs=()) if isinstance(finding, Measured) else finding for finding in findings]


def placed(place: str, findings: Iterable[Finding]) -> list[Finding]:
    return [replace(finding, place=place) for finding in findings]


def reworded(findings: Iterable[Finding], before: str = "", after: str = "") -> list[Finding]:
    """The findings, with these words around the reason of each that speaks against the result."""
    return [
        replace(finding, reason=f"{before}{finding.reason}{after}")
        if isinstance(finding, (Fault, Gap, Inconclusive))
        else finding
        for finding in findings
    ]
