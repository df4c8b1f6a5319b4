"""Tries attempts on copies of a model, until one leaves nothing for the target or the engine to object to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.diagnosis.trial import Answer
from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.passes.legalize import opsets
from onnxkit.passes.legalize.adviser import Adviser
from onnxkit.passes.legalize.attempt import Attempt
from onnxkit.passes.legalize.leftovers import IllegalNode, described
from onnxkit.passes.protocol import Context
from onnxkit.rewrite.legalize import NO_LOWERING
from onnxkit.targets.audit import illegal_nodes
from onnxkit.targets.limits import Objection, StoredTable
from onnxkit.targets.target import Target

_MOST_ROUNDS = 16
_WORST_FIRST = (Objection.REFUSED, Objection.WRONG, Objection.CPU, Objection.UNWANTED)


@dataclass(frozen=True)
class Candidate:
    attempt: Attempt
    left: Sequence[IllegalNode]
    answer: Answer | None = None
    """The engine's, if it was asked."""

    @property
    def is_legal(self) -> bool:
        return not self.left and (self.answer is None or self.answer.symptom is None)

    @property
    def is_refused(self) -> bool:
        return self.answer is not None and self.answer.partitions is None

    @property
    def badness(self) -> tuple[int, ...]:
        faults = [node.limit.fault for node in self.left]
        symptom = self.answer and self.answer.symptom
        shown = [symptom.fault] if symptom else faults
        return (*(fault in shown for fault in _WORST_FIRST), len(faults))


class LegalitySearch:
    """Of equally good attempts, the first is kept."""

    def __init__(self, model: ir.Model, first: Attempt, context: Context, keeps_opset: bool) -> None:
        self._model, self._first, self._keeps_opset = model, first, keeps_opset
        self._context = Context(context.conditions)
        self._tried: list[Candidate] = []

    def by_table(self) -> Candidate:
        for attempt in self._at_each_opset():
            if (lowered := self._lowered(attempt)) is not None:
                left = described(lowered, illegal_nodes(lowered, attempt.settings.target), attempt.settings)
                self._tried.append(Candidate(attempt, left))
        return self._best()

    def by_engine(self, adviser: Adviser, feeds: Sequence[Feed]) -> Candidate:
        for attempt in self._at_each_opset():
            self._learn(attempt, adviser, feeds)
        if not self._best().is_legal and any(isinstance(each, StoredTable) for each in self._target.limits):
            # The installed engine may be another release than the table's, and take what the table has lowered.
            limits = tuple(each for each in self._target.limits if not isinstance(each, StoredTable))
            self._learn(self._first.for_target(replace(self._target, limits=limits)), adviser, feeds)
        return self._best()

    @property
    def _target(self) -> Target:
        return self._first.settings.target

    def _best(self) -> Candidate:
        return min(self._tried, key=lambda candidate: candidate.badness)

    def _at_each_opset(self) -> Iterator[Attempt]:
        """It goes on for as long as nodes are left that another opset may help with."""
        own = opsets.opset_of(self._model)
        if self._keeps_opset:
            yield self._first
            return
        seen = [opsets.first_choice(self._model, illegal_nodes(self._model, self._target), self._target)]
        yield replace(self._first, opset=seen[0])
        for opset in opsets.further_choices(own):
            if opset not in seen and self._may_help(opset):
                seen.append(opset)
                yield replace(self._first, opset=opset)

    def _may_help(self, opset: int) -> bool:
        if not self._tried:
            return True
        best = self._best()
        if best.is_legal:
            return False
        if not best.left:
            return best.is_refused
        tried = [candidate.attempt.opset for candidate in self._tried]
        is_blocked = any(
            node.obstacle and node.obstacle != NO_LOWERING and "opset" in node.obstacle for node in best.left
        )
        ops = [node.op for node in best.left if node.limit.words or node.limit.is_of_a_version]
        return is_blocked or opsets.changes_any(ops, tried, opset)

    def _lowered(self, attempt: Attempt) -> ir.Model | None:
        """None if the model does not convert to the attempt's opset."""
        try:
            attempt.run(model := copy(self._model), self._context)
        except OptionError:
            if attempt.opset == opsets.opset_of(self._model):
                raise
            return None
        return model

    def _learn(self, start: Attempt, adviser: Adviser, feeds: Sequence[Feed]) -> None:
        """Lower, ask, and lower what the engine objects to as well, until it has nothing new to say."""
        runtime = self._context.conditions.runtime
        for _ in range(_MOST_ROUNDS):
            known = adviser.limits
            attempt = adviser.informed(start)
            if (lowered := self._lowered(attempt)) is None:
                return
            hearing = adviser.hear(lowered, feeds, runtime)
            symptom = hearing.answer.symptom
            is_refused = symptom is not None and symptom.fault is Objection.REFUSED
            if is_refused and adviser.refusal_of_opset(attempt.opset, runtime) is not None:
                self._tried.append(Candidate(attempt, [], hearing.answer))
                return

            limits = {culprit.name: culprit.limit for culprit in adviser.culprits(hearing)}
            asked = hearing.specimen.model
            blamed = {node: limits[node.name] for node in walk.model_nodes(asked) if node.name in limits}
            unwanted = illegal_nodes(asked, attempt.settings.target)
            blamed |= {node: limit for node, limit in unwanted.items() if limit.fault is Objection.UNWANTED}
            self._tried.append(Candidate(attempt, described(asked, blamed, attempt.settings), hearing.answer))

            if adviser.limits is not known:
                continue
            if not is_refused or start.is_plain:
                return
            start = replace(start, is_plain=True)
