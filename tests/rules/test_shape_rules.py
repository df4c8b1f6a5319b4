from rule_cases import cases, declines, rewrites

INDICES = (
    "int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2}, int64[1] i3 = {3}, int64[1] end = {9223372036854775807}"
)
SIZES = "s = Shape(x) n = Gather(s, i0) m = Gather(s, i1)"


def graph(inputs, outputs, body, constants=""):
    return f"({inputs}) => ({outputs}) <{INDICES}{constants and ', '}{constants}> {{ {body} }}"


@cases(
    rewrites("fold_sizes", graph("float[N,4] x", "int64[1] y", f"{SIZES} y = Mul(m, i2)"), ""),
    rewrites("fold_sizes", graph("float[N,M] x", "bool[1] y", f"{SIZES} t = Add(n, m) y = Less(t, m)"), ""),
    declines("fold_sizes", "dynamic", graph("float[N,M] x", "bool[1] y", f"{SIZES} y = Less(n, m)")),
    declines(
        "fold_sizes", "a slice may be shorter", graph("float[N] x", "int64[1] y", "a = Slice(x, i0, i3) y = Shape(a)")
    ),
    rewrites(
        "reuse_sizes",
        graph("float[N] x, float[N] z", "int64[1] y", "a = Shape(x) b = Shape(z) y = Add(a, b)"),
        "Shape Add",
    ),
    declines(
        "reuse_sizes",
        "distinct",
        graph("float[N] x, float[N] z", "int64[1] y", "a = Shape(x) b = Shape(z) y = Add(a, b)"),
        distinct_dims=True,
    ),
    declines(
        "reuse_sizes",
        "either may be 1",
        graph("float[N] x, float[M] z", "int64[1] y", "a = Shape(x) t = Add(x, z) b = Shape(t) y = Add(a, b)"),
    ),
    rewrites(
        "rebuild_sizes", graph("float[N,M,4] x", "int64[2] y", f"{SIZES} y = Concat<axis=0>(n, m)"), "Shape Gather"
    ),
    rewrites(
        "rebuild_sizes",
        graph(
            "float[N,M,4] x", "int64[2] y", "n = Shape<end=1>(x) m = Shape<start=1, end=2>(x) y = Concat<axis=0>(n, m)"
        ),
        "Shape",
    ),
    rewrites("rebuild_sizes", graph("float[N,M] x", "int64[2] y", "a = Relu(x) y = Shape(a)"), "Shape"),
    rewrites(
        "fix_reshape_target",
        graph("float[N,M,6] x", "float[N,M,2,3] y", f"{SIZES} t = Concat<axis=0>(n, m, i2, i3) y = Reshape(x, t)"),
        "Reshape",
    ),
    rewrites(
        "fix_reshape_target",
        graph(
            "float[N,M,2] x",
            "float[K,2] y",
            f"{SIZES} p = Mul(n, m) t = Concat<axis=0>(p, i2) y = Reshape<allowzero=1>(x, t)",
        ),
        "Reshape",
    ),
    declines(
        "fix_reshape_target",
        "-1 fails on an empty tensor",
        graph(
            "float[N,M,2] x",
            "float[N,K] y",
            f"{SIZES} p = Mul(m, i2) t = Concat<axis=0>(n, p) y = Reshape<allowzero=1>(x, t)",
        ),
    ),
    rewrites(
        "share_reshape_target",
        graph(
            "float[N,M,2] x",
            "float[N,K] y",
            f"{SIZES} p = Mul(m, i2) t = Concat<axis=0>(n, p) y = Reshape<allowzero=1>(x, t)",
        ),
        "Flatten",
        23,
        target="onnxruntime",
    ),
    rewrites(
        "fix_expand_target",
        graph("float[N,1] x", "float[N,3] y", f"{SIZES} t = Concat<axis=0>(n, i3) y = Expand(x, t)"),
        "Expand",
    ),
    declines(
        "fix_expand_target",
        "grows",
        graph("float[N,1] x", "float[N,N] y", f"{SIZES} t = Concat<axis=0>(n, n) y = Expand(x, t)"),
    ),
)
def test_shape_arithmetic(case):
    case.check()


