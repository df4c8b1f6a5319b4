"""Stages the nodes that a rule builds. They reach the graph only if the rule succeeds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol, overload

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, schemas, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.erase import erase
from onnxkit.graph.tensors import from_array
from onnxkit.rewrite.arguments import UnbuildableError, arrange, literal_type
from onnxkit.rewrite.editor import Editor
from onnxkit.rewrite.queries import Queries
from onnxkit.targets.target import Target, data_input

_LARGEST_CONE = 256
"""`saves` stops counting here, so that it takes constant time."""
_LARGEST_SHARED_CONSTANT = 1024


class Op(Protocol):
    """What `b.Name` is."""

    @overload
    def __call__(self, *inputs: Any, outputs: int, **attributes: Any) -> tuple[ir.Value, ...]: ...
    @overload
    def __call__(self, *inputs: Any, **attributes: Any) -> ir.Value: ...
    def __call__(self, *inputs: Any, **attributes: Any) -> Any: ...


class _Domain:
    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __getattr__(self, op_type: str) -> Op:
        return partial(self._make, op_type)


class Builder(Queries):
    """`b.Name(*inputs, **attributes)` builds that op and returns its output, or a tuple if given `outputs=N`.

    Numbers, lists and arrays become constants. The rule declines by itself when the opset lacks
    an op that it builds, or the target does not run it.
    """

    def __init__(self, editor: Editor, target: Target, explains: bool) -> None:
        super().__init__(editor, target)
        self.explains = explains
        self.refusal: tuple[str, str | None] | None = None
        self._nodes: list[ir.Node] = []
        self._weights: list[ir.Value] = []
        self._twins: dict[Hashable, ir.Node] = {}
        self._copied: set[ir.Node] = set()

    def __getattr__(self, op_type: str) -> Op:
        if not op_type[0].isupper():
            raise AttributeError(f"the builder has no {op_type!r}")
        return partial(self._make, "", op_type)

    def like(self, node: ir.Node, /, *inputs: Any, **changes: Any) -> ir.Value:
        """The first output of a node with the same op and attributes, but these inputs and changed attributes."""
        return self._make(node.domain, node.op_type, *inputs, **{**self.attributes(node), **changes})  # type: ignore[no-any-return]

    def domain(self, name: str, version: int = 1) -> _Domain:
        """The ops of another domain: `b.domain("com.example").Warp(x)`. The model imports it if it does not yet."""
        return _Domain(partial(self._make, name, _version=version))

    def decline(self, reason: str, remedy: str | None = None) -> ir.Value | None:
        """Return this to say why the rule does not apply. The report counts each `remedy`, as a hint."""
        self.refusal = reason, remedy
        return None

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """A constant, from a number, a list, an array or a tensor. An equal small one is reused."""
        if not isinstance(data, (ir.Tensor, ir.LazyTensor, ir.StringTensor, ir.TensorProtoTensor)):
            data = from_array(np.asarray(data, None if dtype is None else dtype.numpy()))
        value = constants.new_constant(data)
        if data.size <= _LARGEST_SHARED_CONSTANT:
            first = self._editor.index.equal_constant(value, self.node.graph)
            if first is not value:
                self._editor.index.forget_constant(value, self.node.graph)
                return first
        self._weights.append(value)
        return value

    def inline(self, body: ir.Graph, *inputs: ir.Value) -> list[ir.Value]:
        """Copy a subgraph's nodes into the graph, and return the copies of its outputs."""
        cloner = Cloner(dict(zip(body.inputs, inputs, strict=True)), self._editor.names.fresh)
        nodes, weights = cloner.body(body)
        self._nodes += nodes
        self._weights += weights
        self._copied.update(nodes)
        return [cloner.values[value] or value for value in body.outputs]

    def saves(self, replacement: ir.Value | Mapping[ir.Value, ir.Value]) -> int:
        """How many fewer nodes the graph would have if the rule returned this."""
        swaps = replacement if isinstance(replacement, Mapping) else {self.node.outputs[0]: replacement}
        added = self._needed(swaps.values())
        kept = {*swaps.values(), *(value for node in added for value in node.inputs)}
        staged_reads = Counter(value for node in self._nodes for value in node.inputs)
        lost: Counter[ir.Value] = Counter()
        dead: set[ir.Node] = set()

        def dies(value: ir.Value) -> bool:
            is_unread = self.use_count(value) == lost[value] + staged_reads[value]
            return value not in kept and (value in swaps or is_unread)

        pending = list(swaps)
        while pending and len(dead) < _LARGEST_CONE:
            node = pending.pop().producer()
            if node is not None and node not in dead and all(map(dies, node.outputs)):
                dead.add(node)
                lost.update(operands := walk.operands(node))
                pending += operands
        returned = ((old, new) for old, new in swaps.items() if self.is_returned(old) and self.tensor(new) is None)
        return len(dead) - len(added) - sum(not self._editor.may_hand_over(new, old) for old, new in returned)

    def _make(
        self, domain: str, op_type: str, /, *inputs: Any, outputs: int = 0, _version: int = 1, **keywords: Any
    ) -> Any:
        version = self._facts.opsets.get(domain, _version)
        schema = schemas.schema(op_type, version, domain)
        if schema is None and not domain:
            if schemas.schema(op_type, schemas.NEWEST_OPSET) is None:
                raise AttributeError(f"ONNX has no op named {op_type!r}")
            raise UnbuildableError(f"opset {self.opset} has no {op_type}")
        operands, attributes = arrange(op_type, schema, inputs, keywords)
        values = [self._operand(schema, index, operands) for index in range(len(operands))]
        node = ir.Node(domain, op_type, values, attributes, num_outputs=outputs or 1, name="", version=version)
        self._nodes.append(node)
        if not domain and self.schema(node) is None:
            raise TypeError(f"{op_type} was given the wrong inputs or attributes for opset {self.opset}")
        if (key := self._editor.index.key(node)) is not None:
            twin = self._twins.get(key) or self._editor.index.twin(key, self.node.graph)
            if twin is None:
                self._twins[key] = node
            else:
                erase(self._nodes.pop())
                node = twin
        return tuple(node.outputs) if outputs else node.outputs[0]

    def _operand(self, schema: schemas.Schema | None, index: int, operands: list[Any]) -> ir.Value | None:
        operand = operands[index]
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, (int, float, str, list, tuple, range)):
            return self.constant(operand, literal_type(schema, index, operands, self.dtype))
        return self.constant(operand)

    def _needed(self, results: Iterable[ir.Value]) -> list[ir.Node]:
        wanted, needed = set(results), []
        for node in reversed(self._nodes):
            if not wanted.isdisjoint(node.outputs):
                needed.append(node)
                wanted.update(walk.operands(node))
        return needed[::-1]

    def _require_runnable(self, node: ir.Node) -> None:
        """Ops of a domain that the target says nothing about are the rule author's business."""
        name, data, schema = walk.op_name(node), data_input(node), self.schema(node)
        dtype = None if data is None else self.dtype(data)
        for index, value in enumerate(node.inputs if schema else ()):
            if value is not None and schema and (given := self.dtype(value)) and not schema.accepts(index, given):
                raise UnbuildableError(f"{name} does not take {given.name.lower()} at opset {self.opset}")
        if schema is None or self._target.runs(name, dtype, self.opset) or self._replaces_its_like(node, dtype):
            return
        raise UnbuildableError(f"target {self._target.name} does not run {name} on {dtype}")

    def _replaces_its_like(self, node: ir.Node, dtype: ir.DataType | None) -> bool:
        """A model that has such a node already is no worse off."""
        nearby = [self.node, *(value.producer() for value in self.node.inputs if value is not None)]
        alike = (data_input(other) for other in nearby if other is not None and other.op_type == node.op_type)
        return any(data is not None and self.dtype(data) == dtype for data in alike)

    def commit(self, swaps: Mapping[ir.Value, ir.Value]) -> list[ir.Node] | None:
        """For the driver: apply a rule's result, and return the new nodes, or None if it changes nothing."""
        swaps = {old: new for old, new in swaps.items() if self._editor.would_change(old, new)}
        if not swaps:
            return None
        nodes = self._needed(swaps.values())
        if any(value in swaps for node in nodes for value in node.inputs) or not swaps.keys().isdisjoint(
            swaps.values()
        ):
            raise UnbuildableError("the replacement reads a value that it replaces")
        for node in nodes:
            if node not in self._copied:
                self._require_runnable(node)
        needed, weights = set(nodes), self._weights
        self._nodes, self._weights = [node for node in self._nodes if node not in needed], []
        self.discard()
        self._editor.commit(self.node, nodes, weights, swaps)
        return nodes

    def discard(self) -> None:
        """For the driver: drop whatever is staged."""
        if self._nodes or self._weights or self._twins:
            for node in self._nodes:
                erase(node)
            for value in self._weights:
                self._editor.index.forget_constant(value, self.node.graph)
            self._nodes, self._weights, self._twins, self._copied = [], [], {}, set()
