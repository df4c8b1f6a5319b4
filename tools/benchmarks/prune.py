"""Speed and error of `onnxkit prune`, as rows for docs/benchmarks.md.

python tools/benchmarks prune TASKS/sst2 --metric top1 --max-error 0.03 --quantized 0.04 --flops 0.6 0.3
python tools/benchmarks prune TASKS/resnet --flops 0.9 0.7
"""

from __future__ import annotations

import argparse
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from _task import Task, written

import onnxkit


def runs(task: Task, arguments: argparse.Namespace) -> Iterator[tuple[str, Callable[[Path], onnxkit.Result]]]:
    options = {"calibration": task.folder / "calibration", "metric": arguments.metric}
    for budget in arguments.max_error:
        yield f"--max-error {budget}", partial(onnxkit.prune, task.model, max_error=budget, **options)
    for budget in arguments.quantized:
        both = partial(onnxkit.quantize, task.model, prune=True, max_error=budget, **options)
        yield f"quantize --prune --max-error {budget}", both
    for share in arguments.flops:
        yield f"--flops {share}", partial(onnxkit.prune, task.model, flops=share, **options)


def with_report(write: Callable[[Path], onnxkit.Result], report: Path, output: Path) -> None:
    report.write_text(json.dumps(write(output).report.to_dict()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--metric")
    parser.add_argument("--max-error", type=float, nargs="+", default=[])
    parser.add_argument("--quantized", type=float, nargs="+", default=[], help="budgets for quantize --prune")
    parser.add_argument("--flops", type=float, nargs="+", default=[])
    parser.add_argument("--keep", type=Path, help="a folder for the models; those that it has are only measured again")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    task = Task(arguments.task)
    with tempfile.TemporaryDirectory() as scratch:
        for label, write in runs(task, arguments):
            path = Path(arguments.keep or scratch, f"{task.folder.name}{label.replace(' ', '')}.onnx")
            took = written(partial(with_report, write, report := path.with_suffix(".json")), path)
            it, flops = task.judge(path), json.loads(report.read_text())["pruning"]["flops"]
            cells = f"{flops:.2f}", f"{it.size:.2f}", f"{it.speed:.2f}", f"{it.same_labels:.1%}"
            cells += f"{np.mean(it.errors):.3f}", took
            print(f"| `{task.folder.name}` | `{label}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
