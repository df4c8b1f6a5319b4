"""Cutting units out equals giving their readers zeros for them."""

import pytest
from prunable import ATTENTION, CASES, MLP, WIDTH, Case, attention, images, rows
from units import assert_alike, masked_and_cut, structure_of

import onnxkit


def elements(model):
    return sum(it.const_value.size for it in onnxkit.load(model).graph.initializers.values())


@pytest.mark.parametrize("name", CASES)
def test_units_are_found_and_cut_exactly(name):
    case = CASES[name]
    for seed in range(2):
        masked, cut, structure = masked_and_cut(case.model(), seed)
        assert [(group.kind, group.size) for group in structure.prunable] == [(case.kind, case.units)]
        assert_alike(masked, cut, case.feed(seed))
        assert elements(cut) < elements(masked)
        assert (cut.graph.input, cut.graph.output) == (masked.graph.input, masked.graph.output)


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("options", [{"opset": 23}, {"target": "onnxruntime"}], ids=["opset 23", "onnxruntime"])
def test_heads_are_found_after_fusion(name, options):
    case = ATTENTION[name]
    masked, cut, structure = masked_and_cut(onnxkit.slim(case.model(), verify=False, **options).model)
    assert [group.size for group in structure.prunable] == [case.units]
    assert_alike(masked, cut, case.feed())


CACHED = """g (float[B,S,24] x, float[B,4,P,8] past) => (float[B,S,24] y, float[B,4,T,8] present)
    <float[24,32] first = random, float[32,24] last = random, int64[4] split = {0,0,4,8}, int64[3] merge = {0,0,32}> {
    v = MatMul(x, first) r = Reshape(v, split) vh = Transpose<perm=[0,2,1,3]>(r) present = Concat<axis=2>(past, vh)
    kt = Transpose<perm=[0,1,3,2]>(present) s = MatMul(vh, kt) p = Softmax<axis=-1>(s) o = MatMul(p, present)
    t = Transpose<perm=[0,2,1,3]>(o) h = Reshape(t, merge) y = MatMul(h, last) }"""


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(rows(MLP, outputs=", float[B,S,32] a")), "'a' is an output"),
        (Case(CACHED), "'present' is an output"),
        (Case(rows("a = MatMul(x, first) h = Softmax<axis=-1>(a)")), "Softmax"),
        (Case(rows("a = MatMul(x, first) h = LayerNormalization(a, g)", "float[32] g = positive")), "LayerNorm"),
        (Case(rows("a = MatMul(x, first) h = CumSum(a, axis)", "int64 axis = {2}")), "CumSum"),
        (Case(rows("a = MatMul(x, first) m = ReduceMean<axes=[2]>(a) h = Sub(a, m)")), "ReduceMean"),
        (images("h = LRN<size=3>(c)"), "LRN"),
        (images("h = DepthToSpace<blocksize=2>(c)", width=4), "DepthToSpace"),
        (attention("h = com.microsoft.Unknown(q, k, v)"), "not understood"),
    ],
)
def test_channels_that_work_together_stay_with_a_reason(case, reason):
    structure = structure_of(onnxkit.load(case.model()))
    assert not structure.prunable
    assert reason in next(text for weight, text in structure.obstacles() if weight.lead.weight.name == "first")


def test_a_weight_that_something_else_reads_is_not_cut():
    case = Case(rows(f"{MLP} z = Neg(first)", outputs=f", float[{WIDTH},32] z"))
    assert not structure_of(onnxkit.load(case.model())).prunable


def test_a_size_that_is_read_keeps_its_value():
    case = Case(rows("a = MatMul(x, first) n = Shape<start=2>(a) f = Cast<to=1>(n) r = Relu(a) h = Div(r, f)"))
    masked, cut, structure = masked_and_cut(case.model())
    assert structure.prunable
    assert_alike(masked, cut, case.feed())
