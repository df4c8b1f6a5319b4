import numpy as np
import onnx
import pytest
from models import parse, run, signature

import onnxkit
from onnxkit.cli import main

AWKWARD = """g (float["batch size", 4] "in:0", float["batch size", "w,h"] "x,y") => (
        float["batch size", 2] "out:0", float["batch size", "w,h"] "a,b") <float[4, 2] w = random> {
    a = Relu("in:0")
    "/é 1" = MatMul(a, w)
    "out:0" = Tanh("/é 1")
    b = Neg("x,y")
    "a,b" = Exp(b)
}"""
BOTH_INPUTS = {"in:0": ["batch size", 4], "x,y": ["batch size", "w,h"]}


@pytest.fixture
def slim(tmp_path, capsys):
    """The verified graph that the command writes, or its error."""

    def result(text, *flags):
        onnx.save(parse(text) if isinstance(text, str) else text, tmp_path / "m.onnx")
        if (code := main(["slim", str(tmp_path / "m.onnx"), "--strict", *flags])) == 0:
            return onnx.load(tmp_path / "m.slim.onnx").graph
        assert code == 2, capsys.readouterr().err
        return capsys.readouterr().err

    return result


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["a,b"], ["a,b"]),
        (["b,a"], ["b", "a"]),
        (["a", "b", "a"], ["a", "b"]),
        (["a,b,out:0"], ["a,b", "out:0"]),
        (["/é 1, b"], ["/é 1", "b"]),
        (["b, a,b"], ["b", "a,b"]),
        (["w,in:0"], ["w", "in:0"]),
    ],
)
def test_outputs_may_be_any_tensors(words, names, slim):
    graph = slim(AWKWARD, *(f"--outputs={word}" for word in words))
    assert [info.name for info in graph.output] == names
    assert signature(graph.input) == BOTH_INPUTS


def test_what_the_outputs_do_not_need_goes(slim, capsys):
    graph = slim(AWKWARD, "--outputs", "a")
    assert ([node.op_type for node in graph.node], list(graph.initializer)) == (["Relu"], [])
    assert signature(graph.output) == {"a": ["batch size", 4]}
    assert "'x,y' is no longer read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "inputs"),
    [
        (["--inputs", "/é 1"], {"/é 1": ["batch size", 2], "x,y": ["batch size", "w,h"]}),
        (["--inputs", "a", "--outputs", "/é 1"], {"a": ["batch size", 4]}),
        (["--inputs", "x,y,w"], {"x,y": ["batch size", "w,h"], "w": [4, 2], "in:0": ["batch size", 4]}),
        (["--inputs", "a", "--outputs", "out:0", "--input-shape", "a:3,4"], {"a": [3, 4]}),
    ],
)
def test_inputs_cut_the_graph(flags, inputs, slim):
    assert list(signature(slim(AWKWARD, *flags).input).items()) == list(inputs.items())


def test_the_two_halves_of_a_cut_compute_the_whole():
    model = parse("""g (float[2, 4] x) => (float[2, 2] y) <bool c = {1}> {
        left, right = Split <axis = 1> (x)
        sum = Add(left, right)
        y = If(c) <then_branch = t () => (float[2, 2] p) { p = Mul(left, sum) },
                   else_branch = e () => (float[2, 2] q) { q = Neg(left) }>
    }""")
    feed = {"x": np.arange(8, dtype=np.float32).reshape(2, 4)}
    first, second = (onnxkit.slim(model, **{side: "left"}).to_proto() for side in ("outputs", "inputs"))
    assert run(second, {**feed, **run(first, feed)})["y"].tolist() == run(model, feed)["y"].tolist()
    assert run(second, {**feed, "left": np.zeros((2, 2), np.float32)})["y"].tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("flags", "first", "second"),
    [
        (["--dim", "batch size=3"], [3, 4], [3, "w,h"]),
        (["--dim", "w,h=5"], ["batch size", 4], ["batch size", 5]),
        (["--dim", "w,h=5", "--dim", "batch size=1"], [1, 4], [1, 5]),
        (["--input-shape", "in:0:2,4"], [2, 4], [2, "w,h"]),
        (["--input-shape", "x,y:?,7"], ["batch size", 4], ["batch size", 7]),
        (["--input-shape", "x,y:-1,7", "--input-shape", "in:0:2,4"], [2, 4], [2, 7]),
        (["--input-shape", "in:0:2,4", "--distinct-dims"], [2, 4], ["batch size", "w,h"]),
    ],
)
def test_sizes_are_fixed_and_the_outputs_follow(flags, first, second, slim):
    graph = slim(AWKWARD, *flags)
    assert signature(graph.input) == {"in:0": first, "x,y": second}
    assert signature(graph.output) == {"out:0": [first[0], 2], "a,b": second}