@cases(
    rewrites(
        "shorten_view_chain",
        graph(
            "float[N,6] x",
            "float[N,3,2] y",
            "a = Unsqueeze(x, i0) b = Squeeze(a, i0) y = Reshape(b, t)",
            "int64[3] t = {0,3,2}",
        ),
        "Reshape",
    ),
    rewrites(
        "shorten_view_chain",
        graph(
            "float[N,2,3,4] x",
            "float[N,4,2,3] y",
            "a = Reshape(x, t) b = Transpose<perm=[0,2,1]>(a) y = Reshape(b, u)",
            "int64[3] t = {0,6,4}, int64[4] u = {0,4,2,3}",
        ),
        "Transpose",
    ),
    declines(
        "shorten_view_chain",
        "a shuffle",
        graph(
            "float[N,6] x",
            "float[N,6] y",
            "a = Reshape(x, t) b = Transpose<perm=[0,2,1]>(a) y = Flatten(b)",
            "int64[3] t = {0,2,3}",
        ),
    ),
    declines(
        "shorten_view_chain",
        "uneven regrouping",
        graph(
            "float[2,3] x", "float[3,2] y", "a = Transpose(x) b = Reshape(a, t) y = Transpose(b)", "int64[2] t = {2,3}"
        ),
    ),
    rewrites(
        "merge_transposes",
        graph("float[A,B,C] x", "float[C,A,B] y", "a = Transpose(x) y = Transpose<perm=[0,2,1]>(a)"),
        "Transpose",
    ),
    rewrites(
        "skip_overwritten_reshape",
        graph("float[2,6] x, int64[2] s", "float[3,4] y", "a = Reshape(x, s) y = Reshape(a, t)", "int64[2] t = {3,-1}"),
        "Reshape",
    ),
    declines(
        "skip_overwritten_reshape",
        "copies a size",
        graph("float[2,6] x, int64[2] s", "float[A,B] y", "a = Reshape(x, s) y = Reshape(a, t)", "int64[2] t = {0,-1}"),
    ),
    rewrites(
        "reshape_in_disguise",
        graph("float[N,1,3] x", "float[N,3] y", "y = Gather<axis=1>(x, z)", "int64 z = {0}"),
        "Reshape",
    ),
    declines(
        "reshape_in_disguise",
        "a real choice",
        graph("float[N,2,3] x", "float[N,3] y", "y = Gather<axis=1>(x, z)", "int64 z = {0}"),
    ),
    rewrites(
        "cancel_transposes",
        graph(
            "float[N,3,4] x",
            "float[N,3,4] y",
            """a = Transpose<perm=[0,2,1]>(x) m = ReduceMean<axes=[2]>(a)
        d = Sub(a, m) e = Mul(d, w) f = Softmax(e) y = Transpose<perm=[0,2,1]>(f)""",
            "float[3] w = random",
        ),
        "ReduceMean Sub Mul Softmax",
    ),
    declines(
        "cancel_transposes",
        "another reader",
        graph("float[2,3] x", "float[2,3] y, float[3,2] r", "a = Transpose(x) r = Relu(a) y = Transpose(r)"),
    ),
    declines(
        "cancel_transposes",
        "old Softmax flattens",
        graph("float[2,3,4] x", "float[2,3,4] y", "a = Transpose(x) r = Softmax(a) y = Transpose(r)"),
        opset=11,
    ),
    rewrites(
        "cancel_reshapes",
        graph(
            "float[6,4] x",
            "float[6,4] y",
            "a = Reshape(x, t) r = Add(a, w) y = Flatten<axis=2>(r)",
            "int64[3] t = {2,3,4}, float[1,1,4] w = random",
        ),
        "Add",
    ),
    declines(
        "cancel_reshapes",
        "broadcast along a merged axis",
        graph(
            "float[6,4] x",
            "float[6,4] y",
            "a = Reshape(x, t) r = Add(a, w) y = Flatten<axis=2>(r)",
            "int64[3] t = {2,3,4}, float[3,1] w = random",
        ),
    ),
    rewrites(
        "transpose_once",
        graph(
            "float[N,3] x, float[M,3] z", "float[3,K] y", "a = Transpose(x) b = Transpose(z) y = Concat<axis=1>(a, b)"
        ),
        "Concat Transpose",
    ),
    declines(
        "transpose_once",
        "unlike",
        graph("float[2,2,2] x", "float[2,2,2] y", "a = Transpose(x) b = Transpose<perm=[1,0,2]>(x) y = Add(a, b)"),
    ),
    rewrites(
        "transpose_before_split",
        graph(
            "float[N,4] x", "float[2,N] y, float[2,N] z", "a, b = Split<axis=1>(x) y = Transpose(a) z = Transpose(b)"
        ),
        "Transpose Split",
    ),
    declines(
        "transpose_before_split",
        "one part",
        graph("float[N,4] x", "float[2,N] y, float[N,2] z", "a, z = Split<axis=1>(x) y = Transpose(a)"),
    ),
)
def test_layout(case):
    case.check()


HALVES = "a = Slice(x, i0, i2, i1) b = Slice(x, i2, end, i1)"
BACKWARDS = "int64[1] back = {-1}, int64[1] front = {-9223372036854775807}"


