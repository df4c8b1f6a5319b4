from rule_cases import cases, declines, rewrites

LIMITS = "(float[n] x) => (float[n] y) <float low = {-1}, float high = {1}, float[2] pair = {0, 1}>"
FLAX = """(float[n,3,4] x) => (float[n,3,4] y)
    <float zero = {0}, float eps = {1e-6}, float four = {4}, float[4] gain = random, int64[1] last = {2},
    int64[3] column = {-1,3,1}, int64[3] row = {-1,1,3}> { square = Mul(x, x) %s
    c = Sub(x, centre) e = Add(spread, eps) r = Sqrt(e) i = Reciprocal(r) k = Mul(i, gain) y = Mul(c, k) }"""
VARIANCE = "mm = Mul(mean, mean) d = Sub(power, mm) v = Max(zero, d)"
KEPT = f"""mean = ReduceMean<axes=[2]>(x) power = ReduceMean<axes=[%s]>(square) {VARIANCE}
    centre = Identity(mean) spread = Identity(v)"""
SUMMED = f"""s = ReduceSum<keepdims=0>(x, last) mean = Div(s, four) t = ReduceSum<keepdims=0>(square, last)
    power = Div(t, %s) {VARIANCE} centre = Reshape(mean, column) spread = Unsqueeze(v, last)"""


@cases(
    declines(
        "fuse_clip",
        "no kernel",
        "(double[n] x) => (double[n] y) <double a = {0}, double c = {6}> { m = Max(x, a) y = Min(m, c) }",
        11,
    ),
    rewrites("fuse_clip", LIMITS + "{ a = Min(x, high) y = Max(low, a) }", "Clip"),
    rewrites("fuse_clip", LIMITS + "{ a = Max(x, low) y = Min(a, high) }", "Clip", opset=11),
    declines("fuse_clip", "WebGPU lacks it", LIMITS + "{ a = Max(x, low) y = Min(a, high) }", opset=9),
    rewrites("fuse_clip", LIMITS + "{ a = Relu(x) y = Min(a, high) }", "Clip"),
    declines("fuse_clip", "crossed limits", LIMITS + "{ a = Max(x, high) y = Min(a, low) }"),
    declines("fuse_clip", "a limit per element", LIMITS + "{ a = Max(x, pair) y = Min(a, high) }"),
    rewrites("fuse_flax_layer_norm", FLAX % (KEPT % 2), "LayerNormalization Mul", after=["remove_identity"]),
    rewrites("fuse_flax_layer_norm", FLAX % (SUMMED % "four"), "LayerNormalization Mul"),
    declines("fuse_flax_layer_norm", "other axes", FLAX % (KEPT % 1), after=["remove_identity"]),
    declines("fuse_flax_layer_norm", "another count", FLAX % (SUMMED % "eps")),
)
def test_clips_and_flax_norms(case):
    case.check()
