"""Computations on sizes become constants, or one shared computation."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.reshape_targets import is_rejected_target
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import product

_ON_SIZES = (
    *("Shape", "Size", "Gather", "Slice", "Concat", "Expand", "Range", "ConstantOfShape", "ReduceProd"),
    *("Cast", "Neg", "Abs", "Not", *traits.BROADCAST_OPS, *traits.VIEW_OPS),
)


@rule(*_ON_SIZES)
def fold_sizes(b: Builder, node: ir.Node) -> Replacement:
    """Sizes, and comparisons of sizes, that are the same on every run become constants."""
    result = node.outputs[0]
    if (numbers := dims.static(b.elements(result))) is None or (dtype := b.dtype(result)) is None:
        return None
    if is_rejected_target(b, result, numbers):
        return None
    return b.constant(np.array(numbers, dtype.numpy()).reshape(dims.static(b.shape(result)) or ()))


@rule(*_ON_SIZES)
def reuse_sizes(b: Builder, node: ir.Node) -> Replacement:
    """Sizes that an earlier node already gives are taken from there, whichever tensor it measured."""
    result = node.outputs[0]
    elements = b.elements(result)
    return None if elements is None else b.earlier_value(b.dtype(result), b.shape(result), elements)


@rule(*_ON_SIZES, late=True)
def rebuild_sizes(b: Builder, node: ir.Node) -> Replacement:
    """Sizes are computed by the fewest nodes, and are measured on the earliest tensor that has them."""
    result = node.outputs[0]
    elements = b.elements(result)
    rank = b.rank(result)
    if not elements or b.dtype(result) != ir.DataType.INT64 or rank not in (0, 1):
        return None
    if (numbers := dims.static(elements)) is not None and is_rejected_target(b, result, numbers):
        return None
    rebuilt = size_builder.size_list(b, elements) if rank else size_builder.size_scalar(b, elements[0])
    if rebuilt is None or rebuilt is result:
        return None
    saved = b.saves(rebuilt)
    return rebuilt if saved > 0 or (saved == 0 and _measures_too_late(b, node)) else None


def _measures_too_late(b: Builder, node: ir.Node) -> bool:
    """A Shape that reads an intermediate result counts as its reader, and so blocks fusions."""
    measure = node if node.op_type == "Shape" else b.sole_producer(node.inputs[0], "Shape")
    symbolic = [size for size in b.elements(node.outputs[0]) or () if not isinstance(size, int)]
    carriers = [b.earlier_axis(size) for size in symbolic]
    return measure is not None and all(pair is not None and pair[0] is not first(measure) for pair in carriers)


@rule("Reshape")
def fix_reshape_target(b: Builder, node: ir.Node) -> Replacement:
    """A computed Reshape target becomes a constant with 0 and -1, where that is right for every size, 0 included."""
    data, target = inputs(node)
    if b.tensor(target) is not None or (shape := b.shape(node.outputs[0])) is None or b.elements(target) is None:
        return None
    if (numbers := size_builder.constant_target(b.shape(data), shape)) is not None and _is_proved(b, node, numbers):
        return b.Reshape(data, b.constant(np.array(numbers, np.int64)))
    return None


def _is_proved(b: Builder, reshape: ir.Node, numbers: list[int]) -> bool:
    """A -1 in place of a size that is not understood is right, but would hide that size from later nodes."""
    data, result = b.shape(first(reshape)), b.shape(reshape.outputs[0])
    if -1 not in numbers or -1 in (b.elements(inputs(reshape)[1]) or ()):
        return True
    return data is not None and result is not None and product(data) == product(result)


@rule("Reshape", late=True)
def share_reshape_target(b: Builder, node: ir.Node) -> Replacement:
    """A Reshape takes a computed target from where that is cheapest, or becomes an op that needs none."""
    data, target = inputs(node)
    if b.tensor(target) is not None or (shape := b.shape(node.outputs[0])) is None or not _is_proved(b, node, [-1]):
        return None
    rebuilt = size_builder.reshape(b, data, shape)
    return rebuilt if rebuilt is not None and b.saves(rebuilt) > 0 else None


@rule(lambda data, target: op.Expand(data, target))
def fix_expand_target(b: Builder, data: ir.Value, target: ir.Value) -> Replacement:
    """An Expand's target becomes a constant when its dynamic sizes are those that the input has anyway."""
    source, shape = b.shape(data), b.shape(b.node.outputs[0])
    if b.tensor(target) is not None or source is None or shape is None:
        return None
    padded = (1,) * (len(shape) - len(source)) + source
    numbers = dims.static(1 if size == given else size for size, given in zip(shape, padded, strict=True))
    return None if numbers is None else b.Expand(data, b.constant(np.array(numbers, np.int64)))
