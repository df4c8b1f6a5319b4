"""Every construct comes out with types that agree, and with few Casts."""

import numpy as np
import onnx
import pytest
from halving import FLOAT, FLOAT16, Halved
from models import parse, run

import onnxkit
from onnxkit.api.half import to_half

LAYER = """g (float[N,32] x) => (float[N,32] y) <float[32,32] w = random, float[32] b = random>
    { p = MatMul(x, w)  r = Relu(p)  y = Add(r, b) }"""


def test_a_plain_model_becomes_half_without_a_cast():
    halved = Halved(LAYER)
    assert set(halved.types.values()) == {FLOAT16}
    assert halved.casts == 0
    halved.assert_close(x=np.linspace(-1, 1, 64).reshape(2, 32))


def test_keep_io_types_casts_once_at_each_end():
    halved = Halved(LAYER, keep_io_types=True)
    assert (halved.types["x"], halved.types["y"], halved.type_of("MatMul"), halved.casts) == (FLOAT, FLOAT, FLOAT16, 2)


def test_halving_the_interface_later_removes_those_casts():
    assert Halved(Halved(LAYER, keep_io_types=True).proto).casts == 0


def test_bfloat16_is_verified_by_rounding_and_says_so():
    halved = Halved(LAYER, bf16=True)
    assert set(halved.types.values()) == {onnx.TensorProto.BFLOAT16}
    assert "bfloat16 rounding between nodes" in halved.report.verification.reason
    assert 1e-3 < halved.report.verification.outputs["y"].relative_l2 < 2e-2


@pytest.mark.parametrize(("opset", "dtype"), [(17, FLOAT), (22, onnx.TensorProto.BFLOAT16)])
def test_the_schema_at_the_models_opset_decides(opset, dtype):
    text = "g (float[1,2,5,5] x) => (float[1,2,3,3] y) <float[2,2,3,3] w = random> { c = Conv(x, w)  y = Relu(c) }"
    assert Halved(text, opset, bf16=True).type_of("Conv") == dtype


def test_bfloat16_names_the_opset_that_it_needs():
    with pytest.raises(onnxkit.OptionError, match="--opset 22"):
        onnxkit.slim(parse(LAYER, 11), bf16=True)


def test_resize_scales_stay_exact_although_arithmetic_shares_them():
    halved = Halved("""g (float[N,1,3,4] x) => (float[N,1,?,?] y) <float[4] s = {1, 1, 1.3333334, 2}>
        { a = Mul(x, s)  y = Resize <mode = "nearest"> (a, "", s) }""")
    assert (halved.type_of("Resize"), halved.casts) == (FLOAT16, 0)
    halved.assert_close(x=np.arange(12.0).reshape(1, 1, 3, 4))


def test_an_input_of_scales_stays_float32_with_a_warning():
    halved = Halved(
        'g (float[1,1,3,4] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, "", s) }',
        feeds={"s": np.array([1, 1, 1.3333334, 2])},
    )
    assert (halved.types["x"], halved.types["s"]) == (FLOAT16, FLOAT)
    assert "input 's' stays float32" in halved.report.warnings[0]


def test_quantisation_stays_whole():
    halved = Halved(
        """g (float[N,4] x) => (float[N,4] y) <float s = {0.013}, int8 z = {0}>
        { t = Tanh(x)  q = QuantizeLinear(t, s, z)  d = DequantizeLinear(q, s, z)  r = Relu(d)
          p = QuantizeLinear(r, s, z)  y = DequantizeLinear(p, s, z) }""",
        21,
    )
    assert (halved.types["s"], halved.type_of("Relu"), halved.type_of("Tanh")) == (FLOAT, FLOAT, FLOAT16)


def test_existing_casts_and_fills_are_retargeted():
    halved = Halved("""g (float[N,3] x, int64[N,3] m, double[N,3] d) => (float[N,6] y, double[N,3] e)
        { f = Cast <to = 1> (m)  g = Cast <to = 1> (d)  s = Shape(x)  z = ConstantOfShape(s)
          a = Mul(x, f)  b = Add(a, g)  y = Concat <axis = 1> (b, z)  e = Cast <to = 11> (a) }""")
    assert FLOAT not in halved.types.values()
    assert (halved.casts, halved.types["d"]) == (3, onnx.TensorProto.DOUBLE)


def test_random_ops_draw_the_same_numbers():
    text = "g (float[N,3] x) => (float[N,3] y) { r = RandomNormalLike(x)  t = Tanh(x)  y = Add(t, r) }"
    assert Halved(text).type_of("Add") == FLOAT16


@pytest.mark.parametrize(("reduction", "dtype"), [("none", FLOAT16), ("add", FLOAT)])
def test_a_scatter_that_accumulates_stays_float32(reduction, dtype):
    halved = Halved(f"""g (float[4] x, float[2] u) => (float[4] y) <int64[2,1] at = {{1, 3}}>
        {{ y = ScatterND <reduction = "{reduction}"> (x, at, u) }}""")
    assert halved.type_of("ScatterND") == dtype


def test_a_shared_weight_is_stored_once_and_exactly():
    halved = Halved(
        """g (float[N,32] x) => (float[N,32] y) <float[32,32] w = random>
        { [first] a = MatMul(x, w)  t = Tanh(a)  y = MatMul(t, w) }""",
        keep_fp32="first",
    )
    assert [(tensor.name, tensor.data_type) for tensor in halved.proto.graph.initializer] == [("w", FLOAT)]


