"""Runs originals and their results in the engine that a target is for, and compares the two there.

python tools/benchmarks engines openvino CORPUS/*
npm install --prefix DIR onnxruntime-web && NODE_PATH=DIR/node_modules python tools/benchmarks engines web CORPUS/*
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import referee
from _task import Feed, first_feed

import onnxkit


def in_openvino(model: Path, feed: Feed) -> list[np.ndarray]:
    sys.modules["openvino.tools.ovc"] = None  # which would report the import to its makers
    import openvino

    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(compiled(feed).to_tuple())


def on_web(model: Path, feed: Feed) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, array in enumerate(feed.values()):
            array.tofile(folder / f"in{index}")
        described = [{"name": key, "type": it.dtype.name, "dims": it.shape} for key, it in feed.items()]
        (folder / "inputs.json").write_text(json.dumps(described))
        script = Path(__file__).with_name("run_on_web.cjs")
        if (done := subprocess.run(["node", script, model, folder], capture_output=True, text=True)).returncode:
            raise RuntimeError(done.stderr)
        outputs = json.loads((folder / "outputs.json").read_text())
        return [np.fromfile(folder / f"out{at}", it["type"]).reshape(it["dims"]) for at, it in enumerate(outputs)]


ENGINES = {"openvino": in_openvino, "web": on_web}


def verdict(target: str, folder: Path, opset: int | None) -> str:
    outputs, feed = [], first_feed(folder)
    with tempfile.TemporaryDirectory() as scratch:
        onnxkit.slim(
            folder / "model.onnx", result := Path(scratch, "model.onnx"), target=target, opset=opset, verify=False
        )
        for label, model in {"the original": folder / "model.onnx", "THE RESULT": result}.items():
            try:
                outputs.append(ENGINES[target](model, feed))
            except RuntimeError as error:
                return f"{label} does not run: {' '.join(str(error).split())[-300:]}"
    return f"{referee.error(*outputs):.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=ENGINES)
    parser.add_argument("folders", type=Path, nargs="+", help="each with model.onnx, and feed_0.npz or test/*.npz")
    parser.add_argument("--opset", type=int)
    arguments = parser.parse_args()
    for folder in arguments.folders:
        print(f"| `{folder.name}` | {verdict(arguments.target, folder, arguments.opset)} |", flush=True)


if __name__ == "__main__":
    main()
