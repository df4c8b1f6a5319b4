"""What would overflow or vanish stays float32."""

import numpy as np
import pytest
from halving import FLOAT, FLOAT16, Halved
from models import parse, run

import onnxkit
from onnxkit.compress.half import converter
from onnxkit.compress.half.formats import HalfType
from onnxkit.compress.half.ranges import TensorRanges
from onnxkit.verify import stages


@pytest.fixture(params=["measured", "without data"])
def _either_way(request, monkeypatch):
    if request.param == "without data":
        monkeypatch.setattr(converter, "measure", lambda *_: TensorRanges())


either_way = pytest.mark.usefixtures("_either_way")
MASKS = {
    "product": "off = Sub(one, keep)  bias = Mul(off, low)  s = Add(x, bias)",
    "where": "on = Cast <to = 9> (keep)  bias = Where(on, zero, low)  s = Add(x, bias)",
    "fill": "on = Cast <to = 9> (keep)  s = Where(on, x, low)",
}


@either_way
@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("low", ["-3.4028235e38", "-1e9", "-1e4"])
def test_a_mask_masks_and_a_wholly_masked_row_keeps_its_result(form, low):
    halved = Halved(f"""g (float[N,3] x, float[N,3] keep) => (float[N,3] y)
        <float one = {{1}}, float zero = {{0}}, float low = {{{low}}}> {{ {MASKS[form]}  y = Softmax(s) }}""")
    halved.assert_close(x=[[1.0, 5000, 2], [4, -3, 3]], keep=[[1.0, 0, 1], [0, 0, 0]])


def test_a_float32_mask_input_is_not_rounded_to_infinity():
    halved = Halved(
        """g (float[N,3] x, float[N,3] bias) => (float[N,3] y) { t = Tanh(x)  s = Add(t, bias)  y = Softmax(s) }""",
        keep_io_types=True,
    )
    halved.assert_close(x=[[1.0, 2, 3]], bias=np.full((1, 3), np.finfo(np.float32).min))


ATTENTION = {
    "by head": ("2,2,4,8", "Attention(q, k, k, bias)", FLOAT16),
    "packed": ("2,4,16", "Attention <q_num_heads = 2, kv_num_heads = 2> (q, k, k, bias)", FLOAT16),
    "onnxruntime": ("2,4,16", 'com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, k, "", "", bias)', FLOAT16),
    "causal": ("2,2,4,8", "Attention <is_causal = 1> (q, k, k, bias)", FLOAT),
}


@pytest.mark.parametrize("form", ATTENTION)
@pytest.mark.parametrize("low", ["-3.4028235e38", "-1e30", "-1e9", "-1e4"])
def test_fused_attention_is_half_and_a_wholly_masked_row_keeps_its_result(form, low):
    shape, call, dtype = ATTENTION[form]
    on = np.random.default_rng(0).random((2, 1, 4, 4)) < 0.6
    on[1, 0, 2] = False
    halved = Halved(
        f"""g (float[{shape}] q, float[{shape}] k, bool[2,1,4,4] on) => (float[{shape}] y)
        <float zero = {{0}}, float low = {{{low}}}> {{ bias = Where(on, zero, low)  y = {call} }}""",
        23,
        {"com.microsoft": 1},
        feeds={"on": on},
    )
    assert halved.type_of(call.replace("(", " ").split()[0].rpartition(".")[2]) == dtype
    assert halved.report.verification.outputs["y"].relative_l2 < 2e-3


NORMS = {
    "rms": "q = Pow(x, two)  m = ReduceMean <axes = [-1]> (q)  v = Add(m, eps)  r = Sqrt(v)  y = Div(x, r)",
    "rsqrt": "q = Mul(x, x)  m = ReduceMean <axes = [-1]> (q)  v = Add(m, eps)  r = Sqrt(v)  i = Reciprocal(r)"
    " y = Mul(x, i)",
    "l2": "n = ReduceL2 <axes = [-1]> (x)  c = Clip(n, eps)  s = Shape(x)  e = Expand(c, s)  y = Div(x, e)",
    "moments": "m = ReduceMean <axes = [-1]> (x)  q = Mul(x, x)  s = ReduceMean <axes = [-1]> (q)  p = Mul(m, m)"
    " v = Sub(s, p)  e = Add(v, eps)  r = Sqrt(e)  y = Div(x, r)",
    "complex": "t = Relu(x)  a = Pow(x, two)  b = Pow(t, two)  s = Add(a, b)  y = Sqrt(s)",
    "fused": "y = LayerNormalization <epsilon = 1e-12> (x, ones)",
}


