"""Times `slim` without verification, with it, and with --verify-edits, and says what each run showed.

python tools/benchmarks verification FOLDER ... [--models vit,gpt2]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import referee

MODES = (["--no-verify"], ["--strict"], ["--strict", "--verify-edits"])


def measure(source):
    cells = []
    for flags in MODES:
        with tempfile.TemporaryDirectory() as scratch:
            files = ["-o", Path(scratch, "model.onnx"), "--report", report := Path(scratch, "report.json")]
            done = referee.run([sys.executable, "-m", "onnxkit", "slim", source, "--no-config", *files, *flags], 600)
            if done.code:
                return [*cells, " ".join(done.log.split())[-300:]]
            coverage = json.loads(report.read_text())["verification"]["coverage"]
        cells.append(f"{done.seconds:.1f} s, {done.peak_mb:.0f} MB")
    return [*cells, f"{coverage['locally']} of {coverage['edits']}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--models", help="only these, separated by commas")
    arguments = parser.parse_args()
    print("| Model | `--no-verify` | Default | `--verify-edits` | Edits checked alone |\n|---|--:|--:|--:|--:|")
    for source in (path for root in arguments.folders for path in sorted(root.glob("*/model.onnx"))):
        if not arguments.models or source.parent.name in arguments.models.split(","):
            print(f"| `{source.parent.name}` |", " | ".join(measure(source)), "|", flush=True)


if __name__ == "__main__":
    main()
