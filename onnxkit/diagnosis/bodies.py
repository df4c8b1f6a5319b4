"""Makes a specimen of what lies inside a node: a branch, an iteration of a loop, or a function."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.specimen import Specimen
from onnxkit.engines.session import Outputs
from onnxkit.graph import constants, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.functions import called_by
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.annotate import describe, forget_shapes_of
from onnxkit.shapes.facts import Facts

_FIRST_PLAIN_SCAN = 9
_MOST_ITERATIONS = 1000


def bodies_of(specimen: Specimen, node: ir.Node) -> Iterator[tuple[str, Specimen]]:
    """The branch that is taken and the other, or the first and the last iteration, or the function, with labels."""
    if node.op_type == "If" and specimen.facts.schema(node) is not None:
        yield from _branches(specimen, node, _taken_first(specimen, node))
    else:
        iterations = executions_of(specimen, node)
        yield from islice(iterations, 1)
        yield from deque(iterations, maxlen=1)


def executions_of(specimen: Specimen, node: ir.Node) -> Iterator[tuple[str, Specimen]]:
    """The bodies as they run on the feed: the branch that is taken, each iteration in turn, or the function."""
    if node.op_identifier() in specimen.model.functions:
        call = specimen.part([node], keeps_sizes_dynamic=specimen.has_dynamic_sizes)
        if inline_all(inlined := copy(call.model)):
            yield walk.describe(node), Specimen.of(inlined, call.feed, call.runtime)
    elif specimen.facts.schema(node) is None:
        return
    elif node.op_type == "If":
        yield from _branches(specimen, node, _taken_first(specimen, node)[:1])
    elif node.op_type == "Loop":
        yield from _loop_iterations(_Surroundings(specimen, node), node)
    elif node.op_type == "Scan" and specimen.facts.opset >= _FIRST_PLAIN_SCAN:
        yield from _scan_iterations(_Surroundings(specimen, node), node)


class _Surroundings:
    """What a node's bodies read from outside."""

    def __init__(self, specimen: Specimen, node: ir.Node) -> None:
        outer = walk.operands(node)
        self._specimen = specimen
        self._stored = {value: tensor for value in outer if (tensor := constants.tensor_of(value)) is not None}
        self._data = specimen.tensors([value for value in outer if value not in self._stored])
        self.given: list[Any] = [None if value is None else self._array(value, self._data) for value in node.inputs]

    def body(self, body: ir.Graph, arguments: Sequence[Any] = ()) -> Specimen | None:
        """None for a body that has no node, or that reads a sequence."""
        arrays = self._data | dict(zip(body.inputs, arguments, strict=False))
        read = dict.fromkeys(value for inner in body for value in walk.operands(inner))
        fed = {value: arrays[value] for value in read if value in arrays}
        if not len(body) or not all(isinstance(array, (np.ndarray, np.generic)) for array in fed.values()):
            return None
        stored = {value: self._stored[value] for value in read if value in self._stored}
        return _standing_alone(self._specimen, body, fed, stored)

    def results(self, body: ir.Graph, arguments: Sequence[Any], outputs: Outputs) -> list[Any]:
        """What the body returns, of which its specimen has only what a node computes."""
        arrays = self._data | dict(zip(body.inputs, arguments, strict=False))
        return [outputs[value.name] if value.name in outputs else self._array(value, arrays) for value in body.outputs]

    def _array(self, value: ir.Value, arrays: Mapping[ir.Value, Any]) -> Any:
        tensor = constants.tensor_of(value)
        return arrays[value] if tensor is None else tensor.numpy()


def _taken_first(specimen: Specimen, node: ir.Node) -> list[str]:
    is_true = _Surroundings(specimen, node).given[0].any()
    return ["then_branch", "else_branch"] if is_true else ["else_branch", "then_branch"]


def _branches(specimen: Specimen, node: ir.Node, names: Sequence[str]) -> Iterator[tuple[str, Specimen]]:
    surroundings = _Surroundings(specimen, node)
    for name in names:
        if (branch := surroundings.body(node.attributes[name].value)) is not None:
            yield f"the {name} of {walk.describe(node)}", branch


def _loop_iterations(surroundings: _Surroundings, node: ir.Node) -> Iterator[tuple[str, Specimen]]:
    """The first is given even if the loop does not run, since an engine reads the body all the same."""
    body, (count, condition, *state) = node.attributes["body"].value, surroundings.given
    for number in range(_MOST_ITERATIONS if count is None else int(np.clip(count.item(), 1, _MOST_ITERATIONS))):
        arguments = [np.array(number, np.int64), np.array(True), *state]
        if (iteration := surroundings.body(body, arguments)) is None:
            return
        yield f"iteration {number} of {walk.describe(node)}", iteration
        if iteration.expected is None:
            return
        goes_on, *results = surroundings.results(body, arguments, iteration.expected)
        state = results[: len(state)]
        if condition is not None and not goes_on.any():
            return


def _scan_iterations(surroundings: _Surroundings, node: ir.Node) -> Iterator[tuple[str, Specimen]]:
    body, count = node.attributes["body"].value, node.attributes["num_scan_inputs"].value
    axes = node.attributes.get_ints("scan_input_axes") or [0] * count
    directions = node.attributes.get_ints("scan_input_directions") or [0] * count
    state, scanned = surroundings.given[:-count], surroundings.given[-count:]
    steps = [
        np.moveaxis(array, axis, 0)[:: -1 if is_backward else 1]
        for array, axis, is_backward in zip(scanned, axes, directions, strict=True)
    ]
    for number, slices in enumerate(islice(zip(*steps, strict=False), _MOST_ITERATIONS)):
        if (iteration := surroundings.body(body, [*state, *slices])) is None:
            return
        yield f"iteration {number} of {walk.describe(node)}", iteration
        if iteration.expected is None:
            return
        state = surroundings.results(body, [*state, *slices], iteration.expected)[: len(state)]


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
    model = copy(ir.Model(graph, ir_version=whole.ir_version, functions=called_by(graph, whole)))
    feed = {value.name or "": np.asarray(array) for value, array in fed.items()}
    return Specimen(model, feed, specimen.runtime, specimen.has_real_data)
