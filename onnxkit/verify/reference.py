"""Runs two models on the same feeds, one after the other, and gives a verdict."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxkit.runtime.session import DeadlineError, Feed, Outputs, ResourceError, RunError
from onnxkit.verify.difference import Difference, Tolerance, compare_defined_rows, compare_runs
from onnxkit.verify.emulation import half_type, with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker, FeedSpec, narrowed
from onnxkit.verify.noise import own_noise
from onnxkit.verify.ties import with_ties_settled

NOISE_MARGIN = 8
"""A rewrite rounds differently at many nodes, and the noise is measured on only two runs."""

_NEGLIGIBLE = 1e-3
"""An error that the original's own noise explains still passes up to this share of the output's scale."""


@dataclass(frozen=True)
class Verification:
    status: Literal["passed", "failed", "skipped"]
    reason: str | None = None
    outputs: dict[str, Difference] = field(default_factory=dict)
    provider: str | None = None
    feeds: list[dict[str, list[int]]] = field(default_factory=list)
    """The shape of each input in each feed."""
    flipped_share: float | None = None
    """Of the decisions, such as an ArgMax, that rounding turned the other way."""


class Comparison:
    """Runs the original once. Any number of results can then be held against it."""

    def __init__(
        self,
        original: Executable,
        specs: Sequence[FeedSpec] = (),
        tolerance: Tolerance | None = None,
        provider: str | None = None,
        distinct_dims: bool = False,
        rivals: Sequence[ir.Model] = (),
    ) -> None:
        """Made-up feeds also take the sizes that the inputs of `rivals` are fixed at."""
        self.tolerance, self.provider = tolerance or Tolerance(), provider
        self.original, self._unseeded = original, original
        self.feeds: list[Feed] = []
        self.expected: list[Outputs] = []
        self.obstacle: str | None = None
        """Why the original does not run."""
        self.ran_on: str | None = None
        self._seeded_by_name: bool | None = None
        maker = FeedMaker(narrowed(original.model, rivals), distinct_dims)
        for spec in specs:
            maker.checked(spec)
        try:
            with original.opened(provider) as session:
                self.ran_on, runs = session.provider, maker.find(session, specs)
        except RunError as error:
            advice = "; real data, given with --feed, may help" * (isinstance(error, DeadlineError) and not specs)
            self.obstacle = f"the original does not run: {error}{advice}"
            return
        self.feeds, self.expected = [feed for feed, _ in runs], [outputs for _, outputs in runs]

    def within(self, tolerance: Tolerance) -> Comparison:
        """The same runs of the original, judged by another tolerance."""
        other = copy.copy(self)
        other.tolerance = tolerance
        return other

    def differences(self, result: Executable) -> dict[str, Difference]:
        """By output, taken at face value. Raises RunError if the result does not run."""
        actual = self.comparable(result).run(self.feeds, self.provider)
        return compare_runs(self.expected, actual, self.tolerance)

    def settled(self, result: Executable) -> dict[str, Difference]:
        """By output, once near ties fall as in the original. Raises RunError if the result does not run."""
        pinned = self.comparable(result)
        ties = with_ties_settled(self.original, pinned, self.feeds, self.provider, self.tolerance)
        return self.differences(result) if ties is None else {name: ties.differences[name] for name in self.expected[0]}

    def comparable(self, result: Executable) -> Executable:
        """The result with its randomness pinned as the original's is."""
        if not (drawn := self._unseeded.random_outputs):
            return result
        by_name = set(result.random_outputs) <= set(drawn)
        if by_name != self._seeded_by_name:
            self._seeded_by_name, self.original = by_name, self._unseeded.seeded(by_name)
            self.expected = self.original.run(self.feeds, self.provider)
        return result.seeded(by_name)

    def verdict(self, result: Executable) -> Verification:
        if self.obstacle is not None:
            return Verification("skipped", self.obstacle)
        shapes = [{name: list(getattr(data, "shape", ())) for name, data in feed.items()} for feed in self.feeds]
        base = Verification("passed", provider=self.ran_on, feeds=shapes)
        try:
            base = replace(base, outputs=self.differences(result))
        except MemoryError:
            return replace(base, status="skipped", reason="there is too little memory to compare the outputs")
        except RunError as error:
            is_fault = isinstance(error, DeadlineError) or not isinstance(error, ResourceError)
            return replace(base, status="failed" if is_fault else "skipped", reason=f"the result does not run: {error}")
        if not (failed := _failed(base.outputs)):
            if all(_is_all_nan(output) for run in self.expected for output in run.values()) and base.outputs:
                return replace(base, status="skipped", reason="both models return only NaN; pass data with --feed")
            return base
        name, difference = next(iter(failed.items()))
        failure = replace(base, status="failed", reason=f"output {name!r} differs: {difference}")
        try:
            return self._excused(base, self.comparable(result)) or failure
        except RunError:  # a probe does not run, so there is no excuse
            return failure

    def _excused(self, base: Verification, result: Executable) -> Verification | None:
        ties = with_ties_settled(self.original, result, self.feeds, self.provider, self.tolerance)
        if ties is not None and not _failed(ties.differences):
            reason = f"rounding flipped {ties.flipped_share:.2%} of the near ties; the floats that decide them agree"
            outputs = {name: ties.differences[name] for name in base.outputs}
            return replace(base, reason=reason, outputs=outputs, flipped_share=ties.flipped_share)
        if self.tolerance != Tolerance():  # the user, or a half type, has said how much is too much
            return None
        if (defined := self._where_defined(result)) is not None and not _failed(defined):
            reason = "left out are the rows, such as wholly masked ones, that depend on where half precision is rounded"
            return replace(base, reason=reason, outputs=defined)
        noise, failed = own_noise(self.original, self.feeds, self.expected, self.provider), _failed(base.outputs)
        if not all(_is_within(difference, noise[name]) for name, difference in failed.items()):
            return None
        name = max(failed, key=lambda name: failed[name].relative_error)
        reason = (
            f"output {name!r} differs ({failed[name]}), but rounding alone moves the original as far ({noise[name]})"
        )
        if all(not it.mismatch and it.relative_error <= _NEGLIGIBLE for it in failed.values()):
            outputs = {name: replace(it, passed=True) for name, it in base.outputs.items()}
            return replace(base, reason=reason, outputs=outputs)
        return replace(base, status="skipped", reason=reason)

    def _where_defined(self, result: Executable) -> dict[str, Difference] | None:
        """For a half model, without the rows in which a runtime that widens it and one that does not disagree."""
        if (half := half_type(self.original.model)) is None:
            return None
        rounded = Executable(with_rounding(self.original.model, half)).run(self.feeds, self.provider)
        actual = result.run(self.feeds, self.provider)
        return compare_defined_rows(self.expected, rounded, actual, self.tolerance)


def _failed(differences: dict[str, Difference]) -> dict[str, Difference]:
    return {name: difference for name, difference in differences.items() if not difference.passed}


def _is_all_nan(output: object) -> bool:
    return (
        isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size > 0 and bool(np.isnan(output).all())
    )


def _is_within(difference: Difference, noise: Difference) -> bool:
    if difference.mismatch is not None:
        return noise.mismatch is not None
    return difference.max_abs_error <= NOISE_MARGIN * noise.max_abs_error
