"""Matches patterns against the graph, by backtracking."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxkit.graph import edges, schemas, walk
from onnxkit.rewrite import pattern as p
from onnxkit.rewrite.queries import Queries

Bindings: TypeAlias = dict[Any, Any]
"""By variable, what it captured; by call, its node; and by `(_SHARED, node)`, the nodes that may have other readers."""
_SHARED = "shared"


class _Unread:
    """A constant that is read only once the whole pattern has matched."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unread) and self.value is other.value


class Matcher:
    """Finds the ways in which patterns fit at `graph.node`, and remembers how the furthest attempt failed."""

    def __init__(self, graph: Queries) -> None:
        self._graph = graph
        self._furthest = -1
        self._failure: tuple[Any, ...] = ()

    def matches(self, results: Sequence[p.Pattern]) -> Iterator[tuple[list[ir.Value], dict[str, Any]]]:
        """Each match, as the values that the patterns stand for and the captures by name."""
        for value in self._graph.node.outputs:
            for bindings in self._value(results[0], value, {}):
                for values, complete in self._further_results(results[1:], [value], bindings):
                    if self._is_closed(values, complete):
                        yield values, self._captures(complete)

    @property
    def failure(self) -> str:
        template, *parts = self._failure
        return str(template).format(*(self._describe(part) for part in parts))

    def _describe(self, part: object) -> str:
        if isinstance(part, ir.Value):
            return repr(part.name)
        return walk.describe(part) if isinstance(part, ir.Node) else str(part)

    def _fail(self, bindings: Bindings, *message: object) -> Iterator[Bindings]:
        if len(bindings) > self._furthest:
            self._furthest, self._failure = len(bindings), message
        return iter(())

    def _captures(self, bindings: Bindings) -> dict[str, Any]:
        captured = {key.name: found for key, found in bindings.items() if isinstance(key, p.Variable)}
        return {name: self._graph.array(it.value) if isinstance(it, _Unread) else it for name, it in captured.items()}

    def _further_results(
        self, patterns: Sequence[p.Pattern], values: list[ir.Value], bindings: Bindings
    ) -> Iterator[tuple[list[ir.Value], Bindings]]:
        """A later result is looked for downstream of what has matched so far."""
        if not patterns:
            yield values, bindings
            return
        nodes = [found for found in bindings.values() if isinstance(found, ir.Node)]
        frontier = [value for node in nodes for value in (*node.outputs, *node.inputs) if value is not None]
        candidates = dict.fromkeys(frontier)
        for _ in range(_height(patterns[0])):
            readers = (node for value in frontier for node in edges.readers(value) if node.graph is nodes[0].graph)
            frontier = [value for node in dict.fromkeys(readers) for value in node.outputs if value not in candidates]
            candidates.update(dict.fromkeys(frontier))
        for candidate in candidates:
            if candidate not in values:
                for extended in self._value(patterns[0], candidate, bindings):
                    yield from self._further_results(patterns[1:], [*values, candidate], extended)

    def _is_closed(self, results: list[ir.Value], bindings: Bindings) -> bool:
        """Whether replacing the results leaves no matched node behind."""
        nodes = {found: None for key, found in bindings.items() if isinstance(key, p.Call)}
        for node in nodes:
            if (_SHARED, node) in bindings:
                continue
            for value in node.outputs:
                escapes = self._graph.is_returned(value) or any(reader not in nodes for reader in edges.readers(value))
                if escapes and value not in results:
                    self._fail({**bindings, None: None}, "{} has a reader outside the match", value)
                    return False
        return True

    def _bind(self, variable: p.Variable, found: object, bindings: Bindings) -> Iterator[Bindings]:
        if variable not in bindings:
            return iter([{**bindings, variable: found}])
        if bindings[variable] == found:
            return iter([bindings])
        return self._fail(bindings, "{} would be both {} and {}", variable.name, bindings[variable], found)

    def _value(
        self, pattern: p.Pattern, value: ir.Value | None, bindings: Bindings, reader: ir.Node | None = None
    ) -> Iterator[Bindings]:
        match pattern:
            case p.Either(options):
                return (found for option in options for found in self._value(option, value, bindings, reader))
            case p.Absent():
                return (
                    iter([bindings])
                    if value is None
                    else self._fail(bindings, "{} has the extra input {}", reader, value)
                )
            case _ if value is None:
                return self._fail(bindings, "{} lacks an input", reader)
        assert value is not None
        match pattern:
            case p.Output(call, index):
                return self._output(call, index, value, bindings)
            case p.Variable():
                return self._bind(pattern, value, bindings)
            case p.Named(variable, inner):
                return (
                    it
                    for found in self._value(inner, value, bindings, reader)
                    for it in self._bind(variable, value, found)
                )
            case p.Shared(inner):
                return (_sharing(found, bindings) for found in self._value(inner, value, bindings, reader))
        return self._constant(pattern, value, bindings, reader)

    def _constant(
        self, pattern: p.Pattern, value: ir.Value, bindings: Bindings, reader: ir.Node | None
    ) -> Iterator[Bindings]:
        graph = self._graph
        if (tensor := graph.tensor(value)) is None:
            return self._fail(bindings, "{} is not a constant", value)
        if isinstance(pattern, p.Capture) and pattern.kind == "array":
            return self._bind(pattern.variable, _Unread(value), bindings)
        if isinstance(pattern, p.Number) and isinstance(pattern.value, Sequence):
            same = tensor.size == np.size(pattern.value) and tensor.numpy().tolist() == list(pattern.value)
            return iter([bindings]) if same else self._fail(bindings, "{} is not {}", value, pattern.value)
        if (number := graph.scalar(value)) is None or not self._adds_no_axis(value, reader):
            return self._fail(bindings, "{} is not a scalar", value)
        if isinstance(pattern, p.Capture):
            return self._bind(pattern.variable, number, bindings)
        assert isinstance(pattern, p.Number)
        if _is_number(number, tensor.dtype, pattern):
            return iter([bindings])
        return self._fail(bindings, "{} is {}, not {}", value, number, pattern.value)

    def _adds_no_axis(self, scalar: ir.Value, reader: ir.Node | None) -> bool:
        if not (rank := self._graph.rank(scalar)) or reader is None or reader.op_type not in schemas.BROADCAST_OPS:
            return True
        return any(other not in (None, scalar) and (self._graph.rank(other) or 0) >= rank for other in reader.inputs)

    def _output(self, call: p.Call, index: int, value: ir.Value, bindings: Bindings) -> Iterator[Bindings]:
        node = self._graph.producer(value, call.op)
        if node is None or value.index() != index:
            return self._fail(bindings, "{} does not come from {}", value, call.op)
        if call in bindings:
            return (
                iter([bindings]) if bindings[call] is node else self._fail(bindings, "{} is another {}", node, call.op)
            )
        return self._node(call, node, {**bindings, call: node})

    def _node(self, call: p.Call, node: ir.Node, bindings: Bindings) -> Iterator[Bindings]:
        inputs = list(node.inputs)
        if call.arguments and (schema := self._graph.schema(node)):
            inputs = [
                None if name in call.arguments else value
                for name, value in zip(_names(schema, inputs), inputs, strict=True)
            ]
        commutes = not node.domain and node.op_type in schemas.COMMUTATIVE_OPS and inputs[0] is not inputs[1]
        for found in self._arguments(call, node, bindings):
            for ordered in (inputs, inputs[::-1]) if commutes else (inputs,):
                yield from self._inputs(call.inputs, ordered, found, node)

    def _inputs(
        self, patterns: Sequence[p.Pattern], values: Sequence[ir.Value | None], bindings: Bindings, node: ir.Node
    ) -> Iterator[Bindings]:
        if not patterns and not values:
            yield bindings
            return
        first = patterns[0] if patterns else p.Absent()
        if isinstance(first, p.Capture) and first.kind == "many":
            count = max(0, len(values) - len(patterns) + 1)
            options = self._bind(first.variable, list(values[:count]), bindings)
        else:
            count, options = 1, self._value(first, values[0] if values else None, bindings, node)
        for found in options:
            yield from self._inputs(patterns[1:], values[count:], found, node)

    def _arguments(self, call: p.Call, node: ir.Node, bindings: Bindings) -> Iterator[Bindings]:
        graph, schema = self._graph, self._graph.schema(node)
        for name, wanted in call.arguments.items():
            given = graph.attribute(node, name)
            if given is None and graph.input(node, name) is not None:
                return self._fail(bindings, "the {} of {} is not a constant", name, node)
            if isinstance(wanted, p.Variable):
                if (bound := next(self._bind(wanted, given, bindings), None)) is None:
                    return iter(())
                bindings = bound
            elif not _is_attribute(given, wanted):
                return self._fail(bindings, "{} has {}={}, not {}", node, name, given, wanted)
        others = {name: graph.attribute(node, name) for name in edges.attributes(node) if name not in call.arguments}
        if call.other_attributes is not None:
            return self._bind(call.other_attributes, others, bindings)
        for name, given in others.items():
            if schema is None or not _is_attribute(given, schema.defaults.get(name)):
                return self._fail(bindings, "{} has {}={}, which the pattern does not mention", node, name, given)
        return iter([bindings])


