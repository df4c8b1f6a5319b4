"""Runs rules to a fixed point."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from onnxkit.errors import OnnxkitError, RuleError
from onnxkit.graph import constants, walk
from onnxkit.graph.names import rename_shadows
from onnxkit.rewrite.analyses import Analyses
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.builder import Builder
from onnxkit.rewrite.editor import Editor
from onnxkit.rewrite.record import Edit, NodeSketch, Record, Refusal
from onnxkit.rewrite.rule import ModelPass, NodeRule, Replacement, Rule, RuleSet, pair_up
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.shapes.polynomial import TooComplexError
from onnxkit.targets.target import Target
from onnxkit.terminal import progress

MOST_ROUNDS = 100
EDITS_PER_NODE = 20
"""In one round, beyond a fixed allowance. Rules that need more are undoing each other."""
_EDIT_ALLOWANCE = 2000


@dataclass(frozen=True)
class Settings:
    rules: RuleSet
    target: Target
    distinct_dims: bool = False
    max_edits: int | None = None
    """Stop after this many, so that a wrong edit can be found by bisection."""
    explains: bool = False
    """Also record where each pattern failed to match."""


class _EnoughEditsError(Exception):
    pass


def rewrite(model: ir.Model, settings: Settings) -> Record:
    """Edit the model in place until no rule applies."""
    driver = _Driver(model, settings)
    if model.ir_version < 4:  # every initializer had to be listed as an input then, and was a constant all the same
        constants.freeze_initializers(model)
    with walk.collector_paused():
        try:
            driver.run()
        except _EnoughEditsError:
            for root in walk.roots(model):
                root.sort()
        for function in model.functions.values():
            model.opset_imports.update({**function.opset_imports, **model.opset_imports})
    return driver.record


class _Driver:
    """A round visits every node with fresh facts. The last round is the one that finds nothing to do."""

    def __init__(self, model: ir.Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._assumptions = Assumptions(settings.distinct_dims)
        self._recent: deque[str] = deque(maxlen=MOST_ROUNDS)
        self.record = Record()

    def run(self) -> None:
        if self._settings.max_edits == 0:
            return
        self._run_passes(late=False)
        self._round(late=False)
        for _ in range(MOST_ROUNDS):
            if self._round(late=True):
                continue
            if not self._run_passes(late=True):
                return
            self._run_passes(late=False)
        raise self._endless()

    def _run_passes(self, late: bool) -> bool:
        """A late pass yields to the node rules as soon as it has changed something."""
        for rule in self._settings.rules:
            if not isinstance(rule, ModelPass) or rule.late != late:
                continue
            try:
                count = rule.run(self._model, self._settings)
            except OnnxkitError:
                raise
            except Exception as error:
                raise _failure(rule, None, error) from error
            if count:
                self._count(Edit(rule.name), count)
                if late:
                    return True
        return False

    def _round(self, late: bool) -> bool:
        before = self.record.edits, dict(self._assumptions.minimums)
        self.record.refusals, self._analyses = [], Analyses(self._model)
        for root in reversed(walk.roots(self._model)):
            try:
                self._sweep(root, late)
            finally:
                if root is not self._model.graph:
                    constants.lower_initializers(root)
        return before != (self.record.edits, self._assumptions.minimums)

    def _sweep(self, root: ir.Graph, late: bool) -> None:
        names, is_main = rename_shadows(root), root is self._model.graph
        constants.lift_constant_nodes(root)
        self.record.facts = facts = Facts(root, self._assumptions if is_main else None, is_function=not is_main)
        editor = Editor(facts, names, self._analyses)
        builder = Builder(editor, self._settings.target, self._settings.explains)
        rules = [rule for rule in self._settings.rules if isinstance(rule, NodeRule) and (late or not rule.late)]
        rules_for = cache(lambda op: [rule for rule in rules if op in rule.ops or not rule.ops])
        total, start = len(editor.pending), self.record.edits
        with progress("rewriting", total, "node") as bar:
            while (node := editor.next_node()) is not None:
                builder.node = node
                # Simplifying a body that can only fail would show its fault to the checker.
                if node.graph is not root and facts.always_fails(node.graph):
                    continue
                if not self._visit(rules_for(walk.op_name(node)), builder, editor):
                    editor.index.add_node(node)
                elif self.record.edits - start > EDITS_PER_NODE * total + _EDIT_ALLOWANCE:
                    raise self._endless()
                bar.update(max(0, total - len(editor.pending) - bar.n))
        if self.record.edits > start and not walk.is_sorted(root):
            try:
                root.sort()
            except ValueError:
                raise RuleError(f"a rule made a cycle; the last to fire were {self._recent_rules()}") from None

    def _visit(self, rules: Sequence[NodeRule], builder: Builder, editor: Editor) -> bool:
        """Try the rules at the builder's node, until one changes the graph."""
        node = builder.node
        if not node.domain and builder.schema(node) is None:
            return False
        for rule in rules:
            try:
                if (built := rule.apply(builder)) is not None and self._commit(rule, built, builder, editor):
                    return True
            except UnbuildableError as obstacle:
                builder.decline(str(obstacle))
            except TooComplexError:
                builder.decline("its sizes are too complex to reason about")
            except (OnnxkitError, _EnoughEditsError):
                raise
            except Exception as error:
                raise _failure(rule, node, error) from error
            builder.discard()
            if builder.refusal is not None:
                self.record.refusals.append(Refusal(rule.name, walk.describe(node), *builder.refusal))
                builder.refusal = None
        return False

    def _commit(self, rule: NodeRule, built: Replacement, builder: Builder, editor: Editor) -> bool:
        assert built is not None
        node, record = builder.node, self.record
        swaps = built if isinstance(built, Mapping) else pair_up(node.outputs, built)
        is_sketched = rule.name not in record.examples or record.edits + 1 == self._settings.max_edits
        names = _output_names(swaps) if is_sketched else {}
        if (added := builder.commit(swaps)) is None:
            return False
        builder.refusal = None
        if node.graph is not None:
            editor.queue([node])
        self._count(_sketch(rule, editor, names, added) if is_sketched else Edit(rule.name), 1)
        return True

    def _count(self, edit: Edit, count: int) -> None:
        record = self.record
        record.counts[edit.rule] += count
        record.edits += 1
        record.examples.setdefault(edit.rule, edit)
        self._recent.append(edit.rule)
        if record.edits == self._settings.max_edits:
            record.last_edit, record.facts = edit, None
            raise _EnoughEditsError

    def _recent_rules(self) -> str:
        return ", ".join(name for name, _ in Counter(self._recent).most_common(5))

    def _endless(self) -> RuleError:
        return RuleError(f"the rules never reach a fixed point; these keep firing: {self._recent_rules()}")


def _failure(rule: Rule, node: ir.Node | None, error: Exception) -> RuleError:
    place = "" if node is None else f" at {walk.describe(node)}"
    return RuleError(f"rule {rule.name} raised {type(error).__name__}{place}: {error}; --skip {rule.name} avoids it")


def _output_names(swaps: Mapping[ir.Value, ir.Value]) -> dict[ir.Node, list[str]]:
    """Taken before an edit, which hands the old values to the new nodes."""
    producers = (value.producer() for value in swaps)
    return {node: [value.name or "" for value in node.outputs] for node in producers if node is not None}


def _sketch(rule: Rule, editor: Editor, names: dict[ir.Node, list[str]], added: list[ir.Node]) -> Edit:
    def sketch(node: ir.Node, inputs: Sequence[ir.Value | None]) -> NodeSketch:
        outputs = names.get(node) or [value.name or "" for value in node.outputs]
        return NodeSketch.of(node, inputs, outputs)

    removed = tuple(sketch(node, inputs) for node, inputs in reversed(editor.erased))
    return Edit(rule.name, removed, tuple(sketch(node, node.inputs) for node in added))
