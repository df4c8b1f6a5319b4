"""Asks the real engine about models, finds the nodes that it objects to, and remembers their kinds."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.locate import locate
from onnxkit.diagnosis.specimen import Specimen, simplest_models
from onnxkit.diagnosis.survey import survey
from onnxkit.diagnosis.trial import Answer, EngineTrials, Symptom
from onnxkit.engines.engine import Engine
from onnxkit.engines.session import Feed, RunError, Runtime
from onnxkit.graph import traits, walk
from onnxkit.metrics.tolerance import Tolerance
from onnxkit.passes.legalize.attempt import Attempt
from onnxkit.passes.opset import ir_versions
from onnxkit.targets.kinds import Kind, kind_of
from onnxkit.targets.limits import Limit, LimitTable, Objection
from onnxkit.verify.executable import Executable
from onnxkit.verify.regridding import is_rounding, rounding_noise
from onnxkit.workloads.decode.leeway import with_logits_of, with_padding_of

_MOST_SEARCHES_FOR_ERRORS = 4
"""Wrong numbers that no node gives alone, and that this many lowerings have not cured, are the engine's rounding."""


@dataclass(frozen=True)
class Culprit:
    name: str
    """The node's, in the specimen."""
    kind: Kind
    limit: Limit


@dataclass(frozen=True)
class Hearing:
    """What the engine made of one model."""

    specimen: Specimen
    """With the feed on which the symptom shows."""
    answer: Answer


