"""Builds random graphs, and holds `slim` to its promises on each.

    python tests/support/random_graphs.py COUNT [FIRST_SEED] [--show]

For each seed: the outputs are the same at several sizes, 0 and 1 among them; every inferred shape and
content is the real one; and a second slim changes no byte. A third of the graphs go to another opset.
In a tenth, each edit is also checked alone.
"""

import argparse
import sys
from collections import Counter

import numpy as np
import onnx
from graph_generator import OPSETS, generate, run

import onnxkit
from onnxkit.graph import walk
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import lone_atom, symbols


def require_same(expected, actual):
    for name, want in expected.items():
        got = actual[name]
        assert (want.shape, want.dtype) == (got.shape, got.dtype), (
            f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        )
        if want.dtype.kind == "f":
            scale = np.abs(want[np.abs(want) < 1e30]).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3 * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


def require_true_facts(proto, feeds):
    """Expose every tensor, and compare it with what inference claims. Says for each feed whether one is empty."""
    model = onnxkit.load(proto)
    facts = Facts(model.graph)
    values = [value for value in walk.own_values(model.graph) if facts[value].dtype and not value.is_initializer()]
    exposed = onnx.ModelProto.FromString(proto.SerializeToString())
    exposed.graph.output.extend(
        onnx.ValueInfoProto(name=it.name) for it in values if it.producer() and not it.is_graph_output()
    )
    has_empty = []
    for feed, outputs in zip(feeds, run(exposed, feeds), strict=True):
        arrays, sizes = {**feed, **outputs}, {}
        has_empty.append(not all(array.size for array in arrays.values()))
        for value in values:
            fact, array = facts[value], arrays[value.name]
            assert fact.dtype.numpy() == array.dtype, f"{value.name} is {array.dtype}, not {fact.dtype}"
            if fact.shape is None:
                continue
            assert len(fact.shape) == array.ndim, f"{value.name} has the shape {array.shape}, not {fact.shape}"
            claims = [*zip(fact.shape, array.shape, strict=True), *zip(fact.elements or (), array.flat, strict=False)]
            for claim, real in claims:
                if (atom := lone_atom(claim)) and not atom.function:
                    assert atom.low <= real <= atom.high, f"{value.name}: {claim} is {real}"
                    sizes.setdefault(atom, int(real))
                if symbols(claim) <= sizes.keys():
                    assert dims.evaluate(claim, sizes) == real, (
                        f"{value.name}: {claim} is {real}, with {fact.shape} {array.shape}"
                    )
    return has_empty


def check(seed):
    """Raises AssertionError or OnnxkitError on a broken promise. Returns the counts of the rules that fired."""
    model, feeds = generate(seed)
    runs = [(feed, outputs) for feed, outputs in zip(feeds, run(model, feeds), strict=True) if outputs is not None]
    if not runs:
        return Counter()
    feeds = [feed for feed, _ in runs]
    has_empty = require_true_facts(model, feeds)
    opset = None if seed % 3 else int(np.random.default_rng(seed).choice(OPSETS))
    try:
        result = onnxkit.slim(model, verify=False, opset=opset)
    except onnxkit.OptionError:  # some op has no conversion
        result = onnxkit.slim(model, verify=False)
    slimmed = result.to_proto()
    for (feed, expected), actual, is_empty in zip(runs, run(slimmed, feeds), has_empty, strict=True):
        if "fuse_attention" in result.report.rules and is_empty:
            continue  # onnxruntime's Attention refuses empty tensors
        assert actual is not None, f"the result does not run on {[(name, array.shape) for name, array in feed.items()]}"
        require_same(expected, actual)
    if seed % 10 == 0:  # a false alarm raises
        onnxkit.slim(model, verify_edits=True)
    again = onnxkit.slim(slimmed, verify=False)
    assert again.to_proto().SerializeToString() == slimmed.SerializeToString(), (
        f"a second slim applies {again.report.rules}"
    )
    return Counter({"graphs that ran": 1, **result.report.rules})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--show", action="store_true", help="print each graph that fails")
    arguments = parser.parse_args()
    fired, failures = Counter(), 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        try:
            fired += check(seed)
        except (AssertionError, onnxkit.OnnxkitError) as error:
            failures += 1
            print(f"seed {seed}: {' '.join(str(error).split())[:240]}", flush=True)
            if arguments.show:
                print(onnx.printer.to_text(generate(seed)[0]))
    print(", ".join(f"{name} {count}" for name, count in fired.most_common()))
    print(f"{failures} of {arguments.count} graphs failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
