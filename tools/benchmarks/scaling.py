"""Times `slim`, the edits, `split` and `merge` on graphs that tempt them into quadratic work, at two sizes.

    python tools/benchmarks scaling [COUNT]
    python tools/benchmarks scaling edits [COUNT]

Times are CPU time. Linear time shows as a ratio near 4 for `slim`, and near 10 for the edits, which are verified.
"""

import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnxkit
from onnxkit import edits

node = helper.make_node


def weight(name, seed):
    return numpy_helper.from_array(np.random.default_rng(seed).standard_normal((8, 8), np.float32), name)


def many_consumers(count):
    nodes = [node("Identity", ["x"], ["shared"])]
    nodes += [node("LeakyRelu", ["shared"], [f"a{i}"], alpha=(i // 2) / count) for i in range(count)]
    return [*nodes, node("Sum", [f"a{i}" for i in range(count)], ["y"])], []


def same_shaped_weights(count):
    names = ["x", *(f"a{i}" for i in range(count - 1)), "y"]
    nodes = [node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(count)]
    return nodes, [weight(f"w{i}", i // 2) for i in range(count)]


def long_chain(op_type, *operands, **attributes):
    def build(count):
        names = ["x", *(f"a{i}" for i in range(count - 1)), "y"]
        nodes = [node(op_type, [names[i], *operands], [names[i + 1]], **attributes) for i in range(count)]
        return nodes, [weight("w", 0)]

    return build


SHAPES = {
    "a value with many consumers": many_consumers,
    "same-shaped weights": same_shaped_weights,
    "one weight with many readers": long_chain("MatMul", "w"),
    "a chain of Transposes": long_chain("Transpose"),
    "a chain of Concats": long_chain("Concat", "x", axis=0),
    "a chain of Identities": long_chain("Identity"),
}


def seconds(build, count):
    nodes, weights = build(count)
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", ["n", 8]), ("y", [None, None]))
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "scaling", *ports, weights), opset_imports=[helper.make_opsetid("", 17)]
    )
    start = time.process_time()
    onnxkit.slim(model, verify=False)
    return time.process_time() - start


def model_of(nodes, inputs, outputs, weights, shape=("n", 8)):
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in side] for side in (inputs, outputs)
    ]
    graph = helper.make_graph(nodes, "scaling", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def layers(first, last):
    """From `t{first}` to `t{last}`, with the weight `w{i}` and the tensors `p{i}` and `a{i}` in layer i."""
    nodes = []
    for i in range(first, last):
        nodes.append(node("MatMul", [f"t{i}", f"w{i}"], [f"p{i}"]))
        nodes.append(node("LeakyRelu", [f"p{i}"], [f"a{i}"]))
        nodes.append(node("Softsign", [f"a{i}"], [f"t{i + 1}"]))
    return model_of(nodes, [f"t{first}"], [f"t{last}"], [weight(f"w{i}", i) for i in range(first, last)])


def deep(count):
    return layers(0, count)


def wide(count):
    """Layer i leads from the input `x{i}` to the output `y{i}`."""
    nodes = [node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"]) for i in range(count)]
    nodes += [node("Add", [f"p{i}", "shared"], [f"y{i}"]) for i in range(count)]
    inputs, outputs = ([f"{stem}{i}" for i in range(count)] for stem in "xy")
    weights = [weight(f"w{i}", i) for i in range(count)]
    return model_of(nodes, [*inputs, "shared"], outputs, weights, ("n", 2, 8))


def editing(build, edit_for):
    """With one glob, and with a flag for each name."""

    def job(suffixes):
        def prepare(count):
            model, chosen = build(count), [edit_for(suffix) for suffix in suffixes(count)]
            return lambda: onnxkit.edit(model, chosen, strict=True)

        return prepare

    return {"a glob": job(lambda count: ["[1-9]*"]), "many flags": job(lambda count: range(1, count))}


def splitting(options_for):
    def prepare(count):
        model = deep(count)
        return lambda: onnxkit.split(model, strict=True, **options_for(count))

    return prepare


def merging(count):
    parts = [layers(i, i + 1) for i in range(count)]
    return lambda: onnxkit.merge(parts, strict=True)


def merging_wide(count):
    first, second = wide(count), wide(count)
    return lambda: onnxkit.merge([first, second], connect={f"y{i}": f"x{i}" for i in range(count)}, strict=True)


EDITS = {
    "--set-weight": editing(deep, lambda i: edits.SetWeight(f"w{i}", 0.25)),
    "--set-attribute": editing(deep, lambda i: edits.SetAttribute(f"a{i}", "alpha", 0.5)),
    "--remove": editing(deep, lambda i: edits.Remove(f"a{i}")),
    "--add-outputs": editing(deep, lambda i: edits.AddOutputs(f"a{i}")),
    "--drop-outputs": editing(wide, lambda i: edits.DropOutputs(f"y{i}")),
    "--set-input": editing(wide, lambda i: edits.SetInput(f"x{i}", 1)),
    "--io-type at inputs": editing(wide, lambda i: edits.IoType(f"x{i}", "float16")),
    "--io-type at outputs": editing(wide, lambda i: edits.IoType(f"y{i}", "float16")),
    "--layout": editing(wide, lambda i: edits.Layout(f"y{i}", "ncw")),
    "--rename": {"many flags": editing(deep, lambda i: edits.Rename({f"a{i}": f"b{i}"}))["many flags"]},
    "--append": {"many flags": editing(wide, lambda i: edits.Append(f"y{i}", "softmax"))["many flags"]},
    "--replace": {"many flags": editing(deep, lambda i: edits.Replace(f"t{i}", f"a{i}", "my.Layer"))["many flags"]},
    "split": {
        "--max-size": splitting(lambda count: {"max_size": 1500}),
        "--at": splitting(lambda count: {"at": [f"t{i}" for i in range(1, count)]}),
    },
    "merge": {"many models": merging, "many connections": merging_wide},
}


def seconds_for(job):
    start = time.process_time()
    job()
    return time.process_time() - start


def report(name, counts, times):
    figures = ", ".join(f"{count}: {spent:.2f} s" for count, spent in zip(counts, times, strict=True))
    print(f"{name:36} {figures}, ratio {times[1] / times[0]:.1f}", flush=True)


def time_slim(count=10_000):
    seconds(many_consumers, 10)
    counts = count // 4, count
    for name, build in SHAPES.items():
        report(name, counts, [seconds(build, size) for size in counts])


def time_edits(count=500):
    counts = count // 10, count
    for flag, ways in EDITS.items():
        for way, prepare in ways.items():
            prepare(5)()  # for the imports
            report(f"{flag}, {way}", counts, [seconds_for(prepare(size)) for size in counts])


if __name__ == "__main__":
    run = time_edits if "edits" in sys.argv else time_slim
    run(*(int(word) for word in sys.argv[1:] if word != "edits"))
