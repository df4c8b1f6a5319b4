"""Activation functions, in plainer ones."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, lowering


@lowering("HardSwish")
def lower_hard_swish(b: Builder, node: ir.Node) -> Replacement:
    """HardSwish is x times HardSigmoid(x)."""
    x = first(node)
    return b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5))


@lowering("HardSigmoid")
def lower_hard_sigmoid(b: Builder, node: ir.Node) -> Replacement:
    """HardSigmoid is a line, clipped to the range from 0 to 1."""
    line = b.Add(b.Mul(first(node), b.attribute(node, "alpha")), b.attribute(node, "beta"))
    return b.Clip(line, min=0.0, max=1.0)


@lowering("Clip")
def lower_clip(b: Builder, node: ir.Node) -> Replacement:
    """Clip is a Max and then a Min."""
    result = first(node)
    for bound, limit in (("min", b.Max), ("max", b.Min)):
        if (given := b.input(node, bound)) is not None:
            result = limit(result, given)
        elif bound in b.attributes(node):
            result = limit(result, b.attribute(node, bound))
    return result