def test_readers_share_one_cast_and_layout_ops_follow_their_neighbours():
    halved = Halved(
        """g (float[N,4] x) => (float[4,N] y)
        { a = Tanh(x)  b = Elu(a)  c = Selu(a)  d = Sub(b, c)  t = Transpose(d)  e = Softsign(t)  y = Neg(e) }""",
        keep_fp32="Elu,Selu,Sub,Softsign",
    )
    assert halved.casts == 2


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_outputs_that_are_inputs_constants_or_read_again(keep_io_types):
    halved = Halved(
        """g (float[2] x, float[2] k) => (float[2] x, float[2] c, float[2] w, float[2] t, float[2] y)
        <float[2] w = {1, 2}, float[2] k = {3, 4}>
        { c = Constant <value_floats = [5.0, 6.0]> ()  t = Tanh(x)  u = Mul(t, w)  y = Add(u, k) }""",
        keep_io_types=keep_io_types,
    )
    assert [value.name for value in halved.proto.graph.output] == list("xcwty")
    assert {halved.types[name] for name in "xkcwty"} == {FLOAT if keep_io_types else FLOAT16}


CONTROL_FLOW = {
    "If": """g (float[N,2] x, bool c) => (float[N,2] y) <float[2] k = {0.5, 2}> { r = Tanh(x)  y = If(c) <
        then_branch = t () => (float[N,2] a) <float[2] j = {0.25, -0.5}> { m = Max(r, j)  a = Add(m, x) },
        else_branch = e () => (float[N,2] b) { n = Mul(x, k)  b = Tanh(n) }> }""",
    "Loop": """g (float[2] x) => (float[2] y, float[?,2] z) <int64 n = {3}, bool go = {1}> { r = Tanh(x)
        y, z = Loop(n, go, r) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] u, float[2] v)
        { d = Identity(c)  u = Add(s, x)  v = Tanh(u) }> }""",
    "Scan": """g (float[2] x, float[N,2] xs) => (float[2] y, float[N,2] z) { y, z = Scan(x, xs) <num_scan_inputs = 1,
        scan_output_axes = [0], body = b (float[2] s, float[2] e) => (float[2] u, float[2] v)
        { u = Add(s, e)  v = Tanh(u) }> }""",
    "sequence": """g (float[N,2] x) => (float[?,2] y, seq(float[N,2]) c) { t = Tanh(x)  a = SequenceEmpty()
        b = SequenceInsert(a, t)  n = Add(x, t)  c = SequenceInsert(b, n)  y = ConcatFromSequence <axis = 0> (c) }""",
    "optional": """g (float[N,2] x) => (float[N,2] y)
        { t = Tanh(x)  o = Optional(t)  e = OptionalGetElement(o)  y = Add(e, x) }""",
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_subgraphs_and_containers_become_half_throughout(name):
    halved = Halved(CONTROL_FLOW[name])
    assert (halved.casts, halved.section["kept"], halved.section["ranges"]) == (0, {}, "generated")


@pytest.mark.parametrize("name", CONTROL_FLOW)
@pytest.mark.parametrize("options", [{"keep_fp32": "Tanh"}, {"keep_fp32": "Add"}, {"keep_io_types": True}, {"bf16": 1}])
def test_subgraphs_and_containers_mix_types(name, options):
    assert Halved(CONTROL_FLOW[name], 22, **options).report.verification.status == "passed"


def test_each_call_of_a_function_gets_its_own_types():
    calls = " ".join(f"[call{index}] x{index + 1} = local.f(x{index}, w)" for index in range(4))
    halved = Halved(
        f"""g (float[N,8] x0) => (float[N,8] x4) <float[8,8] w = random> {{ {calls} }}
        <domain: "local", opset_import: ["": 17]>
        f (a, b) => (c) {{ m = MatMul(a, b)  n = Tanh(m)  c = Add(n, a) }}""",
        domains={"local": 1},
        keep_fp32="call1",
    )
    assert len(halved.section["kept"]["--keep-fp32"]) == 3
    assert halved.casts == 2


def test_an_unknown_op_keeps_float32_and_what_follows_it_does_not():
    halved = Halved(
        """g (float[N,32] x) => (float[N,32] y) <float[32,32] w = random>
        { t = Tanh(x)  u = custom.Op(t)  r = Relu(u)  y = MatMul(r, w) }""",
        domains={"custom": 1},
        feeds="x:2,32",
        strict=False,
    )
    assert (halved.type_of("Op"), halved.types["w"]) == (FLOAT, FLOAT16)
    assert halved.section["ranges"] == "none"
    assert "no ranges were measured" in halved.report.warnings[0]


def test_onnxruntimes_own_ops_become_half():
    halved = Halved(
        """g (float[B,S,8] x) => (float[B,S,8] y) <float[8] gamma = positive, float[8,8] w = random>
        { q = MatMul(x, w)  a = com.microsoft.MultiHeadAttention <num_heads = 2> (q, x, x)
          n = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-6> (a, x, gamma)
          y = com.microsoft.Gelu(n) }""",
        domains={"com.microsoft": 1},
    )
    assert halved.casts == 0


def test_to_half_edits_a_model_in_place():
    model = onnxkit.load(parse(LAYER))
    conversion = to_half(model, keep_fp32=["x"])
    assert (conversion.converted, conversion.kept) == (3, {"--keep-fp32": ["input 'x'"]})
    proto = onnxkit.slim(model, rules=[], verify=False).to_proto()
    assert run(proto, {"x": np.ones((1, 32), np.float32)})["y"].dtype == np.float16
    assert not to_half(model, keep_fp32=["x"]).changed
