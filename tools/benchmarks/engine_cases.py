"""Counts the operator cases of ONNX that each engine runs whole and right, before and after each tool.

    python tools/benchmarks engine_cases ENGINE... [--tools target,engine,onnxslim,onnxsim] [--cache DIR]

It takes two cases of each op whose first input is float32, and makes the other inputs constants, as real models have
them. A case counts if onnxruntime's CPU provider gives the published answer. It is right on an engine if it loads, has
no node on the CPU, and is within 1% of that answer. TensorRT only builds, so the CPU provider judges those numbers.
A tool that fails leaves the case as it was.
"""

from __future__ import annotations

import argparse
import hashlib
import pickle
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from _engines import ENGINES, ask, distance
from _task import Feed
from onnx.backend.test.case.node import collect_testcases

import onnxkit

_LEFT_OUT = ("expanded", "random", "bernoulli", "training", "multinomial", "empty")
_SECONDS = 120
_PEERS = {"onnxslim": [], "onnxsim": ["--no-certify"]}
TOOLS = ("target", "engine", *_PEERS)


@dataclass(frozen=True)
class Case:
    name: str
    model: bytes
    feed: Feed
    expected: list[np.ndarray]

    def error_on_the_cpu(self, model: bytes) -> float:
        try:
            outputs = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, self.feed)
        except Exception:  # noqa: BLE001 (the runtime's errors have no common base)
            return float("inf")
        return max(map(distance, self.expected, outputs))


def as_in_a_model(published) -> Case | None:
    inputs, expected = published.data_sets[0]
    are_arrays = all(isinstance(array, (np.ndarray, np.generic)) for array in (*inputs, *expected))
    if any(word in published.name for word in _LEFT_OUT) or not are_arrays or not inputs:
        return None
    are_numbers = all(array.size and array.dtype.kind in "fiub" and np.isfinite(array).all() for array in expected)
    if inputs[0].dtype != np.float32 or not are_numbers:
        return None
    model = onnx.ModelProto.FromString(published.model.SerializeToString())
    live, *others = published.model.graph.input
    model.ir_version = max(model.ir_version, 4)
    del model.graph.input[1:]
    for port, array in zip(others, inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), port.name))
    case = Case(published.name, model.SerializeToString(), {live.name: np.asarray(inputs[0])}, list(expected))
    return case if case.error_on_the_cpu(case.model) < 1e-3 else None


def chosen_cases(each: int, seed: int) -> list[Case]:
    by_op, chooser = defaultdict(list), random.Random(seed)
    for published in collect_testcases(None):
        if len(published.model.graph.node) == 1 and (case := as_in_a_model(published)):
            by_op[published.model.graph.node[0].op_type].append(case)
    return [case for cases in by_op.values() for case in chooser.sample(cases, min(each, len(cases)))]


def remembered(cache: Path, key: bytes, compute):
    note = cache / hashlib.sha256(key).hexdigest()
    if not note.exists():
        note.write_bytes(pickle.dumps(compute()))
    return pickle.loads(note.read_bytes())


def cached_cases(cache: Path, each: int = 2, seed: int = 0) -> list[Case]:
    key = f"{onnx.__version__} {each} {seed}".encode()
    return [Case(**fields) for fields in remembered(cache, key, lambda: list(map(vars, chosen_cases(each, seed))))]


def verdict(engine: str, case: Case, model: bytes, path: Path) -> str:
    path.write_bytes(model)
    answer = ask(engine, path, case.feed, case.expected, _SECONDS)
    if answer.refusal:
        return "refused"
    if answer.on_cpu:
        return "on the CPU"
    error = case.error_on_the_cpu(model) if answer.error is None else answer.error
    return "right" if error < 1e-2 else "wrong"


def by_peer(tool: str, case: Case, scratch: Path) -> bytes:
    source, result = scratch / "in.onnx", scratch / "out.onnx"
    source.write_bytes(case.model)
    result.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-m", tool, source, result, *_PEERS[tool]], capture_output=True, check=False)
    return result.read_bytes() if result.exists() else case.model


def by_onnxkit(option: str, engine: str, case: Case) -> bytes:
    try:
        return onnxkit.slim(onnx.ModelProto.FromString(case.model), **{option: engine}).to_proto().SerializeToString()
    except onnxkit.OnnxkitError as error:
        print(f"{case.name}: --{option} {engine} fails: {error}", flush=True)
        return case.model


def count(engine: str, tools: list[str], cases: list[Case], cache: Path, scratch: Path) -> None:
    def judged(case: Case, model: bytes) -> str:
        key = f"{engine} {case.name}".encode() + model
        return remembered(cache, key, lambda: verdict(engine, case, model, scratch / "model.onnx"))

    def result_of(tool: str, case: Case) -> bytes:
        if tool not in _PEERS:
            return by_onnxkit(tool, engine, case)
        return remembered(cache, f"{tool} {case.name}".encode(), lambda: by_peer(tool, case, scratch))

    right_before, counts = 0, {tool: Counter() for tool in tools}
    for case in cases:
        before = judged(case, case.model)
        right_before += before == "right"
        for tool in tools:
            after = judged(case, result_of(tool, case))
            counts[tool]["mended"] += before != "right" and after == "right"
            counts[tool]["broken"] += before == "right" and after != "right"
            if after != "right" and tool not in _PEERS:
                print(f"{engine}, {case.name}: {before}, and {after} after --{tool}", flush=True)
    spelled = "; ".join(f"{tool} mends {own['mended']} and breaks {own['broken']}" for tool, own in counts.items())
    print(f"{engine}: {right_before} of {len(cases)} are right; {spelled}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", choices=ENGINES, nargs="+")
    parser.add_argument("--tools", type=lambda text: text.split(","), default=TOOLS)
    parser.add_argument("--each", type=int, default=2, help="cases of each op")
    parser.add_argument("--seed", type=int, default=0, help="chooses the cases")
    parser.add_argument("--only", help="only the cases whose names hold one of these words, with commas between")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep the cases, verdicts and peers' results")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        cases = cached_cases(cache, arguments.each, arguments.seed)
        if arguments.only:
            cases = [case for case in cases if any(word in case.name for word in arguments.only.split(","))]
        for engine in arguments.engines:
            count(engine, arguments.tools, cases, cache, Path(scratch))


if __name__ == "__main__":
    main()
