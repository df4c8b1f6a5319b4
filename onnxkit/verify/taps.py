"""Shows the inner tensors of a model, also those inside If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.graph import edges, walk
from onnxkit.io.copy import copy
from onnxkit.rewrite import VERBATIM, Builder, Rewriter
from onnxkit.shapes.fact import Fact
from onnxkit.verify.executable import Executable

Summary = Callable[[Builder, ir.Value], Sequence[ir.Value]]


class Taps:
    """A copy of a model that gets further outputs and inputs. `values` holds its tensors by name."""

    def __init__(self, model: ir.Model) -> None:
        self.model = copy(model)
        self.rewriter = Rewriter(self.model, VERBATIM)
        self.facts = self.rewriter.facts()
        self.values = {it.name or "": it for graph in walk.graphs(self.model.graph) for it in walk.own_values(graph)}

    def can_show(self, value: ir.Value) -> bool:
        return value.graph is self.model.graph or (self.can_reach(value.graph) and self.facts[value].dtype is not None)

    def can_reach(self, body: ir.Graph | None) -> bool:
        owners = [self.facts.owners[graph] for graph in self.facts.scopes(body)[:-1]]
        return self.facts.opset >= 9 and all(
            self.facts.schema(it) and it.op_type in ("If", "Loop", "Scan") for it in owners
        )

    def show(self, value: ir.Value) -> str:
        """The name of an output that holds the value.

        One from a subgraph comes flattened, with its iterations one after another, and empty if it never ran.
        """
        dtype = self.facts[value].dtype
        self.rewriter.insert(value)
        while (body := value.graph) is not None and body is not self.model.graph:
            assert dtype is not None
            value = self._lifted(self.rewriter.after(value).Reshape(value, [-1]), body, dtype)
        if not value.is_graph_output():
            self.model.graph.outputs.append(value)
        return value.name or ""

    def summarise(self, value: ir.Value, summary: Summary) -> list[str]:
        """Show functions of the value, and have its readers wait for them.

        Left to itself, onnxruntime computes them last, and holds every tapped tensor until then.
        """
        b = self.rewriter.after(value)
        parts = summary(b, value)
        if value.producer() is None:
            self.rewriter.insert(*parts)
        else:
            nothings = [b.Slice(b.Shape(part), starts=[0], ends=[0]) for part in parts]
            self.rewriter.replace(value, b.Reshape(value, b.Concat(b.Shape(value), *nothings, axis=0)))
        return [self.show(part) for part in parts]

    def input(self, dtype: ir.DataType) -> ir.Value:
        return self.rewriter.add_input(self.rewriter.names().unused("tap"), dtype)

    def executable(self) -> Executable:
        with self.rewriter:
            return Executable(self.model)

    def _lifted(self, flat: ir.Value, body: ir.Graph, dtype: ir.DataType) -> ir.Value:
        """The same elements, as a new output of the body's node."""
        rewriter, node = self.rewriter, self.facts.owners[body]

        def vector() -> ir.Value:
            return ir.Value(name=rewriter.names().fresh("tap"), type=ir.TensorType(dtype), shape=ir.Shape([None]))

        def returned(graph: ir.Graph, position: int, value: ir.Value) -> None:
            rewriter.insert(value)
            value.type = ir.TensorType(dtype)
            graph.outputs.insert(position, value)

        rewriter.insert(flat)
        nothing, result = np.zeros(0, dtype.numpy()), vector()
        position = len(node.inputs) - 2 if node.op_type == "Loop" else len(node.outputs)
        if node.op_type == "Loop":  # carried along, since a stacked output cannot change its size
            body.inputs.append(so_far := vector())
            returned(body, 1 + position, rewriter.after(flat).Concat(so_far, flat, axis=0))
            node.resize_inputs(len(node.inputs) + 1)
            rewriter.rewire(node, len(node.inputs) - 1, rewriter.at(node).constant(nothing))
        else:
            for graph in walk.subgraphs(node):
                returned(graph, position, flat if graph is body else rewriter.inside(graph).Identity(nothing))
            for name in {"scan_output_axes", "scan_output_directions"}.intersection(edges.attributes(node)):
                node.attributes.add(ir.AttrInt64s(name, [*node.attributes[name].value, 0]))
        edges.insert_output(node, position, result)
        self.facts.assume([result], [Fact(dtype)])
        if node.op_type != "Scan":
            return result
        result.shape = None
        rewriter.insert(result := rewriter.after(result).Reshape(result, [-1]))
        return result


def showing(model: ir.Model, names: Iterable[str], alone: bool = False) -> Executable:
    """A copy that returns these tensors of the main graph, `alone` or after its own outputs."""
    taps = Taps(model)
    if alone:
        taps.model.graph.outputs.clear()
    for name in names:
        taps.show(taps.values[name])
    return taps.executable()
