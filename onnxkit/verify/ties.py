"""Compares two models as if no near tie, in an ArgMax for one, had fallen differently in them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas, walk
from onnxkit.graph.names import Names
from onnxkit.io.load import load
from onnxkit.runtime.session import Feed
from onnxkit.shapes.facts import Facts
from onnxkit.verify.difference import Difference, Tolerance, compare_runs
from onnxkit.verify.executable import Executable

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
_QUANTISERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})


@dataclass(frozen=True)
class Ties:
    """How the models compare once both take the same decisions."""

    differences: dict[str, Difference]
    flipped_share: float


def with_ties_settled(
    original: Executable, result: Executable, feeds: Sequence[Feed], provider: str | None, tolerance: Tolerance
) -> Ties | None:
    """Make the result decide as the original did, and compare the floats behind that too. None if nothing decides."""
    before = load(original.model)
    known = {value.name: value for value in walk.own_values(before.graph)}
    probe = _Probe(load(result.model), known, is_half=tolerance.half is not None)
    if not probe.floats:
        return None
    for name in (*probe.floats, *probe.forced.values(), *probe.decisions):
        _expose(before.graph, known[name])
    expected = Executable(before).run(feeds, provider)
    forcing = [{name: run[source] for name, source in probe.forced.items()} for run in expected]
    actual = Executable(probe.model).run([{**a, **b} for a, b in zip(feeds, forcing, strict=True)], provider)
    compared = [*(value.name or "" for value in original.model.graph.outputs), *probe.floats]
    differences = compare_runs([{name: run[name] for name in compared} for run in expected], actual, tolerance)
    runs = zip(expected, actual, strict=True)
    pairs = [(want[name], got[own]) for want, got in runs for name, own in probe.decisions.items()]
    flips = sum(
        np.count_nonzero(a.astype(b.dtype) != b) if a.shape == b.shape else abs(a.size - b.size) for a, b in pairs
    )
    return Ties(differences, float(flips / max(1, sum(want.size for want, _ in pairs))))


class _Probe:
    """The result, edited so that its deciding ops follow the original. Values are matched by name."""

    def __init__(self, model: ir.Model, known: Collection[str | None], is_half: bool) -> None:
        self.model, self._graph, self._known = model, model.graph, known
        self._facts = Facts(model.graph)
        self._names = Names([*known, *(value.name for value in walk.own_values(model.graph))])
        self.floats: list[str] = []
        """Those that feed the deciding ops."""
        self.forced: dict[str, str] = {}
        """For each new input, the original's tensor that it is fed."""
        self.decisions: dict[str, str] = {}
        """For each of the original's decisions, the new output that shows what the result would have decided."""
        deciding = [node for node in self._graph if self._decides(node) or (is_half and node.op_type in _QUANTISERS)]
        for node, sources in [(node, self._sources(node)) for node in deciding]:
            # Half precision cannot hold the original's floats. It rewrites no op, so the op needs no test.
            if sources and is_half:
                self._force_results(node)
            elif sources:
                self._force_operands(node, sources)
            for source in sources.values():
                self.floats.append(source.name or "")
                _expose(self._graph, source)

    def _decides(self, node: ir.Node) -> bool:
        if node.domain or node.op_type not in _DECIDING_OPS or not node.outputs:
            return False
        dtype = self._facts[node.outputs[0]].dtype
        return node.op_type != "Cast" or (dtype is not None and not dtype.is_floating_point())

    def _sources(self, node: ir.Node) -> dict[int, ir.Value]:
        """The node's float operands by position, if the original has them all."""
        floats = {index: it for index, it in enumerate(node.inputs) if it and _is_varying_float(self._facts, it)}
        found = {index: source for index, it in floats.items() if (source := _counterpart(it, self._known))}
        return found if len(found) == len(floats) else {}

    def _force_operands(self, node: ir.Node, sources: dict[int, ir.Value]) -> None:
        if node.outputs[-1].name in self._known:
            outputs = [ir.Value(name=self._names.fresh("decision")) for _ in node.outputs]
            copy = ir.Node("", node.op_type, node.inputs, node.attributes, outputs=outputs, name="")
            self._graph.insert_before(node, copy)
            self._show(node.outputs[-1], outputs[-1])
        for index, source in sources.items():
            edges.set_input(node, index, self._stand_in(source, like=node.inputs[index] or source))

    def _force_results(self, node: ir.Node) -> None:
        decision = node.outputs[0 if node.op_type in _QUANTISERS else -1]
        for value in list(node.outputs):
            if (source := _counterpart(value, self._known)) is not None:
                own = ir.Value(name=self._names.fresh("decision"))
                copy = ir.Node("", "Identity", [self._stand_in(source, like=value)], outputs=[own], name="")
                self._graph.insert_after(node, copy)
                edges.swap_producers(value, own)
                if value is decision:
                    self._show(source, own)

    def _stand_in(self, source: ir.Value, like: ir.Value) -> ir.Value:
        dtype = self._facts[like].dtype or ir.DataType.FLOAT
        self._graph.inputs.append(value := ir.Value(name=self._names.fresh("forced"), type=ir.TensorType(dtype)))
        self.forced[value.name or ""] = source.name or ""
        return value

    def _show(self, decision: ir.Value, own: ir.Value) -> None:
        self._graph.outputs.append(own)
        self.decisions[decision.name or ""] = own.name or ""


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
