"""Plants faults in a stand-in engine, and counts how many `debug` brings down to the planted nodes.

    python tools/benchmarks debugging CORPUS/* TASKS/*/ [--faults 200] [--seed 0] [--every 11 --polygraphy]

A fault is a refusal, a crash or wrong numbers, of one node or of a node with its reader. In every fourth the model
first goes inside an If. It counts as found if the small model holds the planted nodes and at most two more.
"""

from __future__ import annotations

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from _planted import KINDS, Planted, graphs_of, nodes_of, session_of
from _task import Feed, first_feed

import onnxkit
from onnxkit.engines.engine import CrashError

_FORMS = list(product(KINDS, (1, 2)))
_FLOAT_OPS = {"Add", "Conv", "Div", "Erf", "Gemm", "LayerNormalization", "MatMul", "Mul", "Relu", "Sigmoid", "Softmax"}
_PEERS_SECONDS = 300


@dataclass(frozen=True)
class Finding:
    is_found: bool
    nodes: int
    runs: int
    seconds: float


class StandIn(onnxkit.Engine):
    def __init__(self, planted: Planted) -> None:
        self.planted = planted

    def load(self, model: Path, feed: Feed) -> onnxkit.Loaded:
        proto = onnx.load(model, load_external_data=False)
        if self.planted.kind != "wrong":
            if self.planted.is_in(proto):
                raise CrashError("it crashed") if self.planted.kind == "crash" else onnxkit.RefusedError("error 1")
            return onnxkit.Loaded()
        if self.planted.is_in(proto):
            self.planted.spoil(proto)
        session = session_of(proto, model)
        names = [port.name for port in session.get_outputs()]
        return onnxkit.Loaded(lambda feed: dict(zip(names, session.run(None, dict(feed)), strict=True)))


def prepared(source: Path, path: Path, is_nested: bool) -> onnx.ModelProto:
    """Saves the model with a name for each node and seeds for its random ops, and returns it without weights."""
    model = onnx.load(source)
    for number, node in enumerate(nodes_of(model.graph)):
        node.name = f"n{number}"
        if node.op_type.startswith("Random"):
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    if is_nested:
        put_inside_an_if(model.graph)
    for stale in path.parent.iterdir():
        stale.unlink()
    onnx.save(model, path, save_as_external_data=True, location="weights")
    return onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))


def put_inside_an_if(graph: onnx.GraphProto) -> None:
    """The other branch returns zeros, and the condition depends on an input and always holds."""
    helper, outer = onnx.helper, [f"outer/{port.name}" for port in graph.output]
    taken = helper.make_graph(graph.node, "taken", [], graph.output)
    zeros = [
        helper.make_node("Constant", [], [f"zero/{name}"], value=helper.make_tensor("", element_type(port), [], [0]))
        for name, port in zip(outer, graph.output, strict=True)
    ]
    ports = [
        helper.make_tensor_value_info(f"zero/outer/{port.name}", element_type(port), None) for port in graph.output
    ]
    nodes = [
        helper.make_node("Size", [graph.input[0].name], ["outer/size"], "size"),
        helper.make_node("Cast", ["outer/size"], ["outer/holds"], "holds", to=onnx.TensorProto.BOOL),
        helper.make_node(
            "If",
            ["outer/holds"],
            outer,
            "if",
            then_branch=taken,
            else_branch=helper.make_graph(zeros, "not", [], ports),
        ),
    ]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    for port, name in zip(graph.output, outer, strict=True):
        port.name = name


def element_type(port: onnx.ValueInfoProto) -> int:
    return port.type.tensor_type.elem_type


def drawn(model: onnx.ModelProto, path: Path, feed: Feed, kind: str, count: int, rng: random.Random) -> Planted:
    """Wrong numbers are planted only in float nodes whose error shows in an output."""
    nodes = [node for node in nodes_of(model.graph) if node.op_type not in ("Constant", "If")]
    producers = {name: node for node in nodes for name in node.output}
    described = (port for graph in graphs_of(model.graph) for port in graph.value_info)
    floats = {port.name for port in described if element_type(port) == onnx.TensorProto.FLOAT}
    while True:
        node = rng.choice(nodes)
        sources = [producers[name] for name in node.input if name in producers]
        if (count == 2 and not sources) or (
            kind == "wrong" and (node.op_type not in _FLOAT_OPS or node.output[0] not in floats)
        ):
            continue
        planted = Planted(kind, (rng.choice(sources).name, node.name) if count == 2 else (node.name,))
        if kind != "wrong" or planted.changes_outputs(path, feed):
            return planted


