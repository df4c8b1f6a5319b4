"""What engines other than onnxruntime's CPU provider need of a result. Each need was found by running that engine."""

import numpy as np
import onnx
import pytest
from models import ops, parse, run, signature, slimmed
from quantizable import build, feeds

import onnxkit
from onnxkit.edits import Strip
from onnxkit.targets import target_named
from onnxkit.targets.onnxruntime import on_accelerator

RESIDUAL = """g (float[1,8,4] x) => (float[1,8,4] y) <float[4] scale = random> {
    t = Tanh(x)  r = Add(t, x)  y = LayerNormalization(r, scale) }"""


@pytest.mark.parametrize(
    ("options", "has_sum"),
    [
        ({}, False),
        ({"target": "web"}, False),
        ({"target": "npu"}, False),
        ({"target": "onnxruntime", "fp16": True}, False),
        ({"target": "onnxruntime"}, True),
        ({"target": "onnxruntime", "provider": "cpu"}, True),
        ({"spellings": {"residuals": "sum"}}, True),
    ],
)
def test_sum_is_for_the_cpu_provider_alone(options, has_sum):
    assert ("Sum" in ops(slimmed(RESIDUAL, **options))) == has_sum


def test_accelerators_and_genai_get_no_sum():
    assert "unfused_residuals" not in on_accelerator(target_named("onnxruntime")).features
    assert "unfused_residuals" not in target_named("onnxruntime-genai").features


def test_a_sum_before_a_norm_becomes_an_add():
    assert "Sum" not in ops(slimmed(RESIDUAL.replace("Add", "Sum")))


def test_no_shape_gains_a_start_or_an_end():
    text = """g (float[n,m,4] x) => (int64[2] y) <int64[1] a = {0}, int64[1] b = {2}> {
        r = Relu(x)  s = Shape(r)  y = Slice(s, a, b) }"""
    assert not [node for node in slimmed(text).model.graph if node.op_type == "Shape" and node.attributes]


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        (
            """g (float[2,3,8,12] x) => (float[2,6,48] y)
            <int64[5] a = {2,3,2,4,12}, int64[5] b = {2,2,12,3,4}, int64[3] c = {2,6,48}> {
                r = Reshape(x, a)  t = Transpose<perm=[0,2,1,3,4]>(r)
                s = Reshape(t, b)  u = Transpose<perm=[0,1,3,2,4]>(s)  y = Reshape(u, c) }""",
            5,
        ),
        (
            """g (float[3,8,12] x) => (float[6,48] y)
            <int64[4] a = {3,2,4,12}, int64[4] b = {2,12,3,4}, int64[2] c = {6,48}> {
                r = Reshape(x, a)  t = Transpose<perm=[1,0,2,3]>(r)
                s = Reshape(t, b)  u = Transpose<perm=[0,2,1,3]>(s)  y = Reshape(u, c) }""",
            4,
        ),
        (
            """g (float[2,2,2,2,2,2] x) => (float[2,2,2,2,2,2] y) <int64[1] a = {64}, int64[6] b = {2,2,2,2,2,2}> {
                r = Reshape(x, a)  t = Tanh(r)  y = Reshape(t, b) }""",
            1,
        ),
    ],
    ids=["five", "four", "elementwise"],
)
def test_no_op_gains_an_axis_past_the_fourth(text, rank):
    working = [node for node in slimmed(text).model.graph if node.op_type != "Reshape"]
    assert max(len(node.outputs[0].shape) for node in working) == rank


def test_no_flatten_has_two_dynamic_sizes():
    text = """g (float[n,m,k] x) => (float[?,?] y) <int64[1] a = {0}, int64[1] b = {1}, int64[1] c = {2}> {
        s = Shape(x)  n = Gather(s, a)  m = Gather(s, b)  k = Gather(s, c)  p = Mul(n, m)
        t = Concat<axis=0>(p, k)  y = Reshape<allowzero=1>(x, t) }"""
    assert "Flatten" not in ops(slimmed(text))


@pytest.mark.parametrize(("middle", "casts"), [(onnx.TensorProto.INT32, 2), (onnx.TensorProto.INT64, 1)])
def test_a_cast_keeps_the_detour_that_qnn_runs(middle, casts):
    assert ops(slimmed(f"g (uint8[4] x) => (float[4] y) {{ a = Cast<to={middle}>(x)  y = Cast<to=1>(a) }}")) == {
        "Cast": casts
    }


