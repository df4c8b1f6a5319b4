"""Infers facts about the values of one graph and its subgraphs, on demand."""

from __future__ import annotations

from bisect import bisect_left
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas, walk
from onnxkit.io.types import encode_type
from onnxkit.shapes import dims, fallback, ops
from onnxkit.shapes.context import INFERENCES, InferenceContext, UnknownError
from onnxkit.shapes.fact import MOST_CONTENTS, TRACKED_TYPES, Demand, Fact
from onnxkit.shapes.polynomial import Atom, Dim, symbols, terms_of

PLACEHOLDERS = frozenset({"", "?", "-1", "*", "None", "none", "null", "unk", "unknown"})
"""What exporters write for a size that they do not know. Two of them need not be equal."""
_LARGEST_MINIMUM = 1 << 20
_RANGES = {ir.DataType.BOOL: (0, 1), ir.DataType.INT32: (-(2**31), 2**31 - 1), ir.DataType.INT64: (-(2**63), 2**63 - 1)}


@dataclass
class Assumptions:
    """What inference takes for granted about the inputs."""

    distinct_dims: bool = False
    """Whether input dimensions may differ although they have the same name."""
    minimums: dict[str, int] = field(default_factory=dict)
    """By the key of an input's size, the value below which the model was seen to fail."""
    learns_minimums: bool = True
    """Whether sizes are taken to be large enough for each node to run."""


