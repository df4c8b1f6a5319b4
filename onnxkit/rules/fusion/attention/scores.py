"""Walks from a Softmax to the two matrix products around it, and notes what happens in between."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs, keeps_shape, reads_quantized, sides
from onnxkit.analysis.value_ranges import uniform
from onnxkit.graph import traits, walk
from onnxkit.rewrite import Builder
from onnxkit.rules.cleanup.casts import holds_all
from onnxkit.rules.fusion.attention.einsum import as_matmul
from onnxkit.shapes.dims import Shape

_LONGEST_WALK = 24
_STEPS = ("MatMul", "Cast", "Mul", "Div", "Add", "Sub", "Where", "Tanh", "Max", *traits.RESHAPE_OPS)


class NotAttentionError(Exception):
    """Says why a Softmax is left alone."""

    progress = 0
    """Of several ways to read the nodes, the one that got furthest gives the best reason."""


@dataclass(frozen=True)
class Mask:
    """One change to the scores that does not depend on them."""

    kind: Literal["add", "keep", "hide", "floor"]
    """`keep` and `hide` put `number` where `value` is false or true, and `floor` raises the scores to `number`."""
    value: ir.Value
    shape: Shape
    """The shape of the scores at that point."""
    number: float = 1.0
    """A factor on the value, if the mask is added."""


@dataclass(frozen=True)
class Scores:
    """`masks` applied in order to `softcap * tanh(scale * (query @ keys) / softcap)`, or to the product alone."""

    product: ir.Node
    shapes: tuple[Shape, ...]
    """Each shape that the scores have on their way."""
    values: tuple[ir.Value, ...]
    scale: float = 1.0
    softcap: float | None = None
    masks: tuple[Mask, ...] = ()
    head_factors: tuple[tuple[ir.Node, ir.Value], ...] = ()
    """Each Mul or Div of the product by factors that are the same along each row, and so can go on the query."""


@dataclass(frozen=True)
class Block:
    scores: Scores
    mixing: ir.Node
    """The product of the probabilities and the values."""
    result: ir.Value
    """What the graph computes from those two: `mixing`, or an Einsum that is `mixing` and then `reordering`."""
    reordering: tuple[ir.Node, ...]
    zeroes_nan: bool
    dtype: ir.DataType
    inner: frozenset[ir.Value]
    """The scores and the probabilities, at every step."""


def find_block(b: Builder, softmax: ir.Node) -> Block:
    rank = b.rank(first(softmax))
    if rank is None:
        raise NotAttentionError("the rank of its input is unknown")
    if rank < 2 or axis_of(b, softmax, rank) != rank - 1:
        raise NotAttentionError("it does not run along the last axis of a matrix")
    last, zeroes_nan, passed = _walk_down(b, softmax.outputs[0])
    scores = _walk_up(b, first(softmax), _LONGEST_WALK, _stabilisers(b, first(softmax)))
    if not (spelled := [last] if last.op_type == "MatMul" else as_matmul(b, last, left=passed[-1])):
        raise NotAttentionError(f"{walk.describe(last)} is no product of its probabilities with values")
    mixing, *reordering = spelled
    if any(b.tensor(node.inputs[1]) is not None for node in (scores.product, mixing)):
        raise NotAttentionError("its keys or values are weights")
    if any(reads_quantized(b, node) for node in (scores.product, mixing)):
        raise NotAttentionError("its products are quantised")
    dtype = b.dtype(scores.product.outputs[0])
    types = {b.dtype(value) for value in passed}
    if (
        dtype is None
        or b.dtype(mixing.outputs[0]) != dtype
        or not all(step_type and holds_all(step_type, dtype) for step_type in types)
    ):
        raise NotAttentionError("its two products are of different types, or it rounds between them")
    shapes = (*scores.shapes, *(_shape(b, value) for value in passed))
    inner = frozenset((*scores.values, *passed, last.outputs[0]))
    return Block(replace(scores, shapes=shapes), mixing, last.outputs[0], tuple(reordering), zeroes_nan, dtype, inner)


def leads_to_softmax(b: Builder, value: ir.Value) -> bool:
    """Whether the value looks like scores or probabilities, leaving aside the nodes that only measure it."""
    if b.producer(value, "Softmax"):
        return True
    for _ in range(_LONGEST_WALK):
        readers = [node for node in b.readers(value) if node.op_type != "Shape"] if b.use_count(value) <= 4 else []
        if len(readers) != 1 or readers[0].op_type not in _STEPS[1:]:
            return [node.op_type for node in readers] == ["Softmax"]
        value = readers[0].outputs[0]
    return False


def _shape(b: Builder, value: ir.Value) -> Shape:
    if (shape := b.shape(value)) is None or len(shape) < 2:
        raise NotAttentionError(f"{value.name!r} is not known to be a matrix")
    return shape


def _keeps_matrices(b: Builder, node: ir.Node) -> bool:
    return node.op_type == "Cast" or _shape(b, first(node))[-2:] == _shape(b, node.outputs[0])[-2:]


def _walk_down(b: Builder, value: ir.Value) -> tuple[ir.Node, bool, list[ir.Value]]:
    zeroes_nan = False
    passed = []
    for _ in range(_LONGEST_WALK):
        passed.append(value)
        if (guarded := _behind_nan_guard(b, value)) is not None:
            value, zeroes_nan = guarded, True
            continue
        if not b.is_exclusive(value):
            raise NotAttentionError("its probabilities have another reader")
        node = b.sole_reader(value, "MatMul", "Einsum", "Cast", *traits.RESHAPE_OPS)
        if node is not None and node.op_type == "Einsum":
            return node, zeroes_nan, passed
        if node is None or node.inputs[0] is not value:
            break
        if node.op_type == "MatMul":
            _shape(b, inputs(node)[1])
            return node, zeroes_nan, passed
        if not _keeps_matrices(b, node):
            break
        value = node.outputs[0]
    raise NotAttentionError("its probabilities do not go straight into a MatMul")


def _behind_nan_guard(b: Builder, value: ir.Value) -> ir.Value | None:
    """The result of `Where(IsNaN(value), 0, value)`, if that is all that reads the value."""
    if b.use_count(value) == 2:
        for where in b.readers(value, "Where"):
            flag, zero, kept = inputs(where)
            test = b.sole_producer(flag, "IsNaN")
            if test and first(test) is value is kept and uniform(b, zero) == 0 and keeps_shape(b, value, zero):
                return where.outputs[0]
    return None


def _stabilisers(b: Builder, value: ir.Value) -> int:
    """1 if the value is `x - max(x)` along the last axis, which a Softmax does anyway."""
    shift = b.sole_producer(value, "Sub")
    peak = None if shift is None else b.sole_producer(shift.inputs[1], "ReduceMax")
    if shift is None or peak is None or peak.inputs[0] is not shift.inputs[0] or not b.attribute(peak, "keepdims"):
        return 0
    rank = b.rank(value) or 0
    return int(b.axes(peak, rank) == [rank - 1])


def _walk_up(b: Builder, value: ir.Value, steps: int, stabilisers: int = 0, readers: int = 1) -> Scores:
    node = b.producer(value, "Einsum", *_STEPS)
    if node is None or not steps:
        origin = value.producer()
        raise NotAttentionError(f"its scores come from {walk.describe(origin) if origin else 'no MatMul'}")
    if b.use_count(value) != readers:
        raise NotAttentionError(f"its scores, {value.name!r}, have another reader")
    if stabilisers:
        return _walk_up(b, first(node), steps - 1, readers=2)
    if node.op_type == "Einsum":
        if len(spelled := as_matmul(b, node)) != 1:
            raise NotAttentionError(f"{walk.describe(node)} is no product of queries with keys")
        node = spelled[0]
    if node.op_type == "MatMul":
        for operand in inputs(node):
            _shape(b, operand)
        return Scores(node, (_shape(b, value),), (value,))
    failures = [NotAttentionError(f"its scores pass through {walk.describe(node)}")]
    for source, other in _roles(b, node):
        scores = None
        try:
            scores = _walk_up(b, source, steps - 1)
            further = replace(scores, shapes=(*scores.shapes, _shape(b, value)), values=(*scores.values, value))
            return _after(b, further, node, source, other)
        except NotAttentionError as error:
            error.progress += 1 if scores is None else _LONGEST_WALK
            failures.append(error)
    raise max(failures, key=lambda failure: failure.progress)


def _roles(b: Builder, node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """Which input may carry the scores, and the input that goes with it."""
    operands = inputs(node)
    if node.op_type in ("Mul", "Div", "Add", "Sub"):
        return [pair for pair in sides(node) if b.tensor(pair[0]) is None]
    if node.op_type in ("Where", "Max"):
        pairs = (
            [(operands[-2], operands[-1]), (operands[-1], operands[-2])]
            if len(operands) == 2 + (node.op_type == "Where")
            else []
        )
        return [pair for pair in pairs if uniform(b, pair[1]) is not None]
    return [(operands[0], operands[0])] if node.op_type == "Tanh" or _keeps_matrices(b, node) else []


def _after(b: Builder, scores: Scores, node: ir.Node, source: ir.Value, other: ir.Value) -> Scores:
    def masked(kind: Literal["add", "keep", "hide", "floor"], value: ir.Value, number: float) -> Scores:
        if kind != "add" and not keeps_shape(b, source, other):
            raise NotAttentionError(f"{walk.describe(node)} enlarges its scores")
        return replace(scores, masks=(*scores.masks, Mask(kind, value, scores.shapes[-1], number)))

    match node.op_type:
        case "Add" | "Sub":
            return masked("add", other, 1.0 if node.op_type == "Add" else -1.0)
        case "Where":
            return masked("keep" if source is node.inputs[1] else "hide", first(node), uniform(b, other))
        case "Max":
            return masked("floor", other, uniform(b, other))
        case "Mul" | "Div":
            return _scaled(b, scores, node, source, other)
        case "Tanh" if not scores.masks and scores.softcap is None:
            return replace(scores, softcap=1.0)
        case "Tanh":
            raise NotAttentionError("its scores are capped after a mask")
        case "Cast" if not holds_all(
            b.dtype(node.outputs[0]) or ir.DataType.BOOL, b.dtype(source) or ir.DataType.DOUBLE
        ):
            raise NotAttentionError("its scores are rounded to a narrower type")
    return scores


def _scaled(b: Builder, scores: Scores, node: ir.Node, source: ir.Value, factor: ir.Value) -> Scores:
    number = b.scalar(factor)
    shape = b.shape(factor)
    if not keeps_shape(b, source, factor) or shape is None:
        raise NotAttentionError(f"{walk.describe(node)} enlarges its scores")
    if number is None:
        is_first = not scores.masks and scores.softcap is None and len(set(scores.shapes)) == 1
        if not is_first or shape[-1:] not in ((), (1,)) or b.dtype(factor) != b.dtype(scores.product.outputs[0]):
            raise NotAttentionError(f"{walk.describe(node)} weighs its scores one by one")
        return replace(scores, head_factors=(*scores.head_factors, (node, factor)))
    if not 0 < number < math.inf:
        raise NotAttentionError(f"its scores are scaled by {number}")
    number = number if node.op_type == "Mul" else 1 / number
    masks = tuple(replace(mask, number=mask.number * number) for mask in scores.masks)
    return replace(scores, scale=scores.scale * number, softcap=scores.softcap and scores.softcap * number, masks=masks)
