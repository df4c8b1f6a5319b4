"""Protects positions and angles. A half type counts exactly only to 2048 or 256, which made-up feeds do not show."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

import onnx_ir as ir

from onnxkit.analysis.angles import CARRIERS, WAVES
from onnxkit.compress.half.plan import HalfPlan
from onnxkit.compress.half.units import Unit, Units, reached
from onnxkit.graph import traits
from onnxkit.graph.traits import MATRIX_PRODUCT_OPS

_REASON = "a position or an angle"
_PERIODIC = WAVES | {"Mod", "Floor", "Ceil", "Round"}
_CARRIERS = CARRIERS | traits.CONTROL_FLOW_OPS
_CASTS = ("Cast", "CastLike")
_LARGE_ANGLE = 16
"""From here on, float16 numbers are 1/64 apart, and a sine is off by as much."""


def protect_positions(plan: HalfPlan, peaks: Mapping[str, float]) -> None:
    """Keep the way from an input, a count or a table to each node that needs all its digits.

    What a layer computes is a position only if `peaks`, the measured magnitudes, show a large angle.
    """
    units = plan.units
    raw = _raw_values(units)

    def carries(unit: Unit) -> bool:
        return unit.op in _CARRIERS or (unit.op in MATRIX_PRODUCT_OPS and raw.issuperset(_sources(units, unit)))

    positions = _downstream(units, [*raw, *_running_sums(units)], carries)
    counts = _counts(units, raw)
    for unit in units:
        if unit.op in WAVES and any(peaks.get(value.name or "", 0) >= _LARGE_ANGLE for value in unit.operands):
            positions.update(_upstream(units, unit.operands, carries, positions))
    readers = [unit for unit in units if _needs_every_digit(units, unit, raw, counts)]
    readers = [unit for unit in readers if not positions.isdisjoint(unit.operands)]
    needed = _upstream(units, [*(value for unit in readers for value in unit.operands), *_indices(units)], carries)
    plan.keep(readers, _REASON)
    plan.keep((units.source[value] for value in needed if value in positions), _REASON)


def _sources(units: Units, unit: Unit) -> list[ir.Value]:
    """The computed floats whose numbers the unit reads. A Cast takes any type, and so has no operands of its own."""
    operands = unit.node.inputs[:1] if unit.node is not None and unit.op in _CASTS else unit.operands
    return [value for value in operands if value is not None and value in units.source]


def _raw_values(units: Units) -> set[ir.Value]:
    """The floats that no layer has touched: those made of inputs, integers and constants by arithmetic alone."""
    found: set[ir.Value] = set()
    for unit in units:
        is_plain = unit.node is None or unit.op in CARRIERS or unit.op in ("Constant", "ConstantOfShape")
        if is_plain and found.issuperset(_sources(units, unit)):
            found.update(unit.results)
    return found


def _running_sums(units: Units) -> list[ir.Value]:
    return [value for unit in units if unit.op == "CumSum" for value in unit.results]


def _counts(units: Units, raw: set[ir.Value]) -> set[ir.Value]:
    """The raw values that come from a Range, a running sum or wide integers."""
    origins: list[ir.Value] = []
    for unit in units:
        is_cast = unit.op in _CASTS and unit.node is not None and _is_wide_integer(units, unit.node.inputs[0])
        if is_cast or unit.op in ("Range", "CumSum"):
            origins += raw.intersection(unit.results)
    return _downstream(units, origins, lambda unit: raw.issuperset(unit.results))


def _is_wide_integer(units: Units, value: ir.Value | None) -> bool:
    dtype = None if value is None else units.types.get(value)
    return dtype is not None and dtype.is_integer() and dtype.bitwidth > 8


def _needs_every_digit(units: Units, unit: Unit, raw: set[ir.Value], counts: set[ir.Value]) -> bool:
    if unit.op in _PERIODIC:
        return True
    if counts.isdisjoint(unit.operands):
        return False
    is_distance = unit.op == "Sub" and len(_sources(units, unit)) == 2 and raw.issuperset(unit.operands)
    return is_distance or unit.op in traits.COMPARISON_OPS


def _indices(units: Units) -> list[ir.Value]:
    """The floats that become wide integers."""
    return [
        value
        for value in units.source
        if any(
            index == 0 and node.op_type in _CASTS and _is_wide_integer(units, node.outputs[0])
            for node, index in value.uses()
        )
    ]


def _downstream(units: Units, values: Iterable[ir.Value], carries: Callable[[Unit], bool]) -> set[ir.Value]:
    def carried_on(value: ir.Value) -> list[ir.Value]:
        casts = [node.outputs[0] for node, _ in value.uses() if node.op_type == "Cast"]
        readers = [*units.readers_of([value]), *(units.source[cast] for cast in casts if cast in units.source)]
        return [result for unit in filter(carries, readers) for result in unit.results]

    return set(reached(values, carried_on))


def _upstream(
    units: Units, values: Iterable[ir.Value], carries: Callable[[Unit], bool], known: Collection[ir.Value] = ()
) -> list[ir.Value]:
    """The computed values that are carried to these, in a fixed order, and not beyond the `known` ones."""

    def carried_from(value: ir.Value) -> list[ir.Value]:
        unit = units.source[value]
        return _sources(units, unit) if carries(unit) and value not in known else []

    return reached((value for value in values if value in units.source), carried_from)
