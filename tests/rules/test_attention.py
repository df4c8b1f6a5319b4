import numpy as np
import onnx
import pytest
from models import ops, parse, run

import onnxkit

LOWEST = float(np.finfo(np.float32).min)
CONSTANTS = f"""float half = {{0.5}}, float zero = {{0}}, float one = {{1}}, float lowest = {{{LOWEST}}},
    float never = {{-inf}},
    float low = {{-1e9}}, float mild = {{-3}}, int64[4] split = {{0,0,2,4}}, int64[3] merge = {{0,0,8}},
    int64[2] middle = {{1,2}},
    int64 i0 = {{0}}, int64 i1 = {{1}}, int64[1] a1 = {{1}}, int64[1] a2 = {{2}}, float[2,1,1] per_head = positive"""
HEADS = """q4 = Reshape(q, split) k4 = Reshape(k, split) v4 = Reshape(v, split)
    qh = Transpose<perm=[0,2,1,3]>(q4) kh = Transpose<perm=[0,2,3,1]>(k4) vh = Transpose<perm=[0,2,1,3]>(v4)"""
MERGED = "t = Transpose<perm=[0,2,1,3]>(o) y = Reshape(t, merge)"
VISIBLE = "m = Unsqueeze(mask, middle) seen = Cast<to=9>(m)"
STEPS = "shape = Shape(q) n = Gather(shape, i1) column = Range(i0, n, i1) row = Unsqueeze(column, a1)"


def block(scoring="z = Mul(s, half)", mixing="o = MatMul(p, vh)", outputs="", axis=-1, opset=23):
    return parse(
        f"""g (float[B,S,8] q, float[B,S,8] k, float[B,S,8] v, int64[B,S] mask) => (float[B,S,8] y{outputs})
        <{CONSTANTS}>
        {{ {HEADS} s = MatMul(qh, kh) {scoring} p = Softmax<axis={axis}>(z) {mixing} {MERGED} }}""",
        opset,
    )


def hard_feed():
    """Left padding, a hole, and a sequence with nothing to attend to."""
    arrays = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 4, 5, 8), np.float32), strict=True))
    return {**arrays, "mask": np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]])}


def fused(model, feed=None, **options):
    options = options or {"opset": 23}
    result = onnxkit.slim(model, feeds=[feed or hard_feed()], strict=True, **options)
    assert "Softmax" not in ops(result), [str(refusal) for refusal in result.report.refusals]
    assert not onnxkit.slim(result.model, verify=False, **options).changed
    return result


def attention_node(result):
    return next(node for node in result.model.graph if node.op_type.endswith("Attention"))


def test_the_split_and_merge_of_heads_are_absorbed():
    assert ops(fused(block())) == {"Attention": 1}


@pytest.mark.parametrize(
    "scoring",
    [
        "z = Identity(s)",
        "z = Mul(s, per_head)",
        "a = Mul(s, half) capped = Tanh(a) z = Div(capped, half)",
        f"{VISIBLE} b = Where(seen, zero, lowest) z = Add(s, b)",
        f"{VISIBLE} f = Cast<to=1>(m) g = Sub(one, f) b = Mul(g, lowest) z = Add(b, s)",
        f"{VISIBLE} f = Cast<to=1>(m) b = Sub(s, f) z = Mul(b, half)",
        f"{VISIBLE} z = Where(seen, s, lowest)",
        f"{VISIBLE} hidden = Not(seen) z = Where(hidden, low, s)",
        f"""{VISIBLE} {STEPS} past = LessOrEqual(column, row) a = Where(past, s, lowest)
        b = Where(seen, zero, lowest) z = Add(a, b)""",
        f"{VISIBLE} b = Where(seen, zero, never) a = Add(s, b) z = Max(a, lowest)",
        "last = Constant<value_ints=[-1]>() peak = ReduceMax(s, last) z = Sub(s, peak)",
        "z = Cast<to=11>(s)",
    ],
)
def test_scores_are_equal_for_every_mask(scoring):
    mixing = "c = Cast<to=1>(p) o = MatMul(c, vh)"
    assert ops(fused(block(scoring, mixing)))["Attention"] == 1


def test_the_nan_guard_is_absorbed():
    model = block(f"{VISIBLE} z = Where(seen, s, never)", "bad = IsNaN(p) g = Where(bad, zero, p) o = MatMul(g, vh)")
    assert "IsNaN" not in ops(fused(model))


