"""Makes nodes and constants. They reach the graph only if an edit needs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar, overload

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, grids, schemas
from onnxkit.graph.clone import Cloner
from onnxkit.graph.erase import erase
from onnxkit.graph.tensors import from_array
from onnxkit.rewrite.arguments import UnbuildableError, arrange, literal_type
from onnxkit.rewrite.queries import Queries
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import Fact

Built = TypeVar("Built")
_LARGEST_SHARED_CONSTANT = 1024


class Op(Protocol):
    """What `b.Name` is."""

    @overload
    def __call__(self, *inputs: Any, outputs: int, **attributes: Any) -> tuple[ir.Value, ...]: ...
    @overload
    def __call__(self, *inputs: Any, **attributes: Any) -> ir.Value: ...
    def __call__(self, *inputs: Any, **attributes: Any) -> Any: ...


class _DomainBuilder:
    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __getattr__(self, op_type: str) -> Op:
        return partial(self._make, op_type)


class Builder(Queries):
    """`b.Name(*inputs, **attributes)` builds that op and returns its output, or a tuple if given `outputs=N`.

    Numbers, lists and arrays become constants. The rule declines by itself when the opset lacks
    an op that it builds, or the target does not run it.
    """

    def __getattr__(self, op_type: str) -> Op:
        if not op_type[0].isupper():
            raise AttributeError(f"the builder has no {op_type!r}")
        return partial(self._make, "", op_type)

    def like(self, node: ir.Node, /, *inputs: Any, **changes: Any) -> ir.Value:
        """The first output of a node with the same op and attributes, but these inputs and changed attributes."""
        return self._make(node.domain, node.op_type, *inputs, **{**self.attributes(node), **changes})  # type: ignore[no-any-return]

    def domain(self, name: str, version: int = 1) -> _DomainBuilder:
        """The ops of another domain: `b.domain("com.example").Warp(x)`. The model imports it if it does not yet."""
        return _DomainBuilder(partial(self._make, name, _version=version))

    def decline(self, reason: str, remedy: str | None = None) -> ir.Value | None:
        """Return this to say why the rule does not apply. The report counts each `remedy`, as a hint."""
        self._stage.refusal = reason, remedy
        return None

    def if_legal(self, build: Callable[[], Built]) -> Built | None:
        """What `build` makes, if the target takes each of its nodes as it is. It lets a lowering try spellings."""
        try:
            return build()
        except UnbuildableError:
            return None

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """A constant, from a number, a list, an array or a tensor. An equal small one is reused."""
        if not isinstance(data, (ir.Tensor, ir.LazyTensor, ir.StringTensor, ir.TensorProtoTensor)):
            data = from_array(np.asarray(data, None if dtype is None else dtype.numpy()))
        value = constants.new_constant(data)
        if data.size <= _LARGEST_SHARED_CONSTANT and not self._settings.is_verbatim:
            first = self._editor.index.equal_constant(value, self._stage.graph)
            if first is not value:
                self._editor.index.forget_constant(value, self._stage.graph)
                if grids.first_dequantizer(first) is None:  # or the new reader might give it a second grid
                    return first
        self._stage.weights.append(value)
        return value

    def inline(
        self,
        body: ir.Graph,
        *inputs: ir.Value | None,
        name: Callable[[str], str] | None = None,
        attributes: Mapping[str, ir.Attr] | None = None,
    ) -> list[ir.Value]:
        """Copy a subgraph's nodes, and return the copies of its outputs. `name` gives unique names.

        For a function's body, `attributes` are those that it refers to.
        """
        given = dict(zip(body.inputs, inputs, strict=True))
        cloner = Cloner(given, name or self._editor.names.fresh, attributes)
        nodes, weights = cloner.body(body)
        self._stage.nodes += nodes
        self._stage.weights += weights
        self._stage.judged.update(nodes)
        return [cloner.values[value] or value for value in body.outputs]

    def body(self, inputs: Sequence[tuple[ir.DataType, Shape]], build: Callable[..., Sequence[ir.Value]]) -> ir.Graph:
        """A subgraph with inputs of these types and shapes. It holds what `build` makes of them, and returns that."""
        stage, stem = self._stage, f"{self.node.outputs[0].name}/body" if hasattr(self, "node") else "body"
        parameters = [ir.Value() for _ in inputs]
        self._facts.assume(parameters, [Fact(dtype, shape) for dtype, shape in inputs])
        start, twins = len(stage.nodes), dict(stage.twins)
        results = list(build(*parameters))
        built = set(stage.nodes[start:])
        nodes = [node for node in stage.needed(results) if node in built]
        for index, result in enumerate(results):
            if result.producer() not in built or result in results[:index]:  # a body computes each of its outputs
                nodes.append(ir.Node("", "Identity", [result], name=""))
                results[index] = nodes[-1].outputs[0]
        for value in (*parameters, *results):
            dtype, shape = self.dtype(value), self.shape(value)
            value.type = ir.TensorType(dtype) if dtype else None
            value.shape = (
                None if shape is None else ir.Shape([size if isinstance(size, int) else None for size in shape])
            )
        moved = set(nodes)
        stage.nodes, stage.twins = [node for node in stage.nodes if node not in moved], twins
        weights = _own_small_constants(nodes)
        for value in (*parameters, *weights, *(value for node in nodes for value in node.outputs)):
            if value.name is None:
                value.name = self._editor.names.fresh(stem)
        return ir.Graph(parameters, results, nodes=nodes, initializers=weights, name="body")

    def saves(self, replacement: ir.Value | Mapping[ir.Value, ir.Value]) -> int:
        """How many fewer nodes the graph would have if the rule returned this."""
        swaps = replacement if isinstance(replacement, Mapping) else {self.node.outputs[0]: replacement}
        added = self._stage.needed(swaps.values())
        returned = ((old, new) for old, new in swaps.items() if self.is_returned(old) and self.tensor(new) is None)
        return (
            len(self._stage.freed(swaps, added))
            - len(added)
            - sum(not self._editor.may_hand_over(new, old) for old, new in returned)
        )

    def _make(
        self, domain: str, op_type: str, /, *inputs: Any, outputs: int = 0, _version: int = 1, **keywords: Any
    ) -> Any:
        version = self._facts.opsets.get(domain, _version) if domain else self.opset
        schema = schemas.schema(op_type, version, domain)
        if schema is None and not domain:
            if schemas.schema(op_type, schemas.NEWEST_OPSET) is None and op_type not in schemas.RECENT_OPS:
                raise AttributeError(f"ONNX has no op named {op_type!r}")
            raise UnbuildableError(f"opset {self.opset} has no {op_type}")
        operands, attributes = arrange(op_type, schema, inputs, keywords)
        values = [self._operand(schema, index, operands) for index in range(len(operands))]
        node = ir.Node(domain, op_type, values, attributes, num_outputs=outputs or 1, name="", version=version)
        self._stage.nodes.append(node)
        node = node if self._settings.is_verbatim else self._checked_and_shared(node)
        return tuple(node.outputs) if outputs else node.outputs[0]

    def _checked_and_shared(self, node: ir.Node) -> ir.Node:
        stage, index = self._stage, self._editor.index
        if not node.domain and self.schema(node) is None:
            raise TypeError(f"{node.op_type} was given the wrong inputs or attributes for opset {self.opset}")
        if (key := index.key(node)) is None:
            return node
        if (twin := stage.twins.get(key) or index.twin(key, stage.graph)) is None:
            stage.twins[key] = node
            return node
        erase(stage.nodes.pop())
        return twin

    def _operand(self, schema: schemas.Schema | None, index: int, operands: list[Any]) -> ir.Value | None:
        operand = operands[index]
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, (int, float, str, list, tuple, range)):
            return self.constant(operand, literal_type(schema, index, operands, self.dtype))
        return self.constant(operand)


def _own_small_constants(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """Gives the nodes of a new subgraph copies of their small constants, as shape inference reads no outer one."""
    copies: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            tensor = None if value is None else constants.tensor_of(value)
            if value is not None and tensor is not None and tensor.size <= _LARGEST_SHARED_CONSTANT:
                copy = copies.setdefault(value, constants.new_constant(from_array(tensor.numpy())))
                edges.set_input(node, index, copy)
    return list(copies.values())
