"""The two losses of the standard, in their formulas."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.numbers import cast, widened
from onnxkit.rules.lowering.sizes import in_shape, known_shape, known_type
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import product


@lowering("SoftmaxCrossEntropyLoss")
def lower_cross_entropy(b: Builder, node: ir.Node) -> Replacement:
    """SoftmaxCrossEntropyLoss is the negative log-likelihood of the LogSoftmax over the classes."""
    if b.opset < 13 and b.rank(first(node)) != 2:
        return b.decline("before opset 13, LogSoftmax cannot work along the classes alone")
    logarithms = b.LogSoftmax(_on_three_axes(b, first(node)), axis=1)
    loss = _likelihood_loss(b, node, logarithms)
    return loss if len(node.outputs) == 1 else (loss, in_shape(b, logarithms, known_shape(b, first(node))))


@lowering("NegativeLogLikelihoodLoss")
def lower_likelihood_loss(b: Builder, node: ir.Node) -> Replacement:
    """NegativeLogLikelihoodLoss gathers the entry of each target, weighs it, and reduces the result."""
    return _likelihood_loss(b, node, _on_three_axes(b, first(node)))


def _on_three_axes(b: Builder, scores: ir.Value) -> ir.Value:
    """The scores with the axes after the classes merged, if those have fixed sizes."""
    shape = known_shape(b, scores)
    if len(shape) <= 3 or dims.static(shape[2:]) is None:
        return scores
    return in_shape(b, scores, (*shape[:2], product(shape[2:])))


def _likelihood_loss(b: Builder, node: ir.Node, logarithms: ir.Value) -> ir.Value:
    x, (_, given, *by_class), is_ignored = widened(b, logarithms), inputs(node), None
    shape = known_shape(b, x)
    targets = given if len(shape) == b.rank(first(node)) else in_shape(b, given, (shape[0], shape[2]))
    if (ignored := b.attribute(node, "ignore_index")) is not None:
        is_ignored = b.Equal(targets, ignored)
        targets = b.Where(is_ignored, 0, targets)
    losses = b.Neg(b.Squeeze(b.GatherElements(x, b.Unsqueeze(targets, axes=[1]), axis=1), axes=[1]))

    weights, reduction = None, b.attribute(node, "reduction")
    if by_class:
        weights = b.Gather(widened(b, by_class[0]), targets)
        losses = b.Mul(losses, weights)
    if is_ignored is not None:
        losses = b.Where(is_ignored, 0, losses)
        weights = b.Where(is_ignored, 0, weights or b.constant(1, known_type(b, x)))

    if reduction == "none":
        losses = losses if len(shape) == b.rank(first(node)) else in_shape(b, losses, known_shape(b, node.outputs[0]))
    elif reduction == "mean" and weights is not None:
        losses = b.Div(b.ReduceMean(losses, keepdims=0), b.ReduceMean(weights, keepdims=0))
    else:
        losses = (b.ReduceMean if reduction == "mean" else b.ReduceSum)(losses, keepdims=0)
    return cast(b, losses, known_type(b, first(node)))
