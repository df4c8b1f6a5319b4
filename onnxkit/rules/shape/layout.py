"""Chains of Reshape, Transpose, Squeeze, Unsqueeze and Flatten in their shortest form."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.views import View, chain_above, view_of
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.rewrite.pattern.language import Either, Pattern, Variable
from onnxkit.shapes import dims


@rule(*traits.VIEW_OPS)
def shorten_view_chain(b: Builder, node: ir.Node) -> Replacement:
    """Any chain of layout ops becomes at most a Reshape, a Transpose and a Reshape, when that saves a node."""
    chain = chain_above(b, node.outputs[0], traits.VIEW_OPS)
    for start in range(len(chain) - 1):
        source = first(chain[start])
        view = view_of(b, source, chain[start:])
        if view and not _is_shortest(b, chain[start:], view):
            for option in view.spellings(b, source):
                saved = b.saves(option)
                if saved > 0 or (saved == 0 and _is_bypass(b, option, source, node)):
                    return option
    return None


def _is_shortest(b: Builder, chain: list[ir.Node], view: View) -> bool:
    """A Reshape and a Transpose that are both needed, with no target to free and no equal node to share."""
    source = first(chain[0])
    settings = (value for node in chain for value in inputs(node)[1:])
    if len(chain) > 2 or len(view.runs) <= 1 or Counter(b.shape(source)) == Counter(view.shape):
        return False
    return b.is_exclusive(source) and all(
        b.tensor(setting) is not None or b.use_count(setting) > len(chain) for setting in settings
    )


def _is_bypass(b: Builder, option: ir.Value, source: ir.Value, node: ir.Node) -> bool:
    """Reading past a shared view saves nothing, until its last reader does too. It must not add a copy."""
    last = b.producer(option)
    return (
        last is not None and last.inputs[0] is source and (last.op_type != "Transpose" or node.op_type == "Transpose")
    )


@rule(lambda x, inner, outer: op.Transpose(op.Transpose(x, perm=inner), perm=outer))
def merge_transposes(b: Builder, x: ir.Value, inner: list[int] | None, outer: list[int] | None) -> Replacement:
    """Two Transposes become one, even when the shapes are unknown."""
    before, after = (list(range(b.rank(x) or 0))[::-1] if perm is None else perm for perm in (inner, outer))
    is_valid = before and sorted(before) == sorted(after) == list(range(b.rank(x) or len(before)))
    return b.Transpose(x, perm=[before[axis] for axis in after]) if is_valid else None


def _reshaped(x: Pattern, setting: Variable, rest: Variable) -> Pattern:
    ops = (getattr(op, name)(x, op.optional(setting), attributes=rest) for name in sorted(traits.RESHAPE_OPS))
    return Either(tuple(ops))


@rule(lambda x, setting, rest, target, allowzero: op.Reshape(_reshaped(x, setting, rest), target, allowzero=allowzero))
def skip_overwritten_reshape(b: Builder, x: ir.Value, target: ir.Value, allowzero: int | None) -> Replacement:
    """A reshape before a Reshape goes, when the second target provably holds no 0 that would copy from the first."""
    copies_nothing = allowzero or ((entries := b.elements(target)) is not None and all(map(dims.is_nonzero, entries)))
    return b.like(b.node, x, target) if copies_nothing else None


@rule(*traits.RESHAPE_OPS)
def choose_keepdims(b: Builder, node: ir.Node) -> Replacement:
    """A reshape that only drops or restores the axes of a reduction becomes its `keepdims`."""
    reduction = b.sole_producer(node.inputs[0], *traits.REDUCE_OPS)
    shape = None if reduction is None else b.shape(first(reduction))
    if reduction is None or shape is None or not (axes := b.axes(reduction, len(shape))):
        return None
    keeps = not b.attribute(reduction, "keepdims")
    flipped = tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes)
    return b.like(reduction, *reduction.inputs, keepdims=int(keeps)) if flipped == b.shape(node.outputs[0]) else None


@rule(*traits.REDUCE_OPS, "ArgMax", "ArgMin", late=True)
def count_axes_forwards(b: Builder, node: ir.Node) -> Replacement:
    """A reduction of a tensor that may be empty counts its axes from the front, for onnxruntime before 1.32.

    That ignores negative axes there, and other rules go by the shape that the standard gives.
    """
    shape = b.shape(first(node))
    if not b.wants("forward_axes") or not shape or all(isinstance(size, int) and size for size in shape):
        return None
    if node.op_type not in traits.REDUCE_OPS:
        axis = b.attribute(node, "axis")
        return b.like(node, first(node), axis=axis + len(shape)) if axis < 0 else None
    is_backwards = any(isinstance(axis, int) and axis < 0 for axis in b.sizes(node, "axes") or ())
    return b.like(node, first(node), axes=axes) if is_backwards and (axes := b.axes(node, len(shape))) else None


@rule("Gather", "Expand")
def reshape_in_disguise(b: Builder, node: ir.Node) -> Replacement:
    """A Gather of the only element on an axis, or an Expand that only adds axes, is a reshape that can join a chain."""
    data, other = inputs(node)
    source, shape = b.shape(data), b.shape(node.outputs[0])
    if (
        source is None
        or shape is None
        or [size for size in source if size != 1] != [size for size in shape if size != 1]
    ):
        return None
    if node.op_type == "Gather" and (b.elements(other) not in ([0], [-1]) or b.elements(data) is not None):
        return None
    rebuilt = size_builder.reshape(b, data, shape)
    return rebuilt if rebuilt is not None and b.saves(rebuilt) >= 0 else None
