"""Converts random graphs to half precision.

    python tools/half_random_graphs.py COUNT [FIRST_SEED]

Every result passes the full checker and loads, one in float16 runs wherever its original does, and a second
conversion changes no byte. The options vary with the seed.
"""

import argparse
import sys

import numpy as np
import onnx
from graph_generator import generate, run

import onnxkit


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
    """Raises on a broken promise. Returns whether the original runs at all."""
    model, feeds = generate(seed)
    feeds = [feed for feed in feeds if all(array.size for array in feed.values())]
    if not (feeds := [feed for feed, outputs in zip(feeds, run(model, feeds), strict=True) if outputs is not None]):
        return False
    options = options_for(seed, model)
    result = onnxkit.slim(model, **options).to_proto()
    onnx.checker.check_model(result, full_check=True)
    again = onnxkit.slim(result, **options)
    assert not again.changed and again.to_proto() == result, f"a second run applies {again.report.rules}"
    if "fp16" in options:
        types = {
            it.name: onnx.helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type) for it in result.graph.input
        }
        typed = [{name: array.astype(types[name]) for name, array in feed.items()} for feed in feeds]
        assert None not in run(result, typed), "the result does not run"
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    ran = failures = 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        try:
            ran += check(seed)
        except Exception as error:  # noqa: BLE001 (each is reported)
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{ran} graphs passed and {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
