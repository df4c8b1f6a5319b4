"""Times `slim` on graphs that tempt an optimiser into quadratic work, at two sizes.

    python tools/benchmarks scaling [COUNT]

Linear time shows as a ratio near 4.
"""

import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnxkit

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


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    seconds(many_consumers, 10)
    for name, build in SHAPES.items():
        small, large = seconds(build, count // 4), seconds(build, count)
        print(f"{name:30} {count // 4}: {small:.2f} s, {count}: {large:.2f} s, ratio {large / small:.1f}", flush=True)
