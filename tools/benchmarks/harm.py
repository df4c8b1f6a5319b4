"""Shows whether default `slim` leaves a model worse off on a real engine.

python tools/benchmarks harm CORPUS/* TASKS/*/ [--engines webgpu,qnn] [--emulate] [--cache DIR]

QNN gets each model with its inputs fixed at the sizes of the first feed.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from _engines import ENGINES, Answer, ask
from _task import Feed, first_feed

import onnxkit

EMULATED = ("webgpu", "qnn")
_NEGLIGIBLE_ERROR = 1e-3


def harm(before: Answer, after: Answer) -> str | None:
    if before.refusal:
        return None
    if after.refusal:
        return "refused"
    if (after.error or 0) > max(2 * (before.error or 0), _NEGLIGIBLE_ERROR):
        return "wrong"
    if after.partitions > before.partitions > 0:
        return "more partitions"
    return "more on the CPU" if sum(after.on_cpu.values()) > sum(before.on_cpu.values()) else None


def spelled(answer: Answer) -> str:
    if answer.refusal:
        return f"refused: {answer.refusal[-160:]}"
    error = "" if answer.error is None else f", error {answer.error:.0e}"
    return f"{answer.partitions} partitions, on the CPU {answer.on_cpu}{error}"


def with_fixed_sizes(source: Path, feed: Feed, destination: Path) -> Path:
    """A copy whose inputs have the sizes of the feed, and that declares no other sizes."""
    model = onnx.load(source)
    for port in (port for port in model.graph.input if port.name in feed):
        for dim, size in zip(port.type.tensor_type.shape.dim, feed[port.name].shape, strict=True):
            dim.dim_value = size
    del model.graph.value_info[:]
    for port in model.graph.output:
        for dim in port.type.tensor_type.shape.dim:
            if not dim.dim_value:
                dim.Clear()
    onnx.save(model, destination)
    return destination


def remembered(
    engine: str, model: Path, feed: Feed, expected: list[np.ndarray] | None, cache: Path, seconds: float
) -> Answer:
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    note = cache / f"{engine}-{'loaded' if expected is None else 'run'}-{digest}.json"
    if not note.exists():
        note.write_text(json.dumps(asdict(ask(engine, model, feed, expected, seconds))))
    return Answer(**json.loads(note.read_text()))


def judge(folder: Path, arguments: argparse.Namespace, scratch: Path) -> None:
    source, feed = folder / "model.onnx", first_feed(folder)
    expected = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feed)
    results: dict[Path, Path] = {}
    for engine in arguments.engines:
        original = with_fixed_sizes(source, feed, scratch / "fixed.onnx") if engine == "qnn" else source
        if original not in results:
            results[original] = scratch / f"slim{len(results)}.onnx"
            onnxkit.slim(original, results[original], verify=False)
        wanted = expected if arguments.emulate or engine not in EMULATED else None
        before, after = (
            remembered(engine, model, feed, wanted, arguments.cache or scratch, arguments.seconds)
            for model in (original, results[original])
        )
        verdict = harm(before, after) or "no harm"
        print(f"| `{folder.name}` | {engine} | {verdict} | {spelled(before)} | {spelled(after)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", help="each with model.onnx, and feed_0.npz or test/*.npz")
    parser.add_argument("--engines", type=lambda text: text.split(","), default=list(ENGINES))
    parser.add_argument("--emulate", action="store_true", help="also run on WebGPU and QNN, which is slow")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep each engine's answer to each file")
    parser.add_argument("--seconds", type=float, default=600, help="for one model on one engine")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as scratch:
            judge(folder, arguments, Path(scratch))


if __name__ == "__main__":
    main()
