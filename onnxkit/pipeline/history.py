"""One model on its way through the passes, with all that its verification will need to know of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import cast

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnxkit.errors import OptionError
from onnxkit.graph import marks
from onnxkit.io.copy import copy
from onnxkit.io.load import ModelSource, files_of, load, path_of
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.pipeline.edit_stage import EditStage
from onnxkit.pipeline.group import PassGroup, run_pass
from onnxkit.report.summary import Summary, size_on_disk
from onnxkit.rewrite import Listener
from onnxkit.rewrite.record import EditCounter, Tally
from onnxkit.shapes.bounds import Bounds
from onnxkit.verify.bounded_edits import carry_bounds
from onnxkit.verify.claims import Approximate, EditClaim, Exact, Repaired
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.local.audit import Audit
from onnxkit.verify.local.check import LocalCheck
from onnxkit.verify.reference import VerificationOptions
from onnxkit.workloads.decode.generation import Generation


class History:
    """A repair and the edits come first. The result of the last is the original for the passes that follow."""

    def __init__(
        self,
        source: ModelSource,
        conditions: VerificationOptions,
        generation: Generation | None = None,
        model: ir.Model | None = None,
    ) -> None:
        """The passes work on a copy of `source`, or in place on `model`, which must equal it."""
        self.started = time.perf_counter()
        self.source = source
        self.model = load(source) if model is None else model
        self.files = files_of(self.model)
        path = path_of(source)
        self.before = Summary.of(self.model, size_on_disk(path, self.model) if path else None)
        self.outcomes: list[Outcome] = []
        self.tally = Tally()
        self.repaired: ir.Model | None = None
        """The source after its repair, if it needed one."""
        self.edits: list[EditStage] = []
        self.groups: list[PassGroup] = []
        """The groups of exact passes since the last edit, with a lossy pass between each two."""
        self.conditions = conditions
        self.context = Context(conditions, [self.original], [self.tally], generation=generation)

    @property
    def claim(self) -> Exact | Approximate:
        """The claim about the result, beside the model as the user has edited it."""
        return self.context.claim or Exact()

    @property
    def is_changed(self) -> bool:
        """Whether any pass has changed the model."""
        if any(outcome.changed for outcome in self.outcomes):
            return True
        now = Summary.of(self.model, self.before.size_bytes)
        return replace(now, ir_version=self.before.ir_version) != self.before

    def original(self) -> Executable:
        """A fresh copy of the source, as the user has edited it."""
        return self._original_so_far()()

    @cached_property
    def unedited(self) -> Executable:
        """The source, as it was before any pass."""
        return Executable(load(self.source), path_of(self.source))

    def run(self, passes: Sequence[Pass]) -> None:
        """Run all the passes that the model is going to get."""
        self.conditions = self.conditions.fitted(Executable(self.model, path_of(self.source)))
        self.context.conditions = self.conditions
        self.groups = [self._new_group(partial(load, self.source))]
        unresolved = [step for step in passes if not _resolves(step, self.model)]
        try:
            for index, step in enumerate(passes):
                if not any(later.is_edit for later in passes[index:]):
                    while unresolved:  # their names may be those that the edits have made
                        unresolved.pop().resolve(self.model)
                self.context.cleanup = list(takewhile(lambda later: not later.is_lossy, passes[index + 1 :]))
                with _blas_threads(self.conditions.runtime.threads):
                    self._run_one(step)
        finally:
            marks.clear(self.model)

    def _run_one(self, step: Pass) -> None:
        context, group = self.context, self.groups[-1]
        before = copy(self.model) if step.is_lossy or (step.is_edit and group.passes) else None
        if before is not None and step.is_lossy and context.claim is None:
            context.originals[1:] = [partial(Executable, before)]
        counter = EditCounter()
        listeners: list[Listener] = [counter]
        if group.audit is not None:
            listeners.append(group.audit)
        context.check_listeners = listeners

        bounds = Bounds.of(self.model) if step.is_edit else None
        outputs = {value.name or "" for value in self.model.graph.outputs}
        outcome = run_pass(step, self.model, context)
        self.outcomes.append(outcome)
        if not outcome.changed:
            return
        if isinstance(outcome.claim, Repaired):
            self.repaired = copy(self.model)
            self.groups = [self._new_group(partial(copy, self.repaired))]
        elif isinstance(outcome.claim, EditClaim):
            carry_bounds(bounds, outcome.claim, self.model, str(step), outputs)
            self._note_edit(step, outcome.claim, before)
        elif isinstance(outcome.claim, Approximate):
            self._note_loss(step, outcome.claim, before)
        else:
            group.passes += outcome.replay or [step]
            group.counts += counter.counts

    def _note_edit(self, step: Pass, claim: EditClaim, before: ir.Model | None) -> None:
        if not step.is_edit:
            raise OptionError(f"{step} changes the model's interface, so it must set is_edit = True")
        if self.context.claim is not None:
            raise OptionError(f"{step} is an edit, so it must come before the lossy passes")
        earlier = self._original_so_far() if before is None else partial(Executable, before)
        after = copy(self.model)
        self.edits.append(EditStage(str(step), claim, self.groups[-1], earlier, after))
        self.groups = [self._new_group(partial(copy, after))]

    def _note_loss(self, step: Pass, claim: Approximate, before: ir.Model | None) -> None:
        if not step.is_lossy:
            raise OptionError(f"{step} claims an approximate result, so it must set is_lossy = True")
        total = self.context.claim.then(claim) if self.context.claim else claim
        self.context.claim = total
        self.groups[-1].end = before
        self.groups.append(self._new_group(partial(copy, copy(self.model)), total.half))

    def _new_group(self, start: Callable[[], ir.Model], half: ir.DataType | None = None) -> PassGroup:
        """A group that starts from the model as it is now."""
        conditions, audit = self.conditions, None
        if conditions.verify_edits or conditions.own_rules:
            sizes = FeedMaker(self.model, conditions.distinct_dims).sizes.small_settings()
            audit = Audit(LocalCheck(conditions, sizes), conditions)
        return PassGroup(start, conditions, half, audit)

    def _original_so_far(self) -> Callable[[], Executable]:
        if (edited := self.edits[-1].after if self.edits else self.repaired) is not None:
            return lambda: Executable(copy(edited))
        return lambda: Executable(load(self.source), path_of(self.source))


def _blas_threads(count: int | None) -> AbstractContextManager[object]:
    """Passes multiply matrices in numpy, which would take every core."""
    return nullcontext() if count is None else cast(AbstractContextManager[object], threadpool_limits(count, "blas"))


def _resolves(step: Pass, model: ir.Model) -> bool:
    try:
        step.resolve(model)
    except OptionError:
        return False
    return True
