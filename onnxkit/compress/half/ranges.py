"""Runs the float32 model, and protects the tensors that turn out not to fit the half type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.compress.half.formats import least, peak
from onnxkit.compress.half.plan import HalfPlan
from onnxkit.compress.half.units import MOVES, Units
from onnxkit.data.feeds import bind
from onnxkit.engines.session import CPU, Feed, Outputs, Runtime
from onnxkit.shapes.facts import Facts
from onnxkit.verify.branches import branches
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.extremes import with_extremes
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.stages import in_stages, is_carried
from onnxkit.verify.taps import Taps

_ADJUSTS_SCORES = ("Add", "Sub", "Mul", "Div", "Where", "Reshape", "Neg")
_LARGE_SCORES = "large attention scores"
_MOST_FACTORS = 32
_SHARP_SCORES = 16
"""From here on, float16 numbers are 1/64 apart, and a Softmax turns that into a like share of each weight."""
_DIVISOR_INPUTS = {"Div": 1, "Mod": 1, "Reciprocal": 0, "Log": 0}


@dataclass
class TensorRanges:
    """The largest and the smallest magnitudes, by the name of each float32 tensor."""

    peaks: dict[str, float] = field(default_factory=dict)
    leasts: dict[str, float] = field(default_factory=dict)
    """These are kept only for divisors, in which a single element that vanishes does harm."""

    def add(self, other: TensorRanges) -> None:
        for name, largest in other.peaks.items():
            self.peaks[name] = max(largest, self.peaks.get(name, largest))
        for name, smallest in other.leasts.items():
            self.leasts[name] = min(smallest, self.leasts.get(name, smallest))


def measure(units: Units, conditions: VerificationOptions) -> TensorRanges:
    """Raises RunError if the model does not run."""
    recorder, maker = _RangeRecorder(units, conditions.runtime), FeedMaker(units.model, conditions.distinct_dims)
    given = [maker.checked(spec) for spec in bind(conditions.feeds, units.model)]
    if not given and branches(units.model):  # finding the feeds that enter them takes the whole model
        given = [dict(feed) for feed in Reference.of(Executable(units.model), conditions).feeds]
    if given and all(map(maker.is_complete, given)):
        return recorder.record(given)[0]
    total = TensorRanges()
    runs = maker.given(recorder, given) if given else with_extremes(maker, recorder, maker.find(recorder))
    for feed, _ in runs:
        total.add(next(ranges for seen, ranges in recorder.runs if seen is feed))
    return total


def protect_ranges(plan: HalfPlan, ranges: TensorRanges) -> None:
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
            for value in path:
                plan.protect(value, _LARGE_SCORES)
            # Their other readers may be half: all layers share the sines and cosines of a rotation.
            sources = (plan.units.source[value] for value in _factors(plan.units, path[0]))
            plan.keep((source for source in sources if source.node is not None), _LARGE_SCORES)


def _factors(units: Units, product: ir.Value) -> list[ir.Value]:
    """Queries and keys, up through scales and rotations: rounding one of them moves a score by as much."""
    found = list(units.source[product].operands)
    for value in found:
        unit = units.source.get(value)
        if unit is not None and (unit.op in MOVES or unit.op in _ADJUSTS_SCORES) and len(found) < _MOST_FACTORS:
            found += [operand for operand in unit.operands if operand not in found and units.constant(operand) is None]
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


class _RangeRecorder:
    """A session that notes the ranges of each run."""

    def __init__(self, units: Units, runtime: Runtime) -> None:
        self.provider, self._runtime, self._divisors = runtime.provider or CPU, runtime, _divisors(units)
        self._model = units.model
        self._probed: dict[str, str] = {}
        """For each added output, the inner tensor whose peak it is."""
        if units.facts.owners:  # a stage sees only the main graph, so bodies return the peak of each of their tensors
            taps = Taps(units.model)
            for name, value in taps.values.items():
                is_inner = value.graph is not taps.model.graph and value.const_value is None
                if is_inner and taps.facts[value].dtype == ir.DataType.FLOAT and taps.can_show(value):
                    b = taps.rewriter.after(value)
                    self._probed[taps.show(b.ReduceMax(b.Abs(value), keepdims=0))] = name
            self._model = taps.executable().model
        self._facts = Facts(self._model.graph)
        self.runs: list[tuple[Feed, TensorRanges]] = []

    def close(self) -> None:
        pass

    def run(self, feed: Feed) -> Outputs:
        ranges, (outputs,) = self.record([feed])
        self.runs.append((feed, ranges))
        return outputs

    def record(self, feeds: Sequence[Feed]) -> tuple[TensorRanges, list[Outputs]]:
        ranges = TensorRanges()

        def see(name: str, array: Any) -> None:
            leasts = {name: least(array)} if name in self._divisors else {}
            ranges.add(TensorRanges({self._probed.get(name, name): peak(array)}, leasts))

        for name, data in (item for feed in feeds for item in feed.items()):
            if isinstance(data, np.ndarray) and data.dtype == np.float32:
                see(name, data)
        facts, graph = self._facts, self._model.graph
        runs = [Outputs() for _ in feeds]
        results = (value for node in graph for value in node.outputs if value.name and is_carried(facts, value))
        floats = {value.name: value for value in results if facts[value].dtype == ir.DataType.FLOAT}
        returned = {value.name for value in graph.outputs}
        wanted = {*floats.values(), *graph.outputs}
        for index, seen in in_stages(facts, self._model, feeds, self._runtime, wanted, "measuring ranges"):
            runs[index] |= {name: data for name, data in seen.items() if name in returned}
            for name in seen.keys() & floats.keys():
                see(name, seen[name])
        return ranges, runs