@cases(
    rewrites("remove_idle_slice", graph("float[N] x", "float[N] y", "a = Slice(x, i0, end) y = Relu(a)"), "Relu"),
    declines(
        "remove_idle_slice",
        "reverses",
        graph("float[N] x", "float[N] y", "a = Slice(x, back, front, i0, back) y = Relu(a)", BACKWARDS),
    ),
    declines(
        "remove_idle_slice",
        "may be longer",
        graph("float[N] x", "float[M] y", "a = Slice(x, i0, k) y = Relu(a)", "int64[1] k = {512}"),
    ),
    rewrites(
        "merge_slices", graph("float[N] x", "float[M] y", "a = Slice(x, i1, end, i0, i2) y = Slice(a, i1, i3)"), "Slice"
    ),
    rewrites(
        "merge_slices",
        graph("float[7] x", "float[2] y", "a = Slice(x, back, front, i0, back) y = Slice(a, i1, i3)", BACKWARDS),
        "Slice",
        23,
        target="onnxruntime",
    ),
    declines(
        "merge_slices",
        "WebGPU reverses only from the end",
        graph("float[7] x", "float[2] y", "a = Slice(x, back, front, i0, back) y = Slice(a, i1, i3)", BACKWARDS),
    ),
    declines(
        "merge_slices",
        "from both ends",
        graph("float[N] x", "float[M] y", "a = Slice(x, i0, i3) y = Slice(a, back, end)", BACKWARDS),
    ),
    rewrites("split_siblings", graph("float[N,4] x", "float[N,2] y", f"{HALVES} y = Mul(a, b)"), "Split Mul"),
    declines(
        "split_siblings",
        "overlap",
        graph("float[N,4] x", "float[N,3] y", "a = Slice(x, i0, i3, i1) b = Slice(x, i1, end, i1) y = Mul(a, b)"),
    ),
    rewrites(
        "rejoin_parts", graph("float[N,4] x", "float[N,4] y", f"{HALVES} c = Concat<axis=-1>(a, b) y = Relu(c)"), "Relu"
    ),
    rewrites(
        "rejoin_parts",
        graph("float[N,4] x", "float[N,8] y", "a, b = Split<axis=1>(x) y = Concat<axis=1>(x, a, b)"),
        "Concat",
    ),
    declines("rejoin_parts", "swapped", graph("float[N,4] x", "float[N,4] y", f"{HALVES} y = Concat<axis=1>(b, a)")),
    declines(
        "rejoin_parts",
        "another axis",
        graph("float[4,4] x", "float[8,2] y", "a, b = Split<axis=1>(x) y = Concat<axis=0>(a, b)"),
    ),
    rewrites(
        "flatten_concats",
        graph("float[N,2] x", "float[N,6] y", "a = Concat<axis=1>(x, x) y = Concat<axis=-1>(a, x)"),
        "Concat",
    ),
    declines(
        "flatten_concats",
        "another axis",
        graph("float[N,2] x", "float[M,4] y", "a = Concat<axis=1>(x, x) b = Neg(a) y = Concat<axis=0>(a, b)"),
    ),
    rewrites(
        "take_part_back",
        graph(
            "float[N,2] x, float[N,3] z",
            "float[N,3] y",
            "c = Concat<axis=1>(x, z) a = Slice(c, i2, end, i1) y = Relu(a)",
        ),
        "Relu",
    ),
    declines(
        "take_part_back",
        "straddles",
        graph("float[N,2] x, float[N,2] z", "float[N,2] y", "c = Concat<axis=1>(x, z) y = Slice(c, i1, i3, i1)"),
    ),
)
def test_slicing(case):
    case.check()


TOKENS = "float[N,5,4] x, float[N,5,4] z"
DENSE = "p = MatMul(x, w) a = Add(p, z) n = LayerNormalization<axis=2>(a, g)"
WEIGHTS = "float[4,4] w = random, float[4] g = random, int64 last = {-1}"


@cases(
    rewrites(
        "take_rows_early",
        graph(TOKENS, "float[N,4] y", f"{DENSE} y = Gather<axis=1>(n, last)", WEIGHTS),
        "Gather Gather MatMul Add LayerNormalization",
    ),
    rewrites(
        "take_rows_early",
        graph(TOKENS, "float[N,1,4] y", f"{DENSE} y = Slice(n, i0, i1, i1)", WEIGHTS),
        "Slice Slice MatMul Add LayerNormalization",
    ),
    declines(
        "take_rows_early", "a column", graph(TOKENS, "float[N,5] y", f"{DENSE} y = Gather<axis=2>(n, last)", WEIGHTS)
    ),
    declines(
        "take_rows_early",
        "all rows are used",
        graph(TOKENS, "float[N,4] y, float[N,5,4] a", f"{DENSE} y = Gather<axis=1>(n, last)", WEIGHTS),
    ),
    declines(
        "take_rows_early",
        "rows mix",
        graph(TOKENS, "float[N,4] y", "p = MatMul(x, w) s = Softmax<axis=1>(p) y = Gather<axis=1>(s, last)", WEIGHTS),
    ),
)
def test_narrowing(case):
    case.check()
