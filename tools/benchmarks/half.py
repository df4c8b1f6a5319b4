"""Measures half precision on the corpus, for the table in docs/benchmarks.md.

    python tools/benchmarks half CORPUS [--models gpt2,vit] [-- more flags for slim]

CORPUS holds a folder for each model, with model.onnx and feed_1.npz. The conversion never sees that feed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from tabulate import tabulate

HEADERS = ("model", "size", "relative L2 on feed 1", "largest in verification", "verdict", "Casts", "kept")


def outputs(path, feed):
    """With the runtime's own optimiser on, as users have it."""
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)


def relative_l2(want, got):
    return np.linalg.norm(got.astype(float) - want) / np.linalg.norm(want) if want.shape == got.shape else np.inf


def measure(folder, flags):
    source, feed = folder / "model.onnx", dict(np.load(folder / "feed_1.npz"))
    with tempfile.TemporaryDirectory() as scratch:
        result, record = Path(scratch, "model.onnx"), Path(scratch, "report.json")
        command = [sys.executable, "-m", "onnxkit", "slim", source, "-o", result, "--report", record]
        done = subprocess.run([*command, "--fp16", "--keep-io-types", *flags], stdout=subprocess.DEVNULL, check=False)
        if done.returncode:
            return folder.name, f"exit {done.returncode}"
        report = json.loads(record.read_text())
        error = max(map(relative_l2, outputs(source, feed), outputs(result, feed)))
    verified = [output["relative_l2"] for output in report["verification"]["outputs"].values()]
    return (
        folder.name,
        f"{report['after']['size_bytes'] / report['before']['size_bytes']:.3f}",
        f"{error:.2%}" if np.isfinite(error) else "another shape",
        f"{max(verified):.2%}" if verified else "",
        report["verification"]["status"],
        report["after"]["op_counts"].get("Cast", 0),
        sum(map(len, report["precision"]["kept"].values())),
    )


def main():
    onnxruntime.set_default_logger_severity(4)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--models", help="only these, separated by commas")
    parser.add_argument("flags", nargs="*")
    arguments = parser.parse_intermixed_args()
    names = arguments.models.split(",") if arguments.models else sorted(it.name for it in arguments.corpus.iterdir())
    rows = [measure(arguments.corpus / name, arguments.flags) for name in names]
    print(tabulate(rows, HEADERS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
