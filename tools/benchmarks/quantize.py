"""Size, speed and error of `onnxkit quantize` beside onnxruntime's quantiser, as rows for docs/benchmarks.md.

python tools/benchmarks quantize TASKS embedder vit resnet ocr_det ocr_rec yolox vad
python tools/benchmarks quantize TASKS ocr_det ocr_rec yolox --npu
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from _task import Task, written
from engines import in_openvino
from onnxruntime import quantization as peer

import onnxkit


def contestants(task: Task, for_npu: bool) -> Iterator[tuple[str, Callable[[Path], object]]]:
    ours = partial(onnxkit.quantize, task.model, calibration=task.folder / "calibration")
    if for_npu:
        yield "onnxkit", partial(ours, target="npu", max_error=0.04)
        yield "onnxruntime, static", partial(peer_static, task)
        return
    yield "onnxkit", ours
    if any(data.ndim == 4 for data in task.feeds("test")[0].values()):
        yield "onnxruntime, static", partial(peer_static, task, op_types_to_quantize=["Conv", "MatMul", "Gemm"])
    yield "onnxruntime, dynamic", partial(peer_dynamic, task)


def prepared(task: Task) -> onnx.ModelProto:
    """The peer gets the slimmed model too, so that only the quantisers differ. Scales per channel need opset 13."""
    opset = max(onnxkit.load(task.model).opset_imports[""], 13)
    model = onnxkit.slim(task.model, opset=opset, verify=False).to_proto()
    del model.graph.value_info[:]
    return model


def peer_dynamic(task: Task, output: Path) -> None:
    peer.quantize_dynamic(prepared(task), output, per_channel=True, reduce_range=True)


def peer_static(task: Task, output: Path, **options: object) -> None:
    class Reader(peer.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = iter(task.feeds("calibration"))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    options |= {"per_channel": True, "reduce_range": True, "activation_type": peer.QuantType.QUInt8}
    peer.quantize_static(prepared(task), output, Reader(), **options)


def error_in_openvino(task: Task, path: Path) -> float:
    """On the first test feed."""
    import onnxruntime

    feed = task.feeds("test")[0]
    got = in_openvino(path, feed)[0]
    want = onnxruntime.InferenceSession(task.model).run(None, feed)[0]
    return np.linalg.norm(task.judged(got - want)) / np.linalg.norm(task.judged(want))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--npu", action="store_true", help="quantise every op, and run the result in OpenVINO too")
    parser.add_argument("--only", default="", help="the rows whose label holds this")
    parser.add_argument("--keep", type=Path, help="a folder for the models; those that it has are only measured again")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            task = Task(arguments.tasks / name)
            for index, (label, write) in enumerate(contestants(task, arguments.npu)):
                if arguments.only not in label:
                    continue
                took = written(
                    write, path := Path(arguments.keep or scratch, f"{name}{'-npu' * arguments.npu}-{index}.onnx")
                )
                it = task.judge(path)
                third = f"{error_in_openvino(task, path):.3f}" if arguments.npu else f"{it.speed:.2f}"
                cells = f"{it.size:.2f}", third, f"{np.mean(it.errors):.3f}", f"{max(it.errors):.3f}", took
                print(f"| `{name}` | {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
