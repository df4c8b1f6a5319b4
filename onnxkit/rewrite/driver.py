"""Runs rules to a fixed point."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial

import onnx_ir as ir

from onnxkit.errors import OnnxkitError, RuleError
from onnxkit.graph import constants, marks, walk
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.builder import Builder
from onnxkit.rewrite.decompositions import DecompositionGuard
from onnxkit.rewrite.kept_functions import kept_as_function
from onnxkit.rewrite.listener import Edit, Listener
from onnxkit.rewrite.pattern.prefilter import source_ops
from onnxkit.rewrite.record import Refusal
from onnxkit.rewrite.rewriter import Rewriter
from onnxkit.rewrite.rule import ModelPass, NodeRule, Rule, pair_up, rule_failure
from onnxkit.rewrite.settings import Settings
from onnxkit.rewrite.stage import Stage
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.shapes.polynomial import TooComplexError
from onnxkit.terminal import progress

MOST_ROUNDS = 100
EDITS_PER_NODE = 20
"""In one round, beyond a fixed allowance. Rules that need more are undoing each other."""
_EDIT_ALLOWANCE = 2000


@dataclass
class FixedPoint:
    edits: int = 0
    refusals: list[Refusal] = field(default_factory=list)
    """About the nodes that are left."""
    facts: Facts | None = None
    """About the main graph."""


def rewrite(model: ir.Model, settings: Settings, listeners: Iterable[Listener] = ()) -> FixedPoint:
    """Edit the model in place until no rule applies."""
    with walk.collector_paused():
        return _Driver(model, settings, listeners).run()


class _Driver(Listener):
    """A round visits every node with fresh facts. The last round is the one that finds nothing to do."""

    def __init__(self, model: ir.Model, settings: Settings, listeners: Iterable[Listener]) -> None:
        self._model, self._settings = model, settings
        self._listeners = [DecompositionGuard(model, settings.rules), self, *listeners]
        self._assumptions = Assumptions(settings.distinct_dims)
        self._recent: deque[str] = deque(maxlen=MOST_ROUNDS)
        self._pending: dict[ir.Node, None] = {}
        """The worklist, with the next node last."""
        self._result = FixedPoint()
        self._rules_for = cache(partial(_rules_for, settings))

    def touched(self, nodes: Sequence[ir.Node]) -> None:
        self._pending.update(dict.fromkeys(nodes))

    def committed(self, edit: Edit) -> None:
        self._result.edits += 1
        self._recent.append(edit.rule)

    def run(self) -> FixedPoint:
        self._run_passes(late=False)
        self._round(late=False)
        for _ in range(MOST_ROUNDS):
            if self._round(late=True):
                continue
            if not self._run_passes(late=True):
                return self._result
            self._run_passes(late=False)
        raise self._endless()

    def _rewriter(self) -> Rewriter:
        return Rewriter(self._model, self._settings, listeners=self._listeners, assumptions=self._assumptions)

    def _run_passes(self, late: bool) -> bool:
        """A late pass yields to the node rules as soon as it has changed something."""
        before = self._result.edits
        for rule in (rule for rule in self._settings.rules if isinstance(rule, ModelPass) and rule.late == late):
            with self._rewriter() as rewriter, _naming(rule):
                rewriter.rule = rule.name
                rule.run(rewriter)
            if late and self._result.edits > before:
                return True
        return False

    def _round(self, late: bool) -> bool:
        before = self._result.edits, dict(self._assumptions.minimums)
        self._result.refusals = []
        with self._rewriter() as rewriter:
            for root in walk.roots(self._model):
                constants.lift_constant_nodes(root)
            for root in reversed(walk.roots(self._model)):
                stage = rewriter.stage(root)
                self._result.facts = stage.editor.facts
                for node in self._worklist(stage.editor.facts):
                    if not self._visit(
                        self._rules_for(walk.op_name(node), source_ops(node), late), rewriter, node, stage
                    ):
                        stage.editor.index.add_node(node)
        return before != (self._result.edits, self._assumptions.minimums)

    def _worklist(self, facts: Facts) -> Iterator[ir.Node]:
        self._pending = pending = dict.fromkeys(reversed(list(walk.nodes(facts.root))))
        total = len(pending)
        limit = self._result.edits + EDITS_PER_NODE * total + _EDIT_ALLOWANCE
        with progress("rewriting", total, "node") as bar:
            while pending:
                node, _ = pending.popitem()
                # Simplifying a body that can only fail would show its fault to the checker.
                if node.graph is facts.root or (node.graph is not None and not facts.always_fails(node.graph)):
                    yield node
                if self._result.edits > limit:
                    raise self._endless()
                if not bar.disable:
                    bar.update(max(0, total - len(pending) - bar.n))

    def _visit(self, rules: Sequence[NodeRule], rewriter: Rewriter, node: ir.Node, stage: Stage) -> bool:
        """Try the rules at the node, until one changes the graph."""
        b, explains = rewriter.at(node), self._settings.explains
        if not node.domain and b.schema(node) is None:
            return False
        for rule in rules:
            try:
                if (built := (rule.explain if explains else rule.apply)(b, node)) is not None:
                    swaps = pair_up(node.outputs, built)
                    if self._commit(rule, swaps, rewriter, b, stage):
                        return True
            except UnbuildableError as obstacle:
                b.decline(str(obstacle))
            except TooComplexError:
                b.decline("its sizes are too complex to reason about")
            except OnnxkitError:
                raise
            except Exception as error:
                raise rule_failure(rule, node, error) from error
            if stage.nodes or stage.weights:
                stage.discard()
            if stage.refusal is not None or explains:
                reason = stage.refusal or ("the function returned None",)
                self._result.refusals.append(Refusal(rule.name, walk.describe(node), *reason))
                stage.refusal = None
        return False

    def _commit(
        self, rule: NodeRule, swaps: Mapping[ir.Value, ir.Value], rewriter: Rewriter, b: Builder, stage: Stage
    ) -> bool:
        if not (changes := {old: new for old, new in swaps.items() if stage.editor.would_change(old, new)}):
            if self._settings.explains:
                b.decline("the function returned what is there already")
            return False
        rewriter.rule = rule.name
        if rule.keeps_function and self._is_opaque(stage.editor.facts.root):  # or it would call itself
            return False
        with kept_as_function(self._model, swaps, rule.name) if rule.keeps_function else nullcontext():
            rewriter.replace(changes)
        stage.refusal = None
        if b.node.graph is not None:
            self.touched([b.node])
        return True

    def _is_opaque(self, root: ir.Graph) -> bool:
        functions = () if root is self._model.graph else self._model.functions.values()
        return any(function.graph is root and marks.OPAQUE in function.metadata_props for function in functions)

    def _endless(self) -> RuleError:
        recent = ", ".join(name for name, _ in Counter(self._recent).most_common(5))
        return RuleError(f"the rules never reach a fixed point; these keep firing: {recent}")


def _rules_for(settings: Settings, op: str, sources: frozenset[str], late: bool) -> list[NodeRule]:
    """The rules worth trying at a node whose inputs come from these ops."""
    op_type = op.rpartition("::")[2]
    rules = (rule for rule in settings.rules if isinstance(rule, NodeRule) and (op in rule.ops or not rule.ops))
    due = (rule for rule in rules if late or not rule.late)
    return [rule for rule in due if settings.explains or rule.admits(op_type, sources)]


@contextmanager
def _naming(rule: Rule) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OnnxkitError) and not isinstance(error, UnbuildableError):
            raise
        raise rule_failure(rule, None, error) from error
