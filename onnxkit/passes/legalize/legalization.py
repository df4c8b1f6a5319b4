"""The pass that takes the place of the rewriting where the target has limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.passes.legalize import opsets
from onnxkit.passes.legalize.adviser import Adviser
from onnxkit.passes.legalize.attempt import Attempt, LoweringRecord
from onnxkit.passes.legalize.feeds import feeds_of_model, feeds_of_run, unproved_feed
from onnxkit.passes.legalize.leftovers import predicted_partitions
from onnxkit.passes.legalize.search import Candidate, LegalitySearch
from onnxkit.passes.legalize.summary import LegalitySummary
from onnxkit.passes.opset import ConvertOpset
from onnxkit.passes.protocol import Context, Outcome, Pass
from onnxkit.passes.rewrite import InnerAnnotations, Rewrite
from onnxkit.rewrite import RuleSet, Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rules.fusion.norms import fuse_rms_norm
from onnxkit.targets.audit import illegal_nodes
from onnxkit.targets.target import ANY_VENDOR, FIXED_SIZES, HALF_ARITHMETIC, Target
from onnxkit.verify.engine_outputs import check_engine_outputs
from onnxkit.verify.findings import Finding, Gap

_FIRST_OPSET_WITH_RMS_NORM = 23


@dataclass(frozen=True)
class Legalize(Pass):
    """Runs the rules, and lowers each node that the target's table or the real engine objects to."""

    settings: Settings
    stores: InnerAnnotations | None = None
    """As for `Rewrite`. Only the last such pass of a pipeline has it, and that one gives the findings."""
    adviser: Adviser | None = None
    keeps_opset: bool = False
    """Whether the user has chosen the opset."""
    name = "the lowering"
    reports_rewrites = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        cleanup, is_cleaned = self._clean(model, context)
        first = Attempt(self.settings, opsets.opset_of(model), self.stores)
        if context.is_trial:
            outcome = (self.adviser.informed(first) if self.adviser else first).run(model, context)
            return replace(outcome, changed=outcome.changed or is_cleaned)

        if self.adviser is not None and (advice := dynamic_size_advice(model, self.settings.target)) is not None:
            raise OptionError(advice)
        feeds = self._feeds(model, context)
        chosen, before = self._choice(model, first, context, feeds), copy(model)
        record = LoweringRecord(self.settings)
        outcome = chosen.attempt.run(model, replace(context, listeners=[*context.listeners, record]))
        outcome = replace(outcome, changed=outcome.changed or is_cleaned, replay=[*cleanup, chosen.attempt])

        summary = LegalitySummary(self.settings.target, self.adviser, first.opset, chosen, record.counts)
        if self.stores is None:
            return replace(outcome, section=summary.section_before_compression())
        after = chosen.answer.partitions if chosen.answer else _predicted(model, self.settings.target)
        section = summary.section(self._partitions(before, context, feeds) if summary.has_lowered else after, after)
        advice = self._advice_on_sizes(model, chosen, context, feeds)
        findings = summary.findings() or self._findings_on_engine(model, chosen, context)
        if advice is not None and ANY_VENDOR not in self.settings.target.features:
            findings = [Gap(advice), *findings]
        warnings = [*outcome.warnings, *filter(None, [advice]), *summary.warnings()]
        return replace(outcome, section=section, warnings=warnings, findings=findings)

    def _clean(self, model: ir.Model, context: Context) -> tuple[list[Pass], bool]:
        """The passes that ran, and whether they changed the model.

        Spelled out, an RMS norm squares its input, which overflows in float16. The engine's own op does not.
        """
        cleanup, target = Rewrite(self.settings), self.settings.target
        is_changed = cleanup.run(model, context).changed
        if HALF_ARITHMETIC in target.features and not self.keeps_opset and self._has_unfused_rms_norms(model):
            raising = ConvertOpset(None, [_FIRST_OPSET_WITH_RMS_NORM], target.release)
            if raising.run(model, context).changed:
                cleanup.run(model, context)
                return [cleanup, raising, cleanup], True
        return [cleanup], is_changed

    def _has_unfused_rms_norms(self, model: ir.Model) -> bool:
        """Whether some would fuse at a later opset."""
        if opsets.opset_of(model) >= _FIRST_OPSET_WITH_RMS_NORM or fuse_rms_norm not in self.settings.rules:
            return False
        result = rewrite(model, replace(self.settings, rules=RuleSet([fuse_rms_norm])))
        return any(refusal.remedy for refusal in result.refusals)

    def _feeds(self, model: ir.Model, context: Context) -> list[Feed]:
        if self.adviser is None:
            return []
        if context.generation is None and not self.adviser.trials.checks_numbers:
            return [unproved_feed(model, context.conditions)]
        if context.generation is None and self.stores is None:  # a lossy pass has yet to choose the run's feeds
            return feeds_of_model(model, context.conditions)
        return feeds_of_run(model, context)

    def _advice_on_sizes(
        self, model: ir.Model, chosen: Candidate, context: Context, feeds: Sequence[Feed]
    ) -> str | None:
        if self.adviser is None:
            return dynamic_size_advice(model, self.settings.target)
        if not chosen.is_refused or not self.adviser.takes_only_fixed_sizes(
            model, feeds[0], context.conditions.runtime
        ):
            return None
        return f"{self.adviser.engine.name} takes the model at fixed sizes; --input-shape or --dim fixes them"

    def _findings_on_engine(self, model: ir.Model, chosen: Candidate, context: Context) -> list[Finding]:
        if self.adviser is None or chosen.answer is None or not chosen.answer.runs:
            return []
        engine, tolerance = self.adviser.engine.name, self.adviser.trials.tolerance(model)
        return check_engine_outputs(context.reference, context.claim, engine, chosen.answer.runs, tolerance)

    def _choice(self, model: ir.Model, first: Attempt, context: Context, feeds: Sequence[Feed]) -> Candidate:
        search = LegalitySearch(model, first, context, self.keeps_opset)
        if self.adviser is None:
            return search.by_table() if illegal_nodes(model, self.settings.target) else Candidate(first, [])
        chosen = search.by_engine(self.adviser, feeds)
        words = None if chosen.is_legal or chosen.left else self.adviser.refusal_of_everything()
        if words is not None:
            raise OptionError(f"the engine {self.adviser.engine.name} refuses even a model of one Relu: {words}")
        return chosen

    def _partitions(self, model: ir.Model, context: Context, feeds: Sequence[Feed]) -> int | None:
        if self.adviser is None:
            return _predicted(model, self.settings.target)
        return self.adviser.hear(model, feeds, context.conditions.runtime, runs=False).answer.partitions


def _predicted(model: ir.Model, target: Target) -> int | None:
    return 0 if dynamic_size_advice(model, target) else predicted_partitions(model, illegal_nodes(model, target))


def dynamic_size_advice(model: ir.Model, target: Target) -> str | None:
    """What to do, if the engine takes only fixed sizes and an input has others."""
    for value in walk.required_inputs(model) if FIXED_SIZES in target.features else ():
        if value.shape is None or not all(isinstance(size, int) and size >= 0 for size in value.shape):
            return (
                f"{target.name} takes only fixed sizes, and input {value.name!r} has dynamic ones; "
                "--input-shape or --dim fixes them"
            )
    return None