class Facts:
    """`facts[value]` stays true while the graph is edited, because edits keep what each value holds."""

    def __init__(self, root: ir.Graph, assumptions: Assumptions | None = None, *, is_function: bool = False) -> None:
        self.root = root
        self.assumptions = assumptions or Assumptions()
        self.opsets = root.opset_imports
        self.opset = self.opsets.get("", 0)
        self.demands: list[Demand] = []
        self.contradictions: list[Demand] = []
        """Demands on plain numbers that do not hold, so that no run succeeds."""
        self.failing: defaultdict[ir.Graph | None, dict[ir.Node, None]] = defaultdict(dict)
        """By subgraph, the nodes whose operands do not fit them. The model may still run, by never getting there."""
        self.unproved: set[ir.Node] = set()
        """The nodes of subgraphs that need more of their operands' sizes than is known to hold."""
        self.origins: dict[Atom, tuple[ir.Value, int | None]] = {}
        """The value that each symbol was made for, and the axis; no axis for one of its elements."""
        self.labels: dict[Atom, str] = {}
        """The name that the model gives to an input's size."""
        self.owners = {body: node for node in walk.nodes(root) for body in walk.subgraphs(node)}
        self._facts: MutableMapping[ir.Value, Fact] = {}
        self._schemas: dict[ir.Node, schemas.Schema | None] = {}
        self._symbols: dict[object, Atom] = {}
        self._raised: list[tuple[Atom, float]] = []
        """Each symbol that has learnt a minimum, with its earlier one."""
        # A function may be called with any types, whatever its value_info says.
        self.trusts_declarations = not is_function
        for value in root.inputs:
            self._facts[value] = self._completed(value, Fact() if is_function else self._input_fact(value))

    def __getitem__(self, value: ir.Value) -> Fact:
        if (fact := self._facts.get(value)) is None:
            self._derive(value)
            fact = self._facts[value]
        return fact

    def infer_all(self) -> Facts:
        """Demands are noted as nodes are inferred, so whoever wants all of them calls this first."""
        for value in (value for node in self.root for value in node.outputs if value not in self._facts):
            self._derive(value)
        return self

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Forget what is inferred in this block. Inferring early can teach a minimum, and so change what rules do."""
        known = self._facts
        self._facts = ChainMap({}, self._facts)
        lengths = [(table, len(table)) for table in (self._symbols, self.origins)]
        demands = (len(self.demands), len(self.contradictions))
        minimums = dict(self.assumptions.minimums)
        failing = {body: dict(nodes) for body, nodes in self.failing.items()}
        raised = len(self._raised)
        try:
            yield
        finally:
            for table, length in lengths:
                while len(table) > length:
                    table.popitem()
            while len(self._raised) > raised:
                symbol, low = self._raised.pop()
                symbol.low = low
            del self.demands[demands[0] :], self.contradictions[demands[1] :]
            self._facts = known
            self.assumptions.minimums = minimums
            self.failing = defaultdict(dict, failing)

    @property
    def rests_on_minimums(self) -> bool:
        """Whether some size was taken to be large enough for a node to run."""
        return bool(self._raised or self.assumptions.minimums)

    def schema(self, node: ir.Node) -> schemas.Schema | None:
        """The schema of a standard node whose meaning is certain."""
        if (schema := self._schemas.get(node)) is None:
            schema = self._schemas[node] = schemas.understood(node, self.opset)
        return schema

    def scopes(self, graph: ir.Graph | None) -> list[ir.Graph]:
        """The graph and those around it, innermost first."""
        chain = []
        while graph is not None:
            chain.append(graph)
            graph = self.owners[graph].graph if graph in self.owners else None
        return chain

    def always_fails(self, body: ir.Graph | None) -> bool:
        """Whether the sizes in this subgraph, or in one around it, contradict each other."""
        scopes = self.scopes(body)[:-1]
        if scopes:
            for value in self.owners[scopes[-1]].outputs:
                self._derive(value)
        return any(self.failing.get(scope) for scope in scopes)

    def input_named(self, node: ir.Node, name: str) -> ir.Value | None:
        schema = self.schema(node)
        inputs = node.inputs
        index = schema.inputs.index(name) if schema and name in schema.inputs else len(inputs)
        return inputs[index] if index < len(inputs) else None

    def sizes_argument(self, node: ir.Node, name: str, default: Sequence[Dim] | None = None) -> Sequence[Dim] | None:
        """A list such as `axes`, as an attribute or an input: `default` if it is left out, None if it is unknown."""
        if (given := edges.attributes(node).get(name)) is not None:
            return list(given.value) if given.type == ir.AttributeType.INTS else None
        if (value := self.input_named(node, name)) is None:
            return default
        if (elements := self[value].elements) is not None:
            return elements
        tensor = constants.tensor_of(value)
        return tensor.numpy().ravel().tolist() if tensor is not None and tensor.dtype.is_integer() else None

    def size_of(self, value: ir.Value, axis: int) -> Dim:
        """The symbol for an axis about which nothing is known."""
        return self._symbol((value, axis), value, axis, 0, dims.LARGEST_SIZE).as_dim()

    def is_own_size(self, value: ir.Value, axis: int) -> bool:
        """Whether nothing is known about the axis."""
        symbol = self._symbols.get((value, axis))
        return symbol is not None and (self[value].shape or ())[axis] == symbol.as_dim()

    def note(self, demand: Demand) -> None:
        is_in_root = demand.node.graph is self.root
        if not isinstance(demand.left, int) or not isinstance(demand.right, int):
            if is_in_root:
                self.demands.append(demand)
            elif demand.relation != "is at least" or not dims.at_least(demand.left, demand.right):
                self.unproved.add(demand.node)
        elif not demand.holds(demand.left, demand.right):
            self.contradictions += [demand] if is_in_root else []
            self.note_failure(demand.node)

    def note_failure(self, node: ir.Node) -> None:
        if node.graph is not None and node.graph is not self.root:
            self.failing[node.graph][node] = None

    def note_nonzero(self, node: ir.Node, size: Dim) -> None:
        """The node fails when the size is 0. Runs that fail need not be preserved, so from now on it is not."""
        if len(terms := terms_of(size)) == 1:
            for atom in next(iter(terms)):
                if atom.low >= 0:
                    self.note_nonnegative(node, atom.as_dim() - 1)

    def note_nonnegative(self, node: ir.Node, size: Dim) -> None:
        """The node fails when the size is negative, which may bound the one symbol that it grows with."""
        if not self.assumptions.learns_minimums:
            return
        if node.graph is not self.root or len(found := symbols(size)) != 1 or dims.at_least(size, 0):
            return
        (symbol,) = found
        if symbol.low < 0 or symbol.is_flag or not dims.never_falls(size):
            return
        values = range(int(symbol.low), _LARGEST_MINIMUM)
        if (index := bisect_left(values, 0, key=lambda value: dims.evaluate(size, {symbol: value}))) < len(values):
            self._raised.append((symbol, symbol.low))
            symbol.low = values[index]
            if index and self.origins[symbol][0].is_graph_input():
                self.assumptions.minimums[symbol.key] = values[index]

    def assume(self, values: Iterable[ir.Value], facts: Iterable[Fact]) -> None:
        for value, fact in zip(values, facts, strict=False):
            self._facts[value] = self._completed(value, fact)

    def forget(self, graph: ir.Graph) -> None:
        """Drop what was inferred inside a subgraph from an assumption that did not hold."""
        for inner in walk.graphs(graph):
            self.failing.pop(inner, None)
            self.forget_values(walk.own_values(inner))

    def forget_values(self, values: Iterable[ir.Value]) -> None:
        """Drop what was inferred about these values, so that the next question infers it again."""
        for value in values:
            self._facts.pop(value, None)

    def declared(self, value: ir.Value) -> Fact:
        """What the model says about a value, with a symbol of its own for each size that is not a number."""
        if not self.trusts_declarations or value.type is None:
            return Fact()
        if type(value.type) is not ir.TensorType:
            encode_type(container := onnx.TypeProto(), value)
            return Fact(container=container)
        dtype = value.type.dtype or None
        if value.shape is None:
            return Fact(dtype)
        sizes = enumerate(value.shape)
        return Fact(
            dtype, tuple(dim if isinstance(dim, int) and dim >= 0 else self.size_of(value, axis) for axis, dim in sizes)
        )

    def without_sizes(self, value: ir.Value) -> Fact:
        """The declared type and rank."""
        fact = self.declared(value)
        shape = fact.shape and tuple(self.size_of(value, axis) for axis in range(len(fact.shape)))
        return Fact(fact.dtype, shape, container=fact.container)

    def _input_fact(self, value: ir.Value) -> Fact:
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, int) and dim >= 0:
                continue
            label = "" if isinstance(dim, int) else dim.value or ""
            # A stored default has its own size, whatever the inputs that share its name are fed.
            is_shared = label not in PLACEHOLDERS and not self.assumptions.distinct_dims and not value.is_initializer()
            key = repr(label) if is_shared else f"{value.name!r}[{axis}]"
            symbol = self._symbol(key, value, axis, self.assumptions.minimums.get(key, 0), dims.LARGEST_SIZE)
            self._symbols[value, axis] = symbol
            if is_shared:
                self.labels[symbol] = label
        return self.declared(value)

    def _symbol(self, identity: object, value: ir.Value, axis: int | None, low: int, high: int) -> Atom:
        if (symbol := self._symbols.get(identity)) is None:
            key = identity if isinstance(identity, str) else f"?{len(self._symbols):07}"
            symbol = self._symbols[identity] = Atom(key, low, high)
            self.origins[symbol] = value, axis
        return symbol

    def _derive(self, wanted: ir.Value) -> None:
        """Infer the value and what it depends on, without recursion: graphs are deep."""
        known = self._facts
        pending = [wanted]
        while pending:
            if (value := pending.pop()) in known:
                continue
            if (node := value.producer()) is None:
                self._derive_source(value)
                continue
            operands = walk.operands(node) if self.owners else node.inputs
            if missing := [operand for operand in operands if operand is not None and operand not in known]:
                pending += [value, *missing]
            else:
                self._infer(node)

    def _derive_source(self, value: ir.Value) -> None:
        if (tensor := constants.tensor_of(value)) is not None:
            self._facts[value] = Fact.of_tensor(tensor)
            return
        if value.is_graph_input() and value.graph in self.owners and self.owners[value.graph].outputs:
            self[self.owners[value.graph].outputs[0]]  # inferring a Loop settles its body's inputs
        if value not in self._facts:
            self.assume([value], [self.without_sizes(value) if value.graph in self.owners else self.declared(value)])

    def _infer(self, node: ir.Node) -> None:
        schema = self.schema(node)
        inference = INFERENCES.get((node.domain, node.op_type))
        found: Sequence[Fact] = ()
        if inference is not None and (schema is not None or node.domain in (ops.MICROSOFT, ops.ML)):
            try:
                result = inference(InferenceContext(self, node, schema))
                found = [result] if isinstance(result, Fact) else result
            except (UnknownError, ArithmeticError):
                found = ()
        outputs = node.outputs
        if len(found) < len(outputs):
            found = [*found, *fallback.infer(self, node)[len(found) :]]
        self.assume(outputs, found)

    def _completed(self, value: ir.Value, fact: Fact) -> Fact:
        """Give a symbol to each unknown element of a short list of integers, so that arithmetic on it is tracked."""
        if fact.contents is not None or fact.dtype not in TRACKED_TYPES or fact.shape is None or len(fact.shape) > 1:
            return fact
        length = fact.shape[0] if fact.shape else 1
        if not isinstance(length, int) or length > MOST_CONTENTS // 4:
            return fact
        low, high = _RANGES[fact.dtype]
        elements = [self._symbol((value, -1 - index), value, None, low, high).as_dim() for index in range(length)]
        return Fact(fact.dtype, fact.shape, np.array(elements, object).reshape([length] * len(fact.shape)))
