"""Decides whether one rewrite keeps the values that it replaces."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, ResourceError, RunError, Session
from onnxkit.graph import constants, identity, schemas, walk
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import Difference, compare_runs
from onnxkit.rewrite import Edit
from onnxkit.shapes.facts import Facts
from onnxkit.verify import evidence
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Inconclusive, first_of, has_fault
from onnxkit.verify.local import operands
from onnxkit.verify.local.operands import Sizing
from onnxkit.verify.local.region import Region, regions
from onnxkit.verify.outputs import within_tolerance
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.workload import Single

_SIZINGS, _MOST_SIZINGS_TRIED = 2, 48
_MOST_WEIGHTS = 1 << 25
_DEADLINE, _PLAINLY_CLOSE = 2.0, 1e-5
_HALF_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)


@dataclass(frozen=True)
class LocalResult:
    outcome: Literal["right", "wrong", "unknown"]
    reason: str = ""
    is_responsive: bool = True
    """Whether the old nodes' results responded to the inputs."""


_DEPENDS_ON_A_GUESS = LocalResult(
    "unknown", "it is right only for some types or ranks, and those of its operands are not known"
)


class LocalCheck:
    def __init__(self, conditions: VerificationOptions, solved: Sequence[Mapping[str, int]]) -> None:
        """`solved` holds sizes that suit the inputs of the model that is going to be rewritten."""
        timeout = min(conditions.runtime.timeout, _DEADLINE)
        runtime = replace(conditions.runtime, timeout=timeout, is_for_small_models=True)
        self._conditions = replace(conditions, feeds=(), runtime=runtime)
        self._solved = solved
        self._results: dict[Hashable, LocalResult] = {}

    def __call__(self, edit: Edit) -> LocalResult:
        """Check a rewrite that is proposed. It is wrong only if it is so with all that the rule may have relied on."""
        assert edit.facts is not None
        with edit.facts.tentatively():
            return self._check(edit, edit.facts)

    def _check(self, edit: Edit, facts: Facts) -> LocalResult:
        if facts.always_fails(edit.graph):  # nothing there can change an output
            return LocalResult("right")
        if not edit.swaps:
            return LocalResult("unknown", "it changes the model directly")
        if all(_is_twin(facts, old, new) for old, new in edit.swaps.items()):
            return LocalResult("right")
        results: list[LocalResult] = []
        for region in regions(edit):
            is_excuse = bool(results) and results[0].outcome == "wrong"
            result = self._cached(region, is_excuse)
            results.append(result)
            hides_a_fault = is_excuse and results[0].is_responsive and not result.is_responsive
            if result.outcome == "right" and not hides_a_fault:
                return result
        # The widest region only adds an excuse, so it does not matter if it shows nothing.
        decisive = results[:2][-1]
        return decisive if decisive.outcome != "right" else LocalResult("unknown", "its operands hardly vary")

    def _cached(self, region: Region, is_excuse: bool) -> LocalResult:
        """`is_excuse` says that the rewrite is wrong by itself, and that the nodes before it must make it right."""
        known = [region.facts[value] for value in region.inputs]
        if any(fact.container is not None for fact in known):
            return LocalResult("unknown", "it reads a sequence, a map or an optional")
        first_sizings = tuple(islice(operands.sizings(region, known, self._solved), _SIZINGS))
        if not first_sizings:
            return LocalResult("unknown", "its operands are too large")
        key = (region.key(), is_excuse, first_sizings, *(fact.dtype for fact in known))
        if key not in self._results:
            results = (
                self._run(region, types, operands.sizings(region, known, self._solved), is_excuse)
                for types in operands.typings(known)
            )
            self._results[key] = _obstacle(region) or _agreed(list(results))
        return self._results[key]

    def _run(
        self, region: Region, types: Sequence[ir.DataType], sizings: Iterable[Sizing], is_excuse: bool
    ) -> LocalResult:
        """Run the old and the new side of a region, with its inputs of these types."""
        old, new = map(Executable, region.models(types))
        foreign_op = next((walk.op_name(node) for node in region.nodes if node.domain), None)
        cannot_run = LocalResult("unknown", f"the runtime does not run {foreign_op or 'the old nodes on made-up data'}")
        try:
            with old.opened(self._conditions.runtime) as session:
                runs = _runs(session, region, types, sizings, is_excuse)
        except RunError:
            return cannot_run
        if not runs:
            return cannot_run
        results = [[outputs[name] for _, outputs in runs] for name in runs[0][1]]
        is_always_empty = all(0 in (region.facts[value].shape or ()) for value in region.edit.swaps)
        if all(map(evidence.is_void, results)) and not is_always_empty:
            return LocalResult("unknown", "the old nodes give no numbers on made-up data")

        tolerance = replace(self._conditions.tolerance, computes_in=_half_in(region, types), skips_undefined=True)
        reference = Reference(replace(self._conditions, tolerance=tolerance), Single(old), runs)
        try:
            wrong = _differences_by_ranks(reference, old, new)
        except RunError as error:
            is_unknown = isinstance(error, ResourceError) or (foreign_op is not None and not error.is_loaded)
            return cannot_run if is_unknown else LocalResult("wrong", f"the new nodes do not run: {error}")
        is_responsive = any(map(evidence.responds, results))
        findings = within_tolerance(reference, Single(new), tolerance) if wrong else []  # which knows the excuses
        if first_of(Inconclusive, findings):
            return LocalResult("unknown", "rounding alone moves the old nodes as far")
        if not has_fault(findings):
            return LocalResult("right", is_responsive=is_responsive)
        if wrong.keys() != set(map(_ranks, reference.feeds)):
            return _DEPENDS_ON_A_GUESS
        return LocalResult("wrong", f"the new nodes differ from the old: {next(iter(wrong.values()))}", is_responsive)


