"""Makes a specimen of what lies inside a node: a branch, the first iteration of a loop, or a function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.specimen import Specimen
from onnxkit.graph import constants, walk
from onnxkit.graph.clone import Cloner
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.annotate import describe, forget_shapes_of
from onnxkit.shapes.facts import Facts

_FIRST_PLAIN_SCAN = 9


def bodies_of(specimen: Specimen, node: ir.Node) -> Iterator[Specimen]:
    if node.op_identifier() in specimen.model.functions:
        if inline_all(inlined := copy(specimen.model)):
            yield Specimen.of(inlined, specimen.feed, specimen.runtime)
        return
    if specimen.facts.schema(node) is None or (node.op_type == "Scan" and specimen.facts.opset < _FIRST_PLAIN_SCAN):
        return
    outer = walk.operands(node)
    stored = {value: tensor for value in outer if (tensor := constants.tensor_of(value)) is not None}
    data = specimen.tensors([value for value in outer if value not in stored])
    for body in walk.subgraphs(node):
        given = [
            None if value is None else stored[value].numpy() if value in stored else data[value]
            for value in node.inputs
        ]
        arrays = data | dict(zip(body.inputs, _first_arguments(node, given), strict=False))
        read = dict.fromkeys(value for inner in body for value in walk.operands(inner))
        fed = {value: arrays[value] for value in read if value in arrays}
        if len(body) and all(isinstance(array, (np.ndarray, np.generic)) for array in fed.values()):
            yield _standing_alone(specimen, body, fed, {value: stored[value] for value in read if value in stored})


def _first_arguments(node: ir.Node, given: list[Any]) -> list[Any]:
    if node.op_type == "Loop":
        return [np.array(0, np.int64), np.array(True), *given[2:]]
    if node.op_type != "Scan":
        return []
    count = node.attributes["num_scan_inputs"].value
    axes = node.attributes.get_ints("scan_input_axes") or [0] * count
    return [*given[:-count], *(np.take(array, 0, axis) for array, axis in zip(given[-count:], axes, strict=True))]


def _standing_alone(
    specimen: Specimen, body: ir.Graph, fed: dict[ir.Value, Any], stored: dict[ir.Value, Any]
) -> Specimen:
    inputs = {
        value: ir.Value(
            name=value.name, type=ir.TensorType(ir.DataType.from_numpy(array.dtype)), shape=ir.Shape(array.shape)
        )
        for value, array in fed.items()
    }
    outer_weights = {value: constants.new_constant(tensor, value.name) for value, tensor in stored.items()}
    cloner = Cloner({**inputs, **outer_weights}, lambda name: name)
    nodes, weights = cloner.body(body)
    forget_shapes_of(nodes)
    outputs = [cloner.values[value] or value for value in dict.fromkeys(body.outputs) if value.producer() is not None]
    whole = specimen.model
    graph = ir.Graph(
        list(inputs.values()),
        outputs,
        nodes=nodes,
        initializers=[*outer_weights.values(), *weights],
        opset_imports=dict(whole.opset_imports),
        name="body",
    )
    describe(Facts(graph), outputs)
    model = copy(ir.Model(graph, ir_version=whole.ir_version, functions=list(whole.functions.values())))
    feed = {value.name or "": np.asarray(array) for value, array in fed.items()}
    return Specimen(model, feed, specimen.runtime, specimen.has_real_data)
