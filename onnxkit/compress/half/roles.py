"""Finds the values that half precision would spoil because of what they are for, whatever the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxkit.analysis.rounding import is_trained
from onnxkit.compress.half import ports
from onnxkit.compress.half.plan import HalfPlan
from onnxkit.compress.half.units import MOVES, Unit, Units, reached
from onnxkit.graph import traits, walk

_ARITHMETIC = MOVES | traits.UNARY_OPS | traits.BROADCAST_OPS | traits.REDUCE_OPS | {"Range", "CumSum", "Clip"}
_SUMS = frozenset({"ReduceMean", "ReduceSum", "CumSum", "GlobalAveragePool", "AveragePool"})
_SUMS_OF_SQUARES = frozenset({"ReduceL2", "ReduceSumSquare"})
_UNGUARDED_NORMS = frozenset({"InstanceNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN"})
"""These square their input in its own type. The other norms have a `stash_type` for it."""
_SHAPES_A_DIVISOR = MOVES | _SUMS | {"Sqrt", "Reciprocal", "Pow"}
_ADJUSTS_A_DIVISOR = frozenset({"Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu"})
_NEEDS_EXACT_COUNTS = traits.COMPARISON_OPS | traits.PERIODIC_OPS | {"Mod", "Floor", "Ceil", "Round"}
_ACCUMULATES = frozenset({"CumSum", "ReduceSum", "Loop", "Scan"})
_PERIODIC = traits.PERIODIC_OPS | {"Mod", "Floor", "Round"}
_CARRIES_PHASE = (_ARITHMETIC | traits.CONTROL_FLOW_OPS | {"Resize", "Upsample"}) - traits.PERIODIC_OPS
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def protect_statistics(plan: HalfPlan) -> None:
    """Protect the sums and counts that data is divided by."""
    _protect_norms(plan)
    units = plan.units
    for unit in units:
        if unit.op == "Exp" and _is_summed(units, unit):
            protect_divisor(plan, unit.results, "a sum of exponentials")
        elif unit.op in ("Softmax", "Sigmoid") and any(reader.op == "Log" for reader in _readers(units, unit.results)):
            protect_divisor(plan, unit.results, "the logarithm of a probability")
        elif _is_count(units, unit) and _is_size(units, unit):
            protect_divisor(plan, unit.results, "arithmetic on a size")


def protect_divisor(plan: HalfPlan, values: Iterable[ir.Value], reason: str) -> None:
    """Protect values such as a variance, and what is made of them, up to the node that applies them to the data."""
    units, starts = plan.units, list(values)
    members = set(starts)

    def made_of(value: ir.Value) -> Iterator[ir.Value]:
        for unit in units.readers_of([value]):
            is_alone = all(operand in members or units.constant(operand) is not None for operand in unit.operands)
            if unit.op in _SHAPES_A_DIVISOR or (unit.op in _ADJUSTS_A_DIVISOR and is_alone):
                members.update(unit.results)
                yield from unit.results

    for value in reached(starts, made_of):
        plan.protect(value, reason)


def _protect_norms(plan: HalfPlan) -> None:
    units, reason = plan.units, "a sum of squares"
    # Nothing bounds an input, and not every runtime honours `stash_type`.
    unbounded = _made_from(units, lambda unit: unit.node is None, _ARITHMETIC)
    squares = (unit for unit in units if unit.op in _SUMS_OF_SQUARES or (_is_square(unit) and _is_summed(units, unit)))
    protect_divisor(plan, [value for unit in squares for value in unit.results], reason)
    for unit in units:
        if unit.op in _UNGUARDED_NORMS:
            plan.keep([unit], reason)
        elif unit.op.endswith(("LayerNormalization", "RMSNormalization", "GroupNormalization")) and unit.node:
            stashes = unit.node.attributes.get_int("stash_type", 1) == ir.DataType.FLOAT
            if not stashes or unit.node.inputs[0] in unbounded:
                plan.keep([unit], reason)


def _is_square(unit: Unit) -> bool:
    return unit.op == "Pow" or (unit.op == "Mul" and len(set(unit.operands)) == 1)


def _is_summed(units: Units, unit: Unit) -> bool:
    """Whether the result is summed: along an axis, or with another square or a sum, as in E[x^2] - E[x]^2."""

    def is_term(value: ir.Value) -> bool:
        source = units.source.get(value)
        return source is not None and (source is unit or _is_square(source) or source.op in _SUMS)

    return any(
        reader.op in _SUMS or (reader.op in ("Add", "Sub") and all(map(is_term, reader.operands)))
        for reader in _readers(units, unit.results)
    )


def _readers(units: Units, values: Iterable[ir.Value]) -> list[Unit]:
    """The readers of the values, with those behind a reshape or a transpose."""

    def views_of(value: ir.Value) -> list[ir.Value]:
        return [result for unit in units.readers_of([value]) if unit.op in traits.VIEW_OPS for result in unit.results]

    return units.readers_of(reached(values, views_of))


def _is_count(units: Units, unit: Unit) -> bool:
    if unit.op == "Cast" and unit.node and (source := unit.node.inputs[0]) is not None:
        return units.types[source] in _INDEX_TYPES
    return unit.op == "Range"


def _is_size(units: Units, unit: Unit) -> bool:
    """Whether the unit casts a short list of integers that the graph computes, as it does from a shape."""
    source = unit.node.inputs[0] if unit.node is not None and unit.op == "Cast" else None
    return source is not None and not source.is_graph_input() and units.facts[source].contents is not None


def _made_from(units: Units, is_origin: Callable[[Unit], bool], ops: frozenset[str]) -> set[ir.Value]:
    """The values that these ops compute from origins and constants alone."""
    found: set[ir.Value] = set()
    for unit in units:
        computed = [value for value in unit.operands if units.constant(value) is None]
        if is_origin(unit) or (unit.op in ops and computed and found.issuperset(computed)):
            found.update(unit.results)
    return found


def protect_indices(plan: HalfPlan) -> None:
    """Protect arithmetic that serves only to yield indices, and positions on their way to a sine or a comparison."""
    units, reason = plan.units, ports.YIELDS_INDICES
    counts = _made_from(units, lambda unit: _is_count(units, unit), _ARITHMETIC | {"MatMul", "Einsum"})
    exact = {value for node in walk.nodes(units.graph) for value in _indices_read_by(units, node)}
    serving: set[Unit] = set()
    for unit in reversed(units.all):
        counted = counts.intersection(unit.operands)
        needed = [value for value in unit.results if value in exact]
        is_exclusive = all(reader in serving for reader in units.readers_of(needed))
        if unit.obstacle is not None and exact.issuperset(unit.operands):
            serving.add(unit)
        elif counts.intersection(needed) or (counted and unit.op in _NEEDS_EXACT_COUNTS):
            plan.keep([unit], reason)
            serving.add(unit)
            exact.update(counted)
        elif needed and is_exclusive and (unit.op in _ARITHMETIC or unit.node is None):
            plan.keep([unit], reason)
            serving.add(unit)
            exact.update(unit.operands)


def protect_phases(plan: HalfPlan) -> None:
    """Protect a running sum on its way to a periodic function, and its terms: their roundings add up to whole turns."""
    units = plan.units

    def carried_on(value: ir.Value) -> list[ir.Value]:
        return [result for unit in units.readers_of([value]) if _carries_phase(units, unit) for result in unit.results]

    def carried_from(value: ir.Value) -> list[ir.Value]:
        source = units.source.get(value)
        if source is None or not _carries_phase(units, source):
            return []
        return [operand for operand in source.operands if operand in units.source]

    sums = set(reached((value for unit in units if unit.op in _ACCUMULATES for value in unit.results), carried_on))
    phases = [value for unit in units if unit.op in _PERIODIC for value in unit.operands if value in sums]
    for value in reached(phases, carried_from):
        plan.protect(value, "an accumulated phase", at_interface=True)


def _carries_phase(units: Units, unit: Unit) -> bool:
    """A product does where it spreads the phase over harmonics or samples, and not where it is a trained layer."""
    if unit.op not in traits.PRODUCT_OPS:
        return unit.op in _CARRIES_PHASE
    weights = [tensor for value in unit.operands[:2] if (tensor := units.constant(value)) is not None]
    return bool(weights) and not any(map(is_trained, weights))


def _indices_read_by(units: Units, node: ir.Node) -> list[ir.Value]:
    makes_indices = walk.op_name(node) == "Cast" and units.types.get(node.outputs[0]) in _INDEX_TYPES
    positions = [0] if makes_indices else ports.exact_operands(units.facts, node)
    return [value for index in positions if (value := node.inputs[index]) is not None]
