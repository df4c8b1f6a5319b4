"""`--io-type` and `--layout` look at what a port carries, and edits of one kind are made together."""

import numpy as np
import pytest
from models import parse, run, signature

import onnxkit
from onnxkit import edits

LOOKUP = """g (int64[n] ids, float[n,1] x) => (float[n,1] y, int64[n] label)
    <float[3000,1] table = random, float[1,3000] w = random> {
    %s y = Add(e, x) logits = MatMul(y, w) label = ArgMax<axis=1, keepdims=0>(logits) }"""
FUNCTION = '<domain: "custom", opset_import: ["": 17]> Look (t, i) => (e) { e = Gather(t, i) }'


@pytest.mark.parametrize(
    "lookup", ["e = Gather(table, ids)", "i = Cast<to=6>(ids) e = Gather(table, i)", "e = custom.Look(table, ids)"]
)
def test_a_glob_passes_over_ports_that_the_type_cannot_hold(lookup):
    original = parse(LOOKUP % lookup + FUNCTION, domains={"custom": 1})
    result = onnxkit.edit(original, [edits.IoType("*", "float16")], strict=True)
    feed = {"ids": np.array([2049, 2999]), "x": np.ones((2, 1), np.float32)}
    found, want = run(result.to_proto(), {**feed, "x": feed["x"].astype(np.float16)}), run(original, feed)
    assert np.array_equal(found["y"], want["y"].astype(np.float16)) and found["label"].dtype == np.int64
    assert len(result.report.warnings) == 2


@pytest.mark.parametrize(
    ("body", "dtype", "fits"),
    [
        ("y = Sigmoid(x)", "uint8", False),
        ("s = Sigmoid(x) y = Mul(s, top)", "uint8", True),
        ("s = Tanh(x) y = Mul(s, top)", "uint8", False),
        ("y = Clip(x, zero, top)", "int8", False),
        ("on = Less(x, zero) s = Sigmoid(x) y = Where(on, s, low)", "float16", False),
        ("y = Exp(x)", "float16", True),
    ],
)
def test_an_output_is_not_given_a_type_that_it_provably_leaves(body, dtype, fits):
    original = parse(
        f"g (float[4] x) => (float[4] y) <float zero={{0}}, float top={{255}}, float low={{-1e9}}> {{ {body} }}"
    )
    feed = {"x": np.float32([-3, 0, 1, 5])}
    if fits:
        model = onnxkit.edit(original, [edits.IoType("y", dtype)], strict=True).to_proto()
        assert np.array_equal(run(model, feed)["y"], run(original, feed)["y"].astype(dtype))
    else:
        with pytest.raises(onnxkit.OptionError, match=f"'y' cannot be {dtype}"):
            onnxkit.edit(original, [edits.IoType("y", dtype)])


@pytest.mark.parametrize(
    ("body", "port", "status"), [("Neg", "*", "skipped"), ("Neg", "i", "passed"), ("Sin", "i", "skipped")]
)
def test_integers_of_unknown_size_are_a_guess(body, port, status):
    original = parse(f"g (int64[n] i) => (float[n] y) {{ f = Cast<to=1>(i) y = {body}(f) }}")
    assert onnxkit.edit(original, [edits.IoType(port, "float16")]).report.verification.status == status


def test_the_last_of_several_flags_for_a_port_wins():
    original = parse("g (int64[n] i) => (int64[n] y) { y = Neg(i) }")
    model = onnxkit.edit(original, [edits.IoType("*", "float16"), edits.IoType("*", "int32")], strict=True).to_proto()
    assert run(model, {"i": np.int32([70001])})["y"].tolist() == [-70001]


CHANNELS_LAST = """g (float[1,5,5,5] x) => (float[1,5,5,5] y) <float[5,5,1,1] w = random, float[5] mean = random> {
    s = Sub(x, mean) t = Transpose<perm=[0,3,1,2]>(s) r = Relu(t) c = Conv(r, w) a = Tanh(c)
    u = Transpose<perm=[0,2,3,1]>(a) y = Softmax(u) }"""


