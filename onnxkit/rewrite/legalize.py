"""Lowers the nodes that a target finds illegal, after MLIR's dialect conversion.

A lowering knows no target. Each node that it builds is folded if it can be, and is lowered in turn if it is illegal.
If that fails, the next lowering is tried. So the graph changes only where the whole replacement is legal.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxkit.errors import OnnxkitError
from onnxkit.graph import constants, schemas, walk
from onnxkit.graph.clone import Cloner
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.builder import Builder, Built
from onnxkit.rewrite.rewriter import Rewriter
from onnxkit.rewrite.rule import Lowering, ModelPass, NodeRule, Rule, pair_up, rule_failure
from onnxkit.rewrite.runnable import kernel_obstacle, type_obstacle
from onnxkit.shapes import dims
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import TooComplexError
from onnxkit.targets.kinds import Kind, kind_of

NO_LOWERING = "onnxkit has no lowering for it"
_LONGEST_CHAIN = 6
_MOST_ROUNDS = 8
_BRIDGES = ("Cast", "Reshape")
"""They may stay illegal at the edge of a replacement, where they cancel against those of the neighbour's."""
_CONTAINER_OPS = (
    "Optional",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SplitToSequence",
)
"""They have no lowering of their own, and go when their readers are lowered."""

Swaps = Mapping[ir.Value, ir.Value]


class Legalizer:
    def __init__(self, lowerings: Iterable[Lowering], folds: Iterable[Rule]) -> None:
        """`folds` are the rules that turn a new node into constants, or into one of its inputs."""
        self._lowerings = list(lowerings)
        self._rounds: Counter[tuple[Lowering, Kind]] = Counter()
        self._folds: defaultdict[str | None, list[NodeRule]] = defaultdict(list)
        for fold in folds:
            assert isinstance(fold, NodeRule)
            for op in fold.ops or [None]:
                self._folds[op].append(fold)

    @property
    def names(self) -> set[str]:
        return {lowering.name for lowering in self._lowerings}

    def as_rule(self) -> Rule:
        """A late pass, so that nothing is lowered that the other rules would remove."""
        return ModelPass("legalize", "Lowers each illegal node.", True, self.lower_all)

    def lower_all(self, rewriter: Rewriter) -> None:
        foreign_ops = _foreign_ops(rewriter.model)
        used: set[tuple[Lowering, Kind]] = set()
        for root in walk.roots(rewriter.model):
            index = rewriter.stage(root).editor.index
            for node in list(walk.nodes(root)):
                if node.graph is not None and rewriter.at(node).limit_on(node) is not None:
                    used.update(self._lower(rewriter, node))
                if node.graph is not None:
                    index.add_node(node)
        self._rounds.update(used)
        _drop_definitions(rewriter.model, foreign_ops)

    def obstacle(self, rewriter: Rewriter, node: ir.Node) -> str | None:
        """Why the node cannot be lowered, or None if it can. The graph stays as it is."""
        try:
            _LoweringBuilder(self, rewriter.at(node)).replacement()
        except UnbuildableError as error:
            return str(error)
        finally:
            rewriter.discard()
        return None

    def lowerings_for(self, kind: Kind) -> list[Lowering]:
        """But for those whose work the other rules keep undoing."""
        fitting = (lowering for lowering in self._lowerings if kind.op in lowering.ops or not lowering.ops)
        return [lowering for lowering in fitting if self._rounds[lowering, kind] < _MOST_ROUNDS]

    def folds_for(self, op: str) -> list[NodeRule]:
        return [*self._folds[op], *self._folds[None]]

    def _lower(self, rewriter: Rewriter, node: ir.Node) -> list[tuple[Lowering, Kind]]:
        """Returns the lowering that was applied, if any, with the node's kind."""
        builder, facts = _LoweringBuilder(self, rewriter.at(node)), rewriter.facts(node.graph)
        try:
            lowering, swaps = builder.replacement()
        except UnbuildableError:
            rewriter.discard()
            return []
        kind = kind_of(facts, node)
        rewriter.rule = builder.credited(swaps).name
        vague = [old for old, new in swaps.items() if _says_more(facts[new], facts[old])]
        rewriter.replace(swaps)
        facts.forget_values(vague)  # so that the readers are lowered in this pass too
        return [(lowering, kind)]


