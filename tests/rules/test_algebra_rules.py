import numpy as np
import onnx
from models import ops, parse
from rule_cases import cases, declines, rewrites

import onnxkit

X = "(float[N,4] x) => (float[N,4] y)"
IMAGE = "(float[N,4,6,6] x) => (float[N,4,H,W] y)"
NORM = "float[4] g = random, float[4] h = random, float[4] m = random, float[4] v = positive"
KERNEL = "float[4,4,3,3] w = random"


@cases(
    rewrites(
        "fold_batch_norm",
        IMAGE + f"<{KERNEL}, {NORM}> {{ c = Conv(x, w) y = BatchNormalization(c, g, h, m, v) }}",
        "Conv",
    ),
    rewrites(
        "fold_batch_norm",
        IMAGE
        + f"""<float[4,2,3,3] w = random, {NORM}>
        {{ c = ConvTranspose<group=2>(x, w, g) y = BatchNormalization<epsilon=0.5>(c, g, h, m, v) }}""",
        "ConvTranspose",
    ),
    rewrites(
        "fold_batch_norm",
        X
        + f"""<float[4,4] w = random, {NORM}>
        {{ c = Gemm<alpha=2.0, beta=3.0, transB=1>(x, w, g) y = BatchNormalization(c, g, h, m, v) }}""",
        "Gemm",
    ),
    declines(
        "fold_batch_norm",
        "another reader",
        IMAGE + f"<{KERNEL}, {NORM}> {{ c = Conv(x, w) n = BatchNormalization(c, g, h, m, v) y = Add(c, n) }}",
    ),
    declines(
        "fold_batch_norm",
        "run-time weight",
        f"""(float[N,4,6] x, float[4,4,1] w) => (float[N,4,6] y) <{NORM}>
        {{ c = Conv(x, w) y = BatchNormalization(c, g, h, m, v) }}""",
    ),
    declines(
        "fold_batch_norm",
        "another axis",
        f"""(float[N,4,4] x) => (float[N,4,4] y) <float[4,4] w = random, {NORM}>
        {{ c = MatMul(x, w) y = BatchNormalization(c, g, h, m, v) }}""",
    ),
    rewrites(
        "fold_scale_and_bias",
        IMAGE + f"<{KERNEL}, float[4,1,1] k = positive> {{ c = Conv(x, w) d = Div(c, k) y = Sub(k, d) }}",
        "Conv",
    ),
    rewrites(
        "fold_scale_and_bias",
        X + f"<float[4,4] w = random, {NORM}> {{ c = MatMul(x, w) d = Add(c, g) y = Mul(d, h) }}",
        "MatMul Add",
    ),
    rewrites(
        "fold_scale_and_bias",
        X + f"<{NORM}> {{ c = LayerNormalization(x, g) d = Mul(c, v) y = Add(d, h) }}",
        "LayerNormalization",
    ),
    declines(
        "fold_scale_and_bias", "along the width", IMAGE + f"<{KERNEL}, {NORM}> {{ c = Conv(x, w) y = Mul(c, g) }}"
    ),
    declines(
        "fold_scale_and_bias",
        "rounding trick",
        IMAGE + f"<{KERNEL}, float k = {{12582912}}> {{ c = Conv(x, w) d = Add(c, k) y = Sub(d, k) }}",
    ),
    declines(
        "fold_scale_and_bias",
        "a large shared weight",
        X
        + """<float[4,300] w = random, float[300,4] u = random, float k = {2}>
        { a = MatMul(x, w) s = Mul(a, k) r = Relu(x) b = MatMul(r, w) c = Add(s, b) y = MatMul(c, u) }""",
    ),
    rewrites(
        "hoist_scale",
        """(float[N,4] x) => (float[N,N] y) <float[4,4] w = random, float k = {8}>
        { a = MatMul(x, w) t = Transpose(a) p = MatMul(x, t) y = Div(p, k) }""",
        "MatMul Transpose MatMul",
    ),
    declines(
        "hoist_scale",
        "past a Relu",
        X + "<float[4,4] w = random, float k = {-2}> { a = MatMul(x, w) r = Relu(a) y = Mul(r, k) }",
    ),
    rewrites(
        "merge_operand_scales",
        """(float[N,4] x, float[4,M] z) => (float[N,M] y) <float k = {0.5}>
        { a = Mul(x, k) b = Mul(z, k) y = MatMul(a, b) }""",
        "Mul MatMul",
    ),
    declines(
        "merge_operand_scales",
        "float16",
        """(float16[N,4] x, float16[4,M] z) => (float16[N,M] y) <float16 k = {14336}>
        { a = Mul(x, k) b = Mul(z, k) y = MatMul(a, b) }""",
    ),
    rewrites(
        "fold_input_scale",
        IMAGE + f"<{KERNEL}, float[4,1,1] k = positive> {{ d = Div(x, k) y = Conv<pads=[1,1,1,1]>(d, w) }}",
        "Conv",
    ),
    declines(
        "fold_input_scale",
        "a shift",
        IMAGE + f"<{KERNEL}, float k = {{2}}> {{ d = Sub(x, k) y = Conv<pads=[1,1,1,1]>(d, w) }}",
    ),
)
def test_weights(case):
    case.check()