def test_a_port_that_has_the_layout_is_left_alone():
    original, x = parse(CHANNELS_LAST), np.random.default_rng(0).standard_normal((1, 5, 5, 5), np.float32)
    assert not onnxkit.edit(original, [edits.Layout("*", "nhwc")], strict=True).changed
    model = onnxkit.edit(original, [edits.Layout("*", "nchw")], strict=True).to_proto()
    want = run(original, {"x": x})["y"].transpose(0, 3, 1, 2)
    assert np.array_equal(run(model, {"x": x.transpose(0, 3, 1, 2)})["y"], want)


def test_a_layout_that_no_layer_shows_is_refused_or_guessed_until_it_is_given():
    def edited(shape, layout):
        return onnxkit.edit(
            parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}"), [edits.Layout("x", layout)]
        )

    with pytest.raises(onnxkit.OptionError, match="looks like nhwc already"):
        edited("1,8,9,3", "nhwc")
    assert edited("1,7,8,9", "nhwc").report.verification.status == "skipped"
    assert edited("1,3,8,9", "nhwc").report.verification.status == "passed"
    result = edited("1,8,9,3", "nchw:nhwc")
    assert result.report.verification.status == "passed" and signature(result.to_proto().graph.input) == {
        "x": [1, 9, 3, 8]
    }


def test_inputs_that_get_equal_constants_each_follow_their_sizes():
    original = parse("g (float[n] x, float[n] a, float[n] b) => (float[n] y) { s = Mul(x, a) y = Add(s, b) }")
    model = onnxkit.edit(original, [edits.SetInput("a", 2), edits.SetInput("b", 2)], strict=True).to_proto()
    assert run(model, {"x": np.float32([1, 2, 3])})["y"].tolist() == [4, 6, 8]


@pytest.mark.parametrize(
    "edit", [edits.SetWeight("w", 1e6), edits.SetInput("x", 1e6), edits.SetAttribute("y", "alpha", 1e60)]
)
def test_a_number_that_would_become_infinite_is_refused(edit):
    original = parse("g (float16[1] x) => (float16[1] y) <float16[1] w = {1}> { s = Add(x, w) y = Elu(s) }")
    with pytest.raises(onnxkit.OptionError):
        onnxkit.edit(original, [edit])


def test_a_glob_passes_over_ports_that_the_edit_has_no_meaning_for():
    text = """g (float[1,3,5,6] x, string[2] s) => (float[1,30] y, string[2] t) <float[1,3,1,1] w = random> {
        c = Conv(x, w) y = Flatten(c) t = Identity(s) }"""
    result = onnxkit.edit(parse(text), [edits.IoType("*", "float16"), edits.Layout("*", "nhwc")], strict=True)
    ports = [*result.report.after.inputs, *result.report.after.outputs]
    assert list(map(str, ports)) == ["float16[1, 5, 6, 3]", "string[2]", "float16[1, 30]", "string[2]"]


@pytest.mark.parametrize(("port", "status"), [("[x]", "skipped"), ("x", "passed")])
def test_a_glob_does_not_take_floats_for_whole_numbers(port, status):
    result = onnxkit.edit(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), [edits.IoType(port, "int32")])
    assert result.report.verification.status == status


def test_the_layout_of_a_picture_is_a_guess_until_it_is_given():
    original = parse("g (float[1,3,5,3] x) => (float[1,3,5,3] y) { y = Neg(x) }")
    assert onnxkit.edit(original, [edits.ImageInput("x")]).report.verification.status == "skipped"
    model = onnxkit.edit(original, [edits.ImageInput.parse("x:scale=1,layout=nhwc")], strict=True).to_proto()
    pixels = np.arange(45, dtype=np.uint8).reshape(1, 3, 5, 3)
    assert np.array_equal(run(model, {"x": pixels})["y"], -pixels.astype(np.float32))
