"""Copies parts of a model, each in a time that follows its own size and not the model's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from onnxkit.graph import marks, walk
from onnxkit.io.copy import from_skeleton
from onnxkit.io.encode import encode

_GRAPH_LISTS = ("node", "input", "output", "value_info", "initializer", "sparse_initializer", "quantization_annotation")


class Excerpts:
    """The parts share the model's weights. Do not edit the model while they are taken."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._skeleton = encode(model)
        whole = self._skeleton.without_data()
        self._graph = whole.graph
        self._functions = dict(zip(model.functions, whole.functions, strict=True))
        self._positions = {node: position for position, node in enumerate(model.graph)}
        self._input_positions = {value: position for position, value in enumerate(model.graph.inputs)}
        self._infos = {info.name: info for info in (*whole.graph.value_info, *whole.graph.output, *whole.graph.input)}
        self._weights = {tensor.name: tensor for tensor in whole.graph.initializer}
        self._sparse_weights = {sparse.values.name: sparse for sparse in whole.graph.sparse_initializer}
        self._annotations = {entry.tensor_name: entry for entry in whole.graph.quantization_annotation}
        self._frame = onnx.ModelProto()
        self._frame.CopyFrom(whole)
        for field in ("functions", "training_info"):
            self._frame.ClearField(field)
        for field in _GRAPH_LISTS:
            self._frame.graph.ClearField(field)
        self._frame = onnx.ModelProto.FromString(self._frame.SerializeToString())  # a cleared message keeps its memory

    def between(
        self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], also_inputs: Sequence[ir.Value] = ()
    ) -> ir.Model:
        """What computes the outputs from the inputs. The model's own follow those, if needed or in `also_inputs`."""
        nodes, leaves = self._cone([*outputs, *also_inputs], set(inputs))
        further = sorted(filter(self._input_positions.__contains__, leaves), key=self._input_positions.__getitem__)
        proto = onnx.ModelProto()
        proto.CopyFrom(self._frame)
        graph = proto.graph
        graph.node.extend(self._graph.node[self._positions[node]] for node in nodes)
        graph.input.extend(map(self._info, (*inputs, *further)))
        graph.output.extend(map(self._info, outputs))
        defaults = [value for value in inputs if value.is_graph_input()]
        results = [value for node in nodes for value in node.outputs]
        self._store(graph, [value.name or "" for value in (*defaults, *leaves, *results)])
        ports = {*inputs, *further, *outputs}
        inner = (value.name for value in (*leaves, *results) if value not in ports)
        graph.value_info.extend(self._infos[name] for name in inner if name in self._infos)
        proto.functions.extend(self._functions[key] for key in self._called(nodes))
        part = from_skeleton(proto, self._skeleton)
        kept_marks = {marks.EXTERNAL_DATA, marks.SOURCE, marks.PATH}.intersection(self._model.meta)
        part.meta.update({key: self._model.meta[key] for key in kept_marks})
        return part

    def _cone(self, outputs: Sequence[ir.Value], inputs: set[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes in order, and the weights and the model's inputs that they read."""
        nodes: set[ir.Node] = set()
        leaves: list[ir.Value] = []
        seen = set(inputs)
        pending = list(outputs)
        for value in pending:
            if value in seen:
                continue
            seen.add(value)
            if (node := value.producer()) is None:
                leaves.append(value)
            elif node not in nodes:
                nodes.add(node)
                pending += walk.operands(node)
        return sorted(nodes, key=self._positions.__getitem__), leaves[::-1]

    def _info(self, value: ir.Value) -> onnx.ValueInfoProto:
        name = value.name or ""
        if name in self._infos:
            return self._infos[name]
        if (weight := self._weights.get(name)) is not None:
            return onnx.helper.make_tensor_value_info(name, weight.data_type, weight.dims)
        return onnx.ValueInfoProto(name=name)

    def _store(self, graph: onnx.GraphProto, names: list[str]) -> None:
        """Adds the weights among these tensors, and their quantisation annotations with the weights that those name."""
        annotations = [self._annotations[name] for name in names if name in self._annotations]
        graph.quantization_annotation.extend(annotations)
        parameters = [entry.value for annotation in annotations for entry in annotation.quant_parameter_tensor_names]
        for name in dict.fromkeys([*names, *parameters]):
            if name in self._weights:
                graph.initializer.append(self._weights[name])
            elif name in self._sparse_weights:
                graph.sparse_initializer.append(self._sparse_weights[name])

    def _called(self, nodes: Iterable[ir.Node]) -> list[ir.OperatorIdentifier]:
        found: dict[ir.OperatorIdentifier, None] = {}
        pending = [inner for node in nodes for inner in walk.with_bodies(node)]
        for node in pending:
            if (key := node.op_identifier()) in self._functions and key not in found:
                found[key] = None
                pending += walk.nodes(self._model.functions[key].graph)
        return list(found)[::-1]
