"""Finds the sizes that an input declares free, although the graph still holds one number for them."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes import dims
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, symbols

_LARGEST_SOUGHT = 8192
_OTHER_SIZES = (64, 96)
"""For the remaining symbols of a demand. A size is held only if it is the same for both."""


def held_sizes(model: ir.Model, labels: Collection[str], batches: Collection[str]) -> dict[str, int]:
    """For those of these dimension names at which the model does not take any size, the one that it was made for."""
    if model.functions:
        inline_all(model := copy(model))
    facts = Facts(model.graph).infer_all()
    asked = {symbol: label for symbol, label in facts.labels.items() if label in labels}
    demands = {(demand.left, demand.relation, demand.right): demand for demand in facts.demands}.values()
    held = {}
    for symbol, label in asked.items():
        solutions = (_only_size(demand, symbol) for demand in demands)
        if size := next(filter(None, solutions), None):
            held[label] = size
        elif label in batches and any(_swallows(facts, node, symbol) for node in walk.nodes(model.graph)):
            held[label] = 1
    for demand in filter(_is_against_number, demands):
        involved = symbols(demand.left) | symbols(demand.right)
        unknown = sorted(asked[symbol] for symbol in involved & asked.keys() if asked[symbol] not in held)
        if unknown and len(involved) > 1 and involved <= asked.keys():
            raise OptionError(
                f"{walk.describe(demand.node)} still holds the sizes that {' and '.join(map(repr, unknown))} had; "
                "give them with --dim, before --dynamic"
            )
    return held


def _is_against_number(demand: Demand) -> bool:
    has_number = isinstance(demand.left, int) or isinstance(demand.right, int)
    return has_number and demand.relation in ("equals", "broadcasts with")


def _only_size(demand: Demand, symbol: Atom) -> int | None:
    """The size that the demand leaves to the symbol, apart from a 1 that broadcasts."""
    involved = symbols(demand.left) | symbols(demand.right)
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


def _swallows(facts: Facts, node: ir.Node, batch: Atom) -> bool:
    """Whether the node is a Reshape that writes 1 for the batch, so that its -1 takes in all the rows."""
    if walk.op_name(node) != "Reshape":
        return False
    source, result = facts[first(node)].shape, facts[node.outputs[0]].shape
    if not source or not result or len(result) < 2 or batch.as_dim() in result:
        return False
    is_literal = dims.static(facts.sizes_argument(node, "shape")) is not None
    return is_literal and source[0] == batch.as_dim() and result[0] == 1
