"""Decides whether one edit keeps the values that it replaces."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, ResourceError, RunError, Session
from onnxkit.graph import constants, identity, schemas, walk
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import compare_runs
from onnxkit.rewrite import Edit
from onnxkit.shapes.facts import Facts
from onnxkit.verify import evidence
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.local import operands
from onnxkit.verify.local.operands import Sizing
from onnxkit.verify.local.region import Region, regions
from onnxkit.verify.reference import Conditions, Reference

_SIZINGS, _MOST_SIZINGS_TRIED = 2, 48
_MOST_WEIGHTS = 1 << 25
_DEADLINE, _PLAINLY_CLOSE = 2.0, 1e-5
_HALF_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)


@dataclass(frozen=True)
class Finding:
    status: Literal["right", "wrong", "unknown"]
    reason: str = ""
    is_lively: bool = True
    """Whether the old nodes' results responded to the inputs."""


_DEPENDS_ON_A_GUESS = Finding(
    "unknown", "it is right only for some types or ranks, and those of its operands are not known"
)


class LocalCheck:
    def __init__(self, conditions: Conditions, solved: Sequence[Mapping[str, int]]) -> None:
        """`solved` holds sizes that suit the inputs of the model that is going to be edited."""
        runtime = replace(
            conditions.runtime, timeout=min(conditions.runtime.timeout, _DEADLINE), is_for_small_models=True
        )
        self._conditions, self._solved = replace(conditions, feeds=(), runtime=runtime), solved
        self._findings: dict[Hashable, Finding] = {}

    def __call__(self, edit: Edit) -> Finding:
        """For an edit that is proposed. It is wrong only if it is so with all that the rule may have relied on."""
        assert edit.facts is not None
        with edit.facts.tentatively():
            return self._finding(edit, edit.facts)

    def _finding(self, edit: Edit, facts: Facts) -> Finding:
        if facts.always_fails(edit.graph):  # nothing there can change an output
            return Finding("right")
        if not edit.swaps:
            return Finding("unknown", "it changes the model directly")
        if all(_is_twin(facts, old, new) for old, new in edit.swaps.items()):
            return Finding("right")
        found: list[Finding] = []
        for region in regions(edit):
            found.append(finding := self._cached(region))
            hides_a_fault = found[0].status == "wrong" and found[0].is_lively and not finding.is_lively
            if finding.status == "right" and not hides_a_fault:
                return finding
        # The widest region only adds an excuse, so it does not matter if it shows nothing.
        decisive = found[:2][-1]
        return decisive if decisive.status != "right" else Finding("unknown", "its operands hardly vary")

    def _cached(self, region: Region) -> Finding:
        known = [region.facts[value] for value in region.inputs]
        if any(fact.container is not None for fact in known):
            return Finding("unknown", "it reads a sequence, a map or an optional")
        first = tuple(islice(operands.sizings(region, known, self._solved), _SIZINGS))
        if (key := (region.key(), first, *(fact.dtype for fact in known))) not in self._findings:
            obstacle = _obstacle(region) if first else Finding("unknown", "its operands are too large")
            each = (
                self._run(region, it, operands.sizings(region, known, self._solved)) for it in operands.typings(known)
            )
            self._findings[key] = obstacle or _agreed(list(each))
        return self._findings[key]

    def _run(self, region: Region, types: Sequence[ir.DataType], sizings: Iterable[Sizing]) -> Finding:
        old, new = map(Executable, region.models(types))
        foreign = next((walk.op_name(node) for node in region.nodes if node.domain), None)
        cannot_run = Finding("unknown", f"the runtime does not run {foreign or 'the old nodes on made-up data'}")
        try:
            with old.opened(self._conditions.runtime) as session:
                runs = _runs(session, region, types, sizings)
        except RunError:
            return cannot_run
        results = [[outputs[name] for _, outputs in runs] for name in (runs[0][1] if runs else ())]
        is_always_empty = all(0 in (region.facts[value].shape or ()) for value in region.edit.swaps)
        if all(map(evidence.is_void, results)) and not (runs and is_always_empty):
            return Finding("unknown", "the old nodes give no numbers on made-up data") if runs else cannot_run

        computed = (region.facts[value].dtype for node in region.old for value in node.outputs)
        used = {*types, *computed, *(it.dtype for it in region.constants.values())}
        half = next((it.name.lower() for it in _HALF_TYPES if it in used), None)
        tolerance = replace(self._conditions.tolerance, computes_in=half, skips_undefined=True)
        reference = Reference(replace(self._conditions, tolerance=tolerance), runs, original=old)
        try:
            both = zip(reference.feeds, reference.expected, reference.run(new), strict=True)
            far = [run for run in both if tolerance.is_given or not _is_plainly_close(*run[1:])]
        except RunError as error:
            is_unknown = isinstance(error, ResourceError) or (foreign is not None and not error.is_loaded)
            return cannot_run if is_unknown else Finding("wrong", f"the new nodes do not run: {error}")
        is_lively = any(map(evidence.responds, results))
        wrong = {
            _ranks(feed): difference
            for feed, want, got in far
            for difference in compare_runs([want], [got], tolerance, Layouts(old.model, [feed])).values()
            if not difference.passed
        }
        if not wrong or (status := reference.judge(new, Exact()).status) == "passed":
            return Finding("right", is_lively=is_lively)
        if status == "skipped":
            return Finding("unknown", "rounding alone moves the old nodes as far")
        if wrong.keys() != set(map(_ranks, reference.feeds)):
            return _DEPENDS_ON_A_GUESS
        return Finding("wrong", f"the new nodes differ from the old: {next(iter(wrong.values()))}", is_lively)


