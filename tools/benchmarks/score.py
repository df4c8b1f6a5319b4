"""Score onnxkit beside its peers on a folder built by corpus.py or synthetic.py.

    python tools/benchmarks score DIR [--tools onnxkit,onnxslim] [--models vit,gpt2] [--latency] [--tsv FILE]

Run it with a Python that has the tools installed (ort-transformers needs torch). Times are
whole processes, with no tool's own output comparison; the referee compares afterwards, on both feeds.
"""

from __future__ import annotations

import argparse
import csv
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import referee

ONNXSCRIPT = """
import sys, onnx_ir as ir, onnxscript.optimizer as optimizer
model = ir.load(sys.argv[1])
optimizer.optimize(model)
ir.save(model, sys.argv[2], external_data="model.onnx.data")
"""
ORT_FUSIONS = """
import sys, onnx_ir as ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
ir.save(optimize_for_ort(ir.load(sys.argv[1]))[0], sys.argv[2], external_data="model.onnx.data")
"""
ORT_TRANSFORMERS = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
optimize_model(sys.argv[1], "bert", opt_level=1).save_model_to_file(sys.argv[2])
"""
SLIM = ["onnxkit", "slim", "{in}", "-o", "{out}", "--no-verify"]
TOOLS = {
    "onnxkit": SLIM,
    "onnxkit-verified": SLIM[:-1],
    "onnxkit-23": [*SLIM, "--opset", "23"],
    "onnxkit-ort": [*SLIM, "--target", "onnxruntime"],
    "onnxslim": ["onnxslim", "{in}", "{out}"],
    "onnxsim": ["onnxsim", "{in}", "{out}", "--no-certify"],
    "onnxscript": [sys.executable, "-c", ONNXSCRIPT, "{in}", "{out}"],
    "onnxscript-ort": [sys.executable, "-c", ORT_FUSIONS, "{in}", "{out}"],
    "ort-transformers": [sys.executable, "-c", ORT_TRANSFORMERS, "{in}", "{out}"],
}
UNCHECKED = {"onnxscript-ort", "ort-transformers"}  # they put runtime-only ops in the standard domain
COLUMNS = ["model", "tool", "verdict", "nodes", "attention", "size_mb", "seconds", "peak_mb", "error", "speedup"]
TOLERANCE = 1e-3


def describe(path: Path) -> dict:
    counts = referee.op_counts(path)
    return {
        "nodes": counts.total(),
        "attention": sum(count for op, count in counts.items() if op.endswith("Attention")),
        "size_mb": round(
            sum(file.stat().st_size for file in path.parent.iterdir() if file.suffix != ".npz") / 2**20, 1
        ),
    }


def run(tool: str, source: Path, result: Path, timeout: int) -> referee.Run:
    return referee.run([{"{in}": source, "{out}": result}.get(word, word) for word in TOOLS[tool]], timeout)


def further_times(tools: list[str], source: Path, scratch: Path, runs: int, timeout: int) -> dict[str, list[float]]:
    """The tools take turns, and each writes into an empty folder."""
    times = {tool: [] for tool in tools}
    for tool in tools * runs:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            times[tool].append(run(tool, source, Path(folder, "model.onnx"), timeout).seconds)
    return times


def attempt(tool: str, source: Path, result: Path, feeds: list[dict], want: list[dict], timeout: int) -> dict:
    result.parent.mkdir()
    done = run(tool, source, result, timeout)
    row = {"seconds": round(done.seconds, 2), "peak_mb": round(done.peak_mb)}
    if done.code or not result.exists():
        return row | {"verdict": "timeout" if done.code == 124 else "crash"}
    row |= describe(result)
    try:
        if tool not in UNCHECKED:
            onnx.checker.check_model(result)
        error = referee.error(want, referee.outputs(result, feeds))
    except Exception as problem:  # noqa: BLE001 (whatever goes wrong is the verdict)
        print(f"{tool}: {str(problem)[:200]}", file=sys.stderr)
        return row | {"verdict": "invalid"}
    return row | {"verdict": "ok" if error <= TOLERANCE else "wrong", "error": f"{error:.0e}"}


def score(folder: Path, tools: list[str], latency: bool = False, timeout: int = 600, runs: int = 1) -> dict[str, dict]:
    source = folder.resolve() / "model.onnx"
    feeds = [dict(np.load(path)) for path in sorted(folder.glob("feed_*.npz"))]
    want = referee.outputs(source, feeds)
    rows = {"original": describe(source)}
    with tempfile.TemporaryDirectory() as scratch:
        results = {tool: Path(scratch, tool, "model.onnx") for tool in tools}
        rows |= {tool: attempt(tool, source, results[tool], feeds, want, timeout) for tool in tools}
        for tool, seconds in further_times(tools, source, Path(scratch), runs - 1, timeout).items():
            rows[tool]["seconds"] = round(statistics.median([rows[tool]["seconds"], *seconds]), 2)
        if latency:
            right = {tool: results[tool] for tool in tools if rows[tool]["verdict"] == "ok"}
            best = referee.latencies({"original": source, **right}, feeds[0])
            for tool in right:
                rows[tool]["speedup"] = round(best["original"] / best[tool], 2)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--tools", default="onnxkit,onnxslim,onnxsim,onnxscript", help=",".join(TOOLS))
    parser.add_argument("--models", help="default: all")
    parser.add_argument("--latency", action="store_true", help="also time inference on feed 0")
    parser.add_argument("--runs", type=int, default=1, help="the time is the median of this many")
    parser.add_argument("--timeout", type=int, default=600)
    parser.add_argument("--tsv", type=argparse.FileType("w"), default=sys.stdout)
    args = parser.parse_args()
    names = args.models.split(",") if args.models else sorted(p.parent.name for p in args.dir.glob("*/feed_1.npz"))
    table = csv.DictWriter(args.tsv, COLUMNS, restval="-", delimiter="\t", lineterminator="\n")
    table.writeheader()
    for name in names:
        for tool, row in score(args.dir / name, args.tools.split(","), args.latency, args.timeout, args.runs).items():
            table.writerow({"model": name, "tool": tool, **row})
        args.tsv.flush()


if __name__ == "__main__":
    main()
