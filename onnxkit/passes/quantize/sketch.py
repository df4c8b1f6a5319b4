"""Writes new nodes into a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnxkit.graph import constants, edges, walk
from onnxkit.graph.erase import erase
from onnxkit.graph.names import Names
from onnxkit.graph.tensors import Tensor


class Sketch:
    """Collects nodes until `replace`, `append` or `tap` gives them a place."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.opset = graph, graph.opset_imports[""]
        self.stem = "quantized"
        """How new names begin."""
        self._names = Names.of(graph)
        self._pending: list[ir.Node] = []
        self._shared: dict[Hashable, Any] = {}

    def op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op, inputs, attributes).outputs[0]

    def node(self, op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], results: int = 1) -> ir.Node:
        domain, _, op_type = op.rpartition("::")
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        name = self._names.fresh(f"{self.stem}/{op_type}")
        outputs = [ir.Value(name=self._names.fresh(f"{name}.{index}")) for index in range(results)]
        self._pending.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name))
        return self._pending[-1]

    def reduce(self, op: str, data: ir.Value, axis: int) -> ir.Value:
        if self.opset < 18:
            return self.op(op, data, axes=[axis])
        return self.op(op, data, self.integers(axis))

    def weight(self, tensor: Tensor, role: str) -> ir.Value:
        value = constants.new_constant(tensor, self._names.fresh(f"{self.stem}/{role}"))
        self.graph.initializers.add(value)
        return value

    def constant(self, array: npt.ArrayLike, role: str) -> ir.Value:
        return self.weight(ir.Tensor(np.array(array, order="C")), role)

    def integers(self, *numbers: int) -> ir.Value:
        made: ir.Value = self.once(numbers, lambda: self.constant(np.array(numbers, np.int64), "integers"))
        return made

    def input(self, dtype: ir.DataType) -> ir.Value:
        self.graph.inputs.append(ir.Value(name=self._names.fresh("input"), type=ir.TensorType(dtype)))
        return self.graph.inputs[-1]

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave the first time, for the layers that share an input or a weight."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def append(self, *outputs: ir.Value) -> list[str]:
        """Put the nodes last, and return these values from the graph too."""
        self.graph.extend(self._take())
        self.graph.outputs.extend(outputs)
        return [value.name or "" for value in outputs]

    def tap(self, value: ir.Value, *summaries: ir.Value) -> list[str]:
        """Return these functions of the value from the graph too, and have its readers wait for them.

        Left to itself, onnxruntime computes them last, and holds every tapped tensor until then.
        """
        if value.producer() is not None:
            zero = self.integers(0)
            nothings = [self.op("Slice", self.op("Shape", summary), zero, zero) for summary in summaries]
            self.replace(
                value, self.op("Reshape", value, self.op("Concat", self.op("Shape", value), *nothings, axis=0))
            )
        return self.append(*summaries)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let the node that makes `new` make `old`, and drop whatever nothing reads any more."""
        producer = old.producer()
        assert producer is not None
        nodes = self._take()
        self.graph.insert_after(producer, nodes)
        edges.swap_producers(old, new)
        for node in nodes:  # they may build on what the old node computes, which is now called `new`
            for index in (index for index, value in enumerate(node.inputs) if value is old):
                edges.set_input(node, index, new)
        self.release(new)

    def release(self, value: ir.Value) -> None:
        """Drop the value if nothing reads it, and in turn whatever only its node read."""
        if edges.is_read(value) or value.is_graph_input():
            return
        if (node := value.producer()) is None:
            self.graph.initializers.pop(value.name or "", None)
        elif node.graph is not None and not any(map(edges.is_read, node.outputs)):
            operands = walk.operands(node)
            erase(node)
            for operand in operands:
                self.release(operand)

    def _take(self) -> list[ir.Node]:
        nodes, self._pending = self._pending, []
        return nodes