@pytest.mark.parametrize(("sizes", "shape"), [("5,3", [5, 3]), ("batch,3", ["batch", 3])])
def test_a_size_that_was_a_number_may_change(sizes, shape, slim):
    text = """g (float[1, 3] x) => (float[1, 3] y) <int64 n = {2}, float[1, 3] a> {
        a = Relu(x)
        y = Loop(n, , a) <body = b (int64 i, bool c, float[1, 3] s) => (bool d, float[1, 3] t) {
            d = Identity(c)  t = Add(s, a)
        }>
    }"""
    assert signature(slim(text, "--input-shape", f"x:{sizes}").output) == {"y": shape}


def test_fixed_sizes_fold(slim):
    text = "g (float[n, 6] x) => (float[n, 6] y) { s = Shape(x)  ones = ConstantOfShape(s)  y = Pow(ones, x) }"
    assert [node.op_type for node in slim(text, "--dim", "n=2").node] == ["Pow"]


def test_the_library_takes_numpy_sizes():
    result = onnxkit.slim(parse(AWKWARD), input_shapes={"in:0": np.array([2, 4])}, dims={"w,h": np.int32(3)})
    assert signature(result.to_proto().graph.input) == {"in:0": [2, 4], "x,y": [2, 3]}


WITH_DEFAULT = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { v = Neg(w)  y = Mul(x, v) }"


def test_a_default_is_a_constant_only_on_request(slim, capsys):
    graph = slim(WITH_DEFAULT)
    assert (list(signature(graph.input)), len(graph.node)) == (["x", "w"], 2)
    assert "--freeze-initializers" in capsys.readouterr().out
    graph = slim(WITH_DEFAULT, "--freeze-initializers")
    assert (list(signature(graph.input)), len(graph.node)) == (["x"], 1)


@pytest.mark.parametrize("flags", [["--outputs", "y"], ["--inputs", "x"], ["--opset", "13"]])
def test_weights_of_ir_version_3_are_constants(flags, slim):
    graph = slim(parse(WITH_DEFAULT, 7, ir_version=3), *flags)
    assert (list(signature(graph.input)), len(graph.node)) == (["x"], 1)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (AWKWARD, ["--outputs", "out:1"], "did you mean 'out:0'"),
        (AWKWARD, ["--inputs", "in"], "did you mean 'in:0'"),
        (AWKWARD, ["--outputs", ","], "no tensor was named"),
        (AWKWARD, ["--inputs", "out:0"], "is an output"),
        (AWKWARD, ["--dim", "batch=1"], "did you mean 'batch size'"),
        (AWKWARD, ["--dim", "w,h=99999999999"], "from 0 to"),
        (AWKWARD, ["--input-shape", "in:1,4"], "did you mean 'in:0'"),
        (AWKWARD, ["--input-shape", "in:0:1"], "has 2 axes"),
        (AWKWARD, ["--input-shape", "in:0:-2,4"], "from 0 to"),
        (AWKWARD, ["--input-shape", "in:0:1,5"], "MatMul -> '/é 1' needs that length equals 4"),
        (AWKWARD, ["--input-shape", "in:0:1,4", "--dim", "batch size=2"], "both 2 and 1"),
        (WITH_DEFAULT, ["--input-shape", "w:1"], "stored default"),
        ("g (float[2] x) => (float[2] y) { a = example.Warp(x)  y = Neg(a) }", ["--outputs", "a"], "be inferred"),
    ],
    ids=lambda part: " ".join(part) if isinstance(part, list) else "",
)
def test_a_wrong_request_is_explained(text, flags, message, slim):
    assert message in slim(text, *flags)
