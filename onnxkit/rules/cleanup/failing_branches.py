"""Keeps a model loadable when folding shows that one of its branches could only fail."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import edges, walk
from onnxkit.graph.names import Names
from onnxkit.rewrite import Settings, model_pass
from onnxkit.shapes.facts import Assumptions, Facts

_SHIELD = ("Reshape", "Add", "Cast", "Sigmoid")
"""Upwards from the operand, along last inputs."""


@model_pass(late=True)
def shield_failing_nodes(model: ir.Model, settings: Settings) -> int:
    """A node that would fail if its branch were taken reads its operands through a Reshape that cannot be folded.

    A runtime that saw their sizes would refuse the whole model as it loads it.
    """
    if not any(map(walk.subgraphs, model.graph)):
        return 0
    facts, names, count = Facts(model.graph, Assumptions(settings.distinct_dims)), Names.of(model.graph), 0
    for node in [node for nodes in facts.infer_all().failing.values() for node in nodes]:
        guard = _guard(facts, node)
        for index, value in enumerate(node.inputs):
            if guard is not None and value is not None and facts[value].dtype and not _is_shielded(value):
                edges.set_input(node, index, _shielded(node, value, guard, names))
                count += 1
    return count


def _guard(facts: Facts, node: ir.Node) -> ir.Value | None:
    """The condition or the counter of the nearest If or Loop, which no runtime knows as it loads the model."""
    for body in facts.scopes(node.graph)[:-1]:
        if (owner := facts.owners[body]).op_type in ("If", "Loop") and facts.schema(owner):
            return owner.inputs[0] if owner.op_type == "If" else next(iter(body.inputs), None)
    return None


def _shielded(reader: ir.Node, value: ir.Value, guard: ir.Value, names: Names) -> ir.Value:
    def build(op: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        assert reader.graph is not None
        result = ir.Value(name=names.fresh(f"{value.name}/{op}"))
        reader.graph.insert_before(reader, ir.node(op, inputs, attributes, outputs=[result], name=""))
        return result

    # The sigmoid is at most 0.5, and is cut to 0. No shape inference follows floats, so none can prove that.
    number = build("ReduceSum", build("Cast", guard, to=ir.DataType.FLOAT.value), keepdims=0)
    zero = build("Cast", build("Sigmoid", build("Neg", number)), to=ir.DataType.INT64.value)
    return build("Reshape", value, build("Add", build("Shape", value), zero))


def _is_shielded(value: ir.Value | None) -> bool:
    for op in _SHIELD:
        if value is None or (node := value.producer()) is None or node.op_type != op:
            return False
        value = node.inputs[-1]
    return True