def test_a_row_that_was_nan_may_become_zeros():
    model, feed = block(f"{VISIBLE} z = Where(seen, s, never)"), hard_feed()
    expected, actual = run(model, feed)["y"], run(onnxkit.slim(model, opset=23, verify=False).to_proto(), feed)["y"]
    np.testing.assert_allclose(actual, np.nan_to_num(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("scoring", "is_causal"),
    [
        ("past = LessOrEqual(column, row) z = Where(past, s, never)", True),
        ("later = Greater(column, row) f = Cast<to=1>(later) b = Mul(f, low) z = Add(s, b)", True),
        ("size = Shape<start=2>(s) e = Expand(never, size) b = Trilu(e, i1) z = Add(s, b)", True),
        ("size = Shape<start=2>(s) e = Expand(lowest, size) b = Trilu(e) z = Add(s, b)", False),
        ("later = GreaterOrEqual(column, row) z = Where(later, s, never)", False),
        ("past = LessOrEqual(column, row) b = Where(past, zero, mild) z = Add(s, b)", False),
    ],
)
def test_a_mask_is_causal_only_when_proved(scoring, is_causal):
    assert ("is_causal" in attention_node(fused(block(f"{STEPS} {scoring}"))).attributes) == is_causal


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (block(axis=2), "last axis"),
        (block(outputs=", float[B,2,S,S] p"), "probabilities have another reader"),
        (block(outputs=", float[B,2,S,S] s"), "another reader"),
        (block("z = Mul(s, mild)"), "scaled by -3"),
        (block("z = Relu(s)"), "Relu"),
        (block(f"{VISIBLE} z = Where(seen, s, mild)"), "sets scores to -3"),
        (block(f"{VISIBLE} f = Cast<to=1>(m) z = Mul(s, f)"), "one by one"),
        (block(mixing="d = Mul(p, p) o = MatMul(d, vh)"), "another reader"),
        (block(mixing="d = Transpose<perm=[0,1,3,2]>(p) o = MatMul(d, vh)"), "straight into a MatMul"),
        (block(mixing="c = Cast<to=10>(p) d = Cast<to=1>(c) o = MatMul(d, vh)"), "rounds"),
        (block(opset=25), "opset 23 or 24"),
    ],
)
def test_a_lookalike_is_left_alone_with_a_reason(model, reason):
    opset = max(23, model.opset_import[0].version)
    report = onnxkit.slim(model, opset=opset, feeds=[hard_feed()], strict=True).report
    assert report.after.op_counts["Softmax"] == 1
    assert [reason in refusal.reason for refusal in report.refusals if refusal.rule == "fuse_attention"] == [True]


def test_the_report_says_what_a_later_opset_would_fuse():
    assert onnxkit.slim(block(opset=17), verify=False).report.hints == ["1 attention block would fuse with --opset 23"]


def test_multi_head_attention_serves_where_the_standard_op_is_slow():
    result = fused(block(f"{VISIBLE} z = Where(seen, s, lowest)", opset=25), target="onnxruntime")
    assert attention_node(result).op_type == "MultiHeadAttention"


def random_feed(**shapes):
    rng = np.random.default_rng(1)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def cached(repeat):
    return parse(
        f"""g (float[B,4,S,2] q, float[B,2,S,2] k, float[B,2,S,2] v,
        float[B,2,P,2] pk, float[B,2,P,2] pv, float[B,1,1,T] m)
        => (float[B,4,S,2] y, float[B,2,L,2] ck, float[B,2,L,2] cv)
        <int64[1] axis = {{{repeat}}}, int64[5] twice = {{1,2,2,1,1}}, int64[4] flat = {{0,4,-1,2}}> {{
        ck = Concat<axis=2>(pk, k) ku = Unsqueeze(ck, axis) ke = Expand(ku, twice) kr = Reshape(ke, flat)
        cv = Concat<axis=2>(pv, v) vu = Unsqueeze(cv, axis) ve = Expand(vu, twice) vr = Reshape(ve, flat)
        kt = Transpose<perm=[0,1,3,2]>(kr) s = MatMul(q, kt) z = Add(s, m) p = Softmax(z) y = MatMul(p, vr) }}""",
        23,
    )


@pytest.mark.parametrize(("past", "mask"), [(3, 5), (0, 2), (3, 1)])
def test_grouped_heads_and_a_cache_are_absorbed(past, mask):
    new, old = (2, 2, 2, 2), (2, 2, past, 2)
    result = fused(cached(repeat=2), random_feed(q=(2, 4, 2, 2), k=new, v=new, pk=old, pv=old, m=(2, 1, 1, mask)))
    assert [value.name for value in attention_node(result).outputs] == ["y", "ck", "cv"]


def test_heads_that_alternate_are_not_taken_for_groups():
    part = (2, 2, 2, 2)
    result = fused(cached(repeat=1), random_feed(q=(2, 4, 2, 2), k=part, v=part, pk=part, pv=part, m=(2, 1, 1, 4)))
    assert len(attention_node(result).outputs) == 1


