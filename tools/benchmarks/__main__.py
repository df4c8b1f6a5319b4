"""Builds the benchmark models, and measures the figures of docs/benchmarks.md."""

import argparse
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "tests" / "support"))

parser = argparse.ArgumentParser("python tools/benchmarks", description=__doc__)
parser.add_argument("name", choices=sorted(path.stem for path in HERE.glob("[!_]*.py")))
parser.add_argument("arguments", nargs=argparse.REMAINDER)
chosen = parser.parse_args()
sys.argv[1:] = chosen.arguments
runpy.run_path(str(HERE / f"{chosen.name}.py"), run_name="__main__")
