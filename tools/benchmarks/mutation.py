"""Corrupts one node at a time, and counts how many of the harmful mutants `slim`'s verification catches.

    python tools/benchmarks mutation FOLDER ... [--count 20] [--models vit,gpt2]

A model's folder holds model.onnx, and real data as feed_*.npz or test/*.npz. A mutant is harmful if it moves an
output by 1% of its scale on that data, which the verification never sees. Each mutant is a rule that makes one edit.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
import referee
from onnxkit.passes.stretch import Stretch

import onnxkit
from onnxkit.api.options import Options
from onnxkit.graph import walk
from onnxkit.passes.rewrite import Rewrite
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference

HARM = 0.01
OTHER_OPS = {
    **{"Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Max": "Min", "Min": "Max", "And": "Or", "Or": "And"},
    **{"Relu": "Abs", "Sigmoid": "Tanh", "Tanh": "Sigmoid", "Erf": "Tanh", "Sqrt": "Abs", "Neg": "Abs", "Exp": "Abs"},
    **{"Sin": "Cos", "Cos": "Sin", "Softmax": "LogSoftmax", "Less": "Greater", "Greater": "Less", "Equal": "Less"},
    **{"ReduceMean": "ReduceSum", "ReduceSum": "ReduceMax", "GlobalAveragePool": "GlobalMaxPool", "Not": "Identity"},
}
OTHER_ATTRIBUTES = {
    **dict.fromkeys(("alpha", "beta"), lambda number: 2 * number + 0.1),
    "epsilon": lambda number: number + 0.1,
    **dict.fromkeys(("pads", "perm"), lambda numbers: [*numbers[1:], numbers[0]]),
    "axis": lambda axis: axis - 1,
}


def mutations(node):
    """Functions of a builder and the node, each of which builds the node wrongly."""
    if node.domain or len(node.outputs) != 1 or walk.subgraphs(node):
        return
    if node.op_type in OTHER_OPS:
        yield lambda b, node: getattr(b, OTHER_OPS[node.op_type])(
            *node.inputs, **{name: b.attribute(node, name) for name in node.attributes}
        )
    for name in sorted(OTHER_ATTRIBUTES.keys() & node.attributes.keys()):
        yield lambda b, node, name=name: b.like(
            node, *node.inputs, **{name: OTHER_ATTRIBUTES[name](b.attribute(node, name))}
        )
    for index, value in enumerate(node.inputs):
        if value is not None and value.const_value is not None and 0 < value.const_value.size <= 1 << 22:
            yield lambda b, node, at=index: b.like(
                node, *node.inputs[:at], moved(b.array(node.inputs[at])), *node.inputs[at + 1 :]
            )


def moved(array):
    return np.asarray(array * 1.5 + 0.1 * (array.size == 1) if array.dtype.kind == "f" else array + 1).astype(
        array.dtype
    )


def mutant(target, mutate):
    """A rule that corrupts the node with this result, once in each copy of the model."""
    done = set()

    @onnxkit.rule(name="mutant")
    def corrupt(b, node):
        if node.outputs[0].name != target or node.graph in done:
            return None
        done.add(node.graph)
        return mutate(b, node)

    return corrupt


def seeded(model):
    for index, node in enumerate(node for node in walk.model_nodes(model) if node.op_type.startswith("Random")):
        node.attributes.add(ir.AttrFloat32("seed", 1.0 + index))
    return model


def is_harmful(path, feeds, expected):
    """None for a mutant that does not run, which any check would catch."""
    try:
        return referee.error(expected, referee.outputs(path, feeds)) >= HARM
    except Exception:  # noqa: BLE001 (the runtime's errors have no common base)
        return None


def measure(folder, count, scratch):
    data = (sorted(folder.glob("feed_*.npz")) or sorted(folder.glob("test/*.npz")))[:2]
    feeds, source, rng = [dict(np.load(path)) for path in data], scratch / "slim.onnx", np.random.default_rng(0)
    onnxkit.save(seeded(onnxkit.slim(folder / "model.onnx", verify=False).model), source)
    model, expected, conditions = onnxkit.load(source), referee.outputs(source, feeds), Options().conditions()
    # What `slim` does, but with one reference for all mutants, and without the search for the wrong edit.
    reference = Reference.of(Executable(model, source), conditions)
    nodes = [(node.outputs[0].name, found) for node in walk.nodes(model.graph) if (found := [*mutations(node)])]
    counts = Counter()
    for index in rng.permutation(len(nodes)):
        if counts["mutants"] == count:
            break
        target, found = nodes[index]
        rule, result = mutant(target, found[rng.integers(len(found))]), onnxkit.load(source)
        if not onnxkit.apply_rules(result, rule):
            continue
        onnxkit.save(result, path := scratch / "mutant.onnx")
        if (harms := is_harmful(path, feeds, expected)) is None:
            continue
        counts.update(mutants=1, harmful=harms)
        if harms and reference.judge(Executable(result, path), Exact()).status == "failed":
            counts.update(("end to end", "caught"))
        elif harms:
            stretch = Stretch(
                lambda: onnxkit.load(source), passes=[Rewrite(Options(rules=rule).settings())], edits=Counter(mutant=1)
            )
            status = stretch.verdict(reference, Executable(result, path), conditions).status
            counts["caught"] += status == "failed"
            if status != "failed":
                print(f"{folder.name}: the mutant of {target!r} is {status}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=20, help="mutants that run, for each model")
    parser.add_argument("--models", help="only these, separated by commas")
    arguments, total = parser.parse_args(), Counter()
    for folder in (path.parent for root in arguments.folders for path in sorted(root.glob("*/model.onnx"))):
        if not arguments.models or folder.name in arguments.models.split(","):
            with tempfile.TemporaryDirectory() as scratch:
                total.update(counts := measure(folder, arguments.count, Path(scratch)))
            print(f"{folder.parent.name}/{folder.name}", dict(counts), flush=True)
    print("all", dict(total))


if __name__ == "__main__":
    main()
