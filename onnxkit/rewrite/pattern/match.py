"""Matches patterns against the graph, by backtracking."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from onnxkit.graph import edges, traits, walk
from onnxkit.graph.tensors import shape_of
from onnxkit.rewrite.pattern import language as p
from onnxkit.rewrite.pattern.literals import holds, is_attribute
from onnxkit.rewrite.pattern.misses import Misses
from onnxkit.rewrite.queries import Queries

Bindings: TypeAlias = dict[Any, Any]
"""By variable, what it captured, and by call, its node. A key `(mark, item)` sets one of the marks below."""
_SHARED = "a node that may have other readers"
_ARRAY = "a variable whose constant is read once the whole pattern has matched"

_COMMUTATIVE_OPS = traits.COMMUTATIVE_OPS | {"Max", "Min", "Sum", "Mean"}
_AXES_OF_THE_OUTPUT = ("Unsqueeze", "OneHot")


class Matcher:
    """Finds the ways in which patterns fit at `graph.node`, and tells `misses` where the attempts fail."""

    def __init__(self, graph: Queries, misses: Misses | None = None) -> None:
        self._graph, self._misses = graph, misses

    def matches(self, results: Sequence[p.Pattern]) -> Iterator[tuple[list[ir.Value], dict[str, Any]]]:
        """Each match, as the values that the patterns stand for and the captures by name."""
        for value in self._graph.node.outputs:
            for bindings in self._value(results[0], value, {}):
                for values, complete in self._further_results(results[1:], [value], bindings):
                    if self._is_replaceable(values, complete):
                        yield values, self._captures(complete)

    def _fail(self, bindings: Bindings, template: str, *parts: object, credit: float = 0) -> Iterator[Bindings]:
        if self._misses is not None:
            self._misses.note(len(bindings) + credit, template, *parts)
        return iter(())

    def _captures(self, bindings: Bindings) -> dict[str, Any]:
        return {
            key.name: self._graph.array(found) if (_ARRAY, key) in bindings else found
            for key, found in bindings.items()
            if isinstance(key, p.Variable)
        }

    def _further_results(
        self, patterns: Sequence[p.Pattern], values: list[ir.Value], bindings: Bindings
    ) -> Iterator[tuple[list[ir.Value], Bindings]]:
        """A later result is looked for downstream of what has matched so far."""
        if not patterns:
            yield values, bindings
            return
        frontier = [value for node in _nodes(bindings) for value in (*node.outputs, *node.inputs) if value is not None]
        candidates, graph = dict.fromkeys(frontier), self._graph.node.graph
        for _ in range(_height(patterns[0])):
            readers = (node for value in frontier for node in edges.readers(value) if node.graph is graph)
            frontier = [value for node in dict.fromkeys(readers) for value in node.outputs if value not in candidates]
            candidates.update(dict.fromkeys(frontier))
        ops = p.root_ops(patterns[0])
        self._fail(
            bindings, "no other {} nearby gives result {}", " or ".join(sorted(ops)), len(values) + 1, credit=0.5
        )
        for candidate in candidates:
            if candidate not in values and self._graph.producer(candidate, *ops) is not None:
                for extended in self._value(patterns[0], candidate, bindings):
                    yield from self._further_results(patterns[1:], [*values, candidate], extended)

    def _is_replaceable(self, results: list[ir.Value], bindings: Bindings) -> bool:
        """Whether replacing the results leaves no matched node behind, and cannot make a cycle."""
        nodes = _nodes(bindings)
        inner = (value for node in nodes if (_SHARED, node) not in bindings for value in node.outputs)
        for value in (value for value in inner if value not in results):
            strangers = (node for node in edges.readers(value) if node not in nodes and node.graph is not None)
            if (stranger := next(strangers, None)) is not None or self._graph.is_returned(value):
                fate = "is an output of the graph" if stranger is None else f"is read by {walk.describe(stranger)} too"
                self._fail(bindings, "{} {}, so its node would stay; op.shared allows that", value, fate, credit=1)
                return False
        for result in results if len(results) > 1 else ():
            if _flows_back(result, nodes):
                self._fail(bindings, "an input of the match is computed from its result {}", result, credit=1)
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
            case p.Absent() if value is None:
                return iter([bindings])
            case p.Absent():
                return self._fail(bindings, "{} has the extra input {}", reader, value)
            case p.Named(variable, inner):
                inside = self._value(inner, value, bindings, reader)
                return (named for found in inside for named in self._bind(variable, value, found))
            case p.Shared(inner):
                return (_sharing(found, bindings) for found in self._value(inner, value, bindings, reader))
        if value is None:
            return self._fail(bindings, "{} lacks an input that is not op.optional", reader)
        match pattern:
            case p.Output(call, index):
                return self._output(call, index, value, bindings)
            case p.Variable():
                return self._bind(pattern, value, bindings)
        assert isinstance(pattern, (p.Capture, p.Numbers))
        return self._constant(pattern, value, bindings, reader)

    def _constant(
        self, pattern: p.Capture | p.Numbers, value: ir.Value, bindings: Bindings, reader: ir.Node | None
    ) -> Iterator[Bindings]:
        if (tensor := self._graph.tensor(value)) is None:
            return self._fail(bindings, "{} is not a constant", value)
        if isinstance(pattern, p.Capture) and pattern.kind == "constant":
            return self._bind(pattern.variable, value, {**bindings, (_ARRAY, pattern.variable): True})
        shape = list(shape_of(tensor))
        if isinstance(pattern, p.Numbers) and pattern.values.ndim:
            if shape != (wanted := list(pattern.values.shape)):
                return self._fail(bindings, "{} has the shape {}, not {}", value, shape, wanted, credit=0.5)
        elif tensor.size != 1 or not self._adds_no_axis(value, reader):
            return self._fail(bindings, "{} has the shape {}, so it does not act as a scalar", value, shape, credit=0.5)
        if isinstance(pattern, p.Capture):
            return self._bind(pattern.variable, self._graph.scalar(value), bindings)
        if holds(tensor, pattern):
            return iter([bindings])
        given = tensor.numpy().reshape(pattern.values.shape).tolist()
        return self._fail(bindings, "{} is {}, not {}", value, given, pattern.values.tolist(), credit=0.5)

    def _adds_no_axis(self, scalar: ir.Value, reader: ir.Node | None) -> bool:
        if not (rank := self._graph.rank(scalar)) or reader is None or reader.op_type not in traits.BROADCAST_OPS:
            return True
        return any(other not in (None, scalar) and (self._graph.rank(other) or 0) >= rank for other in reader.inputs)

    def _output(self, call: p.OpPattern, index: int, value: ir.Value, bindings: Bindings) -> Iterator[Bindings]:
        if (node := self._graph.producer(value, call.op)) is None:
            if (source := value.producer()) is None:
                origin = "a constant" if self._graph.tensor(value) is not None else "an input of the graph"
                return self._fail(bindings, "{} is {}, and does not come from {}", value, origin, call.op)
            if (name := walk.op_name(source)) != call.op:
                return self._fail(bindings, "{} comes from {}, not {}", value, name, call.op, credit=0.25)
            return self._fail(bindings, "{} is in an outer graph, or does not fit its schema", source, credit=0.5)
        if value.index() != index:
            return self._fail(bindings, "{} is output {} of {}, not {}", value, value.index(), node, index, credit=0.5)
        if call in bindings:
            same = bindings[call] is node
            return iter([bindings]) if same else self._fail(bindings, "{} and {} are two nodes", node, bindings[call])
        bindings = {**bindings, call: node}
        if call.outputs and len(node.outputs) != call.outputs:
            return self._fail(bindings, "{} has {} outputs, not {}", node, len(node.outputs), call.outputs)
        return self._node(call, node, bindings)

    def _node(self, call: p.OpPattern, node: ir.Node, bindings: Bindings) -> Iterator[Bindings]:
        inputs = list(node.inputs)
        if call.arguments and (schema := self._graph.schema(node)):
            for index, name in enumerate(schema.inputs[: len(inputs)]):
                inputs[index] = None if name in call.arguments else inputs[index]
        commutes = call.op in _COMMUTATIVE_OPS and len(inputs) == 2 and inputs[0] is not inputs[1]
        for ordered in (inputs, inputs[::-1]) if commutes else (inputs,):
            for found in self._inputs(call.inputs, ordered, bindings, node):
                yield from self._arguments(call, list(call.arguments), found, node)

    def _inputs(
        self, patterns: Sequence[p.Pattern], values: Sequence[ir.Value | None], bindings: Bindings, node: ir.Node
    ) -> Iterator[Bindings]:
        if not patterns and not values:
            yield bindings
            return
        first, rest = patterns[0] if patterns else p.Absent(), patterns[1:]
        if not (isinstance(first, p.Capture) and first.kind == "many"):
            for found in self._value(first, values[0] if values else None, bindings, node):
                yield from self._inputs(rest, values[1:], found, node)
            return
        for count in range(len(values) + 1) if any(map(p.is_many, rest)) else [max(0, len(values) - len(rest))]:
            for found in self._bind(first.variable, list(values[:count]), bindings):
                yield from self._inputs(rest, values[count:], found, node)

    def _arguments(self, call: p.OpPattern, names: list[str], bindings: Bindings, node: ir.Node) -> Iterator[Bindings]:
        if not names:
            return self._other_attributes(call, bindings, node)
        options = self._argument(names[0], call.arguments[names[0]], bindings, node)
        return (done for found in options for done in self._arguments(call, names[1:], found, node))

    def _argument(self, name: str, wanted: object, bindings: Bindings, node: ir.Node) -> Iterator[Bindings]:
        graph = self._graph
        if isinstance(wanted, p.Pattern) and not isinstance(wanted, p.Variable):
            if name in edges.attributes(node):
                return self._fail(bindings, "the {} of {} is an attribute, so match a value or a variable", name, node)
            return self._value(wanted, graph.input(node, name), bindings, node)
        if (given := graph.attribute(node, name)) is None and graph.input(node, name) is not None:
            return self._fail(bindings, "the {} of {} is not a constant", name, node, credit=0.5)
        if isinstance(wanted, p.Variable):
            return self._bind(wanted, given, bindings)
        if self._is_attribute(node, name, given, wanted):
            return iter([bindings])
        return self._fail(bindings, "{} has {}={}, not {}", node, name, given, wanted, credit=0.5)

    def _other_attributes(self, call: p.OpPattern, bindings: Bindings, node: ir.Node) -> Iterator[Bindings]:
        attributes, schema = edges.attributes(node), self._graph.schema(node)
        if node.domain and (node.overload or any(item.is_ref() for item in attributes.values())):
            return self._fail(bindings, "{} has an overload, or an attribute that its function's caller sets", node)
        others = {name: self._graph.attribute(node, name) for name in attributes if name not in call.arguments}
        if call.other_attributes is not None:
            return self._bind(call.other_attributes, others, bindings)
        for name, given in others.items():
            if schema is None or not self._is_attribute(node, name, given, schema.defaults.get(name)):
                template = "{} has {}={}, which the pattern must name, or collect with attributes="
                return self._fail(bindings, template, node, name, given, credit=0.5)
        return iter([bindings])

    def _is_attribute(self, node: ir.Node, name: str, given: object, wanted: object) -> bool:
        is_axis = name in ("axis", "axes") and not node.domain and node.op_type not in _AXES_OF_THE_OUTPUT
        data = node.inputs[0] if is_axis and node.inputs else None
        return is_attribute(given, wanted, None if data is None else self._graph.rank(data))


def _nodes(bindings: Bindings) -> Collection[ir.Node]:
    return {found: None for key, found in bindings.items() if isinstance(key, p.OpPattern)}


def _sharing(after: Bindings, before: Bindings) -> Bindings:
    added = (node for key, node in after.items() if isinstance(key, p.OpPattern) and key not in before)
    return {**after, **{(_SHARED, node): True for node in added}}


def _height(pattern: p.Pattern) -> int:
    return isinstance(pattern, p.Output) + max(map(_height, p.children(pattern)), default=0)


def _flows_back(result: ir.Value, matched: Collection[ir.Node]) -> bool:
    """Whether the result leaves the match and comes in again. The search stops at its own operands."""
    source = result.producer()
    assert source is not None
    seen = set(walk.operands(source))
    pending = [value for node in matched for value in walk.operands(node) if value.producer() not in matched]
    while pending:
        if (value := pending.pop()) is result:
            return True
        if value not in seen and (node := value.producer()) is not None:
            seen.add(value)
            pending += walk.operands(node)
    return False