class Adviser:
    """It serves all the passes and models of a run, so that no model is loaded twice, and no kind is tried twice."""

    def __init__(
        self, engine: Engine, checks_numbers: bool, tolerance: Tolerance | None = None, budget: float | None = None
    ) -> None:
        """`budget` is the KL divergence that the user allows a decoder."""
        self._budget = budget
        self.engine, self.trials = engine, EngineTrials(engine, checks_numbers, tolerance)
        self.limits = LimitTable(engine.name)
        self._cleared: defaultdict[Objection, set[Kind]] = defaultdict(set)
        self._strikes: Counter[str] = Counter()
        """By op, in how many models the engine has objected to a new kind of it."""
        self._hearings: dict[bytes, Hearing] = {}
        self._culprits: dict[Specimen, list[Culprit]] = {}
        self._refusals: dict[int, str | None] = {}
        self._searches_for_errors = 0

    def hear(self, model: ir.Model, feeds: Sequence[Feed], runtime: Runtime, runs: bool = True) -> Hearing:
        """Load the model there, and hold its outputs to those of the reference runtime."""
        specimen = Specimen.of(model, feeds[0], runtime)
        specimen.model.metadata_props.clear()
        if (key := specimen.fingerprint) in self._hearings:
            return self._hearings[key]
        adapted = [Executable(model).adapted(feed) for feed in feeds] if runs else []
        hearing = Hearing(specimen, self.trials.ask(specimen, adapted))
        if runs:
            self._hearings[key] = hearing = self._with_numbers_checked(hearing, adapted)
        return hearing

    def culprits(self, hearing: Hearing) -> list[Culprit]:
        """The nodes that the symptom is due to. Their kinds are illegal from now on."""
        specimen, symptom = hearing.specimen, hearing.answer.symptom
        if symptom is None:
            return []
        if specimen not in self._culprits:
            known = self.limits
            found = self._reported(specimen, symptom)
            if not found:
                found = self._failing_alone(specimen, symptom.fault)
                if self.limits is known:  # nothing new would be lowered, so look at the nodes in their places
                    found = [*self._failing_in_place(specimen, symptom), *found]
            self._strikes.update({culprit.kind.op for culprit in found if known.against(culprit.kind) is None})
            self._culprits[specimen] = found
        return self._culprits[specimen]

    def informed(self, attempt: Attempt) -> Attempt:
        """The attempt, with all that the engine has objected to so far.

        It probably lacks an op altogether if it has taken none, and has also refused another form of it.
        """
        taken = {kind.op for kinds in self._cleared.values() for kind in kinds}
        shunned = tuple(op for op, strikes in self._strikes.items() if strikes > 1 and op not in taken)
        return replace(attempt.for_target(attempt.settings.target.limited_by(self.limits)), shunned=shunned)

    def refusal_of_opset(self, opset: int, runtime: Runtime) -> str | None:
        """The engine's words if it takes no model at all of this opset."""
        if opset not in self._refusals:
            symptom = None
            for specimen in simplest_models(opset, runtime, ir_versions.for_opset(opset)):
                if (symptom := self.trials.symptom(specimen, Objection.REFUSED)) is None:
                    break
            self._refusals[opset] = None if symptom is None else symptom.words
        return self._refusals[opset]

    def takes_only_fixed_sizes(self, model: ir.Model, feed: Feed, runtime: Runtime) -> bool:
        """Whether the engine takes a model that it has refused, once its inputs have the feed's sizes."""
        specimen = Specimen.of(model, feed, runtime)
        if not specimen.has_dynamic_sizes:
            return False
        for value in walk.required_inputs(specimen.model):
            if isinstance(array := specimen.feed.get(value.name or ""), np.ndarray):
                value.shape = ir.Shape(array.shape)
        return self.trials.ask(specimen, [specimen.feed], ignores_placement=True).symptom is None

    def refusal_of_everything(self) -> str | None:
        """The engine's words, if it has refused the simplest models at each opset at which they were tried."""
        words = list(self._refusals.values())
        return words[0] if words and all(words) else None

    def _with_numbers_checked(self, hearing: Hearing, feeds: Sequence[Feed]) -> Hearing:
        """Wrong numbers count before a node on the CPU, whose cure they would hide."""
        specimen, answer = hearing.specimen, hearing.answer
        executable = Executable(specimen.model)
        if not answer.runs or executable.random_outputs:
            return hearing
        try:
            expected = executable.run(feeds, specimen.runtime)
        except RunError:
            return hearing
        noise = cache(partial(rounding_noise, specimen.model, feeds, expected, specimen.runtime))
        for feed, want, got in zip(feeds, expected, answer.runs, strict=True):
            got = with_padding_of(want, got, specimen.model, feed)
            if self._budget is not None:
                got = with_logits_of(want, got, specimen.model, self._budget)
            wrong = self.trials.wrong_numbers(specimen.model, want, got)
            if wrong is not None and not is_rounding(wrong.differences, noise()):
                return Hearing(Specimen(specimen.model, feed, specimen.runtime), replace(answer, symptom=wrong))
        return hearing

    def _reported(self, specimen: Specimen, symptom: Symptom) -> list[Culprit]:
        """The nodes that the engine itself says are on the CPU. A Q/DQ pair is there for the sake of its op."""
        named = [node for node in walk.nodes(specimen.model.graph) if node.name in symptom.on_cpu]
        if named:
            placed = (node for node in walk.nodes(specimen.model.graph) if node.name not in symptom.on_cpu)
            self._cleared[Objection.CPU].update(kind_of(specimen.facts, node) for node in placed)
        # A body goes wherever its owner does, so it is heard only once the owner has been lowered, or could not be.
        owners = [node for node in named if self.limits.against(kind_of(specimen.facts, node)) is None]
        carried = {inner for owner in owners for body in walk.subgraphs(owner) for inner in walk.nodes(body)}
        named = [node for node in named if node not in carried]
        nodes = [node for node in named if node.op_type not in traits.PAIR_OPS] or named
        return [self._blamed(specimen, node, symptom) for node in nodes]

    def _failing_alone(self, specimen: Specimen, sought: Objection) -> list[Culprit]:
        kinds = {node: kind_of(specimen.facts, node) for node in walk.nodes(specimen.model.graph)}
        settled = self._cleared[sought] | {kind for kind in kinds.values() if self.limits.against(kind)}
        for node, symptom in survey(specimen, self.trials, sought, settled):
            if symptom is None:
                self._cleared[sought].add(kinds[node])
            elif not walk.subgraphs(node):  # or the fault may lie in a body
                self._blamed(specimen, node, symptom)
        limits = {node: self.limits.against(kind) for node, kind in kinds.items()}
        return [Culprit(node.name or "", kinds[node], limit) for node, limit in limits.items() if limit is not None]

    def _failing_in_place(self, specimen: Specimen, symptom: Symptom) -> list[Culprit]:
        """Of nodes that fail only together, one more is made illegal each time, the last first."""
        if symptom.fault is Objection.WRONG:
            self._searches_for_errors += 1
            if self._searches_for_errors > _MOST_SEARCHES_FOR_ERRORS:
                return []
        location = locate(specimen, symptom, partial(self.trials.symptom, sought=symptom.fault))
        if location is None:
            return []
        nodes = [node for node in location.nodes if node.op_type not in traits.PAIR_OPS] or location.nodes
        whole = {node.name: node for node in walk.nodes(specimen.model.graph)}
        found = []
        for node in (whole[node.name] for node in reversed(nodes) if node.name in whole):
            known = self.limits
            found.append(self._blamed(specimen, node, location.symptom))
            if self.limits is not known:
                break
        return found

    def _blamed(self, specimen: Specimen, node: ir.Node, symptom: Symptom) -> Culprit:
        kind = kind_of(specimen.facts, node)
        if (limit := self.limits.against(kind)) is None:
            limit = Limit(self.engine.name, symptom.fault, kind.traits, symptom.words)
            self.limits = self.limits.adding(kind.op, limit)
        return Culprit(node.name or "", kind, limit)
