"""Probes a real engine with single nodes, and writes its table of limits to onnxkit/targets/tables.

python tools/engine_tables ENGINE... [--ops Pad,Resize] [--cache DIR]

Each op is first tried at each of its versions. The other probes then use the newest version that the engine takes.
CoreML and NNAPI do not run here, so their tables come from `from_source.py`.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from blame import Outcome, limits_by_pairing, limits_of, shared_limits
from from_source import SOURCES, table_from_source
from paired import between_pairs
from probes import Probe, at_opset, base_probes, variations, versions, with_int32_result
from written import HELPER

import onnxkit.targets
from onnxkit.engines.catalog import ENGINES, installed_engine
from onnxkit.engines.engine import Engine, RefusedError, UnrunnableError
from onnxkit.engines.isolated import IsolatedEngine
from onnxkit.engines.plugins import WebGpu
from onnxkit.graph.traits import PAIR_OPS
from onnxkit.targets import TARGETS
from onnxkit.targets.target import FULL_INTEGER

TABLES = Path(onnxkit.targets.__file__).parent / "tables"
_DEADLINE = 60
_WRONG, _WRONG_BETWEEN_PAIRS = 1e-2, 5e-2
_BASES_TRIED = 3
_FALL_BACK_TO_THE_CPU = ("webgpu", "qnn")


def is_right(probe: Probe, actual: list[np.ndarray]) -> bool:
    limit = _WRONG_BETWEEN_PAIRS if probe.is_quantized else _WRONG
    for want, got in zip(probe.expected, actual, strict=True):
        want, got = np.float64(want).ravel(), np.float64(got).ravel()
        finite = np.isfinite(want)
        if want.size != got.size or (np.isnan(want) != np.isnan(got)).any():
            return False
        if not np.linalg.norm(want[finite] - got[finite]) <= limit * max(np.linalg.norm(want[finite]), 1e-6):
            return False
    return True


class Answers:
    """An engine's fault on each probe so far, by the probe's hash. A file keeps them for the next run."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self.known: dict[str, str | None] = dict(map(json.loads, lines))

    def add(self, key: str, fault: str | None) -> None:
        self.known[key] = fault
        if self._path is not None:
            with self._path.open("a") as file:
                print(json.dumps([key, fault]), file=file)


class Prober:
    def __init__(self, engine: Engine, scratch: Path, answers: Answers) -> None:
        self._engine, self._path, self._answers = engine, scratch / "probe.onnx", answers

    def outcomes(self, bases: list[Probe]) -> Iterator[tuple[Probe, str | None]]:
        """Each probe of one op that was tried, with the engine's fault."""
        base, best_opset = bases[0], None
        for candidate in bases[:_BASES_TRIED]:
            tried = [(probe, self.fault(probe)) for probe in versions(candidate)]
            yield from tried
            if taken := [probe for probe, fault in tried if fault is None]:
                base, best_opset = taken[-1], taken[-1].opset
                break

        passed = set()
        for probe in [*bases, *variations(base, bases)]:
            if best_opset is not None and probe.opset > best_opset:
                probe = at_opset(probe, best_opset) or probe
            if probe.kinds not in passed:
                yield probe, (fault := self.fault(probe))
                if fault is None:
                    passed.add(probe.kinds)
        if FULL_INTEGER in TARGETS[self._engine.target].features:
            taken = [probe for probe in bases if probe.kinds in passed]
            for probe in between_pairs(taken[:_BASES_TRIED]):
                yield probe, self.fault(probe)

    def fault(self, probe: Probe) -> str | None:
        """tract cannot return some int64 results that it computes well, so such a probe gets a second chance."""
        fault = self._remembered(probe)
        if fault == "refused" and (narrowed := with_int32_result(probe)) is not None:
            return fault if self._remembered(narrowed) else None
        return fault

    def _remembered(self, probe: Probe) -> str | None:
        data = b"".join([probe.model.SerializeToString(), *(array.tobytes() for array in probe.feed.values())])
        if (key := hashlib.sha256(data).hexdigest()) not in self._answers.known:
            self._answers.add(key, self._asked(probe))
        return self._answers.known[key]

    def _asked(self, probe: Probe) -> str | None:
        onnx.save(probe.model, self._path)
        try:
            loaded = self._engine.load(self._path, probe.feed)
            if any(not name.startswith(HELPER) for name in loaded.on_cpu) or loaded.partitions > 1:
                return "cpu"
            if loaded.run is None:
                return None
            outputs = list(loaded.run(probe.feed).values())
            return None if probe.expected is None or is_right(probe, outputs) else "wrong"
        except UnrunnableError:
            return None
        except RefusedError:
            return "refused"


def probed_table(name: str, outcomes: dict[str, list[Outcome]], is_partial: bool) -> dict:
    rows = json.loads((TABLES / f"{name}.json").read_text())["ops"] if is_partial else {"*": shared_limits(outcomes)}
    for op, each in outcomes.items():
        is_by_pairing = op in PAIR_OPS and FULL_INTEGER in TARGETS[name].features
        rows[op] = (limits_by_pairing if is_by_pairing else limits_of)(each, rows["*"])
    return {
        "origin": f"{ENGINES[name].distributions[0]} {ENGINES[name].version()}",
        "unlisted": "cpu" if name in _FALL_BACK_TO_THE_CPU else "refused",
        "ops": {op: row for op, row in sorted(rows.items()) if row or "::" in op or op == "*"},
    }


def probe_engine(name: str, probes: dict[str, list[Probe]], cache: Path | None) -> dict[str, list[Outcome]]:
    outcomes = {}
    answers = Answers(cache and cache / f"{name}-{ENGINES[name].version()}.jsonl")
    engine = IsolatedEngine(WebGpu(counts_host_work=True) if name == "webgpu" else installed_engine(name), _DEADLINE)
    with closing(engine), tempfile.TemporaryDirectory() as scratch:
        prober = Prober(engine, Path(scratch), answers)
        for op, bases in probes.items():
            tried = list(prober.outcomes(bases))
            outcomes[op] = [Outcome(probe.traits_of(op), fault) for probe, fault in tried]
            print(f"{name}, {op}: {sum(fault is None for _, fault in tried)} of {len(tried)}", flush=True)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", choices=[*ENGINES, *SOURCES], nargs="+")
    parser.add_argument("--ops", type=lambda text: text.split(","), help="probe only these, and keep the other rows")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep the cases and the engines' answers")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)

    probes = base_probes(arguments.cache) if ENGINES.keys() & arguments.engines else {}
    if arguments.ops:
        probes = {op: probes[op] for op in arguments.ops}
    for name in arguments.engines:
        if name in SOURCES:
            table = table_from_source(name)
        else:
            table = probed_table(name, probe_engine(name, probes, arguments.cache), is_partial=bool(arguments.ops))
        (TABLES / f"{name}.json").write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
