"""Puts each operator case that an engine computes wrongly inside a real model, and lets `debug` find it.

    python tools/benchmarks real_faults TASKS/ocr_det ENGINE... [--cache DIR]

The host gets every fifth pixel of a picture. The case reads a tensor in its middle, and is added to its output.
A case counts if the engine is right on the host alone. It is found if the small model has at most five nodes, holds the
case's op, and is still wrong on that engine. The cache is that of `engine_cases`.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from _engines import ENGINES, ask
from _task import Feed, first_feed
from engine_cases import Case, cached_cases, remembered, verdict
from onnx import helper

import onnxkit

_STRIDE, _SECONDS, _MOST_NODES = 5, 120, 5


def host_for(case: Case, folder: Path) -> tuple[onnx.ModelProto, Feed] | None:
    ((name, picture),) = first_feed(folder).items()
    feed = {name: np.ascontiguousarray(picture[:1, :, ::_STRIDE, ::_STRIDE])}
    opset = onnx.ModelProto.FromString(case.model).opset_import[0].version
    try:
        result = onnxkit.slim(folder / "model.onnx", opset=opset, input_shapes={name: feed[name].shape}, verify=False)
    except onnxkit.OptionError:
        return None
    return result.to_proto(), feed


def insert(case: Case, host: onnx.ModelProto) -> None:
    guest, graph = onnx.compose.add_prefix(onnx.ModelProto.FromString(case.model), "case/"), host.graph
    middle, port = graph.node[len(graph.node) // 2].output[0], guest.graph.input[0]
    data, result = port.name, guest.graph.output[0]
    port.name = "case"
    graph.input.append(port)
    graph.initializer.extend([*guest.graph.initializer, onnx.numpy_helper.from_array(np.float32(0), "case/zero")])
    graph.node.extend(
        [
            helper.make_node("ReduceMax", [middle], ["case/peak"], keepdims=0),
            helper.make_node("Min", ["case/peak", "case/zero"], ["case/nothing"]),
            helper.make_node("Add", ["case", "case/nothing"], [data]),
            *guest.graph.node,
            helper.make_node("Cast", [result.name], ["case/float"], to=onnx.TensorProto.FLOAT),
            helper.make_node("ReduceMax", [graph.output[0].name], ["case/score"], keepdims=0),
            helper.make_node("Add", ["case/float", "case/score"], ["case/sum"]),
        ]
    )
    graph.output.extend(guest.graph.output[1:])
    graph.output.append(result)
    graph.output[-1].name, graph.output[-1].type.tensor_type.elem_type = "case/sum", onnx.TensorProto.FLOAT
    host.ir_version = max(host.ir_version, guest.ir_version)


def is_right(engine: str, path: Path, feed: Feed) -> bool:
    answer = ask(engine, path, feed, onnxruntime.InferenceSession(path).run(None, feed), _SECONDS)
    return answer.refusal is None and answer.error < 1e-2


def outcome(engine: str, case: Case, folder: Path, scratch: Path) -> str:
    path, small = scratch / "model.onnx", scratch / "small.onnx"
    if (hosted := host_for(case, folder)) is None:
        return "left out: the host does not convert to its opset"
    host, feed = hosted
    onnx.save(host, path)
    if onnxkit.debug(path, engine=engine, feeds=[feed], remedy=False).found:
        return "left out: the engine fails on the host at its opset"
    insert(case, host)
    onnx.save(host, path)
    small.unlink(missing_ok=True)
    feed["case"] = next(iter(case.feed.values()))
    found = onnxkit.debug(path, small, engine=engine, feeds=[feed], remedy=False)
    if not small.exists():
        return f"missed: {found.summary}"
    ops = [node.op_type for node in onnx.load(small).graph.node]
    has_op = onnx.ModelProto.FromString(case.model).graph.node[0].op_type in ops
    is_found = has_op and len(ops) <= _MOST_NODES and not is_right(engine, small, dict(np.load(scratch / "small.npz")))
    return f"{'found' if is_found else 'missed'}: {' '.join(ops)}, in {found.engine_runs} runs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("host", type=Path, help="a task whose one input is a picture")
    parser.add_argument("engines", choices=ENGINES, nargs="+")
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        for engine in arguments.engines:
            for case in cached_cases(cache):
                judge = partial(verdict, engine, case, case.model, Path(scratch, "model.onnx"))
                if remembered(cache, f"{engine} {case.name}".encode() + case.model, judge) == "wrong":
                    print(f"{engine}, {case.name}: {outcome(engine, case, arguments.host, Path(scratch))}", flush=True)


if __name__ == "__main__":
    main()
