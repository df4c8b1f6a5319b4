"""Made-up feeds reach the whole model, and `compare` says where they did not."""

import numpy as np
import pytest
from models import parse

import onnxkit
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference, VerificationOptions

BRANCHING = """g (float[N,T] x, int64 rate, bool flag) => (float[N,T] y)
    <int64 wide = {16000}, int64 one = {1}, int64 long = {300}, float loud = {20}, float odd = {0.123}> {
    shape = Shape(x) length = Gather(shape, one) mean = ReduceMean<keepdims=0>(x) %s
    y = If(c) <then_branch = t () => (float[N,T] p) { p = %s(x) }, else_branch = e () => (float[N,T] q) { q = Tanh(x) }>
}"""
NEVER = "h = Sin(mean) c = Equal(h, odd)"
DETECTOR = """g (float[N] x) => (float[K] y) <float least = {%d}> {
    %s found = Greater(score, least) y = Compress(score, found) }"""


def verdict(one, other, **options):
    return onnxkit.compare(parse(one), parse(other), **options).verification


@pytest.mark.parametrize(
    "condition",
    [
        "c = Equal(rate, wide)",
        "c = Equal(length, long)",
        "c = Greater(mean, loud)",
        "f = Cast<to=1>(rate) c = Greater(f, loud)",
        "r = Equal(rate, wide) l = Greater(length, long) both = And(r, l) n = Not(flag) c = And(both, n)",
    ],
)
def test_each_side_of_an_if_is_taken(condition):
    right, wrong = (BRANCHING % (condition, op) for op in ("Sin", "Cos"))
    assert verdict(right, wrong).status == "failed"
    assert verdict(right, right).coverage.branches_not_run == []


def test_a_branch_that_never_ran_is_in_doubt_only_if_the_models_differ_there():
    same = verdict(BRANCHING % (NEVER, "Sin"), BRANCHING % (NEVER + " unused = Neg(x)", "Sin"))
    assert (same.status, same.coverage.branches_not_run) == ("passed", ["the then_branch of If -> 'y'"])
    other = verdict(BRANCHING % (NEVER, "Sin"), BRANCHING % (NEVER, "Cos"))
    assert other.status == "skipped" and "never ran" in other.reason and "--feed" in other.reason


def test_a_branch_that_cannot_run_is_not_in_doubt():
    dead = "c = Less(length, length)"
    assert verdict(BRANCHING % (dead, "Sin"), BRANCHING % (dead, "Cos")).status == "passed"


@pytest.mark.parametrize(
    ("least", "score", "status"),
    [
        (50, "a = Identity(x) score = Abs(a)", "passed"),
        (50, "score = Relu(x)", "failed"),
        (60, "score = Abs(x)", "skipped"),
    ],
)
def test_before_an_empty_output_inner_tensors_are_compared(least, score, status):
    assert verdict(DETECTOR % (50, "score = Abs(x)"), DETECTOR % (least, score)).status == status


def test_a_cache_is_also_fed_empty():
    text = "g (float[B,P,4] past, float[B,T,4] x) => (float[B,S,4] y) { y = Concat<axis=1>(past, x) }"
    feeds = verdict(text, text).feeds
    assert any(feed["past"][1] == 0 for feed in feeds) and all(feed["x"][1] for feed in feeds)


def test_a_running_sum_gets_a_long_feed():
    text = "g (float[1,T] x) => (float[1,T] y) <int64 axis = {1}> { y = CumSum(x, axis) }"
    assert max(feed["x"][1] for feed in verdict(text, text).feeds) > 12000


def test_an_image_is_fed_in_the_range_that_moves_the_outputs():
    text = """g (float[1,3,32,32] x) => (float[1,3,32,32] y) <float dark = {100}> { bright = Sub(x, dark) y = %s }"""
    assert verdict(text % "Relu(bright)", text % "ThresholdedRelu<alpha=50.0>(bright)").status == "failed"


def test_the_head_size_of_a_cache_follows_from_the_runtime_op_that_reads_it():
    text = """g (float[B,T,128] qkv, int64[B,S] mask, float[B,1,P,H] k, float[B,1,P,H] v) => (float[B,T,64] y)
        <int64[1] axis = {1}, int64 one = {1}> {
        count = ReduceSum<keepdims=0>(mask, axis) before = Sub(count, one) last = Cast<to=6>(before)
        shape = Shape(mask) size = Gather(shape, one) total = Cast<to=6>(size)
        y, pk, pv = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(qkv, "", "", k, v, last, total) }"""
    model = parse(text, domains={"com.microsoft": 1})
    assert {feed["k"][3] for feed in onnxkit.compare(model, model).verification.feeds} == {32}


