"""Tells which tensors are evidence: those that respond to the feeds."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs
from onnxkit.graph import constants, traits, walk

_SQUASHES = ("Sigmoid", "Tanh", "HardSigmoid")
_LEAST_SPREAD, _LEAST_SQUASHED_SPREAD = 1e-4, 1e-2


def constant(model: ir.Model, values: Iterable[ir.Value], feeds: Sequence[Feed], runs: Sequence[Outputs]) -> list[str]:
    """The names of those values that depend on the inputs' data, and yet were empty or did not respond to it."""
    is_varied = any(not _is_same(feed, feeds[0]) for feed in feeds[1:])
    results = {value: [run[value.name or ""] for run in runs] for value in values}
    unmoved = [value for value in results if not responds(results[value], is_varied, _is_squashed(value))]
    if not unmoved:
        return []
    dependent = walk.descendants(model.graph, walk.required_inputs(model), walk.data_operands)
    arrays = _numbers(list(feeds[0].values()))
    has_spread = is_varied or any(array.size > 1 and responds([array], is_varied=False) for array in arrays)

    def proves_nothing(value: ir.Value) -> bool:
        if is_void(results[value]):
            return True
        # Uniform data gives uniform results, which still say something, unless they are 0.
        is_telling = not has_spread and any(part.any() for part in _numbers(results[value]))
        return value in dependent and not is_telling

    return [value.name or "" for value in unmoved if proves_nothing(value)]


def is_void(results: Sequence[Any]) -> bool:
    """Whether no run gave a number."""
    return not any(part.size for result in results for part in _numbers(result))


def responds(results: Sequence[Any], is_varied: bool = True, is_squashed: bool = False) -> bool:
    """Whether a tensor's results on the feeds differ as a tensor's do that the data reaches."""
    parts = [part for result in results for part in _numbers(result) if part.size]
    if not parts or (is_varied and all(_is_same(result, results[0]) for result in results[1:])):
        return False
    if any(part.dtype.kind not in "biuf" for part in parts) or (len(parts), parts[0].size) == (1, 1):
        return True
    low, high = min(float(part.min()) for part in parts), max(float(part.max()) for part in parts)
    return high - low > (_LEAST_SQUASHED_SPREAD if is_squashed else _LEAST_SPREAD * max(-low, high))


def _numbers(result: Any) -> Iterator[np.ndarray[Any, Any]]:
    """The finite elements of a tensor, or of those in a sequence, map or optional."""
    if isinstance(result, dict):
        result = np.array([*result.values()])
    if isinstance(result, list):
        yield from (part for member in result for part in _numbers(member))
    elif result is not None:
        array = np.asarray(result)
        is_float = "float" in array.dtype.name
        yield array[finite] if is_float and not (finite := np.isfinite(array)).all() else array


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return np.array_equal(one, other)


def _is_squashed(value: ir.Value | None) -> bool:
    """Deep in the tail of such a function, a runtime's result hardly depends on the operand."""
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in traits.VIEW_OPS | {"Identity"}:
            return node.op_type in _SQUASHES
        value = node.inputs[0]
    return False


def before(values: Iterable[ir.Value], stops: Collection[str | None] = ()) -> Iterator[ir.Value]:
    """The computed tensors that lead to these in the main graph, the nearest first, and none behind a stop."""
    reached = dict.fromkeys(values)
    for value in (pending := list(reached)):
        node = None if value.name in stops else value.producer()
        for operand in walk.operands(node) if node else ():
            if operand not in reached and operand.producer() is not None and constants.tensor_of(operand) is None:
                reached[operand] = None
                pending.append(operand)
                yield operand