@either_way
@pytest.mark.parametrize("form", NORMS)
def test_norms_neither_overflow_nor_divide_by_zero(form):
    halved = Halved(f"""g (float[N,4] x) => (float[N,4] y)
        <float two = {{2}}, float eps = {{1e-12}}, float[4] ones = {{1, 1, 1, 1}}> {{ {NORMS[form]} }}""")
    assert (halved.types["x"], halved.types["y"]) == (FLOAT16, FLOAT16)
    halved.assert_close(x=[[300.0, -400, 500, 100], [0, 0, 0, 0]])


@either_way
@pytest.mark.parametrize(
    "body",
    [
        "a = Abs(x)  b = Add(a, tiny)  y = Log(b)",
        "a = Mul(x, huge)  t = Tanh(x)  c = Add(a, t)  y = Mul(c, tiny)",
        "a = Mul(x, tiny)  n = Neg(a)  y = Mul(n, huge)",
        "e = Exp(x)  s = ReduceSum(e)  y = Div(e, s)",
        "p = Softmax(x)  y = Log(p)",
    ],
)
def test_extreme_constants_and_exponentials_keep_their_region(body):
    halved = Halved(f"g (float[N] x) => (float[N] y) <float huge = {{1e9}}, float tiny = {{1e-9}}> {{ {body} }}")
    halved.assert_close(x=[0.0, 20, -1.5])


def test_a_huge_limit_saturates_and_costs_no_cast():
    halved = Halved("g (float[N] x) => (float[N] y) <float a = {-1}, float b = {3e38}> { y = Clip(x, a, b) }")
    assert halved.casts == 0
    halved.assert_close(x=[-2.0, 60000])


def test_rounding_keeps_finite_numbers_finite():
    numbers = np.array([np.finfo(np.float32).min, np.inf, 1], np.float32)
    for name in ("float16", "bfloat16"):
        half = HalfType.named(name)
        assert half.rounded(numbers).astype(float).tolist() == [-half.largest, np.inf, 1]


def test_positions_stay_exact_on_their_way_to_a_sine():
    halved = Halved("""g (int64[N,1] position, float[N,2] x) => (float[N,2] y) <float[1,2] rates = {1, 0.013}>
        { p = Cast <to = 1> (position)  a = MatMul(p, rates)  s = Sin(a)  y = Mul(s, x) }""")
    assert halved.type_of("Mul") == FLOAT16
    halved.assert_close(position=[[4099], [100001]], x=np.ones((2, 2)))


def test_sizes_that_pass_through_floats_stay_exact():
    halved = Halved("""g (float[N] x) => (float[?] y) <float share = {0.7}, int64[1] zero = {0}>
        { s = Shape(x)  f = Cast <to = 1> (s)  m = Mul(f, share)  l = Floor(m)  n = Cast <to = 7> (l)
          t = Tanh(x)  y = Slice(t, zero, n) }""")
    halved.assert_close(x=np.ones(70001))


SQUARED = "g (float[N,4] x, float[N,4] z) => (float[N,4] y) { p = Mul(x, z)  a = Abs(p)  r = Sqrt(a)  y = Neg(r) }"


@pytest.mark.parametrize(("size", "reason"), [(1e3, "its values could overflow"), (1e-3, "its values would vanish")])
def test_the_users_data_shows_what_does_not_fit(size, reason):
    feed = dict.fromkeys("xz", np.full((2, 4), size, np.float32))
    halved = Halved(SQUARED, feeds=feed)
    assert (halved.section["ranges"], list(halved.section["kept"])) == ("user", [reason])
    assert (halved.type_of("Mul"), halved.type_of("Sqrt"), halved.type_of("Neg")) == (FLOAT, FLOAT, FLOAT16)
    assert Halved(SQUARED).casts == 0


def test_stages_of_any_size_measure_the_same(monkeypatch):
    feed = dict.fromkeys("xz", np.full((2, 4), 1e3, np.float32))
    whole = Halved(SQUARED, feeds=feed).proto
    monkeypatch.setattr(stages, "_MOST_ELEMENTS", 1)
    assert Halved(SQUARED, feeds=feed).proto == whole


