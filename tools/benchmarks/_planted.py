"""A stand-in engine with one planted fault. As a script it is a check for polygraphy, and exits with 1 on the fault.

python tools/benchmarks/_planted.py KIND NAME[,NAME] MODEL [TENSORS.npz]
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

KINDS = ("refusal", "crash", "wrong")


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from graphs_of(attribute.g)


def nodes_of(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for inner in graphs_of(graph) for node in inner.node]


def session_of(model: onnx.ModelProto, beside: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(beside.parent))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@dataclass(frozen=True)
class Planted:
    kind: str
    names: tuple[str, ...]
    """One node, or a node and its reader. It goes by their names, so that it is one place and not one op."""

    def is_in(self, model: onnx.ModelProto) -> bool:
        return set(self.names) <= {node.name for node in nodes_of(model.graph)}

    def spoil(self, model: onnx.ModelProto) -> None:
        """Have the last planted node give half as much again."""
        for graph in graphs_of(model.graph):
            for position, node in enumerate(graph.node):
                if node.name == self.names[-1]:
                    result, node.output[0] = node.output[0], "planted/right"
                    factor = onnx.numpy_helper.from_array(np.float32(1.5), "planted/factor")
                    graph.node.insert(
                        position + 1, onnx.helper.make_node("Mul", [node.output[0], factor.name], [result])
                    )
                    graph.node.insert(position, onnx.helper.make_node("Constant", [], [factor.name], value=factor))
                    return

    def changes_outputs(self, path: Path, tensors: dict[str, np.ndarray]) -> bool:
        model = onnx.load(path, load_external_data=False)
        feed = {port.name: tensors[port.name] for port in model.graph.input if port.name in tensors}
        right = session_of(model, path).run(None, feed)
        self.spoil(model)
        pairs = zip(right, session_of(model, path).run(None, feed), strict=True)
        return any(
            want.shape != got.shape
            or np.abs(np.float64(want) - got).max(initial=0) > 0.01 * np.abs(want).max(initial=0)
            for want, got in pairs
        )


if __name__ == "__main__":
    planted, model_path = Planted(sys.argv[1], tuple(sys.argv[2].split(","))), Path(sys.argv[3])
    is_there = planted.is_in(onnx.load(model_path, load_external_data=False))
    sys.exit(is_there and (planted.kind != "wrong" or planted.changes_outputs(model_path, np.load(sys.argv[4]))))