def _names(schema: schemas.Schema, inputs: Sequence[object]) -> list[str]:
    return [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(inputs))]


def _sharing(after: Bindings, before: Bindings) -> Bindings:
    added = (node for key, node in after.items() if isinstance(key, p.Call) and key not in before)
    return {**after, **{(_SHARED, node): True for node in added}}


def _height(pattern: p.Pattern) -> int:
    match pattern:
        case p.Output(call):
            return 1 + max(map(_height, call.inputs), default=0)
        case p.Either(options):
            return max(map(_height, options))
        case p.Named(_, inner) | p.Shared(inner):
            return _height(inner)
    return 0


def _is_attribute(given: object, wanted: object) -> bool:
    if isinstance(wanted, (list, tuple)):
        return isinstance(given, (list, tuple)) and len(given) == len(wanted) and all(map(_is_attribute, given, wanted))
    if isinstance(wanted, float) and isinstance(given, float):
        return bool(np.float32(wanted) == np.float32(given))  # which is how attributes are stored
    return given == wanted


def _is_number(number: float, dtype: ir.DataType, pattern: p.Number) -> bool:
    wanted = pattern.value
    assert not isinstance(wanted, Sequence)
    if not dtype.is_floating_point():
        return number == wanted
    if pattern.rounded:
        # Exporters round to float32 first, or compute in it, which may cost one more unit in the last place.
        return abs(number - wanted) <= abs(wanted) * float(ml_dtypes.finfo(dtype.numpy()).eps)  # type: ignore[no-untyped-call]
    with np.errstate(over="ignore", under="ignore"):
        stored = float(np.array(wanted, np.float64).astype(dtype.numpy()))
    return repr(number) == repr(stored) and bool(stored) == bool(wanted) and np.isinf(stored) == np.isinf(wanted)
