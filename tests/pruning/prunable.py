"""A model for each structure that has units. The weight `first` computes them, and `last` reads them."""

from dataclasses import dataclass, field

import numpy as np
from models import parse
from onnx import numpy_helper

HEADS, HEAD, WIDTH = 4, 8, 24


@dataclass(frozen=True)
class Case:
    text: str
    kind: str = "neurons"
    units: int = 32
    opset: int = 17
    shapes: dict = field(default_factory=lambda: {"x": (3, 5, WIDTH)})

    def model(self, **edits):
        """Each `name=function` changes a weight in place."""
        model = parse(self.text, self.opset, {"com.microsoft": 1} if "com.microsoft" in self.text else None)
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor).copy()
            if array.dtype.kind == "f" and array.ndim > 1:
                array *= 0.3
            edits.get(tensor.name, lambda _: None)(array)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return model

    def feed(self, seed=0):
        rng = np.random.default_rng(seed)
        return {name: rng.standard_normal(shape, np.float32) for name, shape in self.shapes.items()}


def rows(body, weights="", width=32, first=None, inputs="", outputs=""):
    """From `x` to `h`, which the last layer reads."""
    return f"""g (float[B,S,{WIDTH}] x {inputs}) => (float[B,S,{WIDTH}] y {outputs})
        <float[{WIDTH},{first or width}] first = random, float[{width},{WIDTH}] last = random,
        float[{WIDTH}] shift = random {"," * bool(weights)} {weights}>
        {{ {body} [reader] product = MatMul(h, last) y = Add(product, shift) }}"""


def images(body, weights="", width=16, first=16, opset=17):
    text = f"""g (float[B,3,H,W] x) => (float[B,4,R,C] y) <float[{first},3,3,3] first = random,
        float[{first}] bias = random, float[4,{width},1,1] last = random {"," * bool(weights)} {weights}>
        {{ [writer] c = Conv<pads=[1,1,1,1]>(x, first, bias) {body} [reader] y = Conv(h, last) }}"""
    return Case(text, "channels", first, opset, {"x": (2, 3, 8, 6)})


def attention(body, weights="", keys=32, opset=17, units=HEADS, **shapes):
    """From `q`, `k` and `v` to `h`. The weight `first` makes the values."""
    weights = f"""float[{WIDTH},32] wq = random, float[{WIDTH},{keys}] wk = random, int64[4] split = {{0,0,-1,{HEAD}}},
        int64[4] counted = {{0,0,{HEADS},{HEAD}}}, int64[3] merge = {{0,0,32}} {"," * bool(weights)} {weights}"""
    text = rows(f"q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, first) {body}", weights, first=keys)
    return Case(text, "heads", units, opset, {"x": (3, 5, WIDTH), **shapes})


def heads(target="counted"):
    return " ".join(f"{it}4 = Reshape({it}, {target}) {it}h = Transpose<perm=[0,2,1,3]>({it}4)" for it in "qkv")


MLP = "[writer] a = MatMul(x, first) h = Relu(a)"
SCORES = "kt = Transpose<perm=[0,1,3,2]>(kh) s = MatMul(qh, kt)"
MIXED = "p = Softmax<axis=-1>(s) o = MatMul(p, vh)"
MERGED = "t = Transpose<perm=[0,2,1,3]>(o) h = Reshape(t, merge)"
NORM = ", ".join(f"float[16] {it} = positive" for it in ("gain", "offset", "mean", "variance"))

NEURONS = {
    "plain": Case(rows(MLP)),
    "biased gelu": Case(rows("a = MatMul(x, first) b = Add(a, bias) h = Gelu(b)", "float[32] bias = random"), opset=20),
    "gated": Case(
        rows(
            "a = MatMul(x, first) u = MatMul(x, gate) s = Sigmoid(u) w = Mul(u, s) h = Mul(w, a)",
            f"float[{WIDTH},32] gate = random",
        )
    ),
    "gated and packed": Case(
        rows("a = MatMul(x, first) u, v = Split<axis=-1>(a) s = Sigmoid(v) h = Mul(u, s)", first=64)
    ),
    "flattened": Case(
        rows(
            "f = Reshape(x, flat) a = Gemm(f, first, bias) r = Tanh(a) s = Shape<end=2>(x)"
            "size = Concat<axis=0>(s, wide) h = Reshape(r, size)",
            f"float[32] bias = random, int64[2] flat = {{-1,{WIDTH}}}, int64[1] wide = {{32}}",
        )
    ),
    "under an if": Case(
        rows(
            """a = MatMul(x, first) total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)
            r = If(c) <then_branch = t () => (float[B,S,24] u) { e = Relu(a) u = MatMul(e, last) },
                else_branch = f () => (float[B,S,24] v) { n = Tanh(a) v = MatMul(n, last) }>
            b = MatMul(r, first) h = Relu(b)""",
            "float zero = {0}",
        )
    ),
}

