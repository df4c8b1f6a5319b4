"""Looks for a fault of a model on an engine, and for the nodes that cause it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import onnx_ir as ir

from onnxkit.diagnosis.locate import LARGEST_GROUP, Location, Probe, locate
from onnxkit.diagnosis.noise import without_noise
from onnxkit.diagnosis.overflow import find_overflow, spoilt_output
from onnxkit.diagnosis.specimen import Specimen, simplest_models
from onnxkit.diagnosis.trial import EngineTrials, Symptom
from onnxkit.engines.session import Feed, RunError, Runtime
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.metrics.tolerance import Difference, Tolerance, compare
from onnxkit.rewrite.inlining import inline_all
from onnxkit.targets.limits import Objection
from onnxkit.verify.emulation import half_type, with_rounding
from onnxkit.verify.engine_outputs import as_expected
from onnxkit.verify.executable import Executable
from onnxkit.verify.taps import showing

_CLEAR_LEAD = 20
"""A node whose own error is this many times that of the others in its group is the wrong one."""
_FLOAT_ROUNDING = 1e-6


class Trouble(Enum):
    REFUSAL = "refusal"
    CRASH = "crash"
    WRONG_NUMBERS = "wrong numbers"
    NOT_FINITE = "not finite"
    HALF_OVERFLOW = "float16 overflow"

    @property
    def is_the_engines(self) -> bool:
        return self not in (Trouble.NOT_FINITE, Trouble.HALF_OVERFLOW)


@dataclass(frozen=True)
class FoundFault:
    trouble: Trouble
    symptom: Symptom
    """As the whole model shows it."""
    whole: Specimen
    """With the feed on which it does."""
    location: Location | None
    """None if no part of the model shows it."""
    probe: Probe
    """Looks for this fault in any other model."""
    magnifiers: Sequence[str] = ()
    """The nodes of the location that are right, and only make another's small error large."""
    steady: ir.Model | None = None
    """The model with inputs for its random draws, if it was searched in that form."""

    def shows_in(self, specimen: Specimen) -> bool:
        return (self.location.symptom if self.location else self.symptom).is_like(self.probe(specimen))


def find_fault(model: Executable, feeds: Sequence[Feed], trials: EngineTrials, runtime: Runtime) -> FoundFault | None:
    """A refusal comes first. Then a NaN does, since all that follows one differs too."""
    as_given = Specimen(model.model, feeds[0], runtime, path=model.path)
    answer = trials.ask(as_given, [model.adapted(feed) for feed in feeds], ignores_placement=True)
    if answer.symptom is not None:
        trouble = Trouble.CRASH if answer.symptom.is_crash else Trouble.REFUSAL
        if trouble is Trouble.CRASH:  # the reference may be the very runtime that has crashed
            runtime = replace(runtime, is_isolated=trials.engine.is_the_reference)
        return _engine_fault(trouble, answer.symptom, Specimen.of(model.model, feeds[answer.feed], runtime), trials)

    if (found := without_noise(model.model, feeds, runtime)) is not None:
        steady, fed_draws = found
        fault = find_fault(Executable(steady), fed_draws, trials, runtime)
        return fault and replace(fault, steady=steady)
    specimens = [Specimen.of(model.model, feed, runtime) for feed in feeds]
    for specimen in specimens:
        if (fault := _overflow(specimen, Trouble.NOT_FINITE)) is not None:
            return fault
    for specimen, outputs in zip(specimens, answer.runs, strict=False):
        if specimen.expected is not None and (wrong := trials.wrong_numbers(model.model, specimen.expected, outputs)):
            overflow = _overflow(specimen, Trouble.HALF_OVERFLOW)
            return overflow or _engine_fault(Trouble.WRONG_NUMBERS, wrong, specimen, trials)
    return next(filter(None, (_overflow(specimen, Trouble.HALF_OVERFLOW) for specimen in specimens)), None)


def _overflow(specimen: Specimen, trouble: Trouble) -> FoundFault | None:
    rounds = trouble is Trouble.HALF_OVERFLOW
    specimen = _inlined(specimen)
    if rounds and half_type(specimen.model) != ir.DataType.FLOAT16:
        return None
    if (location := find_overflow(specimen, rounds)) is None:
        return None
    return FoundFault(trouble, location.symptom, specimen, location, partial(spoilt_output, rounds=rounds))