class _LoweringBuilder(Builder):
    """A builder whose every call gives legal values. Its `node` stays the one in the graph, however deep the chain."""

    def __init__(self, legalizer: Legalizer, plain: Builder) -> None:
        super().__init__(plain._stage, plain._settings, plain._analyses)
        self.node, self._legalizer, self._plain = plain.node, legalizer, plain
        self._chain: list[tuple[Lowering, Kind]] = []
        self._bridges: dict[ir.Node, str] = {}
        """Each illegal Cast or Reshape, with the reason."""
        self._lowers_in_turn = True
        self._of_own_op: list[Lowering] = []
        """The lowerings that were applied to the node and to its other forms, innermost first."""

    def credited(self, swaps: Swaps) -> Lowering:
        """The lowering to name. One that gave the op another form says little, if that was then lowered away."""
        keeps_op = any(node.op_type == self.node.op_type for node in self._stage.needed(swaps.values()))
        return self._of_own_op[-1 if keeps_op else 0]

    def replacement(self) -> tuple[Lowering, Swaps]:
        """Raises UnbuildableError, with the first reason that a lowering gave."""
        lowering, swaps = self._first_lowering(self.node, self._require_complete)
        self._stage.judged.update(self._stage.nodes)
        return lowering, swaps

    def is_used(self, value: ir.Value) -> bool:
        """All the outputs of a node that is being built were asked for."""
        return value.graph is None or super().is_used(value)

    def if_legal(self, build: Callable[[], Built]) -> Built | None:
        before, self._lowers_in_turn = self._lowers_in_turn, False
        try:
            return super().if_legal(build)
        finally:
            self._lowers_in_turn = before

    def inline(
        self,
        body: ir.Graph,
        *inputs: ir.Value | None,
        name: Callable[[str], str] | None = None,
        attributes: Mapping[str, ir.Attr] | None = None,
    ) -> list[ir.Value]:
        cloner = Cloner(dict(zip(body.inputs, inputs, strict=True)), name or self._editor.names.fresh, attributes)
        for weight in body.initializers.values():
            cloner.values.setdefault(weight, self.constant(weight.const_value))
        for original in body:
            self._stage.nodes.append(node := cloner.node(original))
            for value in node.outputs:
                value.type, value.shape = None, None  # they may describe another call or iteration
            cloner.values.update(zip(original.outputs, self._legal_results(node), strict=True))
        return [cloner.values.get(value) or value for value in body.outputs]

    def _make(self, domain: str, op_type: str, /, *inputs: Any, outputs: int = 0, **keywords: Any) -> Any:
        if op_type == "Reshape" and not domain and len(inputs) == 2:
            inputs = self._unshaped(*inputs, keywords.get("allowzero")), inputs[1]
        made = super()._make(domain, op_type, *inputs, outputs=outputs or 1, **keywords)
        results = self._legal_results(made[0].producer())
        return tuple(results) if outputs else results[0]

    def _unshaped(self, data: Any, target: Any, allowzero: object) -> Any:
        """What a new Reshape reads, if a second one does not need the shape between them."""
        source = data.producer() if isinstance(data, ir.Value) else None
        if source is None or source.graph is not None or walk.op_name(source) != "Reshape":
            return data
        sizes = self.elements(target) if isinstance(target, ir.Value) else [int(size) for size in target]
        copies_no_size = sizes is not None and (allowzero or all(map(dims.is_nonzero, sizes)))
        return source.inputs[0] if copies_no_size else data

    def _legal_results(self, node: ir.Node) -> Sequence[ir.Value]:
        if (obstacle := type_obstacle(self, node)) is not None:
            raise UnbuildableError(obstacle)
        if walk.op_name(node) in _CONTAINER_OPS:
            return node.outputs
        swaps = self._folded(node)
        if swaps is None and (reason := self._why_illegal(node)) is not None:
            if node.op_type in _BRIDGES and any(kind.op == node.op_type for _, kind in self._chain):
                raise UnbuildableError(reason)  # one illegal Cast is not worth another
            if not self._lowers_in_turn:
                raise UnbuildableError(reason)
            try:
                swaps = self._first_lowering(node)[1]
            except UnbuildableError:
                if walk.op_name(node) not in _BRIDGES:
                    raise UnbuildableError(reason) from None
                self._bridges[node] = reason
        return [(swaps or {}).get(value, value) for value in node.outputs]

    def _why_illegal(self, node: ir.Node) -> str | None:
        if (limit := self.limit_on(node)) is not None:
            return f"it would need {walk.op_name(node)}, and {limit}"
        return kernel_obstacle(self, node, self._settings.target)

    def _folded(self, node: ir.Node) -> Swaps | None:
        if self.schema(node) is None:
            return None
        if (held := constants.tensor_of(node.outputs[0])) is not None:
            return {node.outputs[0]: self.constant(held)}
        self._plain.node = node
        try:
            for fold in self._legalizer.folds_for(node.op_type):
                if (built := fold.apply(self._plain, node)) is not None:
                    return pair_up(node.outputs, built)
        finally:
            self._plain.node = self.node
        return None

    def _first_lowering(
        self, node: ir.Node, check: Callable[[Swaps], None] = lambda swaps: None
    ) -> tuple[Lowering, Swaps]:
        kind, reasons = kind_of(self._facts, node), []
        is_understood = self.schema(node) is not None or _is_foreign(node, self.opset)
        for lowering in self._legalizer.lowerings_for(kind) if is_understood else ():
            if (lowering, kind) in self._chain or len(self._chain) >= _LONGEST_CHAIN:
                continue
            self._chain.append((lowering, kind))
            count = len(self._of_own_op)
            try:
                if (swaps := self._applied(lowering, node)) is not None:
                    check(swaps)
                    if all(outer.op == kind.op for _, outer in self._chain):
                        self._of_own_op.append(lowering)
                    return lowering, swaps
            except UnbuildableError as error:
                reasons.append(str(error))
            finally:
                self._chain.pop()
            del self._of_own_op[count:]
        raise UnbuildableError(reasons[0] if reasons else NO_LOWERING)

    def _applied(self, lowering: Lowering, node: ir.Node) -> Swaps | None:
        self._stage.refusal = None
        try:
            built = lowering.apply(self, node)
        except TooComplexError:
            raise UnbuildableError("its sizes are too complex to reason about") from None
        except OnnxkitError:
            raise
        except Exception as error:
            raise rule_failure(lowering, self.node, error) from error
        refusal, self._stage.refusal = self._stage.refusal, None
        if built is None and refusal is not None:
            raise UnbuildableError(refusal[0])
        return None if built is None else pair_up(node.outputs, built)

    def _require_complete(self, swaps: Swaps) -> None:
        """The replacement must free the node, and hold no illegal node but bridges to its neighbours."""
        added = self._stage.needed(swaps.values())
        if self.node not in self._stage.freed(swaps, added):
            raise UnbuildableError("some of its outputs would still be needed")
        for maker in (node for node in added if walk.op_name(node) in _CONTAINER_OPS):
            if all(map(self.dtype, self.node.outputs)) and (reason := self._why_illegal(maker)) is not None:
                raise UnbuildableError(reason)
        for bridge in filter(self._bridges.__contains__, added):
            is_at_edge = bridge.outputs[0] in swaps.values() or walk.operands(bridge)[0].graph is not None
            if not is_at_edge:
                raise UnbuildableError(self._bridges[bridge])


