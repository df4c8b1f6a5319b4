"""Prints a hash of what exact `slim` makes of each model, so that a refactoring can be shown to change no byte.

python tools/output_hashes.py > tests/engine/output_hashes.txt    the fixtures and the traps, which a test holds
python tools/output_hashes.py MODEL ...
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import onnx

import onnxkit

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = ({}, {"opset": 23}, {"opset": 13}, {"target": "onnxruntime"})


def digest(path, options):
    model = onnx.parser.parse_model(path.read_text(encoding="utf-8")) if path.suffix == ".onnxtxt" else path
    with tempfile.TemporaryDirectory() as folder:
        try:
            onnxkit.slim(model, Path(folder, "out.onnx"), verify=False, **options)
        except onnxkit.OptionError:
            return "refused"
        hasher = hashlib.sha256()
        for file in sorted(Path(folder).iterdir()):
            hasher.update(file.read_bytes())
    return hasher.hexdigest()[:8]


def fixtures():
    """The models that are committed, without results such as the README's encoder.slim.onnx."""
    found = sorted([*FIXTURES.rglob("*.onnx"), *FIXTURES.rglob("*.onnxtxt")])
    return [path for path in found if len(path.suffixes) == 1]


def lines(paths=()):
    for path in paths or fixtures():
        yield " ".join([*(digest(path, options) for options in OPTIONS), f"{path.parent.name}/{path.name}"])


if __name__ == "__main__":
    for line in lines([Path(name) for name in sys.argv[1:]]):
        print(line, flush=True)