def _half_in(region: Region, types: Sequence[ir.DataType]) -> str | None:
    """The name of the half type that the region computes in, if any."""
    computed = (region.facts[value].dtype for node in region.old for value in node.outputs)
    used = {*types, *computed, *(tensor.dtype for tensor in region.constants.values())}
    return next((half.name.lower() for half in _HALF_TYPES if half in used), None)


def _differences_by_ranks(reference: Reference, old: Executable, new: Executable) -> dict[tuple[int, ...], Difference]:
    """A difference that is out of tolerance, for each choice of the inputs' ranks that has one. Raises RunError."""
    tolerance, wrong = reference.tolerance, {}
    may_have_parts = "Concat" in walk.op_counts(old.model)  # each of which has its own scale
    for feed, expected, actual in zip(reference.feeds, reference.expected, reference.run(Single(new)), strict=True):
        if tolerance.is_given or may_have_parts or not _is_plainly_close(expected, actual):
            for difference in compare_runs([expected], [actual], tolerance, Layouts(old.model, [feed])).values():
                if not difference.passed:
                    wrong[_ranks(feed)] = difference
    return wrong


def _agreed(results: Sequence[LocalResult]) -> LocalResult:
    """One result from those for each guess at the types. The rule's author may know which guess is right."""
    decided = {result.outcome: result for result in reversed(results) if result.outcome != "unknown"}
    return _DEPENDS_ON_A_GUESS if len(decided) > 1 else next(iter(decided.values()), results[0])


def _runs(
    session: Session, region: Region, types: Sequence[ir.DataType], sizings: Iterable[Sizing], is_excuse: bool
) -> list[tuple[Feed, Outputs]]:
    """Feeds at the first sizes at which the old nodes run. What they fail on, the new ones need not take."""
    thresholds = region.thresholds()
    lacks_rank = any(region.facts[value].shape is None for value in region.inputs)
    wanted_sizings = 2 * _SIZINGS if lacks_rank else _SIZINGS
    by_sizing: list[list[tuple[Feed, Outputs]]] = []
    runs: list[tuple[Feed, Outputs]] = []
    for sizing in islice(cycle(sizings), _MOST_SIZINGS_TRIED):  # fixed shapes give only one
        feeds = list(operands.feeds(sizing, types, len(by_sizing), thresholds))
        if is_excuse and not region.has_softmax:
            feeds += operands.large_feeds(sizing, types, len(by_sizing))
        runs = list(_those_that_run(session, feeds))
        if runs and not evidence.is_void([output for _, outputs in runs for output in outputs.values()]):
            by_sizing.append(runs)
        if len(by_sizing) == wanted_sizings:
            break
    return [run for own in by_sizing for run in own] or runs


def _those_that_run(session: Session, feeds: Iterable[Feed]) -> Iterator[tuple[Feed, Outputs]]:
    for feed in feeds:
        try:
            yield feed, session.run(feed)
        except ResourceError:
            raise
        except RunError:
            continue


def _ranks(feed: Feed) -> tuple[int, ...]:
    return tuple(array.ndim for array in feed.values())


def _is_plainly_close(expected: Outputs, actual: Outputs) -> bool:
    """Spares most large results the full comparison, which takes longer than the run."""
    for want, got in zip(expected.values(), actual.values(), strict=True):
        are_floats = all(isinstance(side, np.ndarray) and side.dtype == np.float32 for side in (want, got))
        if not are_floats or want.shape != got.shape:
            return False
        with np.errstate(all="ignore"):
            if not np.abs(got - want).max(initial=0) <= _PLAINLY_CLOSE * np.abs(want).max(initial=0) < 1:
                return False
    return True


def _is_twin(facts: Facts, old: ir.Value, new: ir.Value) -> bool:
    """Equal constants, and the same op on the same operands, need no run."""
    if (one := constants.tensor_of(old)) is not None and (other := constants.tensor_of(new)) is not None:
        return identity.tensor_key(one) == identity.tensor_key(other)
    first, second = old.producer(), new.producer()
    if first is None or second is None or (schema := facts.schema(first)) is None or old.index() != new.index():
        return False
    is_random = any(map(schemas.draws_random_numbers, walk.with_bodies(first)))
    return not is_random and not second.domain and identity.node_key(first, schema) == identity.node_key(second, schema)


def _obstacle(region: Region) -> LocalResult | None:
    if any(map(schemas.draws_random_numbers, region.nodes)):
        return LocalResult("unknown", "it draws random numbers")
    if sum(tensor.size for tensor in region.constants.values()) > _MOST_WEIGHTS:
        return LocalResult("unknown", "its weights are too large")
    return None
