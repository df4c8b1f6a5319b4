from rule_cases import cases, declines, rewrites

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "eps": 0.01, "root": 1.4142135}
NUMBERS |= {"cubic": 0.044715, "slope": 0.7978846, "rough": 1.414}
SCALARS = ", ".join(f"float {name} = {{{number}}}" for name, number in NUMBERS.items())


def graph(body, shape="N,3,4"):
    return (
        f"(float[{shape}] x) => (float[{shape}] y) <{SCALARS}, float[4] g = random, float[4] h = random> {{ {body} }}"
    )


GELU = "d = Div(x, {}) e = Erf(d) a = Add(e, one) "
TANH = "p = Pow(x, three) c = Mul(cubic, p) s = Add(x, c) m = Mul(s, slope) t = Tanh(m) a = Add(one, t) "
STEEP_GATE = "m = Mul(x, two) s = Sigmoid(m) y = Mul(s, x)"
RELU6 = "a = Add(x, three) c = Clip(a, zero, {}) "


@cases(
    rewrites("fuse_gelu", graph(GELU.format("root") + "m = Mul(x, a) y = Mul(m, half)"), "Gelu", 20),
    rewrites("fuse_gelu", graph(GELU.format("root") + "m = Mul(half, a) y = Mul(m, x)"), "Gelu", 20),
    declines("fuse_gelu", "old opset", graph(GELU.format("root") + "m = Mul(x, a) y = Mul(m, half)")),
    declines("fuse_gelu", "another constant", graph(GELU.format("rough") + "m = Mul(x, a) y = Mul(m, half)"), 20),
    rewrites("fuse_tanh_gelu", graph(TANH + "k = Mul(x, half) y = Mul(k, a)"), "Gelu", 20),
    declines("fuse_tanh_gelu", "another input", graph(TANH + "k = Mul(g, half) y = Mul(k, a)"), 20),
    rewrites("fuse_sigmoid_gate", graph("s = Sigmoid(x) y = Mul(s, x)"), "Swish", 24),
    rewrites("fuse_sigmoid_gate", graph(STEEP_GATE), "Swish", 24, target="onnxruntime"),
    declines("fuse_sigmoid_gate", "tract ignores alpha", graph(STEEP_GATE), 24),
    declines("fuse_sigmoid_gate", "no kernel", graph("s = Sigmoid(x) y = Mul(s, x)"), 25),
    declines("fuse_sigmoid_gate", "old opset", graph("s = Sigmoid(x) y = Mul(s, x)"), 23),
    rewrites("fuse_hard_sigmoid", graph(RELU6.format("six") + "y = Div(c, six)"), "HardSigmoid"),
    declines("fuse_hard_sigmoid", "another bound", graph(RELU6.format("three") + "y = Div(c, six)")),
    rewrites("fuse_hard_swish", graph(RELU6.format("six") + "m = Mul(x, c) y = Div(m, six)"), "HardSwish"),
    rewrites("fuse_hard_swish", graph(RELU6.format("six") + "m = Mul(x, c) y = Div(m, six)"), "HardSigmoid Mul", 13),
    declines("fuse_hard_sigmoid", "WebGPU lacks it", graph(RELU6.format("six") + "y = Div(c, six)"), 22),
    declines("fuse_hard_swish", "WebGPU lacks it", graph(RELU6.format("six") + "m = Mul(x, c) y = Div(m, six)"), 22),
    declines("fuse_hard_swish", "default slope", graph("s = HardSigmoid(x) y = Mul(x, s)")),
)
def test_activations(case):
    case.check()


def centred(mean_axes, axes):
    return f"""m = ReduceMean<axes={mean_axes}>(x) d = Sub(x, m) p = Mul(d, d) v = ReduceMean<axes={axes}>(p)
    a = Add(v, eps) r = Sqrt(a) """


RMS = """k = Constant<value_ints={}>() p = Pow(x, two) v = ReduceMean(p, k) a = Add(v, eps) r = Sqrt(a)
    i = Reciprocal(r) n = Mul(x, i) """
TWO_AXES = graph("""k = Constant<value_ints=[1, 2]>() m = ReduceMean(x, k) d = Sub(x, m) p = Mul(d, d)
    v = ReduceMean(p, k) a = Add(v, eps) r = Sqrt(a) y = Div(d, r)""")
KERAS = "i = Reciprocal(r) k = Mul(i, g) l = Mul(x, k) q = Mul(m, k) s = Sub(h, q) y = Add(l, s)"


