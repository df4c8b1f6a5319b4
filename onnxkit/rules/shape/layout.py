"""Chains of Reshape, Transpose, Squeeze, Unsqueeze and Flatten in their shortest form."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first, input_if_same_shape, inputs, permutation
from onnxkit.analysis.views import chain_above, view_of
from onnxkit.graph import schemas
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes import dims


@rule(*schemas.VIEW_OPS)
def remove_idle_view(b: Builder, node: ir.Node) -> Replacement:
    """A layout op that keeps the shape and the order of the elements goes."""
    shape = b.shape(first(node))
    if node.op_type == "Transpose":
        perm = permutation(b, node)
        moving = [axis for axis in perm or () if shape is None or shape[axis] != 1]
        if perm is None or moving != sorted(moving):
            return None
        return node.inputs[0] if shape is None or shape == b.shape(node.outputs[0]) else None
    return input_if_same_shape(b, node)


@rule(*schemas.VIEW_OPS)
def shorten_view_chain(b: Builder, node: ir.Node) -> Replacement:
    """Any chain of layout ops becomes at most a Reshape, a Transpose and a Reshape, when that saves a node."""
    chain = chain_above(b, node.outputs[0], schemas.VIEW_OPS)
    for start in range(len(chain) - 1):
        source = first(chain[start])
        view = view_of(b, source, chain[start:])
        for option in view.spellings(b, source) if view else ():
            saved = b.saves(option)
            if saved > 0 or (saved == 0 and _is_bypass(b, option, source, node)):
                return option
    return None


def _is_bypass(b: Builder, option: ir.Value, source: ir.Value, node: ir.Node) -> bool:
    """Reading past a shared view saves nothing, until its last reader does too. It must not add a copy."""
    last = b.producer(option)
    return (
        last is not None and last.inputs[0] is source and (last.op_type != "Transpose" or node.op_type == "Transpose")
    )


@rule("Transpose")
def merge_transposes(b: Builder, node: ir.Node) -> Replacement:
    """Two Transposes become one, even when the shapes are unknown."""
    inner = b.sole_producer(node.inputs[0], "Transpose")
    before, after = None if inner is None else permutation(b, inner), permutation(b, node)
    if inner is None or before is None or after is None or len(before) != len(after):
        return None
    return b.Transpose(first(inner), perm=[before[axis] for axis in after])


@rule("Reshape")
def skip_overwritten_reshape(b: Builder, node: ir.Node) -> Replacement:
    """A reshape before a Reshape goes, when the second target provably holds no 0 that would copy from the first."""
    data, target = inputs(node)
    inner, entries = b.sole_producer(data, *schemas.RESHAPE_OPS), b.elements(target)
    copies_nothing = b.attribute(node, "allowzero") or (entries is not None and all(map(dims.is_nonzero, entries)))
    return b.Reshape(first(inner), target, **b.attributes(node)) if inner and copies_nothing else None


@rule(*schemas.RESHAPE_OPS)
def choose_keepdims(b: Builder, node: ir.Node) -> Replacement:
    """A reshape that only drops or restores the axes of a reduction becomes its `keepdims`."""
    reduction = b.sole_producer(node.inputs[0], *schemas.REDUCE_OPS)
    shape = None if reduction is None else b.shape(first(reduction))
    if reduction is None or shape is None or not (axes := b.axes(reduction, len(shape))):
        return None
    keeps = not b.attribute(reduction, "keepdims")
    flipped = tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes)
    return b.like(reduction, *reduction.inputs, keepdims=int(keeps)) if flipped == b.shape(node.outputs[0]) else None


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
