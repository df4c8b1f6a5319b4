"""Times loading and saving a model, beside onnx's own load and save and a plain copy of the files.

    python tools/benchmarks file_speed MODEL... [--runs 3] [--skip-onnx]

Each run is a fresh process that writes to a new temporary folder. Times are the best run's processor time, user
and system, without imports, so that other work on the machine hardly shows.
"""

import argparse
import multiprocessing
import resource
import shutil
import tempfile
import time
from pathlib import Path

import onnx

from onnxkit import load, save
from onnxkit.io.load import data_paths


def copy_files(paths, output):
    for path in paths:
        shutil.copyfile(path, output.with_name(path.name))


def files_of(path):
    return [path, *data_paths(path)]


TOOLS = {"onnxkit": (load, save), "onnx": (onnx.load, onnx.save), "copy": (files_of, copy_files)}


def measure(tool, path):
    """Seconds to load, seconds to save, and the peak in MB."""
    read, write = TOOLS[tool]
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        model = read(path)
        loaded = time.process_time()
        write(model, Path(folder, "out.onnx"))
        return loaded - started, time.process_time() - loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--skip-onnx", action="store_true", help="it cannot save more than 2 GB in one file")
    arguments = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for path in arguments.models:
            for tool in (name for name in TOOLS if name != "onnx" or not arguments.skip_onnx):
                runs = [pool.apply(measure, (tool, path)) for _ in range(arguments.runs)]
                loading, saving, peak = map(min, zip(*runs, strict=True))
                print(
                    f"{path.parent.name}\t{tool}\tload {loading:.2f} s\tsave {saving:.2f} s\t{peak:.0f} MB", flush=True
                )


if __name__ == "__main__":
    main()
