"""Corrupts one node at a time, and counts how many of the harmful mutants `slim` and `compare` catch.

    python tools/benchmarks mutation FOLDER ... [--count 10] [--seed 0] [--models vit,gpt2]

A model's folder holds model.onnx, and real data as feed_*.npz or test/*.npz. A mutant is harmful if it moves an
output by 1% of its scale on that data, which the verification never sees. There are three kinds:

    node       another op, attribute or constant
    part       the same, in a model whose output is joined with a column that is 10,000 times as large
    third row  a result that is wrong only in the third row of a batch

Each mutant is a rule that makes one rewrite. `slim` judges it as it does a built-in rule, so without the local check
that a user's rule always gets.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
import referee

import onnxkit
from onnxkit.api.options import Options
from onnxkit.graph import walk
from onnxkit.passes.rewrite import Rewrite
from onnxkit.pipeline.group import PassGroup
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import has_fault
from onnxkit.verify.outputs import compare_outputs
from onnxkit.verify.reference import Reference
from onnxkit.verify.verdict import decide
from onnxkit.verify.workload import Single

HARM = 0.01
LARGER_PART = 1e4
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


def row_mutations(node):
    if not node.domain and len(node.outputs) == 1 and not walk.subgraphs(node) and node.op_type != "Constant":
        yield wrong_in_the_third_row


def wrong_in_the_third_row(b, node):
    """Declines unless the first axis of the node's result is the batch."""
    result, first_input = node.outputs[0], node.graph.inputs[0] if node.graph.inputs else None
    shape, batch = b.shape(result), b.shape(first_input) if first_input is not None else None
    if b.dtype(result) != ir.DataType.FLOAT or not shape or not batch or shape[0] != batch[0]:
        return None
    right = b.like(node, *node.inputs)
    rows = b.Range(np.int64(0), b.Gather(b.Shape(first_input), np.int64(0)), np.int64(1))
    is_third = b.Reshape(b.Equal(rows, np.int64(2)), [-1, *[1] * (len(shape) - 1)])
    return b.Where(is_third, b.Add(b.Mul(right, np.float32(1.5)), np.float32(0.1)), right)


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


def joined(model, peak):
    """The model with only its first output, which gets a last column of large numbers that follow an input."""
    output, source = model.graph.outputs[0], walk.required_inputs(model)[0]
    onnxkit.select_outputs(model, [output.name])
    with onnxkit.Rewriter(model) as rewriter:
        b = rewriter.after(output)
        wave = b.Sin(b.Cast(b.Gather(b.Reshape(source, [-1]), np.int64(0)), to=ir.DataType.FLOAT.value))
        large = b.Mul(b.Add(wave, np.float32(2)), np.float32(LARGER_PART * peak))
        column = b.Expand(large, b.Concat(b.Slice(b.Shape(output), starts=[0], ends=[-1]), [1], axis=0))
        whole = b.Concat(output, column, axis=-1)
        rewriter.add_output(whole)
    onnxkit.select_outputs(model, [whole.name])
    return model


def with_three_rows(feeds):
    """A feed whose batch has three rows. That is the first axis of the inputs, or of all but a recurrent state."""
    rows = len(next(iter(feeds[0].values())))

    def repeated(array):
        axis = next((axis for axis, size in enumerate(array.shape[:2]) if size == rows), None)
        return array if axis is None else np.take(array, range(3), axis, mode="wrap")

    return [{name: repeated(array) for name, array in feeds[0].items()}]


class _WithoutBisection(PassGroup):
    def culprit(self, is_right):
        return ""


