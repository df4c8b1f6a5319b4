"""A model with a feed, from which parts can be cut that get the data that they have in the whole."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.graph import constants, marks, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.functions import called_by
from onnxkit.graph.names import Names
from onnxkit.graph.tensors import from_array
from onnxkit.io.copy import copy
from onnxkit.io.load import load
from onnxkit.shapes.annotate import describe, forget_shapes_of
from onnxkit.shapes.concrete import ConcreteShapes
from onnxkit.shapes.facts import Facts
from onnxkit.targets.kinds import holds_sizes
from onnxkit.verify.executable import Executable
from onnxkit.verify.stages import in_stages, is_carried

_MOST_KEPT_ELEMENTS = 1 << 26
"""If all the tensors of a run are no more than this, they are computed once and kept."""
_GUESSED_SIZE = 2
_MOST_FAILING_NODES = 4
_SIMPLEST_OPS = ("Relu(x)", "Add(x, x)", "Sigmoid(x)")


class Specimen:
    """Its nodes have unique names, which they keep in its parts."""

    def __init__(
        self, model: ir.Model, feed: Feed, runtime: Runtime, has_real_data: bool = True, path: Path | None = None
    ) -> None:
        """`path` is where exactly this model is stored already, if it is."""
        self.model, self.runtime, self.path = model, runtime, path
        self.feed = Executable(model).adapted(feed)
        self.has_real_data = has_real_data
        """False if zeros stand for tensors that the reference runtime could not compute."""
        self._tensors: Outputs = {}
        self._unreachable: set[ir.Value] = set()
        """The results of nodes that the reference runtime fails on, and all that follows from those."""

    @classmethod
    def of(cls, model: ir.Model, feed: Feed, runtime: Runtime) -> Specimen:
        """A specimen of a copy of the model."""
        model, names = copy(model), set[str]()
        marks.clear(model)
        fresh = Names()
        for node in walk.model_nodes(model):
            while not node.name or node.name in names:
                node.name = fresh.fresh(node.name or (node.outputs[0].name if node.outputs else "") or node.op_type)
            names.add(node.name)
        return cls(model, feed, runtime)

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.model.graph)

    @cached_property
    def fingerprint(self) -> bytes:
        return Executable(self.model).fingerprint

    @cached_property
    def has_dynamic_sizes(self) -> bool:
        shapes = (self.facts[value].shape for value in walk.required_inputs(self.model))
        return any(shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes)

    @cached_property
    def expected(self) -> Outputs | None:
        """The outputs in the reference runtime, if it runs the model and they are the same each time."""
        executable = Executable(self.model)
        if not self.has_real_data or executable.random_outputs:
            return None
        try:
            return executable.run([self.feed], self.runtime)[0]
        except RunError:
            return None

    def part(self, nodes: Iterable[ir.Node], keeps_sizes_dynamic: bool = False) -> Specimen:
        """These nodes of the main graph, with what they compute from constants alone."""
        return self.side_by_side([list(nodes)], keeps_sizes_dynamic)

    def side_by_side(self, groups: Sequence[Collection[ir.Node]], keeps_sizes_dynamic: bool = False) -> Specimen:
        """One model of several parts, none of which reads another's results."""
        parts = [self._completed(group, keeps_sizes_dynamic) for group in groups]
        data = self.tensors({value for nodes in parts for value in _boundary(nodes) if not _is_stored(value)})
        assembly = _Assembly(self, data, keeps_sizes_dynamic)
        for number, nodes in enumerate(parts):
            assembly.add(nodes, suffix=f"#{number}" if len(parts) > 1 else "")
        is_real = self.has_real_data and self._unreachable.isdisjoint(data)
        return Specimen(assembly.model(), assembly.feed, self.runtime, is_real)

    def tensors(self, values: Collection[ir.Value]) -> dict[ir.Value, Any]:
        """What these values of the main graph hold on the feed, or zeros for those that cannot be computed."""
        found = {**self.feed, **self._tensors}
        missing = [value for value in values if value.name not in found and value not in self._unreachable]
        if missing:
            everything = self._all_tensors_if_few()
            computed = self._computed([*missing, *everything])
            found |= computed
            self._tensors |= computed if everything else {}
        self._unreachable.update(value for value in values if value.name not in found)
        return {value: found[value.name] if value.name in found else self._zeros(value) for value in values}

    def is_read_outside(self, value: ir.Value, nodes: Collection[ir.Node]) -> bool:
        return value.is_graph_output() or any(reader not in nodes for reader in self.readers.get(value, ()))

    @cached_property
    def readers(self) -> dict[ir.Value, list[ir.Node]]:
        """The nodes of the main graph that read each value, be it from inside a body."""
        found: dict[ir.Value, list[ir.Node]] = {}
        for node in self.model.graph:
            for value in dict.fromkeys(walk.operands(node)):
                found.setdefault(value, []).append(node)
        return found

    @cached_property
    def positions(self) -> dict[ir.Node, int]:
        return {node: position for position, node in enumerate(self.model.graph)}

    @cached_property
    def fed(self) -> set[ir.Value]:
        return walk.fed_values(self.model)

    @cached_property
    def _shapes(self) -> ConcreteShapes:
        return ConcreteShapes(self.facts, self.feed)

    def _completed(self, nodes: Collection[ir.Node], keeps_sizes_dynamic: bool) -> list[ir.Node]:
        """The nodes in order, with the producers of whatever cannot be an input without changing their kind."""

        def can_be_input(value: ir.Value) -> bool:
            if value not in self.fed or (keeps_sizes_dynamic and holds_sizes(self.facts, value)):
                return False
            return self.facts[value].container is None and (
                is_carried(self.facts, value) or not self.facts[value].dtype
            )

        operands = [value for node in nodes for value in walk.operands(node)]
        return sorted({*nodes, *walk.ancestors(operands, stops_at=can_be_input)}, key=self.positions.__getitem__)

    def _all_tensors_if_few(self) -> list[ir.Value]:
        values = [value for node in self.model.graph for value in node.outputs if value.name and value in self.fed]
        values = [value for value in values if is_carried(self.facts, value)]
        count = sum(math.prod(size or 1 for size in self._shapes[value] or ()) for value in values)
        return values if count <= _MOST_KEPT_ELEMENTS and not self._tensors else []

    def _computed(self, values: Collection[ir.Value]) -> Outputs:
        """As many of the values as the runtime can reach."""
        found: Outputs = {}
        for _ in range(_MOST_FAILING_NODES):
            wanted = {value for value in values if value.name not in found} - self._unreachable
            try:
                for _, outputs in in_stages(self.facts, self.model, [self.feed], self.runtime, wanted, "tracing"):
                    found |= outputs
            except RunError:
                self._unreachable |= walk.descendants(self.model.graph, self._first_failures(wanted))
            else:
                break
        return found

    def _first_failures(self, wanted: Collection[ir.Value]) -> list[ir.Value]:
        """The results of the first node that fails on the way to these, which takes a stage for each node."""
        needed = walk.ancestors(wanted)
        nodes = [node for node in self.model.graph if node in needed]
        shown = {value for node in nodes for value in node.outputs if value.name and is_carried(self.facts, value)}
        shown |= set(wanted)
        reached: set[str] = set()
        with suppress(RunError):
            steps = in_stages(self.facts, self.model, [self.feed], self.runtime, shown, "tracing", most_nodes=1)
            for _, outputs in steps:
                reached.update(outputs)
        missed = ([value for value in node.outputs if value in shown and value.name not in reached] for node in nodes)
        return next(filter(None, missed), list(wanted))

    def _zeros(self, value: ir.Value) -> Any:
        dtype, shape = self.facts[value].dtype or ir.DataType.FLOAT, self._shapes[value]
        sizes = [_GUESSED_SIZE] if shape is None else [_GUESSED_SIZE if size is None else size for size in shape]
        return np.zeros(sizes, dtype.numpy())


