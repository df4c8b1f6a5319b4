"""Tells differences that come from rounding from those that come from a wrong model."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas, tensors, walk
from onnxkit.graph.names import Names
from onnxkit.graph.tensors import Array
from onnxkit.io.load import load
from onnxkit.runtime.session import Feed, Outputs
from onnxkit.shapes.facts import Facts
from onnxkit.verify.difference import Difference, Tolerance, compare_runs, worst
from onnxkit.verify.subject import Subject

_DECIDING_OPS = schemas.COMPARISON_OPS | {
    "TopK",
    "ArgMax",
    "ArgMin",
    "NonMaxSuppression",
    "Hardmax",
    "Round",
    "Floor",
    "Ceil",
    "Sign",
    "Cast",
}
_WEIGHT_READERS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "Mul", "Add", "LayerNormalization"})
_SMALLEST_WEIGHT = 16
"""Smaller constants are settings, such as an exponent, and a change to them is not noise."""


@dataclass(frozen=True)
class Ties:
    """How the models compare once both take the same decisions."""

    differences: dict[str, Difference]
    flipped_share: float


def with_ties_settled(
    original: Subject, result: Subject, feeds: Sequence[Feed], provider: str | None, tolerance: Tolerance
) -> Ties | None:
    """Give the result's deciding ops the original's floats, and compare those floats too. None if it has none."""
    before, after = load(original.model), load(result.model)
    known = {value.name: value for value in walk.own_values(before.graph)}
    facts, names = Facts(after.graph), Names([*known, *(value.name for value in walk.own_values(after.graph))])
    forced: dict[str, str] = {}
    decisions: dict[str, str] = {}
    for node in [node for node in after.graph if _decides(facts, node)]:
        floats = {index: value for index, value in enumerate(node.inputs) if value and _is_varying_float(facts, value)}
        sources = {index: _counterpart(value, known) for index, value in floats.items()}
        if not floats or None in sources.values():
            continue
        if node.outputs[-1].name in known:
            decisions[node.outputs[-1].name or ""] = _expose_copy(after.graph, node, names)
        for index, value in sources.items():
            assert value is not None
            dtype = facts[floats[index]].dtype or ir.DataType.FLOAT
            stand_in = ir.Value(name=names.fresh("forced"), type=ir.TensorType(dtype))
            after.graph.inputs.append(stand_in)
            edges.set_input(node, index, stand_in)
            forced[stand_in.name or ""] = value.name or ""
            _expose(after.graph, value)
    if not forced:
        return None
    for name in (*forced.values(), *decisions):
        _expose(before.graph, known[name])
    expected = Subject(before).run(feeds, provider)
    with_floats = [
        {**feed, **{name: run[source] for name, source in forced.items()}}
        for feed, run in zip(feeds, expected, strict=True)
    ]
    actual = Subject(after).run(with_floats, provider)
    compared = [*(value.name or "" for value in original.model.graph.outputs), *forced.values()]
    differences = compare_runs([{name: run[name] for name in compared} for run in expected], actual, tolerance)
    pairs = [
        (want[name], got[copy]) for want, got in zip(expected, actual, strict=True) for name, copy in decisions.items()
    ]
    flips = sum(np.count_nonzero(a != b) if a.shape == b.shape else abs(a.size - b.size) for a, b in pairs)
    return Ties(differences, float(flips / max(1, sum(want.size for want, _ in pairs))))


def _decides(facts: Facts, node: ir.Node) -> bool:
    if node.domain or node.op_type not in _DECIDING_OPS or not node.outputs:
        return False
    dtype = facts[node.outputs[0]].dtype
    return node.op_type != "Cast" or (dtype is not None and not dtype.is_floating_point())


def _is_varying_float(facts: Facts, value: ir.Value) -> bool:
    dtype = facts[value].dtype
    return (
        dtype is not None
        and dtype.is_floating_point()
        and value.const_value is None
        and constants.tensor_of(value) is None
    )


def _counterpart(value: ir.Value, known: Collection[str | None]) -> ir.Value | None:
    """The value, or one that differs from it only by Casts, under a name that the original has too."""
    near = [value]
    for value in near:
        if value.name in known:
            return value
        casts = (node for node in (value.producer(), *edges.readers(value)) if node and node.op_type == "Cast")
        ends = (it for node in casts for it in (*node.inputs, *node.outputs) if it and it not in near)
        near += [it for it in ends if it.graph is value.graph and it.dtype and it.dtype.is_floating_point()]
    return None


def _expose(graph: ir.Graph, value: ir.Value) -> None:
    if not value.is_graph_output():
        graph.outputs.append(value)


def _expose_copy(graph: ir.Graph, node: ir.Node, names: Names) -> str:
    outputs = [ir.Value(name=names.fresh("decision")) for _ in node.outputs]
    graph.insert_before(node, ir.Node("", node.op_type, node.inputs, node.attributes, outputs=outputs, name=""))
    graph.outputs.append(outputs[-1])
    return outputs[-1].name or ""


def own_noise(
    original: Subject, feeds: Sequence[Feed], expected: Sequence[Outputs], provider: str | None
) -> dict[str, Difference]:
    """How far the original moves when its inputs and weights are off by one rounding, or the runtime optimises it."""
    shaken = load(original.model)
    constants.lift_constant_nodes(shaken.graph)
    for graph in walk.graphs(shaken.graph):
        for value in graph.initializers.values():
            tensor = value.const_value
            is_weight = all(node.op_type in _WEIGHT_READERS for node in edges.readers(value))
            if (
                tensor is not None
                and is_weight
                and tensor.size >= _SMALLEST_WEIGHT
                and tensor.dtype.is_floating_point()
            ):
                value.const_value = tensors.derived(_shaken, [tensor], tensor.dtype, tensors.shape_of(tensor))
    shaken_feeds = [
        {name: _shaken(it) if isinstance(it, np.ndarray) else it for name, it in feed.items()} for feed in feeds
    ]
    runs = Subject(shaken).run(shaken_feeds, provider), original.run(feeds, provider, optimize=True)
    differences = [compare_runs(expected, run, Tolerance()) for run in runs]
    return {name: worst(each[name] for each in differences) for name in expected[0]}


def _shaken(array: Array) -> Array:
    """Whole numbers stay, since they may be counts or masks."""
    if array.dtype.kind != "f":
        return array
    direction = np.where(
        np.random.default_rng(0).integers(0, 2, array.shape, bool), array.dtype.type(np.inf), array.dtype.type(-np.inf)
    )
    return np.where(array == np.rint(array), array, np.nextafter(array, direction))
