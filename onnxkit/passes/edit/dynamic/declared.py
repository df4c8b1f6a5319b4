"""Finds the sizes that an input declares free, although the graph still holds one number for them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.errors import OptionError
from onnxkit.graph import traits, walk
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, Dim, exact_quotient, product, symbols

_LARGEST_SOUGHT = 8192
_OTHER_SIZES = (64, 96)
"""Stand-ins for the other symbols of a demand. A size is held only if it is the same for both."""
_TRIAL_BATCH = 7
_ADVICE = "with --dim, before --dynamic"


def held_sizes(model: ir.Model, labels: Collection[str], batches: Collection[str]) -> dict[str, int]:
    """The number that the model was made for, by each of these dimension names at which it takes no other."""
    if model.functions:
        model = copy(model)
        inline_all(model)
    facts = Facts(model.graph).infer_all()
    asked = {symbol: label for symbol, label in facts.labels.items() if label in labels}
    demands = {(demand.left, demand.relation, demand.right): demand for demand in facts.demands}.values()
    held = {}
    for symbol, label in asked.items():
        solutions = (_only_size(demand, symbol) for demand in demands)
        size = next(filter(None, solutions), None)
        if size is None and label in batches:
            size = _held_batch(facts, symbol)
        if size is not None:
            held[label] = size
    for demand in filter(_is_against_number, demands):
        involved = _symbols_of(demand)
        unknown = sorted(asked[symbol] for symbol in involved & asked.keys() if asked[symbol] not in held)
        if unknown and len(involved) > 1 and involved <= asked.keys():
            names = " and ".join(map(repr, unknown))
            raise OptionError(
                f"{walk.describe(demand.node)} still holds the sizes that {names} had; give them {_ADVICE}"
            )
    return held


def _symbols_of(demand: Demand) -> frozenset[Atom]:
    return frozenset(symbols(demand.left) | symbols(demand.right))


def _is_against_number(demand: Demand) -> bool:
    has_number = isinstance(demand.left, int) or isinstance(demand.right, int)
    return has_number and demand.relation in ("equals", "broadcasts with")


def _only_size(demand: Demand, symbol: Atom) -> int | None:
    """The size that the demand leaves to the symbol, apart from a 1 that broadcasts."""
    involved = _symbols_of(demand)
    if symbol not in involved or not (demand.relation == "equals" or _is_against_number(demand)):
        return None
    settings = [dict.fromkeys(involved, size) for size in _OTHER_SIZES]

    def is_equal_at(size: int) -> bool:
        gaps = (dims.evaluate(demand.left - demand.right, {**others, symbol: size}) for others in settings)
        return not any(gaps)

    # Sizes that agree on every multiple of a stride, as around a skip connection, hold nothing.
    if is_equal_at(_LARGEST_SOUGHT) or is_equal_at(3 * 5 * 7 * _LARGEST_SOUGHT):
        return None
    found = next(filter(is_equal_at, range(1, _LARGEST_SOUGHT)), None)
    if found is None or is_equal_at(2 * found + 1) or is_equal_at(found + 1):  # a range of sizes has no one number
        return None
    return found


def _held_batch(facts: Facts, batch: Atom) -> int | None:
    """The batch that a graph was made for, if it runs on another but does not keep the rows apart."""
    reshapes = list(_literal_reshapes(facts, batch))
    if any(_writes_one_for(batch, source, result) for _, source, result in reshapes):
        return 1
    if (size := _cap_on_outputs(facts, batch) or _size_by_trial(facts, batch)) is not None:
        return size
    for node, source, result in reshapes:
        if _tears_rows(batch, source, result):
            finding = f"{walk.describe(node)} cuts across the rows of {facts.labels[batch]!r}"
            raise OptionError(f"{finding}, so it still holds the size of the export; give that {_ADVICE}")
    return None


def _literal_reshapes(facts: Facts, batch: Atom) -> Iterator[tuple[ir.Node, Shape, Shape]]:
    """Each Reshape to a constant target, with the last shape in which the batch had an axis of its own, and its own."""
    apart: dict[ir.Value, Shape] = {}
    for node in walk.nodes(facts.root):
        if walk.op_name(node) not in traits.RESHAPE_OPS:
            continue
        source = facts[first(node)].shape or ()
        result = facts[node.outputs[0]].shape or ()
        if batch.as_dim() not in source:
            source = apart.get(first(node), ())
        if not source:
            continue
        apart[node.outputs[0]] = source
        is_literal = node.op_type == "Reshape" and dims.static(facts.sizes_argument(node, "shape")) is not None
        if is_literal and any(batch in symbols(size) for size in result):
            yield node, source, result


def _sizes_before(batch: Atom, shape: Shape) -> Shape:
    """The sizes of the axes before the one that holds the batch."""
    return shape[: next(axis for axis, size in enumerate(shape) if batch in symbols(size))]


def _writes_one_for(batch: Atom, source: Shape, result: Shape) -> bool:
    """Whether the result has a 1 where the source has its batch, so that a later -1 takes in all the rows."""
    if batch.as_dim() in result:
        return False
    outer = product(_sizes_before(batch, source))
    leading = _sizes_before(batch, result)
    return any(size == 1 and product(leading[:axis]) == outer for axis, size in enumerate(leading))


def _tears_rows(batch: Atom, source: Shape, result: Shape) -> bool:
    """Whether an axis of fixed size in the result runs over some of the batch."""
    outer, leading = product(_sizes_before(batch, source)), product(_sizes_before(batch, result))
    return isinstance(leading, int) and leading > 0 and exact_quotient(outer, leading) is None


def _cap_on_outputs(facts: Facts, batch: Atom) -> int | None:
    """The batch beyond which an output stops growing, as it does after `x[:1]`."""
    for output in facts.root.outputs:
        for size in facts[output].shape or ():
            if symbols(size) == {batch} and (cap := _cap_on(size, batch)) is not None:
                return cap
    return None


def _cap_on(size: Dim, batch: Atom) -> int | None:
    largest = dims.evaluate(size, {batch: 2 * _LARGEST_SOUGHT})
    if dims.evaluate(size, {batch: _LARGEST_SOUGHT}) != largest:
        return None
    return next(rows for rows in range(1, _LARGEST_SOUGHT + 1) if dims.evaluate(size, {batch: rows}) == largest)


def _size_by_trial(facts: Facts, batch: Atom) -> int | None:
    """Inference with a number sees past ops whose rank depends on the batch, such as a Squeeze without axes."""
    results = (value for node in facts.root for value in node.outputs if value.name)
    if all(facts[value].shape is not None for value in results):
        return None
    for failure in _failures_at(facts, batch, _TRIAL_BATCH)[:1]:
        if failure.relation == "equals" and isinstance(failure.left, int) and isinstance(failure.right, int):
            for grown, fixed in ((failure.left, failure.right), (failure.right, failure.left)):
                rows = exact_quotient(_TRIAL_BATCH * fixed, grown) if grown else None
                if isinstance(rows, int) and rows > 0 and not _failures_at(facts, batch, rows):
                    return rows
    return None


def _failures_at(facts: Facts, batch: Atom, rows: int) -> list[Demand]:
    """The demands that provably fail on a batch of so many rows."""
    trial = Facts(facts.root)
    for value in facts.root.inputs:
        known, own = facts[value].shape, trial[value]
        if known is not None and own.shape is not None:
            shape = tuple(rows if size == batch.as_dim() else kept for size, kept in zip(known, own.shape, strict=True))
            trial.assume([value], [replace(own, shape=shape)])
    return list(trial.infer_all().contradictions)