FLATTENED = "f = Flatten<axis=2>(x) g = Gemm<transB=1{}>(f, w, c) y = Reshape(g, t)"
SANDWICH = "(float[2,3,4] x) => (float[2,3,5] y) <float[5,4] w = random, float[5] c = random, int64[3] t = {2,3,5}>"
PADS = "int64[8] p = {0,0,1,0,0,0,1,1}"


@cases(
    rewrites(
        "fuse_gemm", X + "<float[4,4] w = random, float[4] c = random> { m = MatMul(x, w) y = Add(c, m) }", "Gemm"
    ),
    declines(
        "fuse_gemm",
        "enlarges",
        "(float[1,4] x, float[N,4] c) => (float[N,4] y) <float[4,4] w = random> { m = MatMul(x, w) y = Add(m, c) }",
    ),
    declines("fuse_gemm", "integers", "(int32[2,2] x) => (int32[2,2] y) { m = MatMul(x, x) y = Add(m, x) }"),
    rewrites("transpose_into_gemm", "(float[N,4] x) => (float[N,N] y) { t = Transpose(x) y = MatMul(x, t) }", "Gemm"),
    declines(
        "transpose_into_gemm",
        "batched",
        "(float[2,N,4] x) => (float[2,N,N] y) { t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t) }",
    ),
    rewrites("unwrap_gemm", f"{SANDWICH} {{ {FLATTENED.format('')} }}", "MatMul Add"),
    declines("unwrap_gemm", "alpha", f"{SANDWICH} {{ {FLATTENED.format(', alpha=2.0')} }}"),
    rewrites("fold_pad", IMAGE + f"<{KERNEL}, {PADS}> {{ a = Pad(x, p) y = Conv<pads=[1,0,0,1]>(a, w) }}", "Conv"),
    rewrites(
        "fold_pad",
        IMAGE + f"<{PADS}> {{ a = Pad(x, p) y = AveragePool<kernel_shape=[3,3]>(a) }}",
        "AveragePool",
        23,
        target="onnxruntime",
    ),
    rewrites(
        "fold_pad",
        IMAGE + f"<{PADS}> {{ r = Relu(x) a = Pad(r, p) y = MaxPool<kernel_shape=[3,3]>(a) }}",
        "Relu MaxPool",
    ),
    declines("fold_pad", "reflects", IMAGE + f'<{KERNEL}, {PADS}> {{ a = Pad<mode="reflect">(x, p) y = Conv(a, w) }}'),
    declines(
        "fold_pad", "not zero", IMAGE + f"<{KERNEL}, {PADS}, float k = {{1}}> {{ a = Pad(x, p, k) y = Conv(a, w) }}"
    ),
    declines("fold_pad", "zeros may win", IMAGE + f"<{PADS}> {{ a = Pad(x, p) y = MaxPool<kernel_shape=[3,3]>(a) }}"),
    declines(
        "fold_pad",
        "uncounted padding",
        IMAGE + f"<{PADS}> {{ a = Pad(x, p) y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a) }}",
    ),
    declines(
        "fold_pad",
        "overhang",
        f"""(float[1,1,1,1] x) => (float[1,1,H,W] y) <{PADS}>
        {{ a = Pad(x, p) y = AveragePool<kernel_shape=[3,3], strides=[2,2]>(a) }}""",
        23,
        target="onnxruntime",
    ),
)
def test_gemm_and_padding(case):
    case.check()


def tied(change):
    table = np.random.default_rng(0).standard_normal((256, 64), np.float32)
    copy = table.T.copy()
    copy[-1, -1] += change
    model = parse("g (int64[B,S] ids) => (float[B,S,256] y) { e = Gather(table, ids) y = MatMul(e, copy) }")
    model.graph.initializer.extend(
        [onnx.numpy_helper.from_array(table, "table"), onnx.numpy_helper.from_array(copy, "copy")]
    )
    return onnxkit.slim(model, strict=True)


def test_a_tied_weight_is_stored_once():
    result = tied(change=0)
    assert result.report.rules["share_tied_weight"] == 1
    assert result.report.after.size_bytes < 0.52 * result.report.before.size_bytes
    assert not onnxkit.slim(result.model).changed


