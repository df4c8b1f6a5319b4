"""Runs the float32 model, and protects the tensors that turn out not to fit the half type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, tensors, walk
from onnxkit.graph.names import Names
from onnxkit.io.load import load
from onnxkit.passes.half.formats import least, peak
from onnxkit.passes.half.plan import Plan
from onnxkit.passes.half.units import MOVES, Units
from onnxkit.runtime.session import CPU, Feed, Outputs
from onnxkit.shapes.facts import Facts
from onnxkit.verify.feeds.maker import FeedMaker, FeedSpec
from onnxkit.verify.stages import run_in_stages

_ADJUSTS_SCORES = ("Add", "Sub", "Mul", "Div", "Where", "Reshape", "Neg")
_MOST_FACTORS = 32
_SHARP_SCORES = 16
"""From here on, float16 numbers are 1/64 apart, and a Softmax turns that into a like share of each weight."""
_DIVISOR_INPUTS = {"Div": 1, "Mod": 1, "Reciprocal": 0, "Log": 0}


@dataclass
class Ranges:
    """By the name of each float32 tensor."""

    peaks: dict[str, float] = field(default_factory=dict)
    leasts: dict[str, float] = field(default_factory=dict)
    """Of the divisors alone, in which a single element that vanishes does harm."""
    feeds: int = 0

    def add(self, other: Ranges) -> None:
        self.peaks.update({name: max(it, self.peaks.get(name, it)) for name, it in other.peaks.items()})
        self.leasts.update({name: min(it, self.leasts.get(name, it)) for name, it in other.leasts.items()})
        self.feeds += other.feeds


def measure(
    model: ir.Model, units: Units, specs: Sequence[FeedSpec], provider: str | None, distinct_dims: bool
) -> Ranges:
    """Raises RunError if the model does not run."""
    recorder, total = _Recorder(model, _divisors(units), provider), Ranges()
    maker = FeedMaker(model, distinct_dims)
    for feed, _ in maker.given(recorder, specs) if specs else maker.find(recorder):
        total.add(next(ranges for seen, ranges in recorder.runs if seen is feed))
    return total


def protect_ranges(plan: Plan, ranges: Ranges) -> None:
    half = plan.units.half
    for value in plan.units.source:
        if (largest := ranges.peaks.get(value.name or "")) is None:
            continue
        if half.may_overflow(largest):
            plan.protect(value, "its values could overflow", at_interface=half.overflows(largest))
        elif half.vanishes(largest) or half.vanishes(ranges.leasts.get(value.name or "", 0)):
            plan.protect(value, "its values would vanish", at_interface=half.vanishes(largest))
    for unit in plan.units:
        path = _scores(plan.units, unit.operands[0]) if unit.op == "Softmax" and unit.operands else []
        # A mask or a late scale makes some of them larger than the scores that count.
        if min((ranges.peaks.get(value.name or "", 0) for value in path), default=0) >= _SHARP_SCORES:
            for value in (*path, *_factors(plan.units, path[0])):
                plan.protect(value, "large attention scores")


def _factors(units: Units, product: ir.Value) -> list[ir.Value]:
    """Queries and keys, up through scales and rotations: rounding one of them moves a score by as much."""
    found = list(units.source[product].operands)
    for value in found:
        unit = units.source.get(value)
        if unit is not None and (unit.op in MOVES or unit.op in _ADJUSTS_SCORES) and len(found) < _MOST_FACTORS:
            found += [it for it in unit.operands if it not in found and units.constant(it) is None]
    return [value for value in found if value in units.source and units.source[value].op not in ("MatMul", "Gemm")]


def _scores(units: Units, value: ir.Value, steps: int = 8) -> list[ir.Value]:
    """The values from a product of two computed tensors down to this one."""
    if (unit := units.source.get(value)) is None or not steps:
        return []
    if unit.op == "MatMul":
        return [value] if all(units.constant(operand) is None for operand in unit.operands) else []
    paths = (_scores(units, operand, steps - 1) for operand in unit.operands if unit.op in _ADJUSTS_SCORES)
    return next(([*path, value] for path in paths if path), [])


def _divisors(units: Units) -> set[str]:
    found = {read.value for unit in units for read in unit.reads if read.position == _DIVISOR_INPUTS.get(unit.op)}
    for unit in reversed(units.all):
        if (unit.op in MOVES or unit.op == "Sqrt") and found.intersection(unit.results):
            found.update(unit.operands)
    return {value.name or "" for value in found}


class _Recorder:
    """A session that notes the ranges of each run."""

    def __init__(self, model: ir.Model, divisors: set[str], provider: str | None) -> None:
        self.provider, self._asked_for, self._divisors = provider or CPU, provider, divisors
        self._model, self._probed = model, dict[str, str]()
        if any(walk.subgraphs(node) for node in model.graph):
            self._model = load(model)
            probes = _Prober(self._model.graph).probes(self._model.graph)
            self._probed = {probe.name or "": name for probe, name in probes}
        self._facts = Facts(self._model.graph)
        self.runs: list[tuple[Feed, Ranges]] = []

    def close(self) -> None:
        pass

    def run(self, feed: Feed) -> Outputs:
        ranges = Ranges(feeds=1)

        def see(name: str, array: Any) -> None:
            ranges.peaks[self._probed.get(name, name)] = peak(array)
            if name in self._divisors:
                ranges.leasts[name] = least(array)

        for name, data in feed.items():
            if isinstance(data, np.ndarray) and data.dtype == np.float32:
                see(name, data)
        outputs = run_in_stages(self._facts, self._model, feed, self._asked_for, see)
        self.runs.append((feed, ranges))
        return outputs


class _Prober:
    """Makes the bodies of If, Loop and Scan return the peak of each of their tensors."""

    def __init__(self, root: ir.Graph) -> None:
        facts, self._names = Facts(root), Names.of(root)
        values = (value for graph in walk.graphs(root) for value in walk.own_values(graph))
        self._floats = {it for it in values if facts[it].dtype == ir.DataType.FLOAT and it.const_value is None}
        self._nodes = {node for node in facts.owners.values() if facts.schema(node) and node.op_type != "SequenceMap"}

    def probes(self, graph: ir.Graph) -> list[tuple[ir.Value, str]]:
        """New outputs of the graph's nodes, each with the name of the inner tensor that it measures."""
        found = []
        for node in [node for node in graph if node in self._nodes]:
            for body in walk.subgraphs(node):
                own = [(value, value.name or "") for value in walk.own_values(body) if value in self._floats]
                found += [(self._export(node, body, value), name) for value, name in [*own, *self.probes(body)]]
        return found

    def _export(self, node: ir.Node, body: ir.Graph, value: ir.Value) -> ir.Value:
        for graph in walk.subgraphs(node):
            if graph is body:
                graph.append(magnitudes := ir.node("Abs", [value], outputs=[self._value()]))
                graph.append(last := ir.node("ReduceMax", magnitudes.outputs, {"keepdims": 0}, outputs=[self._value()]))
            else:
                graph.append(last := constants.constant_node(self._value(), tensors.from_array(np.float32(0))))
            last.outputs[0].shape = ir.Shape([])
            graph.outputs.append(last.outputs[0])
        for name in ("scan_output_axes", "scan_output_directions"):
            if (given := edges.attributes(node).get(name)) is not None:
                node.attributes.add(ir.AttrInt64s(name, [*given.value, 0]))
        node.resize_outputs(len(node.outputs) + 1)
        probe = node.outputs[-1]
        probe.name, probe.type = self._names.fresh("peak"), ir.TensorType(ir.DataType.FLOAT)
        return probe

    def _value(self) -> ir.Value:
        return ir.Value(name=self._names.fresh("peak"), type=ir.TensorType(ir.DataType.FLOAT))