def test_ranges_are_measured_inside_nested_bodies():
    halved = Halved(
        """g (float[2] x, bool c) => (float[2] y) <int64 n = {2}> { y = If(c) <
        else_branch = e () => (float[2] b) { b = Neg(x) },
        then_branch = t () => (float[2] a) { a = Loop(n, c, x) <body = l (int64 i, bool go, float[2] s)
            => (bool on, float[2] u) { on = Identity(go)  [product] p = Mul(s, x)  u = Sqrt(p) }> }> }""",
        feeds={"x": np.array([900.0, 1000]), "c": np.array(True)},
        strict=False,
    )
    assert "Mul 'product'" in halved.section["kept"]["its values could overflow"]


def test_an_output_that_overflows_stays_float32_with_a_warning():
    halved = Halved("g (float[N] x) => (float[N] y) <float k = {1e6}> { y = Mul(x, k) }")
    assert (halved.types["x"], halved.types["y"]) == (FLOAT16, FLOAT)
    assert "output 'y' stays float32" in halved.report.warnings[0]


def test_verification_sees_the_overflow_that_onnxruntime_hides(monkeypatch):
    monkeypatch.setattr(converter, "measure", lambda *_: TensorRanges())
    with pytest.raises(onnxkit.VerificationError, match=r"NaN, infinite or huge.*conversion to float16 is at fault"):
        onnxkit.slim(parse(SQUARED), fp16=True, feeds=dict.fromkeys("xz", np.full((2, 4), 1e3)))


@pytest.mark.parametrize(("size", "dtype"), [(1, FLOAT16), (6, FLOAT)])
def test_large_attention_scores_are_not_rounded(size, dtype):
    feed = {
        "q": np.float32([[size] * 4] * 3) + np.float32([0, 0.1, 0, 0]),
        "k": np.linspace(0.9, 1, 12, dtype=np.float32).reshape(4, 3),
    }
    text = "g (float[3,4] q, float[4,3] k) => (float[3,4] y) { s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }"
    assert Halved(text, feeds=feed).type_of("Softmax") == dtype


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_a_running_sum_that_feeds_a_sine_stays_float32(keep_io_types):
    text = """g (float[1,T,1] pitch) => (float[1,T,1] y)
        <float[2] harmonics = {4.1e-5, 3.7e-4}, int64 axis = {1}, float tau = {6.2831853}, float[2,1] w = {0.3, 0.4}> {
        step = Mul(pitch, harmonics) turns = CumSum(step, axis) phase = Mul(turns, tau)
        waves = Sin(phase) mixed = MatMul(waves, w) y = Tanh(mixed) }"""
    feed = {"pitch": np.full((1, 12000, 1), 220.3, np.float32)}
    result = onnxkit.slim(parse(text), fp16=True, keep_io_types=keep_io_types)
    np.testing.assert_allclose(run(result.to_proto(), feed)["y"], run(parse(text), feed)["y"], atol=5e-3)


@pytest.mark.parametrize(
    "body",
    [
        "c = CumSum(x, last) t = Transpose<perm=[0,2,1]>(c) p = MatMul(t, harmonics)",
        'c = CumSum(x, last) p = Einsum<equation="bcn,ch->bnh">(c, harmonics)',
        "u = ConvTranspose<strides=[2]>(x, twice) p = CumSum(u, last)",
    ],
)
def test_a_phase_is_followed_through_products_that_only_spread_it(body):
    text = f"""g (float[1,1,n] x) => (float[1,a,b] y)
        <int64 last = {{2}}, float[1,3] harmonics = {{1, 2, 3}}, float[1,1,2] twice = {{1, 1}}>
        {{ {body} y = Sin(p) }}"""
    feed = {"x": np.full((1, 1, 8000), 0.3, np.float32)}
    result = onnxkit.slim(parse(text), fp16=True, keep_io_types=True)
    np.testing.assert_allclose(run(result.to_proto(), feed)["y"], run(parse(text), feed)["y"], atol=5e-3)


def test_large_scores_do_not_widen_other_layers_that_share_a_rotation():
    text = """g (float[3,4] q, float[4,3] k, float[3,4] v, float[3,4] t) => (float[3,3] y, float[3,4] z) {
        c = Tanh(t) turned = Mul(q, c) s = MatMul(turned, k) y = Softmax(s) other = Div(v, c) z = Relu(other) }"""
    feed = {name: np.full((3, 4), 6, np.float32) for name in "qvt"} | {"k": np.ones((4, 3), np.float32)}
    halved = Halved(text, feeds=feed)
    assert (halved.type_of("Mul"), halved.type_of("Div")) == (FLOAT, FLOAT16)
