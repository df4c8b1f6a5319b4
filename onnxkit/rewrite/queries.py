"""The questions that a rule may ask about the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas, walk
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite.listener import Listener
from onnxkit.rewrite.mirrors import is_mirrored
from onnxkit.rewrite.settings import Settings
from onnxkit.rewrite.stage import Stage
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim
from onnxkit.targets.limits import Limit, Objection

_Analysis = TypeVar("_Analysis", bound=Listener)
_SMALLEST_BUDGET = 1024
_ELEMENTS_PER_BUDGET_BYTE = 4096


class Queries:
    """Every answer is proved, or None. Sizes are integers or symbolic, and `==` on them means always equal."""

    node: ir.Node
    """The node at which the rule is being tried."""

    def __init__(self, stage: Stage, settings: Settings, analyses: Callable[[Any], Any]) -> None:
        self._stage, self._settings, self._analyses = stage, settings, analyses
        self._editor, self._facts = stage.editor, stage.editor.facts
        self.opset = settings.opset or self._facts.opset
        """The version of the standard domain."""

    @property
    def in_main_graph(self) -> bool:
        """Whether `node` is outside every subgraph and function."""
        return self._stage.graph is self._facts.root and self._facts.trusts_declarations

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._facts[value].dtype

    def shape(self, value: ir.Value) -> Shape | None:
        return self._facts[value].shape

    def rank(self, value: ir.Value) -> int | None:
        shape = self._facts[value].shape
        return None if shape is None else len(shape)

    def elements(self, value: ir.Value) -> list[Dim] | None:
        """The contents of a small integer or boolean tensor, flattened. They need not be constant."""
        return self._facts[value].elements

    def tensor(self, value: ir.Value | None) -> Tensor | None:
        """A constant's tensor, which is not read from disk until its values are asked for."""
        return None if value is None or value in self._editor.pinned else constants.tensor_of(value)

    def array(self, value: ir.Value | None) -> Array | None:
        """A constant's values. Weights may be shared, so the array cannot be written to."""
        if (tensor := self.tensor(value)) is None:
            return None
        view = tensor.numpy().view()
        view.flags.writeable = False
        return view

    def scalar(self, value: ir.Value | None) -> Any:
        """The only element of a constant, as a Python number."""
        tensor = self.tensor(value)
        return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None

    def attribute(self, node: ir.Node, name: str, default: Any = None) -> Any:
        """An attribute, or its default. It may be a constant input at this opset, as `axes` became."""
        if (given := edges.attributes(node).get(name)) is not None:
            return list(given.value) if isinstance(given.value, tuple) else given.value
        if (value := self.input(node, name)) is not None:
            array = self.array(value)
            return None if array is None else array.tolist()
        schema = self.schema(node)
        return schema.defaults.get(name, default) if schema else default

    def attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        """The attributes that the node spells out, to pass on to a new one."""
        return dict(edges.attributes(node))

    def input(self, node: ir.Node, name: str) -> ir.Value | None:
        """A standard node's input, by the name that the specification gives it."""
        return self._facts.input_named(node, name)

    def sizes(self, node: ir.Node, name: str, default: Sequence[Dim] | None = None) -> Sequence[Dim] | None:
        """A list of integers that the node takes as an attribute or an input. They may be symbolic."""
        return self._facts.sizes_argument(node, name, default)

    def axes(self, node: ir.Node, rank: int | None, default: Sequence[int] | None = None) -> list[int] | None:
        """The node's `axes`, counted from the front."""
        given = dims.static(self.sizes(node, "axes", default))
        if given is None or rank is None or not all(-rank <= axis < rank for axis in given):
            return None
        return [axis % rank for axis in given]

    def schema(self, node: ir.Node) -> schemas.Schema | None:
        return self._facts.schema(node)

    def producer(self, value: ir.Value | None, *ops: str) -> ir.Node | None:
        """The node that computes the value, if it is one of these ops, well formed, and in the same graph."""
        node = None if value is None else value.producer()
        return node if node is not None and self._is_local_match(node, ops) else None

    def sole_producer(self, value: ir.Value | None, *ops: str) -> ir.Node | None:
        """Like `producer`, for a node that dies with the value's only reader."""
        node = self.producer(value, *ops)
        if node is None or value is None or not self.is_exclusive(value):
            return None
        return None if any(other is not value and self.is_used(other) for other in node.outputs) else node

    def readers(self, value: ir.Value, *ops: str) -> list[ir.Node]:
        """The nodes of these ops, in the same graph, that read the value."""
        readers = dict.fromkeys(edges.readers(value))
        return [node for node in readers if node.graph is not None and self._is_local_match(node, ops)]

    def sole_reader(self, value: ir.Value, *ops: str) -> ir.Node | None:
        return next(iter(self.readers(value, *ops)), None) if self.is_exclusive(value) else None

    def _is_local_match(self, node: ir.Node, ops: Sequence[str]) -> bool:
        if ops and walk.op_name(node) not in ops:
            return False
        return node.graph in (self._stage.graph, None) and (bool(node.domain) or self.schema(node) is not None)

    def use_count(self, value: ir.Value) -> int:
        """How often the value is read or returned."""
        return edges.use_count(value) + self._editor.is_returned(value)

    def is_used(self, value: ir.Value) -> bool:
        return self._editor.is_used(value)

    def is_returned(self, value: ir.Value) -> bool:
        """Whether the value is an output of its graph."""
        return self._editor.is_returned(value)

    def is_exclusive(self, value: ir.Value) -> bool:
        """Whether one input of one node is the value's only use."""
        return edges.use_count(value) == 1 and not self._editor.is_returned(value)

    def affords(self, new_bytes: int, replaced: Iterable[ir.Value | None] = ()) -> bool:
        """Whether constants of this size may take the place of others. One that has a second reader frees nothing."""
        tensors = (self.tensor(value) for value in set(replaced) if value is not None and self._has_one_reader(value))
        freed = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        # A power of two, so that slimming seldom changes the budget of the next run.
        budget = max(_SMALLEST_BUDGET, (1 << self._editor.weight_elements.bit_length()) // _ELEMENTS_PER_BUDGET_BYTE)
        return new_bytes - freed <= budget

    def _has_one_reader(self, value: ir.Value) -> bool:
        placed = (node for node in edges.readers(value) if node.graph is not None)
        first = next(placed, None)
        return not self.is_returned(value) and (all(node is first for node in placed) or self.is_mirrored(value))

    def is_mirrored(self, weight: ir.Value) -> bool:
        """Whether each branch of one If reads the constant once, amid the same arithmetic."""
        return not self.is_returned(weight) and edges.use_count(weight) <= 4 and is_mirrored(self._facts, weight)

    def all_readers(self, value: ir.Value) -> list[ir.Node]:
        """In any graph."""
        return [node for node in dict.fromkeys(edges.readers(value)) if node.graph is not None]

    def runs(self, op: str, dtype: ir.DataType | None, opset: int | None = None) -> bool:
        """Whether the opset has the op, written `domain::Op` if it is not standard, and the target runs it."""
        is_loaded = opset is None or opset <= self._settings.target.release.newest_opset
        exists = is_loaded and ("::" in op or schemas.schema(op, opset or self.opset) is not None)
        return (
            exists
            and op not in self._settings.target.avoided
            and self._settings.target.runs(op, dtype, opset or self.opset)
        )

    def limit_on(self, node: ir.Node) -> Limit | None:
        """Why the target finds the node illegal, or None if it is legal."""
        return self._settings.target.limit_on(self._facts, node)

    def is_miscomputed(self, node: ir.Node) -> bool:
        """Whether the target takes the node and gets it wrong. It would likely get another spelling wrong too."""
        return (limit := self.limit_on(node)) is not None and limit.fault is Objection.WRONG

    def analysis(self, kind: Callable[[ir.Model], _Analysis]) -> _Analysis:
        """An analysis of the whole model. It is made when first asked for, and then listens to the edits."""
        found: _Analysis = self._analyses(kind)
        return found

    def always_fails(self, node: ir.Node) -> bool:
        """Whether the node is in a subgraph, and its operands provably do not fit it."""
        return self._facts.always_fails(node.graph) and node in self._facts.failing.get(node.graph, ())

    def may_misfit(self, node: ir.Node) -> bool:
        """Whether inferring this node of a subgraph showed a need of its operands' sizes that is not proved."""
        return node in self._facts.unproved or node in self._facts.failing.get(node.graph, ())

    def owner(self, node: ir.Node) -> ir.Node | None:
        """The If, Loop or Scan in whose body the node stands."""
        return None if node.graph is None else self._facts.owners.get(node.graph)

    def wants(self, feature: str) -> bool:
        """Whether the target lists this kind of rewrite as one that pays."""
        return feature in self._settings.target.features

    def earlier_twin(self) -> ir.Node | None:
        """A node that computes the same as `node`, from the same inputs."""
        index = self._editor.index
        key = index.key(self.node)
        twin = None if key is None else index.twin(key, self._stage.graph)
        return None if twin is self.node else twin

    def earlier_constant(self, value: ir.Value) -> ir.Value:
        """The first constant with the same type, shape and bytes. For any other value, that value."""
        is_constant = value.is_initializer() and not value.is_graph_input() and not self.is_returned(value)
        return self._editor.index.equal_constant(value, value.graph) if is_constant else value

    def constants_like(self, dtype: ir.DataType, shape: tuple[int, ...]) -> list[ir.Value]:
        """The outermost graph's constants of this type and shape."""
        return self._editor.index.constants_like(dtype, shape)

    def earlier_value(self, dtype: ir.DataType | None, shape: Shape | None, elements: Sequence[Dim]) -> ir.Value | None:
        """A value, computed before `node`, that holds these symbolic sizes."""
        holders = self._editor.index.holders((dtype, shape, *elements), self._stage.graph)
        return next((value for value in holders if self._editor.precedes(value, self.node)), None)

    def earlier_axis(self, size: Dim) -> tuple[ir.Value, int] | None:
        """The first value that has an axis of this symbolic size, and that axis."""
        carriers = self._editor.index.carriers(size, self._stage.graph)
        return next((pair for pair in carriers if self._editor.precedes(pair[0], self.node)), None)
