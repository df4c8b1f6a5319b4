"""Takes the random numbers out of a model, since no two engines draw the same."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import traits, walk
from onnxkit.io.copy import copy
from onnxkit.rewrite import VERBATIM, Builder, Rewriter
from onnxkit.rewrite.arguments import UnbuildableError


def without_noise(model: ir.Model) -> ir.Model | None:
    """A copy in which each normal or uniform draw is one typical number. None if there is nothing to replace."""
    if not any(_is_draw(node) for node in walk.nodes(model.graph)):
        return None
    model = copy(model)
    with Rewriter(model, VERBATIM) as rewriter:
        for node in list(filter(_is_draw, walk.nodes(model.graph))):
            try:
                rewriter.replace(node.outputs[0], _typical(rewriter.at(node), node))
            except UnbuildableError:
                return None
    return model


def _is_draw(node: ir.Node) -> bool:
    return walk.op_name(node) in traits.RANDOM_OPS and node.op_type.startswith("Random")


def _typical(b: Builder, node: ir.Node) -> ir.Value:
    if "Normal" in node.op_type:
        number = b.attribute(node, "mean") + b.attribute(node, "scale") / 2
    else:
        number = (b.attribute(node, "low") + b.attribute(node, "high")) / 2
    shape = b.Shape(node.inputs[0]) if node.inputs else b.attribute(node, "shape")
    return b.Expand(b.constant(number, b.dtype(node.outputs[0]) or ir.DataType.FLOAT), shape)
