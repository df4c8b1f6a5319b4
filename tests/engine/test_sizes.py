import itertools
import operator

import numpy as np
import pytest
from models import parse, run, slimmed

import onnxkit
from onnxkit.shapes import dims
from onnxkit.shapes.annotate import spell
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, bounds, exact_quotient

SYMBOLS = [Atom(name, 0, dims.LARGEST_SIZE) for name in "nm"]
N, M = (symbol.as_dim() for symbol in SYMBOLS)
FUNCTIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul)),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, operator.lt),
    (dims.equal, operator.eq),
    (lambda a, b: dims.floor_divide(a, 3), lambda a, b: a // 3),
    (lambda a, b: dims.floor_divide(a + b, -2), lambda a, b: (a + b) // -2),
    (lambda a, b: dims.choose(dims.equal(a, 2), b, a), lambda a, b: b if a == 2 else a),
]
POINTS = list(itertools.product((0, 1, 2, 5, 12), repeat=2))


def random_size(rng, depth):
    """A symbolic size, and its true value at each point."""
    if not depth:
        choice = int(rng.integers(-3, 6))
        return (
            ((N, M)[choice % 2], [point[choice % 2] for point in POINTS])
            if rng.random() < 0.6
            else (choice, [choice] * len(POINTS))
        )
    symbolic, plain = FUNCTIONS[rng.integers(len(FUNCTIONS))]
    (left, lefts), (right, rights) = (random_size(rng, rng.integers(depth)) for _ in range(2))
    return symbolic(left, right), [int(plain(a, b)) for a, b in zip(lefts, rights, strict=True)]


def test_simplified_sizes_keep_their_values_and_proofs_are_true():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        size, values = random_size(rng, 4)
        assert [dims.evaluate(size, dict(zip(SYMBOLS, point, strict=True))) for point in POINTS] == values, size
        assert bounds(size)[0] <= min(values) <= max(values) <= bounds(size)[1]
        assert min(values) >= 0 or not dims.at_least(size, 0)


def test_polynomials_divide_exactly_or_not_at_all():
    assert exact_quotient((N + M) * N * 6, (M + N) * 2) == N * 3
    assert exact_quotient(N * M + 1, N) is None


def inferred(body, inputs="float[N] x, float[M] z", opset=17):
    constants = """int64[1] i0 = {0}, int64[1] i3 = {3}, int64[1] back = {-3}, int64[1] end = {9223372036854775807},
    bool go = {1}"""
    model = onnxkit.load(parse(f"g ({inputs}) => (float[] y) <{constants}> {{ {body} }}", opset, {"com.microsoft": 1}))
    facts = Facts(model.graph)
    return [spell(facts, size) for size in facts[model.graph.outputs[0]].shape]


LOOP = "y = Loop(, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {{ d = Not(c) t = {} }}>"


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Add(x, z)", "broadcast(M, N)"),
        ("y = Concat<axis=0>(x, z, x)", "2*N + M"),
        ("y = Slice(x, i0, i3)", "min(N, 3)"),
        ("c = Concat<axis=0>(x, z) n = Shape(x) y = Slice(c, n, end)", "M"),
        ("y = com.microsoft.Gelu(x)", "N"),
        (LOOP.format("Neg(s)"), "N"),
        (LOOP.format("Concat<axis=0>(s, s)"), "n1"),
    ],
)
def test_shapes_are_proved_and_not_guessed(body, shape):
    assert inferred(body) == [shape]


def test_the_last_three_elements_may_be_fewer():
    assert inferred("y = Slice(x, back, end)") != ["3"]


def test_a_traced_batch_size_is_reported():
    text = """g (float[batch,2,3] x) => (float[1,5] y) <int64[2] flat = {1, -1}, float[6,5] w = random>
        { r = Reshape(x, flat) [dense] y = MatMul(r, w) }"""
    (warning,) = slimmed(text).report.warnings
    assert warning == "axis 0 of input 'x': declared dynamic, but MatMul 'dense' works only if batch is 1"


def test_a_model_that_is_really_dynamic_gets_no_warning():
    text = "g (float[batch,2,3] x) => (float[batch,5] y) <float[6,5] w = random> { r = Flatten(x) y = MatMul(r, w) }"
    assert slimmed(text).report.warnings == []


@pytest.mark.parametrize("label", ["?", "*", "None", "unknown"])
def test_a_word_for_any_size_ties_no_two_axes(label):
    model = parse("g (float[a] x, float[b] z) => (int64[1] y) { s = Shape(x) t = Shape(z) y = Sub(s, t) }")
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[0].dim_param = label
    feed = {"x": np.zeros(5, np.float32), "z": np.zeros(2, np.float32)}
    assert run(onnxkit.slim(model).to_proto(), feed)["y"].tolist() == [3]