def test_a_weight_that_differs_in_one_element_is_not_tied():
    assert ops(tied(change=1e-3)) == {"Gather": 1, "MatMul": 1}


def steps(first, second, a, b, dtype="float"):
    return f"""({dtype}[N] x) => ({dtype}[N] y) <{dtype} a = {{{a}}}, {dtype} b = {{{b}}}>
    {{ t = {first}(x, a) y = {second}(t, b) }}"""


BOUNDS = "<float a = {-1}, float b = {0.5}, float c = {2}, float d = {3}>"
FLAGS = "(bool[N,4] c, float[N,4] x, float[N,4] z) => (float[N,4] y)"


@cases(
    rewrites("merge_constant_steps", steps("Mul", "Div", 3, 2), "Mul"),
    rewrites("merge_constant_steps", steps("Add", "Sub", 3, 1), "Add"),
    declines("merge_constant_steps", "cancels", steps("Add", "Sub", 1024, 1023.5)),
    declines("merge_constant_steps", "rounds", steps("Add", "Sub", 12582912, 12582912)),
    declines("merge_constant_steps", "overflows", steps("Mul", "Mul", 1e30, 1e-30)),
    declines("merge_constant_steps", "float16", steps("Mul", "Mul", 16384, 14336, "float16")),
    rewrites("merge_integer_steps", steps("Add", "Add", 3, -5, "int64"), "Add"),
    declines("merge_integer_steps", "mixed", steps("Add", "Mul", 3, 5, "int64")),
    rewrites("divide_directly", X + "{ e = Exp(x) r = Reciprocal(e) y = Mul(r, x) }", "Exp Div"),
    declines(
        "divide_directly", "integers", "(int64[N] x) => (int64[N] y) <int64 k = {1}> { r = Div(k, x) y = Mul(x, r) }"
    ),
    rewrites("cancel_negations", X + "{ a = Neg(x) b = Neg(a) y = Exp(b) }", "Exp"),
    rewrites("absorb_negation", X + "{ e = Exp(x) a = Neg(e) y = Add(a, x) }", "Exp Sub"),
    declines("absorb_negation", "minuend", X + "{ a = Neg(x) y = Sub(a, x) }"),
    rewrites("merge_clips", X + BOUNDS + "{ r = Relu(x) y = Clip(r, a, b) }", "Clip"),
    declines("merge_clips", "disjoint", X + BOUNDS + "{ r = Clip(x, a, b) y = Clip(r, c, d) }"),
    rewrites(
        "drop_implied_expand",
        "(float[N,4] x, float[4] z) => (float[N,4] y) { s = Shape(x) e = Expand(z, s) y = Add(x, e) }",
        "Add",
    ),
    declines(
        "drop_implied_expand",
        "needed",
        "(float[N,4] x, float[4] z) => (float[N,4] y) { s = Shape(x) e = Expand(z, s) y = Add(z, e) }",
    ),
    rewrites(
        "compute_before_expand",
        X + "<float k = {2}> { s = Shape(x) e = ConstantOfShape(s) a = Exp(e) y = Mul(a, k) }",
        "Shape Expand",
    ),
    rewrites("cancel_logic", "(bool[N] c) => (bool[N] y) { a = Not(c) b = Not(a) d = And(b, b) y = Not(d) }", "Not"),
    rewrites(
        "invert_comparison", "(int64[N] x, int64[N] z) => (bool[N] y) { a = Less(x, z) y = Not(a) }", "GreaterOrEqual"
    ),
    declines("invert_comparison", "NaN", "(float[N] x, float[N] z) => (bool[N] y) { a = Less(x, z) y = Not(a) }"),
    rewrites(
        "compare_flag_directly",
        "(bool[N] c) => (bool[N] y) <int64 k = {0}> { a = Cast<to=7>(c) y = Equal(a, k) }",
        "Not",
    ),
    declines(
        "compare_flag_directly",
        "a number",
        "(int32[N] c) => (bool[N] y) <int64 k = {0}> { a = Cast<to=7>(c) y = Equal(a, k) }",
    ),
    rewrites("swap_where", FLAGS + "{ n = Not(c) y = Where(n, x, z) }", "Where"),
    rewrites("remove_decided_where", FLAGS + "<bool[4] k = {0,0,0,0}> { w = Where(k, x, z) y = Exp(w) }", "Exp"),
    declines("remove_decided_where", "enlarges", "(bool[N,4] c, float[4] x) => (float[N,4] y) { y = Where(c, x, x) }"),
    rewrites("merge_wheres", FLAGS + "{ w = Where(c, z, x) y = Where(c, w, x) }", "Where"),
    declines("merge_wheres", "another condition", FLAGS + "{ n = Less(x, z) w = Where(n, z, x) y = Where(c, w, x) }"),
)
def test_elementwise(case):
    case.check()
