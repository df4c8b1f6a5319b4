"""Bounds one dynamic size of each random graph, and holds the result to the original in onnxruntime.

    python tests/support/bounded_graphs.py COUNT [FIRST_SEED]

Every true size up to the bound is tried, with NaN or large numbers in the padding. Nothing of onnxkit's judges.
"""

import argparse
import json
from collections import Counter

import numpy as np
from graph_generator import generate, run
from random_graphs import require_same

import onnxkit
from onnxkit.edits import Bound

MOST = 8


def differences(original, bounded, label, others, rng):
    """Raises AssertionError. Returns at how many true sizes the original ran."""
    shapes = {port.name: port.type.tensor_type.shape.dim for port in original.graph.input}
    formulas = json.loads({entry.key: entry.value for entry in bounded.metadata_props}["onnxkit.bounds"])["outputs"]
    feeds, padded_feeds = [], []
    for true in range(1, MOST + 1):
        feed, padded = {}, {bounded.graph.input[-1].name: np.array([true], np.int32)}
        for name, dims in shapes.items():
            sizes = ({**others, label: size} for size in (true, MOST))
            shape, fixed = ([own.get(dim.dim_param, dim.dim_value) for dim in dims] for own in sizes)
            feed[name] = np.asarray(rng.standard_normal(shape), np.float32)
            padded[name] = np.full(fixed, np.nan if true % 2 else 1e4, np.float32)
            padded[name][tuple(map(slice, shape))] = feed[name]
        feeds.append(feed)
        padded_feeds.append(padded)
    runs = zip(range(1, MOST + 1), run(original, feeds), run(bounded, padded_feeds), strict=True)
    count = 0
    for true, expected, actual in runs:
        if expected is None or not all(array.size for array in expected.values()):
            continue
        assert actual is not None, f"it does not run at {true}"
        for name, own in formulas.items():
            sizes = [text and max(eval(text, {}, {**others, label: true}), 0) for text in own]
            actual[name] = actual[name][tuple(map(slice, sizes))]
        require_same(expected, actual)
        count += 1
    return count


def check(seed):
    """What became of the graph: `right`, `no dynamic size`, `does not run`, or the reason for its refusal."""
    model, _ = generate(seed)
    labels = sorted({dim.dim_param for port in model.graph.input for dim in port.type.tensor_type.shape.dim} - {""})
    if not labels:
        return "no dynamic size"
    label = labels[seed % len(labels)]
    try:
        bounded = onnxkit.slim(model, edits=[Bound(label, MOST)], verify=False).to_proto()
    except (onnxkit.ModelError, onnxkit.OptionError) as error:
        return f"refused: {error}"
    others = {other: 3 for other in labels if other != label}
    return "right" if differences(model, bounded, label, others, np.random.default_rng(seed)) else "does not run"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0)
    arguments, outcomes = parser.parse_args(), Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            outcome = check(seed)
        except Exception as error:  # noqa: BLE001 (each failure is listed, and the run goes on)
            outcome = f"FAILED: {error!r}"
        outcomes[outcome.partition(":")[0]] += 1
        if ":" in outcome:
            print(seed, " ".join(outcome.split())[:240], flush=True)
    print(dict(outcomes))
