"""Applies edits to one graph, keeps it valid, and says which nodes they touch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

import onnx_ir as ir

from onnxkit.graph import constants, edges, marks, walk
from onnxkit.graph.erase import erase
from onnxkit.graph.names import Names
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite.index import Index
from onnxkit.shapes.facts import Facts

_LONGEST_SEARCH = 32
_LARGEST_COPY = 1024
"""The most elements that are stored a second time to spare an output its Identity node."""


class Editor:
    def __init__(self, facts: Facts, names: Names, touch: Callable[[Sequence[ir.Node]], None]) -> None:
        self.facts, self.names, self.index, self._touch = facts, names, Index(facts), touch
        self.pinned = marks.pinned(facts.root)
        self._positions = {node: position for position, node in enumerate(walk.nodes(facts.root))}
        self._positions_hold = True
        weights = (value.const_value for value in facts.root.initializers.values())
        self.weight_elements = sum(tensor.size for tensor in weights if tensor is not None)
        for value in facts.root.inputs:
            self.index.add_value(value)

    def is_returned(self, value: ir.Value) -> bool:
        """Whether something other than a node refers to the value by its name."""
        return value.is_graph_output() or value in self.pinned

    def is_used(self, value: ir.Value) -> bool:
        return edges.is_read(value) or value in self.pinned

    def precedes(self, value: ir.Value, node: ir.Node) -> bool:
        """Whether the value is alive and certainly does not depend on the node."""
        if value.graph is None:
            return False
        producer = value.producer()
        return producer is None or (self._positions_hold and self._positions[producer] < self._positions[node])

    def would_change(self, old: ir.Value, new: ir.Value) -> bool:
        """An output that only copies a value cannot do without its Identity."""
        if old is new or not self.is_used(old):
            return False
        if edges.use_count(old) or (producer := old.producer()) is None:
            return edges.use_count(old) > 0
        is_copy = (producer.op_type, producer.domain, producer.inputs) == ("Identity", "", (new,))
        return not is_copy or self.may_hand_over(new, old) or self._cheap_copy(new) is not None

    def may_hand_over(self, new: ir.Value, old: ir.Value) -> bool:
        """Whether the node of `new` can produce `old` in its place."""
        source = new.producer()
        return source is not None and source.graph in (old.graph, None) and not self.is_returned(new)

    def _cheap_copy(self, value: ir.Value) -> Tensor | None:
        tensor = constants.tensor_of(value) if self.facts.opset >= 9 else None  # before that, Constant held only floats
        is_cheap = tensor is not None and (tensor.size <= _LARGEST_COPY or value.graph is None)
        return tensor if is_cheap else None

    def replace(self, nodes: list[ir.Node], weights: list[ir.Value], swaps: Mapping[ir.Value, ir.Value]) -> None:
        """Insert staged nodes and constants, and replace each old value by its new one."""
        first = next(iter(swaps))
        replaced = [node for old in swaps if (node := old.producer()) is not None]
        anchor = min(replaced, key=self._positions.__getitem__, default=None)
        graph, stem = first.graph if anchor is None else anchor.graph, first.name
        assert graph is not None
        self._place(graph, anchor, nodes, swaps.values(), stem)
        is_outer = graph is not self.facts.root and self._reads_outer_weight(replaced)
        renamed: dict[ir.Value, ir.Value] = {}
        for old, new in swaps.items():
            self._replace(old, renamed.get(new, new), nodes, renamed)
        if is_outer:  # where another branch may share it
            self._store(self.facts.root, [weight for weight in weights if _is_large(weight)], stem)
        self._store(graph, [weight for weight in weights if weight.graph is None], stem)
        erased: list[ir.Node] = []
        old_results = [value for node in replaced for value in node.outputs]
        for value in dict.fromkeys([*old_results, *swaps, *swaps.values()]):
            erased += self._release(value)
        _inherit_metadata(nodes, swaps, erased)
        for node in reversed(nodes):
            self._touch(walk.with_bodies(node)[::-1])

    def _reads_outer_weight(self, nodes: Sequence[ir.Node]) -> bool:
        """Whether these nodes do, or those that only they read."""
        pending = list(nodes)
        for node in islice(pending, _LONGEST_SEARCH):
            operands = walk.operands(node)
            if any(value.graph is self.facts.root and _is_large(value) for value in operands):
                return True
            pending += (source for value in operands if edges.use_count(value) == 1 and (source := value.producer()))
        return False

    def interpose(self, nodes: list[ir.Node], weights: list[ir.Value], swaps: Mapping[ir.Value, ir.Value]) -> None:
        """Like `replace`, for one new value that is computed from the old one."""
        ((old, new),) = swaps.items()
        added = {inner for node in nodes for inner in walk.with_bodies(node)}
        source = old.producer()
        reads = [use for use in old.uses() if use.node.graph is not None and use.node not in added]
        self.insert(old.graph, nodes, weights, [new])
        if source is None:
            for node, index in reads:
                edges.set_input(node, index, new)
        else:  # the new nodes now compute the old value, so that its readers and its name need not change
            edges.swap_producers(old, new)
            for node, index in [use for use in old.uses() if use.node in added]:
                edges.set_input(node, index, new)
            new.name = self.names.fresh(f"{old.name}/before")
            marks.inherit(nodes, [source])
        self._touch([use.node for use in reads])

    def insert(
        self, graph: ir.Graph | None, nodes: list[ir.Node], weights: list[ir.Value], results: Sequence[ir.Value]
    ) -> None:
        """Put staged nodes after the last of their operands."""
        assert graph is not None
        operands = [value for node in nodes for value in walk.operands(node) if value.graph is not None]
        sources = (node for value in operands if (node := value.producer()) is not None and node.graph is graph)
        stem = operands[0].name if operands else "constant"
        self._place(graph, max(sources, key=self._positions.__getitem__, default=None), nodes, (), stem, is_after=True)
        self._store(graph, weights, stem, results)
        self._touch(nodes[::-1])

    def _place(
        self,
        graph: ir.Graph,
        anchor: ir.Node | None,
        nodes: list[ir.Node],
        results: Iterable[ir.Value],
        stem: str | None,
        is_after: bool = False,
    ) -> None:
        """Without an anchor, the nodes go first."""
        position = -1 if anchor is None else self._positions[anchor]
        for node in nodes:
            for inner in walk.with_bodies(node):
                self._positions[inner] = position
                self.facts.owners.update(dict.fromkeys(walk.subgraphs(inner), inner))
            for value in node.outputs:
                if value.name is None:
                    value.name = self.names.fresh(f"{stem}/{node.op_type}")
            if node.domain:
                self.facts.opsets.setdefault(node.domain, node.version or 1)
        for read in (*results, *(value for node in nodes for value in node.inputs)):
            if read is not None and (source := read.producer()) is not None and self._positions[source] > position:
                self._positions_hold = False
        if nodes and anchor is not None:
            (graph.insert_after if is_after else graph.insert_before)(anchor, nodes)
        elif nodes and len(graph):
            graph.insert_before(graph[0], nodes)
        elif nodes:
            graph.extend(nodes)

    def _store(self, graph: ir.Graph, weights: list[ir.Value], stem: str | None, kept: Sequence[ir.Value] = ()) -> None:
        for value in weights:
            if edges.is_read(value) or value in kept:
                graph.initializers[value.name or self.names.fresh(f"{stem}/{_role(self.facts, value)}")] = value
            else:
                self.index.forget_constant(value, graph)

    def _replace(self, old: ir.Value, new: ir.Value, nodes: list[ir.Node], renamed: dict[ir.Value, ir.Value]) -> None:
        self._touch(list(edges.readers(old))[::-1])
        producer = old.producer()
        # Where it can, the old value lives on as the new node's output, so that a name keeps its meaning.
        keeps_name = producer is not None and (self.is_returned(old) or new.producer() in nodes)
        if keeps_name and self.may_hand_over(new, old) and new not in renamed.values():
            self._touch(list(edges.readers(new)))
            edges.redirect(new, old)
            edges.swap_producers(old, new)
            renamed[new] = old
            return
        edges.redirect(old, new)
        if producer is not None and self.is_returned(old):
            nodes.append(self._forward(old, new, producer))
        elif producer is not None and new.name is None:  # a folded value
            new.name, old.name = old.name, ""

    def _forward(self, output: ir.Value, value: ir.Value, producer: ir.Node) -> ir.Node:
        """Give a graph output, which must keep its name, a node that copies the value."""
        stand_in = ir.Value(name="")
        if (tensor := self._cheap_copy(value)) is not None:
            copy = constants.constant_node(stand_in, tensor)
        else:
            copy = ir.Node("", "Identity", [value], outputs=[stand_in], name="")
        self._positions[copy] = self._positions[producer]
        assert producer.graph is not None
        producer.graph.insert_before(producer, copy)
        edges.swap_producers(output, stand_in)
        return copy

    def _release(self, value: ir.Value) -> list[ir.Node]:
        """Erase what only this value kept alive, now that it may have lost its last reader."""
        released, erased = [value], []
        while released:
            value = released.pop()
            if self.is_used(value):
                if edges.use_count(value) == 1:
                    self._touch(list(edges.readers(value)))
            elif (node := value.producer()) is not None:
                if node.graph is not None and not any(map(self.is_used, node.outputs)):
                    released += walk.operands(node)
                    erased.append(node)
                    erase(node)
            elif value.is_initializer() and not value.is_graph_input() and value.graph is not None:
                self.index.forget_constant(value, value.graph)
                del value.graph.initializers[value.name or ""]

        return erased


def _inherit_metadata(nodes: list[ir.Node], swaps: Mapping[ir.Value, ir.Value], erased: list[ir.Node]) -> None:
    """The last new node takes the name and notes of the first that went, and all take the inherited marks."""
    if not erased:
        return
    gone = erased[0]
    if nodes and not nodes[-1].name and not (gone.name and any(node.name == gone.name for node in nodes)):
        nodes[-1].name, nodes[-1].doc_string = gone.name, gone.doc_string
        nodes[-1].metadata_props.update(gone.metadata_props)
    twins = (
        node for value in swaps.values() if (node := value.producer()) is not None and node.op_type == gone.op_type
    )
    marks.inherit(nodes or twins, erased)


def _is_large(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size > _LARGEST_COPY


def _role(facts: Facts, constant: ir.Value) -> str:
    """What the constant's first reader calls it, such as `shape`."""
    if (reader := next(edges.readers(constant), None)) is None:
        return "constant"
    schema, index = facts.schema(reader), reader.inputs.index(constant)
    return schema.inputs[index] if schema and index < len(schema.inputs) else "constant"