class Subject:
    """A model to corrupt, with the real data that says whether a mutant does harm."""

    def __init__(self, path, feeds, mutate, judged=lambda outputs: outputs):
        """`judged` picks what harm is measured on from the outputs on one feed."""
        self.path, self.feeds, self.mutate, self.judged = path, feeds, mutate, judged
        self.expected = self.outputs_of(path)
        self.conditions = Options().conditions()
        self.reference = Reference.of(Executable(onnxkit.load(path), path), self.conditions)

    def outputs_of(self, path):
        return [self.judged(outputs) for outputs in referee.outputs(path, self.feeds)]

    def is_harmful(self, path):
        """None for a mutant that does not run, which any check would catch."""
        try:
            return referee.error(self.expected, self.outputs_of(path)) >= HARM
        except Exception:  # noqa: BLE001 (the runtime's errors have no common base)
            return None

    def statuses(self, rule, result):
        """What `slim` and `compare` say. Both start with the outputs, so one reference serves most mutants."""
        if has_fault(compare_outputs(self.reference, Single(result), Exact())):
            return {"slim": "failed", "compare": "failed"}
        passes = [Rewrite(Options(rules=rule).settings())]
        group = _WithoutBisection(lambda: onnxkit.load(self.path), self.conditions, passes=passes)
        group.counts[rule.name] = 1
        return {
            "slim": decide(group.examine(self.reference, result)).status,
            "compare": onnxkit.compare(self.path, result.path).verification.status,
        }

    def measure(self, label, count, rng):
        graph, counts = self.reference.original.model.graph, Counter()
        nodes = [(node.outputs[0].name, found) for node in walk.nodes(graph) if (found := list(self.mutate(node)))]
        for index in rng.permutation(len(nodes))[: 10 * count]:
            if counts["mutants"] == count:
                break
            target, found = nodes[index]
            rule, model = mutant(target, found[rng.integers(len(found))]), onnxkit.load(self.path)
            if not onnxkit.apply_rules(model, rule):
                continue
            onnxkit.save(model, path := self.path.with_name("mutant.onnx"))
            if (harms := self.is_harmful(path)) is None:
                continue
            counts.update(mutants=1, harmful=harms)
            if not harms:
                continue
            for command, status in self.statuses(rule, Executable(model, path)).items():
                counts[f"{status} in {command}"] += 1
                if status != "failed":
                    print(f"{label}: the mutant of {target!r} is {status} in {command}", flush=True)
        return counts


def subjects(folder, scratch):
    """For each kind of mutant that the model allows, its name and its subject."""
    data = (sorted(folder.glob("feed_*.npz")) or sorted(folder.glob("test/*.npz")))[:2]
    feeds, path = [dict(np.load(file)) for file in data], scratch / "slim.onnx"
    onnxkit.save(seeded(onnxkit.slim(folder / "model.onnx", verify=False).model), path)
    plain = Subject(path, feeds, mutations)
    yield "node", plain

    model = onnxkit.load(path)
    if not isinstance(model.graph.inputs[0].shape[0], int):
        yield "third row", Subject(path, with_three_rows(feeds), row_mutations)

    first = next(iter(plain.expected[0].values()))
    if first.dtype == np.float32:
        own = {node.outputs[0].name for node in walk.nodes(model.graph)}
        onnxkit.save(joined(model, np.abs(first).max()), path := scratch / "joined.onnx")

        def own_mutations(node):
            return mutations(node) if node.outputs[0].name in own else ()

        def smaller_part(outputs):
            return [array[..., :-1] for array in outputs.values()]

        yield "part", Subject(path, feeds, own_mutations, smaller_part)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=10, help="mutants that run, for each model and kind")
    parser.add_argument("--seed", type=int, default=0, help="chooses the mutants")
    parser.add_argument("--models", help="only these, separated by commas")
    arguments = parser.parse_args()
    totals = {}
    for folder in (path.parent for root in arguments.folders for path in sorted(root.glob("*/model.onnx"))):
        if arguments.models and folder.name not in arguments.models.split(","):
            continue
        rng = np.random.default_rng(arguments.seed)
        with tempfile.TemporaryDirectory() as scratch:
            for kind, subject in subjects(folder, Path(scratch)):
                label = f"{folder.parent.name}/{folder.name}, {kind}"
                counts = subject.measure(label, arguments.count, rng)
                totals.setdefault(kind, Counter()).update(counts)
                print(label, dict(counts), flush=True)
    for kind, counts in totals.items():
        print(kind, dict(counts))
    print("all", dict(sum(totals.values(), Counter())))


if __name__ == "__main__":
    main()