def is_narrow(planted: Planted, names: set[str]) -> bool:
    return set(planted.names) <= names and len(names) <= len(planted.names) + 2


def by_onnxkit(planted: Planted, path: Path, feed: Feed) -> Finding:
    found = onnxkit.debug(path, engine=StandIn(planted), feeds=[feed], remedy=False)
    names = {node.name for node in found.nodes} | set(found.magnifiers)
    return Finding(is_narrow(planted, names), len(names), found.engine_runs, found.seconds)


def by_polygraphy(planted: Planted, path: Path, feed: Feed) -> Finding:
    """As its manual says: fixed shapes, and a file of all inner tensors from which each cut is fed."""
    started, folder = time.perf_counter(), path.parent
    check = [sys.executable, Path(__file__).with_name("_planted.py"), planted.kind, ",".join(planted.names)]
    check += ["polygraphy_debug.onnx", "tensors.npz"]
    if planted.kind == "wrong":
        np.savez(folder / "tensors.npz", **all_tensors(path, feed))
    np.savez(folder / "feed.npz", **feed)
    (folder / "data.py").write_text("import numpy\ndef load_data():\n    yield dict(numpy.load('feed.npz'))\n")
    shapes = [f"{name}:[{','.join(map(str, array.shape))}]" for name, array in feed.items()]
    command = ["polygraphy", "debug", "reduce", path, "-o", "reduced.onnx", "--data-loader-script", "data.py"]
    command += ["--model-input-shapes", *shapes, "--check", *check]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_PEERS_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Finding(False, 0, 0, _PEERS_SECONDS)
    names = set()
    if (folder / "reduced.onnx").exists():
        reduced = onnx.load(folder / "reduced.onnx", load_external_data=False)
        names = {node.name for node in nodes_of(reduced.graph) if node.op_type != "Constant"}
    runs = done.stdout.count("Running check command")
    return Finding(is_narrow(planted, names), len(names), runs, time.perf_counter() - started)


def all_tensors(path: Path, feed: Feed) -> Feed:
    model = onnx.load(path, load_external_data=False)
    del model.graph.output[:]
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output if name
    )
    names = [port.name for port in model.graph.output]
    return feed | dict(zip(names, session_of(model, path).run(None, feed), strict=True))


def summary(findings: list[Finding]) -> str:
    runs, seconds = ([getattr(finding, name) for finding in findings] for name in ("runs", "seconds"))
    found = sum(finding.is_found for finding in findings)
    return f"{found} of {len(findings)}, median {statistics.median(runs):g} runs and {statistics.median(seconds):.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", help="each with model.onnx, and feed_0.npz or test/*.npz")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the fault to start at")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth fault")
    parser.add_argument("--polygraphy", action="store_true", help="give the faults to it too")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    ours, theirs = [], []
    for number in range(arguments.first, arguments.faults, arguments.every):
        rng = random.Random(f"{arguments.seed} {number}")
        folder, (kind, count) = arguments.folders[number % len(arguments.folders)], rng.choice(_FORMS)
        is_nested, feed = rng.random() < 0.25, first_feed(folder)
        with tempfile.TemporaryDirectory() as scratch:
            model = prepared(folder / "model.onnx", path := Path(scratch, "model.onnx"), is_nested)
            planted = drawn(model, path, feed, kind, count, rng)
            ours.append(by_onnxkit(planted, path, feed))
            line = f"{number} {folder.name}{' in an If' if is_nested else ''}, {planted}: {ours[-1]}"
            if arguments.polygraphy:
                theirs.append(by_polygraphy(planted, path, feed))
                line += f"; polygraphy: {theirs[-1]}"
        print(line, flush=True)
    print(f"onnxkit: {summary(ours)}")
    if theirs:
        print(f"polygraphy: {summary(theirs)}")


if __name__ == "__main__":
    main()
