"""Runs both hooks with the real pre-commit in a scratch repository: python tools/try_hooks.py [MODEL...]

pre-commit installs onnxkit from this checkout, so this needs a package index, and the tests leave it out.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxkit

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = """<ir_version: 10, opset_import: ["": 21]>
g (float[n, 64] x) => (float[n, 64] y) { copy = Identity(x) product = MatMul(copy, w) y = Relu(product) }"""


def fill(folder):
    model = onnx.parser.parse_model(MODEL)
    weight = np.random.default_rng(0).random((64, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "with space.onnx")
    onnx.save(model, folder / "external.onnx", save_as_external_data=True, location="weights.bin")
    (folder / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    for index, path in enumerate(sys.argv[1:]):
        onnxkit.save(onnxkit.load(path), folder / f"given_{index}.onnx")


def main(scratch):
    (repository := scratch / "repository").mkdir()
    fill(repository)

    def expect(code, *command):
        print("$", *command, flush=True)
        environment = {**os.environ, "PRE_COMMIT_HOME": str(scratch / "cache"), "PYTHONPATH": ""}
        if (got := subprocess.run(command, cwd=repository, env=environment).returncode) != code:
            sys.exit(f"expected exit code {code}, not {got}")

    def try_hook(code, name):
        expect(code, sys.executable, "-m", "pre_commit", "try-repo", CHECKOUT, name, "--all-files", "--verbose")

    expect(0, "git", "init", "--quiet")
    expect(0, "git", "add", ".")
    try_hook(1, "onnxkit-check")
    expect(0, "git", "diff", "--quiet")
    try_hook(1, "onnxkit-slim")
    expect(0, "git", "add", "--update")
    try_hook(0, "onnxkit-slim")
    try_hook(0, "onnxkit-check")
    print("Both hooks work.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
