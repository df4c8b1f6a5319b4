"""Converts a model to another version of the standard domain, one node at a time.

onnx's converter does the adapting, on a model that holds only the node. On a whole model it would
drop functions and metadata, and need the weights in memory.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, marks, schemas, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.names import Names
from onnxkit.io.encode import encode_node
from onnxkit.io.load import load
from onnxkit.rewrite.editor import erase
from onnxkit.shapes.fact import MOST_CONTENTS
from onnxkit.shapes.facts import Facts


def convert_opset(model: ir.Model, opset: int) -> None:
    """Raises OptionError, naming the op, where there is no conversion. The model may then be half converted."""
    if not schemas.OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise OptionError(f"the opset must be between {schemas.OLDEST_OPSET} and {onnx.defs.onnx_opset_version()}")
    if model.opset_imports.get("") == opset:
        return
    if model.ir_version < 4:
        constants.freeze_initializers(model)
    for root in walk.roots(model):
        if root.opset_imports.get("", opset) != opset:
            _convert_root(root, opset, is_function=root is not model.graph)
        root.opset_imports[""] = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)


def _convert_root(root: ir.Graph, opset: int, is_function: bool) -> None:
    constants.lift_constant_nodes(root)
    facts, names = Facts(root, is_function=is_function), Names.of(root)
    converted: dict[bytes, ir.Graph] = {}
    for node in list(walk.nodes(root)):
        before, after = schemas.schema(node.op_type, facts.opset), schemas.schema(node.op_type, opset)
        if (
            node.domain
            or before is None
            or (after is not None and (before.since == after.since or after.has_subgraphs))
        ):
            continue
        alone = _alone(facts, node)
        if (key := alone.SerializeToString()) not in converted:
            try:
                converted[key] = load(onnx.version_converter.convert_version(alone, opset)).graph
            except (RuntimeError, onnx.version_converter.ConvertError) as error:
                raise OptionError(f"{walk.describe(node)} cannot be converted to opset {opset}: {error}") from None
        _splice(node, converted[key], names)
    if is_function:
        constants.lower_initializers(root)


def _alone(facts: Facts, node: ir.Node) -> onnx.ModelProto:
    graph = onnx.GraphProto(name="alone")
    inputs = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    outputs = [(value.name and f"out{index}") or "" for index, value in enumerate(node.outputs)]
    graph.node.append(encode_node(node, inputs, outputs))
    for name, value, side in [
        *zip(inputs, node.inputs, [graph.input] * len(inputs), strict=True),
        *zip(outputs, node.outputs, [graph.output] * len(outputs), strict=True),
    ]:
        if value is None or not name:
            continue
        fact, tensor = facts[value], constants.tensor_of(value)
        shape = None if fact.shape is None else [size if isinstance(size, int) else None for size in fact.shape]
        side.add(name=name).type.CopyFrom(fact.container or onnx.helper.make_tensor_type_proto(fact.dtype or 1, shape))
        if side is graph.input and tensor is not None and tensor.size <= MOST_CONTENTS and tensor.dtype.is_integer():
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", facts.opset)])


def _splice(node: ir.Node, body: ir.Graph, names: Names) -> None:
    graph, stem = node.graph, node.outputs[0].name
    assert graph is not None
    given = {
        value: node.inputs[int(value.name[2:])]
        for value in walk.own_values(body)
        if value.name and value.name[:2] == "in"
    }
    cloner = Cloner(given, lambda name: names.fresh(f"{stem}/{name}"))
    nodes, weights = cloner.body(body)
    for value in weights:
        if value.graph is None and value.producer() is None:
            graph.initializers.add(value)
    for result, output in zip(body.outputs, (value for value in node.outputs if value.name), strict=True):
        copy = cloner.values[result]
        assert copy is not None
        edges.redirect(copy, output)
        edges.swap_producers(output, copy)
    nodes[-1].name, nodes[-1].doc_string = node.name, node.doc_string
    nodes[-1].metadata_props.update(node.metadata_props)
    marks.inherit(nodes, [node])
    graph.insert_before(node, nodes)
    erase(node)