def _inlined(specimen: Specimen) -> Specimen:
    """A node of a function gets that function's name before its own."""
    if not specimen.model.functions:
        return specimen
    model = copy(specimen.model)
    for function in model.functions.values():
        for node in walk.nodes(function.graph):
            node.name = f"{function.name}/{node.name}"
    inline_all(model)
    return Specimen.of(model, specimen.feed, specimen.runtime)


def _engine_fault(trouble: Trouble, symptom: Symptom, whole: Specimen, trials: EngineTrials) -> FoundFault:
    probe = partial(trials.symptom, sought=symptom.fault)
    location = locate(whole, _with_a_name(symptom, whole, probe), probe)
    if location is not None and _fails_on_anything(whole, location, probe):
        location = None
    is_group = trouble is Trouble.WRONG_NUMBERS and location is not None and 1 < len(location.names) <= LARGEST_GROUP
    magnifiers = _magnifiers(location, trials) if location is not None and is_group else ()
    return FoundFault(trouble, symptom, whole, location, probe, magnifiers)


def _with_a_name(symptom: Symptom, whole: Specimen, probe: Probe) -> Symptom:
    """An engine that quotes an empty name is asked again, now that each node has one."""
    again = probe(whole) if symptom.fault is Objection.REFUSED and "''" in symptom.words else None
    return again if again is not None and symptom.is_like(again) else symptom


def _fails_on_anything(whole: Specimen, location: Location, probe: Probe) -> bool:
    """Bisection ends at the first node if every part fails, as under an opset that the engine does not know."""
    names = [node.name for node in whole.model.graph if node.op_type != "Constant"]
    if location.symptom.fault is not Objection.REFUSED or list(location.names) != names[:1]:
        return False
    simplest = simplest_models(whole.model.opset_imports.get("", 0), whole.runtime, whole.model.ir_version)
    return all(location.symptom.is_like(probe(specimen)) for specimen in simplest)


def _magnifiers(location: Location, trials: EngineTrials) -> list[str]:
    """Each node runs alone, on right inputs. If one stands out and the others follow it, those are not to blame."""
    errors = {}
    for node in location.nodes:
        alone = location.specimen.part([node])
        runs = trials.ask(alone, [alone.feed], ignores_placement=True).runs if alone.model.graph.outputs else ()
        differences = _differences(alone.expected or {}, runs[0], Tolerance()) if runs else {}
        errors[node.name or ""] = max((difference.relative_error for difference in differences.values()), default=0)
    worst, second = sorted(errors.values(), reverse=True)[:2]
    if worst < _CLEAR_LEAD * max(second, _FLOAT_ROUNDING):
        return []
    affected = {node for node in location.nodes if errors[node.name or ""] == worst}
    for node in location.specimen.model.graph:
        if any(value.producer() in affected for value in walk.operands(node)):
            affected.add(node)
    others = [node for node in location.nodes if errors[node.name or ""] < worst]
    return [node.name or "" for node in others] if affected.issuperset(others) else []


def tensors_on_engine(whole: Specimen, trials: EngineTrials, names: Sequence[str]) -> Mapping[str, Difference]:
    """How far these tensors are from the reference's when the engine runs all that leads to them."""
    tapped = Specimen(showing(whole.model, names, alone=True).model, whole.feed, whole.runtime)
    answer = trials.ask(tapped, [tapped.feed], ignores_placement=True)
    if not answer.runs:
        raise RunError(answer.symptom.words if answer.symptom else "the engine does not run models here")
    (expected,) = Executable(tapped.model).run([tapped.feed], tapped.runtime)
    return _differences(expected, answer.runs[0], trials.tolerance(whole.model))


def tensors_when_rounded(whole: Specimen, names: Sequence[str]) -> Mapping[str, Difference]:
    """How far real float16 rounding takes these tensors from those of float32."""
    tapped = showing(whole.model, names, alone=True).model
    unrounded, rounded = (with_rounding(tapped, ir.DataType.FLOAT16, only) for only in ((), None))
    (expected,), (actual,) = (Executable(model).run([whole.feed], whole.runtime) for model in (unrounded, rounded))
    return _differences(expected, actual, Tolerance(half="float16"))


def _differences(expected: Feed, actual: Feed, tolerance: Tolerance) -> dict[str, Difference]:
    return {
        name: compare(want, as_expected(want, actual.get(name), tolerance), tolerance)
        for name, want in expected.items()
    }