def _agreed(findings: Sequence[Finding]) -> Finding:
    """Of those for each guess at the types. The rule's author may know which guess is right."""
    decided = {it.status: it for it in reversed(findings) if it.status != "unknown"}
    return _DEPENDS_ON_A_GUESS if len(decided) > 1 else next(iter(decided.values()), findings[0])


def _runs(
    session: Session, region: Region, types: Sequence[ir.DataType], sizings: Iterable[Sizing]
) -> list[tuple[Feed, Outputs]]:
    """At the first sizes on which the old nodes run. What they fail on, the new ones need not take."""
    found: list[list[tuple[Feed, Outputs]]] = []
    thresholds, lacks_rank = region.thresholds(), any(region.facts[it].shape is None for it in region.inputs)
    for sizing in islice(cycle(sizings), _MOST_SIZINGS_TRIED):  # fixed shapes give only one
        runs = []
        for feed in operands.feeds(sizing, types, len(found), thresholds):
            try:
                runs.append((feed, session.run(feed)))
            except ResourceError:
                raise
            except RunError:
                continue
        found += [runs] if runs and not evidence.is_void([*runs[0][1].values(), *runs[-1][1].values()]) else []
        if len(found) == _SIZINGS * (1 + lacks_rank):
            break
    else:
        found = found or [runs]
    return [run for runs in found for run in runs]


def _ranks(feed: Feed) -> tuple[int, ...]:
    return tuple(array.ndim for array in feed.values())


def _is_plainly_close(expected: Outputs, actual: Outputs) -> bool:
    """Spares most large results the full comparison, which takes longer than the run."""
    for want, got in zip(expected.values(), actual.values(), strict=True):
        if (
            not all(isinstance(it, np.ndarray) and it.dtype == np.float32 for it in (want, got))
            or want.shape != got.shape
        ):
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


def _obstacle(region: Region) -> Finding | None:
    if any(map(schemas.draws_random_numbers, region.nodes)):
        return Finding("unknown", "it draws random numbers")
    if sum(tensor.size for tensor in region.constants.values()) > _MOST_WEIGHTS:
        return Finding("unknown", "its weights are too large")
    return None
