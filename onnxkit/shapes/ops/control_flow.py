"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.shapes import dims
from onnxkit.shapes.context import InferenceContext, infers, require
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import Dim, symbols

_DEEPEST_OPTIMISM = 3
"""Each attempt at a loop infers the loops inside it again, so deep nests start from knowing nothing."""


def _common(context: InferenceContext, value: ir.Value, first: Fact, second: Fact) -> Fact:
    """What is true of `value` when it may be either of two others."""
    dtype, container = first.dtype or second.dtype, first.container or second.container
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Fact(dtype, container=container)
    pairs = enumerate(zip(first.shape, second.shape, strict=True))
    return Fact(dtype, tuple(a if a == b else context.facts.size_of(value, axis) for axis, (a, b) in pairs))


def _outside(context: InferenceContext, body: ir.Graph, value: ir.Value, fact: Fact) -> Fact:
    """Symbols that were made in a body mean nothing after it."""
    if fact.shape is None:
        return Fact(fact.dtype, container=fact.container)

    def escapes(size: Dim) -> bool:
        return any(body in context.facts.scopes(context.facts.origins[symbol][0].graph) for symbol in symbols(size))

    sizes = enumerate(fact.shape)
    return Fact(
        fact.dtype, tuple(context.facts.size_of(value, axis) if escapes(size) else size for axis, size in sizes)
    )


@infers("If")
def _if(context: InferenceContext) -> list[Fact]:
    facts, outputs = context.facts, context.node.outputs
    branches = [context.attribute("then_branch"), context.attribute("else_branch")]
    require(all(len(branch.outputs) == len(outputs) for branch in branches))
    if (condition := context.input(0).elements) in ([0], [1]):
        branches = [branches[0 if condition == [1] else 1]] * 2
    return [
        _outside(context, branches[0], value, _common(context, value, facts[first], facts[second]))
        for value, first, second in zip(outputs, branches[0].outputs, branches[1].outputs, strict=True)
    ]


def _settle(
    context: InferenceContext,
    body: ir.Graph,
    fixed: dict[ir.Value, Fact],
    carried: dict[ir.Value, tuple[Fact, ir.Value]],
) -> None:
    """Assume that carried values keep their first shapes, and give up each size that the body changes."""
    facts = context.facts
    assumed = {
        value: Fact(first.dtype, first.shape, container=first.container) for value, (first, _) in carried.items()
    }
    for attempts_left in reversed(range(4 if len(facts.scopes(body)) <= _DEEPEST_OPTIMISM else 1)):
        if not attempts_left:
            assumed = {value: Fact(fact.dtype, container=fact.container) for value, fact in assumed.items()}
        facts.forget(body)
        facts.assume([*fixed, *assumed], [*fixed.values(), *assumed.values()])
        widened = {
            value: _common(context, value, assumed[value], facts[after]) for value, (_, after) in carried.items()
        }
        if all(widened[value].shape == assumed[value].shape for value in carried):
            return
        assumed = widened


def _stacked(context: InferenceContext, output: int, fact: Fact) -> Fact:
    """With no iteration, a runtime makes up the sizes of a stacked output, so only its rank is known."""
    if fact.shape is None:
        return Fact(fact.dtype)
    return Fact(fact.dtype, context.unknown_shape(len(fact.shape) + 1, output))


def _results(
    context: InferenceContext, body: ir.Graph, carried: Sequence[ir.Value], slices: Sequence[ir.Value]
) -> list[Fact]:
    require(len(carried) + len(slices) == len(context.node.outputs))
    finals = [
        _outside(context, body, out, context.facts[state])
        for state, out in zip(carried, context.node.outputs, strict=False)
    ]
    return [
        *finals,
        *(_stacked(context, output, context.facts[piece]) for output, piece in enumerate(slices, start=len(carried))),
    ]


@infers("Loop")
def _loop(context: InferenceContext) -> list[Fact]:
    body: ir.Graph = context.attribute("body")
    count = len(context.inputs) - 2
    require(count >= 0 and len(body.inputs) == count + 2 and len(body.outputs) > count)
    counter, condition, *states = body.inputs
    declared = context.facts.declared(counter).shape
    fixed = {counter: Fact(ir.DataType.INT64, declared if dims.static(declared) is not None else None)}
    fixed[condition] = Fact(ir.DataType.BOOL)
    carried = {value: (context.input(2 + index), body.outputs[1 + index]) for index, value in enumerate(states)}
    _settle(context, body, fixed, carried)
    return _results(context, body, states, body.outputs[1 + count :])


@infers("Scan")
def _scan(context: InferenceContext) -> list[Fact]:
    body: ir.Graph = context.attribute("body")
    scanned = context.attribute("num_scan_inputs")
    count = len(context.inputs) - scanned
    axes = context.ints("scan_input_axes", [0] * min(scanned, len(context.inputs)))
    require(context.since >= 9 and len(body.inputs) == len(context.inputs) and 0 <= count <= len(body.outputs))
    require(len(axes) == scanned)
    fixed = {}
    for index, axis in enumerate(axes, start=count):
        whole = context.input(index)
        shape = whole.shape and tuple(
            size for position, size in enumerate(whole.shape) if position != axis % len(whole.shape)
        )
        fixed[body.inputs[index]] = Fact(whole.dtype, shape)
    states, slices = body.inputs[:count], body.outputs[count:]
    _settle(
        context, body, fixed, {value: (context.input(index), body.outputs[index]) for index, value in enumerate(states)}
    )
    return _results(context, body, states, slices)
