"""The speed of `slim`'s results beside their originals, by target and count of threads.

python tools/benchmarks latency CORPUS/* TASKS/*/
python tools/benchmarks latency CORPUS/minilm --tune
"""

from __future__ import annotations

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from _task import first_feed

import onnxkit

TARGETS, THREADS = ("onnx", "onnxruntime"), (1, 2)


def speedups(models: list[Path], feed: dict[str, np.ndarray], threads: int, seconds: float) -> np.ndarray:
    """Of the later models over the first. Two sessions of one file can differ by 4%, so each is loaded three times."""
    return np.median([_in_new_sessions(models, feed, threads, seconds / 3) for _ in range(3)], 0)


def _in_new_sessions(models: list[Path], feed: dict[str, np.ndarray], threads: int, seconds: float) -> np.ndarray:
    """The median of the rounds, in each of which all run once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it holds a core while the next runs
    runs = [partial(onnxruntime.InferenceSession(path, options).run, None, feed) for path in models]
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 6 or time.perf_counter() < end:
        rounds.append(times := np.zeros(len(runs)))
        for index in np.roll(range(len(runs)), len(rounds)):
            start = time.perf_counter()
            runs[index]()
            times[index] = time.perf_counter() - start
    return np.median([it[0] / it[1:] for it in rounds[1:]], 0)


def slimmed(folder: Path, scratch: Path, **options: object) -> tuple[Path, onnxkit.Result]:
    path = scratch / f"{len([*scratch.iterdir()])}.onnx"
    return path, onnxkit.slim(folder / "model.onnx", path, verify=False, **options)


def by_target(folder: Path, scratch: Path, seconds: float) -> list[str]:
    models = [folder / "model.onnx", *(slimmed(folder, scratch, target=target)[0] for target in TARGETS)]
    return [
        f"{it:.2f}" for it in np.transpose([speedups(models, first_feed(folder), n, seconds) for n in THREADS]).flat
    ]


def by_tuning(folder: Path, scratch: Path, seconds: float, with_rivals: bool) -> list[str]:
    """The tuned model beside the default, and beside each spelling that is fixed alone."""
    feed, start = first_feed(folder), time.perf_counter()
    tuned, result = slimmed(folder, scratch, target="onnxruntime", tune=True, feeds=feed, threads=THREADS[-1])
    took, found = time.perf_counter() - start, result.report.to_dict()["tuning"]
    rivals = [{}, *({it["family"]: it["spelling"]} for it in found["trials"] if with_rivals)]
    fixed = [slimmed(folder, scratch, target="onnxruntime", spellings=it)[0] for it in rivals]
    mine, default, *others = speedups([folder / "model.onnx", tuned, *fixed], feed, THREADS[-1], seconds * len(fixed))
    chosen = ", ".join(f"`{family}={name}`" for family, name in found["spellings"].items())
    return [f"{default:.2f}", f"{max([default, *others]):.2f}" * with_rivals, f"{mine:.2f}", f"{took:.0f} s", chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", help="each with model.onnx, and feed_0.npz or test/*.npz")
    parser.add_argument("--seconds", type=float, default=3, help="for each comparison")
    parser.add_argument("--tune", action="store_true", help="measure --tune, on two threads")
    parser.add_argument("--rivals", action="store_true", help="with --tune, each fixed spelling too")
    arguments = parser.parse_args()
    measure = partial(by_tuning, with_rivals=arguments.rivals) if arguments.tune else by_target
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as scratch:
            cells = measure(folder, Path(scratch), arguments.seconds)
        print(f"| `{folder.name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
