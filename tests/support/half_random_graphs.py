"""Converts random graphs to half precision.

    python tests/support/half_random_graphs.py COUNT [FIRST_SEED]

Every result passes the full checker and loads, one in float16 runs wherever its original does and is within 5% of
it, and a second conversion changes no byte. The options vary with the seed.
"""

import argparse
import sys
from collections import Counter

import numpy as np
import onnx
from graph_generator import generate, run

import onnxkit

DECIDING_OPS = {"Floor", "Ceil", "Round", "Sign", "Cast", "Less", "Greater", "Equal", "ArgMax", "QuantizeLinear"}
"""After one of these, a rounding may change a value by any amount."""


def options_for(seed, model):
    rng = np.random.default_rng(seed)
    ops = sorted({node.op_type for node in model.graph.node})
    has_bfloat16 = next(it.version for it in model.opset_import if not it.domain) >= 13
    return {
        "bf16" if has_bfloat16 and seed % 5 == 4 else "fp16": True,
        "keep_io_types": seed % 2 == 1,
        "keep_fp32": rng.choice(ops, rng.integers(3)).tolist(),
        "verify": False,
    }


def check(seed):
    """Raises on a broken promise. Counts whether the original ran, and whether values were compared."""
    model, feeds = generate(seed)
    feeds = [feed for feed in feeds if all(array.size for array in feed.values())]
    if not (feeds := [feed for feed, outputs in zip(feeds, run(model, feeds), strict=True) if outputs is not None]):
        return Counter()
    options, counts = options_for(seed, model), Counter(ran=1)
    result = onnxkit.slim(model, **options).to_proto()
    onnx.checker.check_model(result, full_check=True)
    again = onnxkit.slim(result, **options)
    assert not again.changed and again.to_proto() == result, f"a second run applies {again.report.rules}"
    if "fp16" in options:
        types = {
            it.name: onnx.helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type) for it in result.graph.input
        }
        typed = [{name: array.astype(types[name]) for name, array in feed.items()} for feed in feeds]
        actual = run(result, typed)
        assert None not in actual, "the result does not run"
        if not DECIDING_OPS & set(onnxkit.inspect(model).op_counts):
            rounded = [{name: array.astype(feeds[0][name].dtype) for name, array in feed.items()} for feed in typed]
            for want, got in zip(run(model, rounded), actual, strict=True):
                require_close(want, got)
                counts["compared"] = 1
    return counts


def require_close(expected, actual):
    for name, want in expected.items():
        assert want.shape == actual[name].shape, f"{name} has another shape"
        ordinary = np.abs(want.astype(np.float64)) < 6e4
        error = np.abs(actual[name][ordinary].astype(np.float64) - want[ordinary]).max(initial=0)
        assert error <= 0.05 * np.abs(want[ordinary]).max(initial=1), f"{name} is off by {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    ran = failures = 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        try:
            ran += check(seed)["ran"]
        except Exception as error:  # noqa: BLE001 (each is reported)
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{ran} graphs passed and {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