def grids_by_constant(model):
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).tobytes() for tensor in model.graph.initializer}
    grids = {}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in stored:
            grids.setdefault(node.input[0], set()).add(tuple(stored[name] for name in node.input[1:]))
    return sorted(map(len, grids.values()))


@pytest.mark.parametrize(
    ("body", "grids"),
    [
        ("p = DequantizeLinear(a, s)  q = DequantizeLinear(b, t)", [1, 1]),
        ("p = DequantizeLinear(a, s)  q = DequantizeLinear(b, s, z)", [1, 1]),
        ("p = DequantizeLinear(a, s)  q = DequantizeLinear(a, t)", [1, 1]),
        ("c = Identity(a)  d = Identity(b)  p = DequantizeLinear(c, s)  q = DequantizeLinear(d, t)", [1, 1]),
        ("c = Transpose(b)  p = DequantizeLinear(a, s)  q = DequantizeLinear(c, t)", [1, 1]),
        ("p = DequantizeLinear(a, s)  q = DequantizeLinear(b, same)", [1]),
    ],
    ids=["scales", "zero points", "shared already", "behind identities", "folded", "one grid"],
)
@pytest.mark.parametrize("side", [1, 12])
def test_a_quantised_constant_has_one_grid(body, grids, side):
    levels = ", ".join(["200"] * side**2)
    text = f"""g (float[{side},{side}] x) => (float[{side},{side}] y) <uint8[{side},{side}] a = {{{levels}}},
        uint8[{side},{side}] b = {{{levels}}}, float s = {{0.5}}, float same = {{0.5}},
        float t = {{2}}, uint8 z = {{7}}>
        {{ {body}  m = Mul(x, p)  y = Add(m, q) }}"""
    result = slimmed(text)
    assert grids_by_constant(result.to_proto()) == grids
    assert not onnxkit.slim(result.to_proto(), verify=False).changed


def test_the_constants_of_a_full_integer_model_have_one_grid_each():
    text = """g (float[1,64] x) => (float[1,64] y) <float[64,64] w, float[] a, float[] b> {
        m = MatMul(x, w)  t = Tanh(m)  p = Mul(t, a)  u = Tanh(p)  y = Mul(u, b) }"""
    model = build(text, a=lambda _: np.array(0.7), b=lambda _: np.array(3.0))
    result = onnxkit.quantize(model, calibration=feeds(1, 64), target="npu", max_error=0.1)
    assert grids_by_constant(result.to_proto()) == [1, 1, 1]


POSITIONS = """g (float[batch,length,4] x) => (float[batch,length,4] y)
    <float[16,4] table = random, int64[1] zero = {0}, int64[1] one = {1}> {
    before = Tanh(x)  s = Shape(x)  n = Gather(s, one)  cut = Slice(table, zero, n, zero)
    after = Add(before, cut)  y = Relu(after) }"""


def test_stored_shapes_name_a_dimension_only_while_it_is_handed_on():
    stored = signature(slimmed(POSITIONS).to_proto().graph.value_info)
    assert [stored[name] for name in ("before", "cut", "after")] == [["batch", "length", 4], [0, 4], ["batch", 0, 4]]


def test_onnxruntime_gets_formulas():
    text = "g (float[past,4] p, float[seq,4] x) => (float[?,4] y) { c = Concat<axis=0>(p, x) y = Relu(c) }"
    assert signature(slimmed(text, target="onnxruntime").to_proto().graph.value_info) == {"c": ["past + seq", 4]}


def test_a_stored_number_does_not_rest_on_the_model_running():
    """The Reshape fails for a length of 0, at which the Slice is empty."""
    text = """g (float[1,length,4] x) => (float[1,?,4] y, float[1,length,4] z)
        <int64[3] target = {0, 0, -1}, int64[1] zero = {0}, int64[1] one = {1}> {
        r = Reshape(x, target)  z = Tanh(r)  first = Slice(z, zero, one, one)  y = Relu(first) }"""
    result = onnxkit.slim(parse(text), rules=[])
    assert signature(result.to_proto().graph.value_info)["first"] == [1, 0, 4]