ATTENTION = {
    "unfused": attention(f"{heads()} {SCORES} {MIXED} {MERGED}"),
    "heads inferred": attention(f"{heads('split')} {SCORES} {MIXED} {MERGED}"),
    "sizes computed": attention(
        f"""n = Shape<end=2>(q) size = Concat<axis=0>(n, tail) {heads("size")} {SCORES} {MIXED}
        t = Transpose<perm=[0,2,1,3]>(o) wide = Shape(v) h = Reshape(t, wide)""",
        f"int64[2] tail = {{{HEADS},{HEAD}}}",
    ),
    "a bias for each head": attention(
        f"{heads()} {SCORES} z = Add(s, slopes) p = Softmax<axis=-1>(z) o = MatMul(p, vh) {MERGED}",
        f"float[{HEADS},1,5] slopes = random",
    ),
    "heads in the batch": attention(
        f"""{heads()} b = Shape<end=1>(x) many = Mul(b, count) n = Shape<start=1, end=2>(x)
        size = Concat<axis=0>(many, n, head) qb = Reshape(qh, size)
        kb = Reshape(kh, size) vb = Reshape(vh, size) kt = Transpose<perm=[0,2,1]>(kb) s = MatMul(qb, kt)
        p = Softmax<axis=-1>(s) ob = MatMul(p, vb) whole = Shape(vh) o = Reshape(ob, whole) {MERGED}""",
        f"int64[1] count = {{{HEADS}}}, int64[1] head = {{{HEAD}}}",
    ),
    "einsum": attention(
        """q4 = Reshape(q, counted) k4 = Reshape(k, counted) v4 = Reshape(v, counted)
        s = Einsum<equation="bqhd,bkhd->bhqk">(q4, k4) p = Softmax<axis=-1>(s)
        o = Einsum<equation="bhqk,bkhd->bqhd">(p, v4) h = Reshape(o, merge)"""
    ),
    "grouped": attention(
        f"""{heads("split")} ku = Unsqueeze(kh, two) ke = Expand(ku, twice) kr = Reshape(ke, flat)
        vu = Unsqueeze(vh, two) ve = Expand(vu, twice) vr = Reshape(ve, flat) kt = Transpose<perm=[0,1,3,2]>(kr)
        s = MatMul(qh, kt) p = Softmax<axis=-1>(s) o = MatMul(p, vr) {MERGED}""",
        f"int64[1] two = {{2}}, int64[5] twice = {{1,1,2,1,1}}, int64[4] flat = {{0,{HEADS},-1,{HEAD}}}",
        keys=16,
        units=2,
    ),
    "standard op": attention(f"h = Attention<q_num_heads={HEADS}, kv_num_heads={HEADS}>(q, k, v)", opset=23),
    "standard op on heads": attention(f"{heads()} o = Attention<is_causal=1>(qh, kh, vh) {MERGED}", opset=23),
    "standard op, grouped": attention(
        f"h = Attention<q_num_heads={HEADS}, kv_num_heads=2>(q, k, v)", keys=16, opset=23, units=2
    ),
    "MultiHeadAttention": attention(f"h = com.microsoft.MultiHeadAttention<num_heads={HEADS}>(q, k, v)"),
    "packed": Case(
        rows(
            f"a = MatMul(x, first) v, q, k = Split<axis=-1>(a) {heads()} {SCORES} {MIXED} {MERGED}",
            f"int64[4] counted = {{0,0,{HEADS},{HEAD}}}, int64[3] merge = {{0,0,32}}",
            first=96,
        ),
        "heads",
        HEADS,
    ),
    "packed and gathered": Case(
        rows(
            f"""a = MatMul(x, first) r = Reshape(a, packed) all = Transpose<perm=[2,0,3,1,4]>(r) vh = Gather(all, i0)
            qh = Gather(all, i1) kh = Gather(all, i2) {SCORES} {MIXED} {MERGED}""",
            f"""int64[5] packed = {{0,0,3,{HEADS},{HEAD}}}, int64[3] merge = {{0,0,32}},
            int64 i0 = {{0}}, int64 i1 = {{1}}, int64 i2 = {{2}}""",
            first=96,
        ),
        "heads",
        HEADS,
    ),
}

CHANNELS = {
    "normalised and pooled": images(
        "n = BatchNormalization(c, gain, offset, mean, variance) r = Relu(n)"
        "h = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)",
        NORM,
    ),
    "depthwise": images(
        "r = Relu(c) d = Conv<group=16, pads=[1,1,1,1]>(r, each) h = HardSwish(d)", "float[16,1,3,3] each = random"
    ),
    "concatenated": images("r = Relu(c) h = Concat<axis=1>(r, x)", width=19),
    "residual": images("r = Relu(c) d = Conv(x, other) h = Add(r, d)", "float[16,3,1,1] other = random"),
    "resized": images(
        'r = Relu(c) h = Resize<mode="nearest">(r, "", scales)',
        "float[4] scales = {1, 1, 2, 2}",
    ),
}

CASES = {**NEURONS, **ATTENTION, **CHANNELS}
