"""Takes the random numbers out of a model, since no two engines draw the same."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.diagnosis.specimen import Specimen
from onnxkit.engines.session import Feed, Runtime
from onnxkit.graph import schemas, walk
from onnxkit.io.copy import copy
from onnxkit.rewrite import VERBATIM, Builder, Rewriter
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.inlining import inline_all


def without_noise(model: ir.Model, feeds: Sequence[Feed], runtime: Runtime) -> tuple[ir.Model, list[Feed]] | None:
    """A copy in which each draw is an input, and the feeds with one real draw for each. None if nothing can go.

    A body cannot be fed, so a normal or a uniform draw in one becomes a typical number.
    """
    if not any(map(schemas.draws_random_numbers, walk.model_nodes(model))):
        return None
    inline_all(model := copy(model))
    draws = list(filter(schemas.draws_random_numbers, walk.nodes(model.graph)))
    with Rewriter(model, VERBATIM) as rewriter:
        for node in (node for node in draws if node.op_type == "Dropout" or node.graph is not model.graph):
            try:
                rewriter.replace(node.outputs[0], _typical(rewriter.at(node), node))
            except UnbuildableError:
                return None
    fed = [node.outputs[0] for node in draws if node.graph is model.graph and node.op_type != "Dropout"]
    drawn = [Specimen(model, feed, runtime).tensors(fed) for feed in feeds]
    with Rewriter(model, VERBATIM) as rewriter:
        for value in fed:
            array = drawn[0][value]
            kind, shape = ir.TensorType(ir.DataType.from_numpy(array.dtype)), ir.Shape([None] * array.ndim)
            model.graph.inputs.append(port := ir.Value(name=f"{value.name}/drawn", type=kind, shape=shape))
            rewriter.replace(value, rewriter.after(value).Identity(port))
    if any(map(schemas.draws_random_numbers, walk.model_nodes(model))):
        return None
    ports = [port.name or "" for port in model.graph.inputs[len(model.graph.inputs) - len(fed) :]]
    return model, [
        {**feed, **dict(zip(ports, arrays.values(), strict=True))} for feed, arrays in zip(feeds, drawn, strict=True)
    ]


def _typical(b: Builder, node: ir.Node) -> ir.Value:
    if node.op_type == "Dropout":
        return b.Identity(node.inputs[0])
    if not node.op_type.startswith("Random"):
        raise UnbuildableError("it has no typical result")
    if "Normal" in node.op_type:
        number = b.attribute(node, "mean") + b.attribute(node, "scale") / 2
    else:
        number = (b.attribute(node, "low") + b.attribute(node, "high")) / 2
    shape = b.Shape(node.inputs[0]) if node.inputs else b.attribute(node, "shape")
    return b.Expand(b.constant(number, b.dtype(node.outputs[0]) or ir.DataType.FLOAT), shape)
