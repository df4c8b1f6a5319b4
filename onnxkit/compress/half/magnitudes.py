"""Follows constants that are too large or too small for the half type to the values that they reach."""

from __future__ import annotations

import math
from collections.abc import Collection

import onnx_ir as ir

from onnxkit.compress.half.formats import least, peak
from onnxkit.compress.half.masks import MASK_INPUTS
from onnxkit.compress.half.plan import HalfPlan
from onnxkit.compress.half.roles import protect_divisor
from onnxkit.compress.half.units import MOVES, Unit, reached
from onnxkit.graph import constants, edges, tensors, traits
from onnxkit.graph.tensors import Tensor

_MASK = 1e27
_MOST_SETTINGS = 8
"""Each element of a constant this short is taken to matter. In a weight, those that vanish beside the rest do not."""
_KEEPS_MAGNITUDE = (
    MOVES
    | traits.CONTROL_FLOW_OPS
    | (traits.REDUCE_OPS - {"ReduceLogSum"})
    | {"Add", "Sub", "Sum", "Mean", "Max", "Min", "Clip", "Neg", "Abs", "Relu", "CumSum"}
)
_BOUNDED = ("Softmax", "Hardmax", "Sigmoid", "Tanh", "Erf", "Sign", "Sin", "Cos", "Log", "Normalization", "Attention")
"""The ends of the names of ops whose result does not grow with their operands, or their mask."""


def protect_magnitudes(plan: HalfPlan, measured: Collection[str]) -> None:
    """`measured` names the values whose real range is known, so that a mere guess about them is not needed."""
    _Magnitudes(plan, measured).protect()


def hugely_masked(plan: HalfPlan) -> set[ir.Node]:
    """The fused attention nodes that would be half if their mask fitted."""
    masks = {
        unit.node: read.value
        for unit in plan.units
        for read in unit.reads
        if unit.node is not None and plan.is_half(unit) and read.position == MASK_INPUTS.get(unit.op)
    }
    if not masks:
        return set()
    estimate = _Magnitudes(plan, ())
    return {node for node, mask in masks.items() if plan.units.half.may_overflow(estimate.magnitude(mask))}


class _Magnitudes:
    """Estimates the magnitude of each value from the constants that reach it. Ordinary data has a magnitude of 1."""

    def __init__(self, plan: HalfPlan, measured: Collection[str]) -> None:
        self._plan, self._units, self._half, self._measured = plan, plan.units, plan.units.half, measured
        self._magnitudes: dict[ir.Value, float] = {}
        units = self._units
        for value, unit in units.inputs.items():
            if value.const_value is not None:
                self._magnitudes[value] = _peak_of(value.const_value)
            elif not self._plan.is_half(unit) and self._is_mask(value):
                self._magnitudes[value] = _MASK
        for _ in range(2 if units.facts.owners else 1):  # a body comes before the node that feeds it
            for unit in units:
                if unit.node is not None:
                    self._magnitudes.update(dict.fromkeys(unit.results, self._result(unit, unit.node)))

    def protect(self) -> None:
        units, half = self._units, self._half
        for value in dict.fromkeys([*units.readers, *units.source]):
            magnitude = self.magnitude(value)
            if (tensor := units.constant(value)) is not None:
                self._protect_constant(value, tensor)
            elif half.may_overflow(magnitude):
                is_certain = half.overflows(magnitude) and (magnitude >= _MASK or value.name not in self._measured)
                self._plan.protect(value, _too_large(magnitude), at_interface=is_certain)
            elif half.vanishes(magnitude):
                self._plan.protect(value, "a tiny constant", at_interface=value.name not in self._measured)

    def _protect_constant(self, value: ir.Value, tensor: Tensor) -> None:
        half, magnitude, readers = self._half, self.magnitude(value), self._units.readers[value]
        if half.overflows(magnitude):
            # As a limit, the largest half number does as well.
            needing = (unit for unit in readers if unit.op != "Clip" or unit.operands[0] is value)
            self._plan.keep(needing, _too_large(magnitude))
        for unit in readers:
            is_divisor = unit.op == "Div" and unit.operands[-1] is value
            is_bias = (
                unit.op.endswith(("Conv", "ConvTranspose", "Gemm", "Normalization")) and value in unit.operands[2:]
            )
            smallest = least(tensor.numpy()) if is_divisor or tensor.size <= _MOST_SETTINGS else magnitude
            if is_bias or not half.vanishes(smallest):
                continue
            self._plan.keep([unit], "a tiny constant")
            if unit.op in ("Add", "Max", "Clip", "Where"):  # an epsilon, which may be all that the result holds
                protect_divisor(self._plan, unit.results, "a tiny constant")

    def magnitude(self, value: ir.Value) -> float:
        if value not in self._magnitudes and (tensor := constants.tensor_of(value)) is not None:
            self._magnitudes[value] = _peak_of(tensor) if tensor.dtype.is_floating_point() else 1.0
        return self._magnitudes.get(value, 1.0)

    def _result(self, unit: Unit, node: ir.Node) -> float:
        held = [
            _peak_of(item.value) for item in edges.attributes(node).values() if item.type == ir.AttributeType.TENSOR
        ]
        operands = [self.magnitude(value) for value in unit.operands]
        largest = max([*held, *operands], default=1.0)
        match unit.op, operands:
            case "Mul", [left, right]:
                return left * right
            case "Div", [left, right]:
                return left / (right or 1.0)
            case "Reciprocal", [only]:
                return 1 / (only or 1.0)
            case "Sqrt", [only]:
                return math.sqrt(only)
            case "Clip", [data, *limits]:
                return min(data, max(limits)) if len(limits) == 2 else data
            case "Constant", _:
                return self.magnitude(node.outputs[0])
            case op, _ if op in _KEEPS_MAGNITUDE:
                return largest
        is_lost = unit.op.endswith((*_BOUNDED, "Exp")) or all(value.name in self._measured for value in unit.results)
        return largest if self._half.overflows(largest) and not is_lost else 1.0

    def _is_mask(self, value: ir.Value) -> bool:
        """Whether an input is added to attention scores. A float32 caller will fill it with `finfo.min`."""
        units = self._units

        def moved(value: ir.Value) -> list[ir.Value]:
            return [result for unit in units.readers_of([value]) if unit.op in MOVES for result in unit.results]

        def masks(unit: Unit, value: ir.Value) -> bool:
            if unit.op == "Add":
                return any(reader.op == "Softmax" for reader in units.readers_of(unit.results))
            return any(read.position == MASK_INPUTS.get(unit.op) and read.value is value for read in unit.reads)

        return any(masks(unit, copy) for copy in reached([value], moved) for unit in units.readers_of([copy]))


def _too_large(magnitude: float) -> str:
    return "a mask" if magnitude >= _MASK else "a large constant"


def _peak_of(tensor: Tensor) -> float:
    if not tensors.shape_of(tensor):
        return peak(tensor.numpy())
    return max(peak(block) for _, block in tensors.row_blocks(tensor))
