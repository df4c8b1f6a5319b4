"""The lowerings of last resort: a node becomes the function that defines it, in the model or in the standard."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import marks, schemas, walk
from onnxkit.graph.names import Names
from onnxkit.passes.opset.adapter import InconvertibleError, NodeAdapter
from onnxkit.passes.opset.expansions import standard_body
from onnxkit.passes.opset.plan import OpsetPlan, converting
from onnxkit.rewrite import Builder, Listener, Replacement, lowering

_INEXACT_BODIES = frozenset(
    {"GroupNormalization", "LayerNormalization", "MeanVarianceNormalization", "ReduceLogSumExp", "Softplus"}
)
"""Their bodies overflow, or take a variance as E[x²] - E[x]², which cancels."""


class _LocalFunctions(Listener):
    def __init__(self, model: ir.Model) -> None:
        self.functions, self.opsets = model.functions, model.opset_imports


@lowering()
def lower_function_call(b: Builder, node: ir.Node) -> Replacement:
    """A call of a local function is its body, even if the function stands for a kernel. Their opsets must agree."""
    model = b.analysis(_LocalFunctions)
    if (function := model.functions.get(node.op_identifier())) is None:
        return None
    if marks.KEPT in function.meta:
        return b.decline("a rule of yours builds it, for a kernel that the target does not know of")
    if any(model.opsets.get(domain, 1) != version for domain, version in function.opset_imports.items()):
        return b.decline("its function is written for other opsets than the model")
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return b.decline("its attributes are parameters of the function around it")
    given = [*node.inputs, *[None] * len(function.inputs)][: len(function.inputs)]
    results = b.inline(function.graph, *given, attributes={**function.attributes, **node.attributes})
    return results[: len(node.outputs)]


@lowering()
def lower_by_definition(b: Builder, node: ir.Node) -> Replacement:
    """An op that the standard defines by a function is that function's body, unless it overflows or cancels."""
    schema = b.schema(node)
    if schema is None or schema.has_subgraphs or schemas.draws_random_numbers(node) or node.op_type in _INEXACT_BODIES:
        return None
    wanted = [value for value in node.outputs if value.name != ""]
    alone = _alone(b, node)
    with converting(alone, b.opset) as rewriter:
        body = standard_body(NodeAdapter(alone.graph[0], schema, rewriter, Names()))
    if body is None:
        return None
    try:
        with converting(ir.Model(body, ir_version=alone.ir_version), b.opset) as rewriter:
            rewriter.remove_dead_nodes()
            OpsetPlan(rewriter, body).commit()
    except InconvertibleError as error:
        return b.decline(f"its definition needs {error}")
    for value in (value for inner in walk.nodes(body) for value in inner.outputs if value.name):
        value.name = f"{b.node.outputs[0].name}/{value.name}"
    return dict(zip(wanted, b.inline(body, *node.inputs), strict=True))


def _alone(b: Builder, node: ir.Node) -> ir.Model:
    """A model that holds only a copy of the node, whose inputs have the types and fixed sizes that are known."""
    inputs = [value and _described(b, value, f"input_{index}") for index, value in enumerate(node.inputs)]
    outputs = [ir.Value(name="" if value.name == "" else f"output_{value.index()}") for value in node.outputs]
    copy = ir.Node("", node.op_type, inputs, list(b.attributes(node).values()), outputs=outputs)
    present = [value for value in inputs if value is not None]
    graph = ir.Graph(present, [value for value in outputs if value.name], nodes=[copy], opset_imports={"": b.opset})
    return ir.Model(graph, ir_version=10)


def _described(b: Builder, value: ir.Value, name: str) -> ir.Value:
    dtype, shape = b.dtype(value), b.shape(value)
    sizes = None if shape is None else ir.Shape([size if isinstance(size, int) else None for size in shape])
    return ir.Value(name=name, type=ir.TensorType(dtype) if dtype else None, shape=sizes)


DEFINITIONS = (lower_function_call, lower_by_definition)
