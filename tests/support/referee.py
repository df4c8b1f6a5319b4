"""Judge an optimised model with onnx and onnxruntime alone, sharing no code with onnxkit."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

ort.set_default_logger_severity(4)

# A child inherits its parent's peak memory, so a small fresh process does the measuring.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(["timeout", "-s", "TERM", *sys.argv[1:]], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss / 1024)
"""


@dataclass
class Run:
    code: int
    seconds: float
    peak_mb: float
    log: str


def run(command: list, timeout: int = 600) -> Run:
    """Run a whole process with this interpreter's scripts first on PATH."""
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run([sys.executable, "-S", "-c", MEASURE, str(timeout), *map(str, command)],
                              capture_output=True, text=True, errors="replace", env=env, cwd=scratch)  # fmt: skip
    code, seconds, peak = done.stdout.split()
    return Run(int(code), float(seconds), float(peak), done.stderr)


def op_counts(path: Path) -> Counter:
    """Count nodes in graphs, subgraphs and functions. Constant nodes are data, and don't count."""
    model, counts = onnx.load(path, load_external_data=False), Counter()
    pending = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            counts[f"{node.domain}::{node.op_type}" if node.domain else node.op_type] += 1
            pending += [a.g for a in node.attribute if a.HasField("g")]
    del counts["Constant"]
    return counts


def session(path: Path, optimise: bool = False) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def outputs(path: Path, feeds: list[dict]) -> list[dict]:
    loaded = session(path)
    names = [output.name for output in loaded.get_outputs()]
    return [dict(zip(names, loaded.run(None, feed), strict=False)) for feed in feeds]


def error(want, got) -> float:
    """The largest difference as a share of the reference's largest magnitude; inf if they differ in kind."""
    if isinstance(want, dict):
        return error(list(want.values()), list(got.values())) if list(want) == list(got) else np.inf
    if isinstance(want, list):
        return max(map(error, want, got), default=0.0) if len(want) == len(got) else np.inf
    if want is None or got is None:
        return 0.0 if want is got else np.inf
    want, got = np.asarray(want), np.asarray(got)
    if want.shape != got.shape or want.dtype != got.dtype:
        return np.inf
    if want.dtype.kind != "f":
        return 0.0 if np.array_equal(want, got) else np.inf
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    want, got = want[finite].astype(np.float64), got[finite].astype(np.float64)
    return float(np.abs(want - got).max(initial=0) / max(np.abs(want).max(initial=0), 1e-6))


def latencies(paths: dict[str, Path], feed: dict, rounds: int = 15) -> dict[str, float]:
    """Best seconds per inference with onnxruntime's own optimiser on, the models taking turns."""
    sessions = {name: session(path, optimise=True) for name, path in paths.items()}
    best = dict.fromkeys(paths, np.inf)
    for _ in range(rounds):
        for name, loaded in sessions.items():
            start = time.perf_counter()
            loaded.run(None, feed)
            best[name] = min(best[name], time.perf_counter() - start)
    return best