def simplest_models(opset: int, runtime: Runtime, ir_version: int) -> Iterator[Specimen]:
    """An engine that refuses all of these objects to the opset or the IR version, and not to an op."""
    for call in _SIMPLEST_OPS:
        header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
        model = load(onnx.parser.parse_model(f"{header} g (float[1,3,4,4] x) => (float[1,3,4,4] y) {{ y = {call} }}"))
        yield Specimen.of(model, {"x": np.ones((1, 3, 4, 4), np.float32)}, runtime)


def _boundary(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    made = {value for node in nodes for value in node.outputs}
    return list(dict.fromkeys(value for node in nodes for value in walk.operands(node) if value not in made))


def _is_stored(value: ir.Value) -> bool:
    return value.const_value is not None and value.producer() is None


class _Assembly:
    """Gathers copies of a specimen's nodes into a new model."""

    def __init__(self, whole: Specimen, data: dict[ir.Value, Any], keeps_sizes_dynamic: bool) -> None:
        self._whole, self._data, self._keeps_sizes_dynamic = whole, data, keeps_sizes_dynamic
        self._nodes: list[ir.Node] = []
        self._inputs: list[ir.Value] = []
        self._outputs: list[ir.Value] = []
        self._weights: dict[ir.Value, ir.Value] = {}
        self._labels: dict[object, str] = {}
        self.feed: dict[str, Any] = {}

    def add(self, nodes: Sequence[ir.Node], suffix: str) -> None:
        copies: dict[ir.Value, ir.Value | None] = {value: self._source(value, suffix) for value in _boundary(nodes)}
        cloner = Cloner(copies, lambda name: name + suffix)
        self._nodes += [cloner.node(node) for node in nodes]
        members = set(nodes)
        for value in (value for node in nodes for value in node.outputs if value.name):
            is_result = self._whole.is_read_outside(value, members) or value not in self._whole.readers
            is_needed = members.isdisjoint(self._whole.readers.get(value, ()))
            if is_result and (is_needed or self._can_be_shown(value)):
                self._outputs.append(copies[value] or value)

    def model(self) -> ir.Model:
        whole = self._whole.model
        forget_shapes_of(self._nodes)
        graph = ir.Graph(
            self._inputs,
            self._outputs,
            nodes=self._nodes,
            initializers=list(self._weights.values()),
            opset_imports=dict(whole.opset_imports),
            name="part",
        )
        for value in self._outputs:
            value.shape = None
        describe(Facts(graph), self._outputs)
        return copy(ir.Model(graph, ir_version=max(whole.ir_version, 4), functions=called_by(graph, whole)))

    def _can_be_shown(self, value: ir.Value) -> bool:
        """Sizes and weights are no results of a part, and some engines cannot return them."""
        facts, producer = self._whole.facts, value.producer()
        is_weight = producer is not None and all(map(_is_stored, walk.operands(producer)))
        return not (is_weight or holds_sizes(facts, value)) and facts[value].container is None

    def _source(self, value: ir.Value, suffix: str) -> ir.Value:
        """The weight or the input that stands for a value from outside the part."""
        if _is_stored(value):
            assert value.const_value is not None
            return self._weights.setdefault(value, constants.new_constant(value.const_value, value.name))
        array, facts = self._data[value], self._whole.facts
        if holds_sizes(facts, value):
            return self._weights.setdefault(value, constants.new_constant(from_array(array), f"{value.name}/frozen"))

        port = ir.Value(name=f"{value.name}{suffix}", type=value.type, shape=value.shape)
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiub":
            port.type, port.shape = ir.TensorType(ir.DataType.from_numpy(array.dtype)), ir.Shape(array.shape)
        if self._keeps_sizes_dynamic and (shape := facts[value].shape) is not None:
            port.shape = ir.Shape([size if isinstance(size, int) else self._label(size) for size in shape])
        self._inputs.append(port)
        self.feed[port.name or ""] = array
        return port

    def _label(self, size: object) -> str:
        return self._labels.setdefault(size, f"n{len(self._labels)}")