def test_a_batch_of_one_still_broadcasts():
    text = """g (float[A,2,S,4] q, float[B,2,4,L] k, float[B,2,L,4] v) => (float[C,2,S,4] y)
        { s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    fused(parse(text, 23), random_feed(q=(1, 2, 3, 4), k=(3, 2, 4, 5), v=(3, 2, 5, 4)))
    fused(parse(text, 23), random_feed(q=(3, 2, 3, 4), k=(1, 2, 4, 5), v=(1, 2, 5, 4)))


def test_a_packed_projection_becomes_a_split():
    text = """g (float[B,S,24] x) => (float[B,S,8] y)
        <int64[5] packed = {0,0,3,2,4}, int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64[3] merge = {0,0,8}> {
        r = Reshape(x, packed) h = Transpose<perm=[2,0,3,1,4]>(r) q = Gather(h, i0) k = Gather(h, i1) v = Gather(h, i2)
        kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt) p = Softmax(s) o = MatMul(p, v)"""
    assert ops(fused(parse(f"{text} {MERGED} }}", 23), random_feed(x=(2, 3, 24)))) == {"Split": 1, "Attention": 1}


def test_heads_that_are_folded_into_the_batch_are_found():
    text = """g (float[2,3,8] q, float[2,3,8] v, float[4,3,3] m) => (float[2,3,8] y)
        <int64[4] split = {2,3,2,4}, int64[3] fold = {4,3,4}, int64[4] unfold = {2,2,3,4}, int64[3] merge = {2,3,8}> {
        q4 = Reshape(q, split) qt = Transpose<perm=[0,2,1,3]>(q4) qf = Reshape(qt, fold)
        kf = Transpose<perm=[0,2,1]>(qf)
        v4 = Reshape(v, split) vt = Transpose<perm=[0,2,1,3]>(v4) vf = Reshape(vt, fold)
        s = MatMul(qf, kf) z = Add(s, m) p = Softmax(z) f = MatMul(p, vf) o = Reshape(f, unfold)"""
    result = fused(parse(f"{text} {MERGED} }}", 23), random_feed(q=(2, 3, 8), v=(2, 3, 8), m=(4, 3, 3)))
    assert "Transpose" not in ops(result)


BY_HEAD = "kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, kt) z = Add(s, m) p = Softmax<axis=-1>(z) y = MatMul(p, v)"


def test_keys_that_are_joined_with_an_empty_memory_are_no_cache():
    text = """g (float[B,2,S,4] q, float[B,2,S,4] a, float[B,2,S,4] b, float[B,2,N,4] c, float[B,2,N,4] d)
        => (float[B,2,S,4] y) <float m = {0.5}> { k = Concat<axis=2>(a, c) v = Concat<axis=2>(b, d)"""
    full, empty = (1, 2, 3, 4), (1, 2, 0, 4)
    fused(parse(f"{text} {BY_HEAD} }}", 23), random_feed(q=full, a=full, b=full, c=empty, d=empty))


@pytest.mark.parametrize(("queries", "mask"), [(3, (2, 2, 3, 5)), (3, (1, 1, 1, 5)), (1, (2, 1, 3, 5))])
def test_a_mask_of_unproved_sizes_does_not_keep_the_scores(queries, mask):
    text = "g (float[B,2,S,4] q, float[B,2,L,4] k, float[B,2,L,4] v, float[A,N,R,L] m) => (float[C,2,T,4] y)"
    feed = random_feed(q=(2, 2, queries, 4), k=(2, 2, 5, 4), v=(2, 2, 5, 4), m=mask)
    assert "MatMul" not in ops(fused(parse(f"{text} {{ {BY_HEAD} }}", 23), feed))


@pytest.mark.parametrize(("opset", "target"), [(23, "onnx"), (23, "onnxruntime"), (25, "onnxruntime")])
@pytest.mark.parametrize("frames", ["L", 600])
def test_cached_cross_attention_does_not_copy_its_keys(opset, target, frames):
    text = f"""g (float[B,S,8] x, float[B,2,{frames},4] k, float[B,2,{frames},4] v) => (float[B,S,8] y) <{CONSTANTS}> {{
        q4 = Reshape(x, split) q = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(q, kt) p = Softmax(s) o = MatMul(p, v) {MERGED} }}"""
    result = fused(
        parse(text, opset), random_feed(x=(2, 1, 8), k=(2, 2, 600, 4), v=(2, 2, 600, 4)), opset=opset, target=target
    )
    assert [value.name for value in attention_node(result).inputs[1:3]] == ["k", "v"]


def einsum_block(scoring, mixing):
    return parse(
        f"""g (float[B,S,8] q, float[B,S,8] k, float[B,S,8] v, int64[B,S] mask) => (float[B,S,8] y) <{CONSTANTS}> {{
        q4 = Reshape(q, split) k4 = Reshape(k, split) v4 = Reshape(v, split) qs = Mul(q4, half) s = {scoring}
        {VISIBLE} z = Where(seen, s, lowest) p = Softmax(z) {mixing} }}""",
        23,
    )


@pytest.mark.parametrize(
    "scoring", ['Einsum<equation="...qhd,...khd->...hqk">(qs, k4)', 'Einsum<equation="bkhd,bqhd->bhqk">(k4, qs)']
)
@pytest.mark.parametrize(
    "mixing",
    [
        'o = Einsum<equation="bhqk,bkhd->bqhd">(p, v4) y = Reshape(o, merge)',
        'o = Einsum<equation="bkhd,bhqk->bqhd">(v4, p) y = Reshape(o, merge)',
        f'o = Einsum<equation="bhqk,bkhd->bhqd">(p, v4) {MERGED}',
    ],
)
def test_attention_by_einsum_fuses(scoring, mixing):
    assert not {"Einsum", "Transpose", "Reshape"} & ops(fused(einsum_block(scoring, mixing))).keys()


@pytest.mark.parametrize("equation", ["bhkq,bkhd->bqhd", "bhqk,bqhd->bqhd", "bhqq,bqhd->bqhd"])
def test_an_einsum_that_does_not_mix_along_the_softmax_stays(equation):
    mixing = f'o = Einsum<equation="{equation}">(p, v4) y = Reshape(o, merge)'
    model = einsum_block('Einsum<equation="bqhd,bkhd->bhqk">(qs, k4)', mixing)
    assert ops(onnxkit.slim(model, opset=23, feeds=[hard_feed()], strict=True))["Einsum"] == 2


@pytest.mark.parametrize(
    "scoring",
    [
        "z = Where(seen, s, lowest)",
        "z = Where(seen, s, low)",
        "f = Cast<to=1>(m) g = Sub(one, f) b = Mul(g, lowest) z = Add(b, s)",
    ],
)
def test_masks_stay_above_what_cuda_reads_as_minus_infinity(scoring):
    result = fused(block(f"{VISIBLE} {scoring}"))
    result.model.graph.outputs[:] = [mask := attention_node(result).inputs[3]]
    assert -1e30 < run(result.to_proto(), hard_feed())[mask.name].min() < -1e20


def test_attention_stays_spelled_out_for_tensorrt():
    report = onnxkit.slim(block(), target="tensorrt", verify=False).report
    assert (report.after.op_counts["Softmax"], report.hints) == (1, [])


def test_rows_that_a_float16_mask_hides_wholly_do_not_fail_verification():
    text = """g (float16[B,2,S,8] q, float16[B,2,S,8] k, float16[B,2,S,8] v, int64[B,S] mask) => (float16[B,2,S,8] y)
        <float open = {0}, float hidden = {-65504}, int64[2] middle = {1,2}, int64 i0 = {0}, int64 i1 = {1},
        int64[1] a1 = {1}> { zero = Cast<to=10>(open) fill = Cast<to=10>(hidden)
        e = Unsqueeze(mask, middle) real = Cast<to=9>(e) shape = Shape(mask) n = Gather(shape, i1)
        at = Range(i0, n, i1) row = Unsqueeze(at, a1) early = LessOrEqual(at, row) seen = And(early, real)
        m = Where(seen, zero, fill)"""
    result = onnxkit.slim(parse(f"{text} {BY_HEAD} }}", 23), opset=23, strict=True)
    assert ops(result)["Attention"] == 1
    assert "half precision" in result.report.verification.reason


@pytest.mark.parametrize("command", ["fp16", "quantize"])
def test_attention_loads_after_a_reshape_whose_width_onnx_cannot_infer(command):
    model = parse(
        """g (float[N,S,32] x) => (float[N,S,32] y) <float[32,32] w = random, float[32,32] u = random> {
        f = Flatten<axis=2>(x) a = Gemm(f, w) r = Softmax(a) sizes = Shape(x) q = Reshape(r, sizes)
        c = Attention<q_num_heads=4, kv_num_heads=4>(q, q, q) y = MatMul(c, u) }""",
        23,
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("q", onnx.TensorProto.FLOAT, ["N", "S", 32]))
    result = (
        onnxkit.slim(model, opset=23, fp16=True, feeds="x:1,8,32")
        if command == "fp16"
        else onnxkit.quantize(model, opset=23)
    )
    assert result.report.verification.status == "passed"
    assert not [warning for warning in result.report.warnings if "ranges" in warning]
