"""Runs functions that are written for onnx-graphsurgeon."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError, RuleError
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.interop.round_trip import Originals, copy_of, hide_unsupported, subgraphs
from onnxkit.io.copy import from_skeleton
from onnxkit.io.encode import Skeleton, encode
from onnxkit.rewrite import Rewriter
from onnxkit.rewrite.rule import ModelPass, Rule
from onnxkit.shapes.annotate import annotate


def graphsurgeon_pass(function: Callable[[Any], Any]) -> Rule:
    """Make a rule of a function that edits a `gs.Graph`, in place or by returning another.

    It runs whenever the other rules have nothing left to do, until it changes nothing. Tensors have their
    inferred types and shapes, and weights are read from disk only if it asks for their values.
    """
    name = getattr(function, "__name__", None) or getattr(function, "func", type(function)).__name__

    def run(rewriter: Rewriter) -> None:
        annotate(rewriter.facts())
        model = rewriter.model
        skeleton = encode(model)
        if not _edit(skeleton, function):
            return
        try:
            edited = from_skeleton(skeleton.proto, skeleton)
        except ModelError as error:
            raise RuleError(f"rule {name} left a broken graph: {error}; --skip {name} avoids it") from None
        model.graph = edited.graph
        model.functions.clear()
        model.functions.update(edited.functions)
        rewriter.note()

    return ModelPass(name, inspect.getdoc(function) or "", True, run, is_built_in=False)


def export_graph(graph: Any) -> onnx.ModelProto:
    """The model that a `gs.Graph` stands for. The graph is left as it was."""
    import onnx_graphsurgeon as gs

    imports = graph.import_domains
    graph.import_domains = None if imports is None else list(imports)  # the exporter adds to it
    try:
        proto: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False)
    except (gs.OnnxGraphSurgeonException, TypeError, ValueError) as error:
        raise ModelError(f"graphsurgeon cannot export the graph: {error}") from error
    finally:
        graph.import_domains = imports
    if graph.ir_version is None:  # the exporter's choice is the newest, which runtimes may not load yet
        needed = onnx.helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True)
        proto.ir_version = max(needed, 8 if proto.functions else 4)
    return proto


def _edit(skeleton: Skeleton, function: Callable[[Any], Any]) -> bool:
    """Apply the function to the skeleton's proto, and say whether that changed it."""
    import onnx_graphsurgeon as gs

    proto = skeleton.without_data()
    shown = onnx.ModelProto(graph=proto.graph, opset_import=proto.opset_import, ir_version=proto.ir_version)
    hide_unsupported(shown.graph)
    graph = gs.import_onnx(shown)
    weights = _LazyWeights(graph, skeleton)
    before = gs.export_onnx(graph, do_type_check=False)
    originals = Originals(graph, proto.graph, before.graph)
    if isinstance(returned := function(graph), gs.Graph):
        graph = returned
    weights.settle(graph)
    if _fingerprint(gs.export_onnx(graph, do_type_check=False)) == _fingerprint(before):
        return False
    after = gs.export_onnx(graph.cleanup(), do_type_check=False)
    originals.restore(graph, after.graph)
    proto.graph.CopyFrom(after.graph)
    proto.functions.extend(after.functions)
    del proto.opset_import[:]
    proto.opset_import.extend(after.opset_import)
    return True


class _LazyWeights:
    """Serves a graph's constants from wherever their data is, and keeps it there unless they are changed."""

    def __init__(self, graph: Any, skeleton: Skeleton) -> None:
        from onnx_graphsurgeon.ir.tensor import LazyValues, SparseValues

        class Stored(LazyValues):  # type: ignore[misc]
            def load(self) -> Array:
                return tensor_for(self.tensor).numpy().copy()

        def tensor_for(proto: onnx.TensorProto) -> Tensor:
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                return skeleton.hollow[int(proto.external_data[0].value.removeprefix("#"))][1]
            return ir.serde.deserialize_tensor(proto)

        self._lazy, self._stored_type = LazyValues, Stored
        self._stored: dict[int, tuple[Any, Any]] = {}
        self._by_name: dict[str, Any] = {}  # for the constants of a copied graph
        for constant in _constants(graph):
            if not isinstance(constant._values, SparseValues):
                constant.values = Stored(constant._values.tensor)
                constant.data_location = None
                self._stored[id(constant)] = constant, constant._values
                self._by_name[constant.name] = constant._values

    def settle(self, graph: Any) -> None:
        """Make every constant lazy again. graphsurgeon's own export of an array fails on strings and int4."""
        for constant in _constants(graph):
            _, stored = self._stored.get(id(constant), (None, self._by_name.get(constant.name)))
            if isinstance(values := constant._values, self._lazy):
                # Two constants may share it, and the exporter writes each one's name into it.
                constant.values = type(values)(copy_of(values.tensor))
            elif stored is not None and _is_same(values, stored.load()):
                constant.values = stored
            else:
                constant.values = self._stored_type(onnx.numpy_helper.from_array(values))


def _constants(graph: Any) -> Iterator[Any]:
    from onnx_graphsurgeon import Constant, Graph

    held = [item for node in graph.nodes for item in (*node.inputs, *node.attrs.values())]
    for item in {id(item): item for item in (*held, *graph.outputs)}.values():
        if isinstance(item, Constant):
            yield item
        elif isinstance(item, Graph):
            yield from _constants(item)


def _is_same(left: Array, right: Array) -> bool:
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    return left.tolist() == right.tolist() if left.dtype.kind == "O" else left.tobytes() == right.tobytes()


def _fingerprint(model: onnx.ModelProto) -> Hashable:
    """All that counts as a change of the model, which the order of nodes and stored shapes do not."""

    def of_graph(graph: onnx.GraphProto) -> Hashable:
        ports = tuple(tuple(port.SerializeToString() for port in side) for side in (graph.input, graph.output))
        weights = frozenset(tensor.SerializeToString() for tensor in graph.initializer)
        return ports, weights, frozenset(map(of_node, graph.node))

    def of_node(node: onnx.NodeProto) -> Hashable:
        plain = frozenset(item.SerializeToString() for item in node.attribute if not item.HasField("g"))
        bodies = frozenset((name, of_graph(body)) for name, body in subgraphs(node).items())
        return node.name, node.domain, node.op_type, tuple(node.input), tuple(node.output), plain, bodies

    imports = frozenset((item.domain, item.version) for item in model.opset_import)
    return of_graph(model.graph), imports, len(model.functions)
