"""Shows the inner tensors of a model, also those inside If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxkit.graph import edges, traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.io.copy import copy
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.shapes.fact import Fact
from onnxkit.verify.executable import Executable


class Taps:
    """A copy of a model that gets further outputs and inputs. `values` holds its tensors by name."""

    def __init__(self, model: ir.Model, in_place: bool = False) -> None:
        self.model = model if in_place else copy(model)
        self.rewriter = Rewriter(self.model, VERBATIM)
        self.facts = self.rewriter.facts()
        graphs = walk.graphs(self.model.graph)
        self.values = {value.name or "": value for graph in graphs for value in walk.own_values(graph)}

    def can_show(self, value: ir.Value) -> bool:
        return value.graph is self.model.graph or (self.can_reach(value.graph) and self.facts[value].dtype is not None)

    def can_reach(self, body: ir.Graph | None) -> bool:
        owners = [self.facts.owners[graph] for graph in self.facts.scopes(body)[:-1]]
        return self.facts.opset >= 9 and all(
            self.facts.schema(owner) and owner.op_type in traits.CONTROL_FLOW_OPS for owner in owners
        )

    def show(self, value: ir.Value) -> str:
        """The name of an output that holds the value.

        One from a subgraph comes flattened, with its iterations one after another, and empty if it never ran.
        """
        dtype = None if value.graph is self.model.graph else self.facts[value].dtype
        self.rewriter.insert(value)
        while (body := value.graph) is not None and body is not self.model.graph:
            assert dtype is not None
            value = self._lifted(self.rewriter.after(value).Reshape(value, [-1]), body, dtype)
        if not value.is_graph_output():
            self.model.graph.outputs.append(value)
        return value.name or ""

    def show_whole(self, value: ir.Value) -> ir.Value:
        """Like `show`, but with its axes, and a further first one for the iterations of each Loop or Scan."""
        while (body := value.graph) is not None and body is not self.model.graph:
            fact, node = self.facts[value], self.facts.owners[body]
            assert fact.dtype is not None
            rank = None if fact.shape is None else len(fact.shape) + (node.op_type != "If")
            nothing = np.zeros([0] * (1 if rank is None else rank), fact.dtype.numpy())
            value = self._further_output(node, body, self.rewriter.after(value).Identity(value), nothing)
            value.shape = None if rank is None else ir.Shape([None] * rank)
            self.facts.assume([value], [self.facts.declared(value)])
        self.rewriter.add_output(value)
        return value

    def input(self, dtype: ir.DataType) -> ir.Value:
        return self.rewriter.add_input(self.rewriter.names().unused("tap"), dtype)

    def executable(self) -> Executable:
        with self.rewriter:
            return Executable(self.model)

    def _lifted(self, flat: ir.Value, body: ir.Graph, dtype: ir.DataType) -> ir.Value:
        """The same elements, as a new output of the body's node."""
        rewriter, node, nothing = self.rewriter, self.facts.owners[body], np.zeros(0, dtype.numpy())
        if node.op_type == "Loop":  # carried along, since a stacked output cannot change its size
            rewriter.insert(flat)
            position, result = len(node.inputs) - 2, self._vector(dtype)
            body.inputs.append(so_far := self._vector(dtype))
            self._return(body, 1 + position, rewriter.after(flat).Concat(so_far, flat, axis=0), dtype)
            node.resize_inputs(len(node.inputs) + 1)
            rewriter.rewire(node, len(node.inputs) - 1, rewriter.at(node).constant(nothing))
            edges.insert_output(node, position, result)
        else:
            result = self._further_output(node, body, flat, nothing)
        self.facts.assume([result], [Fact(dtype)])
        if node.op_type != "Scan":
            return result
        result.shape = None
        rewriter.insert(result := rewriter.after(result).Reshape(result, [-1]))
        return result

    def _further_output(self, node: ir.Node, body: ir.Graph, value: ir.Value, nothing: Array) -> ir.Value:
        """`nothing` is what the node's other body gives."""
        dtype = ir.DataType.from_numpy(nothing.dtype)
        self._return(body, len(body.outputs), value, dtype)
        for other in (graph for graph in walk.subgraphs(node) if graph is not body):
            self._return(other, len(other.outputs), self.rewriter.inside(other).Identity(nothing), dtype)
        for name in {"scan_output_axes", "scan_output_directions"}.intersection(edges.attributes(node)):
            node.attributes.add(ir.AttrInt64s(name, [*node.attributes[name].value, 0]))
        edges.insert_output(node, len(node.outputs), result := self._vector(dtype))
        return result

    def _vector(self, dtype: ir.DataType) -> ir.Value:
        return ir.Value(name=self.rewriter.names().fresh("tap"), type=ir.TensorType(dtype), shape=ir.Shape([None]))

    def _return(self, graph: ir.Graph, position: int, value: ir.Value, dtype: ir.DataType) -> None:
        self.rewriter.insert(value)
        value.type = ir.TensorType(dtype)
        graph.outputs.insert(position, value)


def showing(model: ir.Model, names: Iterable[str], alone: bool = False) -> Executable:
    """A copy that returns these tensors of the main graph, `alone` or after its own outputs."""
    taps = Taps(model)
    if alone:
        taps.model.graph.outputs.clear()
    for name in names:
        taps.show(taps.values[name])
    if alone:
        taps.rewriter.remove_dead_nodes()
    return taps.executable()
