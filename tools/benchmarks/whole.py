"""Shows whether published models run whole and right on each engine after `slim --target` or `--engine`.

    python tools/benchmarks whole CORPUS/* TASKS/*/ [--engines webgpu,qnn] [--ask] [--emulate] [--fp16 | --int8]

QNN gets each model at the sizes of its first feed, and the others keep their dynamic sizes. The judge runs none of
onnxkit. WebGPU and QNN only load a model unless `--emulate` is given, since their runs on a CPU take minutes.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import onnxruntime
from _engines import ENGINES
from _task import first_feed
from harm import EMULATED, remembered, spelled

import onnxkit


def judge(folder: Path, engine: str, arguments: argparse.Namespace, scratch: Path) -> str:
    source, result, feed = folder / "model.onnx", scratch / "result.onnx", first_feed(folder)
    options = {"engine": engine, "feeds": [feed]} if arguments.ask else {"target": engine, "verify": False}
    if engine == "qnn" or arguments.fixed:
        options["input_shapes"] = {name: array.shape for name, array in feed.items() if array.ndim}
    if arguments.fp16:
        options |= {"fp16": True, "keep_io_types": True}
    try:
        if arguments.int8:
            report = onnxkit.quantize(
                source, result, scheme="int8/channel/static-minmax", calibration=[feed], **options
            ).report
        else:
            report = onnxkit.slim(source, result, **options).report
    except onnxkit.OnnxkitError as error:
        return f"onnxkit fails: {error}"
    expected = None
    if arguments.emulate or engine not in EMULATED:
        expected = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feed)
    answer = remembered(engine, result, feed, expected, arguments.cache or scratch, arguments.seconds)
    left = len(report.to_dict()["target"]["left"])
    return f"{report.after.nodes} nodes, {left} left, {report.seconds:.0f} s | {spelled(answer)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", help="each with model.onnx, and feed_0.npz or test/*.npz")
    parser.add_argument("--engines", type=lambda text: text.split(","), default=list(ENGINES))
    parser.add_argument("--ask", action="store_true", help="use --engine, and not only the table")
    parser.add_argument("--emulate", action="store_true", help="also run on WebGPU and QNN")
    parser.add_argument("--fp16", action="store_true", help="also convert to float16")
    parser.add_argument("--int8", action="store_true", help="quantise, with ranges from the one feed")
    parser.add_argument("--fixed", action="store_true", help="fix the sizes for every engine")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep each engine's answer to each file")
    parser.add_argument("--seconds", type=float, default=900, help="for one model on one engine")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    for engine in arguments.engines:
        for folder in arguments.folders:
            with tempfile.TemporaryDirectory() as scratch:
                print(f"| `{folder.name}` | {engine} | {judge(folder, engine, arguments, Path(scratch))} |", flush=True)


if __name__ == "__main__":
    main()
