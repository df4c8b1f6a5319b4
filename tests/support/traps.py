"""Runs `onnxkit slim` over small models that tempt it into a wrong rewrite.

    python tests/support/traps.py DIR [NAME_PREFIX ...] [--skip PREFIX] [--extra="--opset 23"]

NAME.json, beside each model, holds its feeds, flags, limits, and why it is a trap.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import referee
from onnx.reference import ReferenceEvaluator

from onnxkit import cli


def make_feeds(spec: dict) -> list[dict]:
    rng = np.random.default_rng(0)

    def tensor(entry: dict) -> np.ndarray:
        if "values" in entry:
            return np.array(entry["values"], entry["dtype"]).reshape(entry["shape"])
        return rng.uniform(*entry["range"], entry["shape"]).astype(entry["dtype"])

    return [{name: tensor(entry) for name, entry in feed.items()} for feed in spec["feeds"]]


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def check_structure(spec: dict, source: Path, result: Path) -> None:
    onnx.checker.check_model(result, full_check=True)
    before, after = onnx.load(source), onnx.load(result)
    for side in ("input", "output"):
        names = [[value.name for value in getattr(model.graph, side)] for model in (before, after)]
        require(names[0] == names[1], f"{side}s became {names[1]}")
    for field in ("doc_string", "domain", "model_version"):
        require(getattr(before, field) == getattr(after, field), f"{field} changed")
    require(all(entry in after.metadata_props for entry in before.metadata_props), "metadata lost")
    counts = referee.op_counts(result)
    lost = set(spec.get("keep_ops", [])) - {op.split("::")[-1] for op in counts}
    require(not lost, f"lost {lost}")
    require(counts.total() <= spec.get("max_nodes", np.inf), f"{counts.total()} nodes left")
    size = sum(file.stat().st_size for file in result.parent.iterdir())
    require(size <= spec.get("max_bytes", np.inf), f"grew to {size} bytes")


def check_values(spec: dict, source: Path, result: Path) -> None:
    feeds, half = make_feeds(spec), "--fp16" in spec["flags"]
    want, model = referee.outputs(source, feeds), onnx.load(result)
    halved = {v.name for v in model.graph.input if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    require(bool(halved) or not half, "no input became float16")
    feeds = [{name: v.astype(np.float16) if name in halved else v for name, v in feed.items()} for feed in feeds]
    runs = {"onnxruntime": referee.outputs(result, feeds)}
    if half and spec.get("true_fp16"):  # onnxruntime's CPU kernels widen to float32, which hides overflow
        runs["true float16"] = [
            dict(zip(want[0], ReferenceEvaluator(model).run(None, feed), strict=False)) for feed in feeds
        ]
    tolerance = 1e-2 if half else 1e-4
    for engine, got in runs.items():
        for index, (expected, actual) in enumerate(zip(want, got, strict=False)):
            for name, a in expected.items():
                b = np.asarray(actual[name])
                b = b.astype(a.dtype) if half and b.dtype == np.float16 else b
                same = a.shape == b.shape and a.dtype == b.dtype and (
                    np.allclose(b, a, tolerance, tolerance, True) if a.dtype.kind == "f" else np.array_equal(a, b)
                )  # fmt: skip
                require(same, f"{name} differs on feed {index} in {engine}")


def run_trap(spec_path: Path, scratch: Path, extra: Sequence[str] = ()) -> None:
    spec, source = json.loads(spec_path.read_text()), spec_path.resolve().with_suffix(".onnx")
    if not source.exists():
        source = scratch / "source.onnx"
        onnx.save(onnx.parser.parse_model(spec_path.with_suffix(".onnxtxt").read_text()), source)
    result, flags = scratch / "out" / "model.onnx", ["--no-config", "--brief", *spec["flags"], *extra]
    result.parent.mkdir()
    require(cli.main(["slim", str(source), "-o", str(result), "--verify-edits", *flags]) == 0, "it was refused")
    check_structure(spec, source, result)
    if spec["compare"]:
        check_values(spec, source, result)
    require(cli.main(["slim", str(result), "--check", *flags]) == 0, "a second run would change it")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--skip", action="append", default=[])
    parser.add_argument("--extra", default="", help="more flags")
    args = parser.parse_args()
    specs = [path for path in sorted(args.dir.glob("*.json"))
             if path.name.startswith(tuple(args.prefixes)) and not path.name.startswith(tuple(args.skip))]  # fmt: skip
    failed = 0
    for path in specs:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                run_trap(path, Path(scratch), args.extra.split())
        except Exception as problem:  # noqa: BLE001 (whatever goes wrong is the verdict)
            failed += 1
            print(f"{path.stem}: {' '.join(str(problem).split())[:200]}", flush=True)
    print(f"{len(specs) - failed} of {len(specs)} traps passed")
    return int(failed > 0 or not specs)


if __name__ == "__main__":
    sys.exit(main())