def test_a_folder_holds_feeds(tmp_path):
    for count in (2, 5):
        np.savez(tmp_path / f"{count}.npz", x=np.arange(count, dtype=np.float32))
    text = "g (float[N] x) => (float[N] y) { y = Neg(x) }"
    assert verdict(text, text, feeds=tmp_path).feeds == [{"x": [2]}, {"x": [5]}]


def test_a_file_that_is_no_custom_op_library_is_refused(tmp_path):
    (library := tmp_path / "kernels.so").write_text("text")
    with pytest.raises(onnxkit.OptionError, match=r"cannot load the custom op library .*kernels\.so"):
        onnxkit.slim(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), custom_op_libraries=library)


@pytest.mark.parametrize("feeds", [(), {"x": np.linspace(-2, 2, 64, dtype=np.float32)}])
def test_a_lossy_failure_on_made_up_feeds_says_so(feeds):
    with pytest.raises(onnxkit.VerificationError) as raised:
        onnxkit.slim(parse("g (float[N] x) => (float[N] y) { y = Tanh(x) }"), fp16=True, rtol=1e-7, feeds=feeds)
    assert ("real ones may pass: give them with --feed" in str(raised.value)) == (not feeds)


def test_a_branch_is_not_the_same_in_both_models_if_its_loop_gives_it_other_values():
    text = """g (float[N] x, float t) => (float[N] y) <float odd = {0.123}, int64 two = {2}, bool go = {1}> {
        start = %s(x) kept, y = Loop(two, go, start, x) <body = l (int64 i, bool on, float[N] u, float[N] v)
            => (bool d, float[N] m, float[N] n) { d = Identity(on) m = Identity(u) s = Sin(t) c = Equal(s, odd)
            n = If(c) <then_branch = a () => (float[N] p) { p = Exp(u) },
                else_branch = b () => (float[N] q) { q = Tanh(v) }> }> }"""
    assert [verdict(text % "Relu", text % op).status for op in ("Relu", "Abs")] == ["passed", "skipped"]


def test_zeros_in_and_zeros_out_prove_nothing():
    text = "g (float[N] x) => (float[N] y) { y = %s(x) }"
    assert verdict(text % "Relu", text % "Sin", feeds={"x": np.zeros(4, np.float32)}).status == "skipped"


def test_a_range_that_only_blows_the_outputs_up_does_not_keep_a_model_in_float32():
    text = """g (float[1,3,32,32] x) => (float[1,3,32,32] y) <float gain = {100}, float bias = {900}> {
        r = Relu(x) m = Mul(r, gain) y = Add(m, bias) }"""
    assert onnxkit.slim(parse(text), fp16=True).report.to_dict()["precision"]["kept"] == {}


def convolution(side):
    """Of 2.4 GFLOPs a sample at a side of 256."""
    return f"""g (float[N,3,{side},{side}] x) => (float[N,64,1,1] y) <float[64,3,10,10] w = random> {{
        c = Conv(x, w) r = Relu(c) y = GlobalAveragePool(r) }}"""


@onnxkit.rule("Softmax")
def of_a_user(b, node):
    return None


@pytest.mark.parametrize(
    ("side", "options", "batches"),
    [
        (32, {}, [2, 3, 1, 3]),
        (256, {}, [2, 3, 1, 3]),
        (256, {"verify_edits": True}, [2, 3, 1, 3]),
        (256, {"rules": onnxkit.DEFAULT_RULES + of_a_user}, [2, 3, 1, 3]),
    ],
)
def test_a_costly_model_gets_the_same_samples_as_a_cheap_one(side, options, batches):
    feeds = onnxkit.slim(parse(convolution(side)), **options).report.verification.feeds
    assert [feed["x"][0] for feed in feeds] == batches


def test_compare_tries_a_batch_of_three_on_a_costly_model():
    cut = "p = GlobalAveragePool(r) a = Constant<value_ints=[0]>() b = Constant<value_ints=[2]>() y = Slice(p, a, b)"
    assert verdict(convolution(256), convolution(256).replace("y = GlobalAveragePool(r)", cut)).status == "failed"


def test_the_samples_include_a_picture():
    noise, *_, picture = Reference.of(Executable(onnxkit.load(parse(convolution(256)))), VerificationOptions()).feeds
    roughness = [np.diff(feed["x"]).std() / feed["x"].std() for feed in (noise, picture)]
    assert roughness[1] < roughness[0] / 2
