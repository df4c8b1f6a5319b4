"""The two losses of the standard, in their formulas."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.numbers import cast, widened
from onnxkit.rules.lowering.sizes import known_type


@lowering("SoftmaxCrossEntropyLoss")
def lower_cross_entropy(b: Builder, node: ir.Node) -> Replacement:
    """SoftmaxCrossEntropyLoss is NegativeLogLikelihoodLoss of the LogSoftmax over the classes."""
    if b.opset < 13 and b.rank(first(node)) != 2:
        return b.decline("before opset 13, LogSoftmax cannot work along the classes alone")
    logarithms = b.LogSoftmax(first(node), axis=1)
    loss = b.NegativeLogLikelihoodLoss(logarithms, *node.inputs[1:], **b.attributes(node))
    return [loss, logarithms][: len(node.outputs)]


@lowering("NegativeLogLikelihoodLoss")
def lower_likelihood_loss(b: Builder, node: ir.Node) -> Replacement:
    """NegativeLogLikelihoodLoss gathers the entry of each target, weighs it, and reduces the result."""
    x, targets, is_ignored = widened(b, first(node)), inputs(node)[1], None
    if (ignored := b.attribute(node, "ignore_index")) is not None:
        is_ignored = b.Equal(targets, ignored)
        targets = b.Where(is_ignored, 0, targets)
    losses = b.Neg(b.Squeeze(b.GatherElements(x, b.Unsqueeze(targets, axes=[1]), axis=1), axes=[1]))

    weights, reduction = None, b.attribute(node, "reduction")
    if (by_class := b.input(node, "weight")) is not None:
        weights = b.Gather(widened(b, by_class), targets)
        losses = b.Mul(losses, weights)
    if is_ignored is not None:
        losses = b.Where(is_ignored, 0, losses)
        weights = b.Where(is_ignored, 0, weights or b.constant(1, known_type(b, x)))

    if reduction == "mean" and weights is not None:
        losses = b.Div(b.ReduceSum(losses, keepdims=0), b.ReduceSum(weights, keepdims=0))
    elif reduction != "none":
        losses = (b.ReduceMean if reduction == "mean" else b.ReduceSum)(losses, keepdims=0)
    return cast(b, losses, known_type(b, first(node)))