@cases(
    rewrites(
        "fuse_layer_norm",
        graph(centred([-1], [2]) + "n = Div(d, r) s = Mul(n, g) y = Add(s, h)"),
        "LayerNormalization",
        after=["complete_norm"],
    ),
    rewrites("fuse_layer_norm", TWO_AXES, "LayerNormalization", 23, target="onnxruntime"),
    declines("fuse_layer_norm", "QNN takes one axis", graph(centred([1, 2], [-1, -2]) + "y = Div(d, r)")),
    declines("fuse_layer_norm", "not the last axis", graph(centred([1], [1]) + "y = Div(d, r)")),
    declines("fuse_layer_norm", "two sets of axes", graph(centred([1, 2], [2]) + "y = Div(d, r)")),
    declines("fuse_layer_norm", "another reader", graph(centred([2], [2]) + "n = Div(d, r) y = Add(n, m)")),
    rewrites("fuse_keras_layer_norm", graph(centred([2], [2]) + KERAS), "LayerNormalization"),
    rewrites(
        "fuse_rms_norm", graph(RMS.format([-1]) + "y = Mul(g, n)"), "RMSNormalization", 23, after=["complete_norm"]
    ),
    declines("fuse_rms_norm", "not the last axis", graph(RMS.format([1]) + "y = Mul(g, n)"), 23),
    rewrites("complete_norm", graph("n = LayerNormalization(x, g) y = Add(h, n)"), "LayerNormalization"),
    declines("complete_norm", "has a scale", graph("n = LayerNormalization(x, g) y = Mul(h, n)")),
)
def test_norms(case):
    case.check()


def rotary(body, angles="float[1,1,S,4] t", shape="B,2,S,8"):
    bounds = ", ".join(f"int64[1] i{number} = {{{number}}}" for number in (0, 1, 2, 3, 4, 8))
    return f"""(float[{shape}] x, {angles}) => (float[{shape}] y)
        <{bounds}, int64[1] last = {{-1}}, int64[5] twice = {{1,1,1,1,2}}, int64[4] merged = {{0,0,0,8}}>
        {{ {body} }}"""


HALVES = "a = Slice(x, i0, i4, i3) b = Slice(x, i4, i8, i3) "
PAIRS = "a = Slice(x, i0, i8, i3, i2) b = Slice(x, i1, i8, i3, i2) "
TURN = "c = Cos(w) s = Sin(w) p = Mul(x, c) q = Mul(r, s) y = Add(p, q)"
ROTATED = HALVES + "n = Neg(b) r = Concat<axis=-1>(n, a) "
WOVEN = (
    PAIRS + "n = Neg(b) u = Unsqueeze(n, last) v = Unsqueeze(a, last) j = Concat<axis=-1>(u, v) r = Reshape(j, merged) "
)
PAIRWISE = (
    "c = Cos(t) s = Sin(t) ac = Mul(a, c) bs = Mul(b, s) bc = Mul(b, c) sa = Mul(s, a) l = Sub(ac, bs) h = Add(sa, bc) "
)
TABLES = "Cos Sin Reshape Reshape Shape Gather Concat Expand Expand RotaryEmbedding"


@cases(
    rewrites("fuse_rotary", rotary(ROTATED + "w = Concat<axis=-1>(t, t) " + TURN), TABLES, 23),
    rewrites(
        "fuse_rotary",
        rotary(ROTATED + "w = Concat<axis=3>(t, t) " + TURN, "float[B,S,1,4] t", "B,S,2,8"),
        "Cos Sin Reshape Reshape Reshape RotaryEmbedding Reshape",
        23,
    ),
    declines("fuse_rotary", "halves may differ", rotary(ROTATED + TURN, "float[1,1,S,8] w"), 23),
    declines(
        "fuse_rotary",
        "turns the other way",
        rotary(HALVES + "n = Neg(a) r = Concat<axis=-1>(n, b) w = Concat<axis=-1>(t, t) " + TURN),
        23,
    ),
    declines(
        "fuse_rotary", "angles per head", rotary(ROTATED + "w = Concat<axis=-1>(t, t) " + TURN, "float[1,2,S,4] t"), 23
    ),
    rewrites(
        "fuse_interleaved_rotary",
        rotary(WOVEN + "e = Unsqueeze(t, last) k = Tile(e, twice) w = Reshape(k, merged) " + TURN),
        TABLES,
        23,
    ),
    declines("fuse_interleaved_rotary", "tables in halves", rotary(WOVEN + "w = Concat<axis=-1>(t, t) " + TURN), 23),
    rewrites(
        "fuse_pairwise_rotary",
        rotary(HALVES + PAIRWISE + "y = Concat<axis=3>(l, h)"),
        TABLES,
        23,
    ),
    declines(
        "fuse_pairwise_rotary", "pairs joined as halves", rotary(PAIRS + PAIRWISE + "y = Concat<axis=3>(l, h)"), 23
    ),
    rewrites(
        "widen_rotary",
        rotary(HALVES + "r = RotaryEmbedding(a, t, t) y = Concat<axis=3>(r, b)", "float[B,S,2] t"),
        "RotaryEmbedding",
        23,
    ),
    declines(
        "widen_rotary",
        "the back half",
        rotary(HALVES + "r = RotaryEmbedding(b, t, t) y = Concat<axis=3>(r, a)", "float[B,S,2] t"),
        23,
    ),
)
def test_rotary(case):
    case.check()