def _says_more(new: Fact, old: Fact) -> bool:
    def fixed_sizes(fact: Fact) -> int:
        return -1 if fact.shape is None else sum(isinstance(size, int) for size in fact.shape)

    return old.dtype is None or fixed_sizes(new) > fixed_sizes(old)


def _foreign_ops(model: ir.Model) -> set[ir.OperatorIdentifier]:
    return {node.op_identifier() for node in walk.model_nodes(model) if node.domain}


def _drop_definitions(model: ir.Model, earlier_ops: set[ir.OperatorIdentifier]) -> None:
    """Drop the functions that only lowered nodes called. Once a domain's last node goes, so do the unused imports."""
    if not earlier_ops:
        return
    while uncalled := (earlier_ops - _foreign_ops(model)).intersection(model.functions):
        for identifier in uncalled:
            del model.functions[identifier]
    needed = {domain for domain, _, _ in (*_foreign_ops(model), *model.functions)}
    if any(domain not in needed for domain, _, _ in earlier_ops):  # onnxruntime imports every domain that it knows
        for root in walk.roots(model):
            for domain in root.opset_imports.keys() - needed - {""}:
                del root.opset_imports[domain]


def _is_foreign(node: ir.Node, opset: int) -> bool:
    """Whether the standard does not define the op. onnxruntime has a few of its own in the standard's domain."""
    return bool(node.domain) or schemas.schema(node.op_type, opset) is None