@pytest.mark.parametrize("command", ["slim", "edit"])
def test_strip_drops_stored_shapes(command):
    annotated = slimmed(POSITIONS).to_proto()

    def stripped(model):
        return onnxkit.slim(model, edits=Strip()) if command == "slim" else onnxkit.edit(model, [Strip()])

    bare = stripped(annotated).to_proto()
    assert annotated.graph.value_info
    assert not bare.graph.value_info
    assert not stripped(bare).changed


def test_strip_keeps_what_only_the_file_knows():
    text = "g (float[n,4] x) => (float[n,4] y) <float[n,4] c> { c = mine.Warp(x)  t = Tanh(c)  y = Relu(t) }"
    result = onnxkit.slim(parse(text, domains={"mine": 1}), edits=Strip())
    assert [info.name for info in result.to_proto().graph.value_info] == ["c"]


def test_a_model_that_is_too_new_for_the_web_is_lowered():
    result = onnxkit.slim(parse(RESIDUAL, 23), target="web").to_proto()
    assert (result.opset_import[0].version, result.ir_version) == (22, 10)


def test_an_opset_that_the_user_names_for_the_web_gets_a_warning():
    result = onnxkit.slim(parse(RESIDUAL), target="web", opset=23)
    assert result.report.after.opsets[""] == 23
    assert result.report.warnings == [
        "onnxruntime 1.22 will not load opset 23; --runtime-version names a newer release"
    ]


@pytest.mark.parametrize(("depth", "blocks"), [(256, [128]), (576, [64]), (200, [])])
def test_tensorrt_gets_only_whole_blocks(depth, blocks):
    text = f"""g (float[2,{depth}] x) => (float[2,64] y) <float[{depth},256] w, float[256,64] v> {{
        h = MatMul(x, w)  y = MatMul(h, v) }}"""
    model = build(text, 21)
    result = onnxkit.quantize(model, target="tensorrt", scheme="int4/128/float").to_proto()
    sizes = [item.i for node in result.graph.node for item in node.attribute if item.name == "block_size"]
    assert sizes == [*blocks, 128]
    (feed,) = feeds(2, depth, count=1)
    want, got = run(model, feed)["y"], run(result, feed)["y"]
    assert np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want)


ATTENTION = """g (float[1,2,6,8] q, float[1,2,6,8] k) => (float[1,2,6,8] y) {
    t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, k) }"""


def test_attention_is_fused_only_where_a_flag_asks_for_it():
    plain = slimmed(ATTENTION, 23)
    assert "Attention" not in ops(plain)
    assert plain.report.hints == ["1 attention block would fuse with --opset 23"]
    for asking in ({"to_opset": 23}, {"target": "onnxruntime"}, {"spellings": {"attention": "standard"}}):
        assert "Attention" in ops(slimmed(ATTENTION, 23, **asking))


def test_an_exponent_of_several_numbers_keeps_its_expand():
    text = """g (float[2,3,4] x, float[2,1,1] e) => (float[2,3,4] y) <int64[3] full = {2, 3, 4}> {
        base = Exp(x)  exponent = Expand(e, full)  y = Pow(base, exponent) }"""
    assert "Expand" in ops(slimmed(text))


def test_attention_stays_spelled_out_for_the_web():
    assert "Attention" not in ops(slimmed(ATTENTION, 23, target="web", runtime_version="1.31"))


@pytest.mark.parametrize(("length", "stays"), [(100, False), (6399, True), ("samples", True)])
def test_the_scale_after_a_long_instance_norm_stays(length, stays):
    text = f"""g (float[1,2,{length}] x) => (float[1,2,{length}] y)
        <float[2] one = {{1, 1}}, float[2] zero = {{0, 0}}, float[2,1] scale = positive> {{
        n = InstanceNormalization(x, one, zero)  y = Mul(n, scale) }}"""
    assert ("Mul" in ops(slimmed(text))) == stays


@pytest.mark.parametrize(
    ("pads", "layer"), [("1, 0, 0, 1", "AveragePool<kernel_shape=[3]>(p)"), ("2, 0, 0, 0", "Conv(p, w)")]
)
def test_padding_that_opencv_4_would_get_wrong_stays_a_pad(pads, layer):
    text = f"""g (float[1,2,9] x) => (float[1,2,9] y) <int64[6] pads = {{0, 0, {pads}}}, float[2,2,3] w = random> {{
        p = Pad(x, pads)  y = {layer} }}"""
    assert "Pad" in ops(slimmed(text))
    assert "Pad" not in ops(slimmed(text, target="onnxruntime"))
