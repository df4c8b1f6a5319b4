"""Build the two scale models, in the corpus's layout.

python tools/benchmarks synthetic DIR big  GIGABYTES   # few nodes, external weights
python tools/benchmarks synthetic DIR deep NODES       # many nodes, tiny weights
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

RNG = np.random.default_rng(0)
node = helper.make_node


def big(folder: Path, gigabytes: float) -> tuple[list, list, int]:
    """Residual layers of 64 MiB each; every fourth weight sits behind a foldable Transpose."""
    width, nodes, weights = 4096, [], []
    with (folder / "model.onnx.data").open("wb") as data:
        for i in range(round(gigabytes * 16)):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            where = {"location": "model.onnx.data", "offset": data.tell(), "length": 4 * width * width}
            for key, value in where.items():
                weight.external_data.add(key=key, value=str(value))
            ((RNG.random((width, width), np.float32) - 0.5) / 64).tofile(data)
            weights.append(weight)
            nodes += [
                node("Identity" if i % 4 else "Transpose", [f"w{i}"], [f"t{i}"]),
                node("MatMul", [f"x{i}", f"t{i}"], [f"m{i}"]),
                node("Tanh", [f"m{i}"], [f"a{i}"]),
                node("Add", [f"a{i}", f"x{i}"], [f"x{i + 1}"]),
            ]
    return nodes, weights, width


def deep(folder: Path, count: float) -> tuple[list, list, int]:
    """Ten-node blocks of exporter clutter; three nodes of each do real work."""
    width, nodes = 8, []
    weights = [numpy_helper.from_array(np.array([0]), "zero"), numpy_helper.from_array(np.array([width]), "width")]
    for i in range(int(count) // 10):
        weights.append(numpy_helper.from_array(RNG.standard_normal(width, np.float32), f"b{i}"))
        nodes += [
            node("Shape", [f"x{i}"], [f"s{i}"]),
            node("Gather", [f"s{i}", "zero"], [f"g{i}"]),
            node("Concat", [f"g{i}", "width"], [f"c{i}"], axis=0),
            node("Reshape", [f"x{i}", f"c{i}"], [f"r{i}"]),
            node("Cast", [f"r{i}"], [f"f{i}"], to=TensorProto.FLOAT),
            node("Add", [f"f{i}", f"b{i}"], [f"a{i}"]),
            node("Tanh", [f"a{i}"], [f"t{i}"]),
            node("Tanh", [f"a{i}"], [f"u{i}"]),
            node("Neg", [f"u{i}"], [f"dead{i}"]),
            node("Mul", [f"t{i}", f"u{i}"], [f"x{i + 1}"]),
        ]
    return nodes, weights, width


def main(root: str, kind: str, size: str) -> None:
    folder = Path(root) / f"{kind}_{size}"
    folder.mkdir(parents=True, exist_ok=True)
    nodes, weights, width = {"big": big, "deep": deep}[kind](folder, float(size))
    first, last = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])]
                   for name in ("x0", nodes[-1].output[0]))  # fmt: skip
    graph = helper.make_graph(nodes, kind, first, last, weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "model.onnx")
    for index, batch in enumerate((1, 3)):
        np.savez(folder / f"feed_{index}.npz", x0=RNG.standard_normal((batch, width), np.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
