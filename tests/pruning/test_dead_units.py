"""`slim` removes the units that masking has left without effect, and no others."""

import numpy as np
import pytest
from prunable import ATTENTION, CASES, CHANNELS, MERGED, MLP, NEURONS, Case, attention, heads, images, rows
from units import assert_alike

import onnxkit


def zeroing(part):
    return lambda array: array.__setitem__(part, 0)


def slimmed(case, model, **options):
    result = onnxkit.slim(model, feeds=[case.feed(), {"x": -case.feed()["x"]}], strict=True, **options)
    assert_alike(model, result.to_proto(), case.feed(1))
    return result


def width(result):
    """Of what the last layer reads."""
    reader = next(node for node in result.model.graph if node.name == "reader" or node.outputs[0].name == "product")
    return reader.inputs[1].shape[1 if reader.op_type == "Conv" else 0]


@pytest.mark.parametrize("name", CASES)
def test_units_that_nothing_reads_go(name):
    case, count = CASES[name], 8 if name in CHANNELS else 16
    before = width(onnxkit.slim(case.model(), verify=False))
    result = slimmed(case, case.model(last=zeroing(np.s_[:, :count] if name in CHANNELS else np.s_[:count])))
    assert width(result) == before - count
    assert not onnxkit.slim(result.model, verify=False).changed


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("options", [{}, {"opset": 23}, {"target": "onnxruntime"}], ids=["plain", "23", "onnxruntime"])
def test_heads_without_values_go(name, options):
    case = ATTENTION[name]
    model = case.model(first=zeroing(np.s_[:, 8:16]))
    assert width(slimmed(case, model, **options)) == 32 - 32 // case.units


@pytest.mark.parametrize("name", sorted(NEURONS.keys() - {"under an if"}))
def test_neurons_without_weights_go_and_leave_their_constant_in_the_bias(name):
    case = NEURONS[name]
    assert width(slimmed(case, case.model(first=zeroing(np.s_[:, 8:16])))) == 24


@pytest.mark.parametrize("name", ["normalised and pooled", "concatenated", "resized"])
def test_channels_without_weights_go(name):
    case = CHANNELS[name]
    before = width(onnxkit.slim(case.model(), verify=False))
    assert width(slimmed(case, case.model(first=zeroing(np.s_[::2])))) == before - 8


def test_neurons_behind_a_mask_go():
    case = Case(rows("a = MatMul(x, first) s = Sigmoid(a) h = Mul(s, mask)", "float[32] mask = positive"))
    assert width(slimmed(case, case.model(mask=zeroing(np.s_[::2])))) == 16


@pytest.mark.parametrize("name", ["residual", "depthwise"])
def test_a_channel_that_an_other_path_or_the_padding_varies_stays(name):
    case = CHANNELS[name]
    model = case.model(first=zeroing(np.s_[::2]), bias=lambda it: it.fill(1))
    assert width(slimmed(case, model)) == 16


def test_a_constant_channel_stays_before_a_layer_that_pads():
    text = (
        images("h = Relu(c)").text.replace("16,1,1] last", "16,3,3] last").replace("Conv(h", "Conv<pads=[1,1,1,1]>(h")
    )
    case = Case(text, shapes={"x": (2, 3, 8, 6)})
    assert width(slimmed(case, case.model(first=zeroing(np.s_[::2]), bias=lambda it: it.fill(1)))) == 16
    assert width(slimmed(case, case.model(first=zeroing(np.s_[::2]), bias=lambda it: it.fill(-1)))) == 8


def test_a_head_without_queries_still_averages_its_values():
    case = ATTENTION["unfused"]
    assert width(slimmed(case, case.model(wq=zeroing(np.s_[:, :8])))) == 32


def test_part_of_a_head_stays():
    case = ATTENTION["unfused"]
    assert width(slimmed(case, case.model(last=zeroing(np.s_[4:12])))) == 32


@pytest.mark.parametrize(("dead", "left"), [(7, 32), (11, 24), (31, 8)])
def test_widths_stay_multiples_of_eight(dead, left):
    case = Case(rows(MLP))
    assert width(slimmed(case, case.model(last=zeroing(np.s_[:dead])))) == left


def test_a_weight_that_the_caller_may_override_is_not_dead():
    case = Case(rows(MLP, inputs=", float[32,24] last"))
    assert width(slimmed(case, case.model(last=zeroing(np.s_[:16])))) == 32


def _fused_by_batch():
    body = f"""{heads()} b = Shape<end=1>(x) many = Mul(b, count) n = Shape<start=1, end=2>(x)
        size = Concat<axis=0>(many, n, head) qb = Reshape(qh, size) kb = Reshape(kh, size) vb = Reshape(vh, size)
        ob = Attention<q_num_heads=1, kv_num_heads=1>(qb, kb, vb) whole = Shape(vh) o = Reshape(ob, whole) {MERGED}"""
    return attention(body, "int64[1] count = {4}, int64[1] head = {8}", opset=23)


TEMPTING = {
    "one projection reads all heads, and only the first is masked": (
        Case(
            """g (float[B,S,24] x) => (float[B,S,4,6] y) <float[24,64] first = random, float[16,6] last = random,
            int64[4] split = {0,0,4,16}>
            { a = MatMul(x, first) r = Relu(a) h = Reshape(r, split) y = MatMul(h, last) }"""
        ),
        {"first": zeroing(np.s_[:, :16])},
    ),
    "a head without queries still averages its values": (_fused_by_batch(), {"wq": zeroing(np.s_[:, :8])}),
    "a convolution without a bias gets one, and loses outputs too": (
        images("s = Sigmoid(c) d = Conv(s, middle) h = Relu(d)", "float[16,16,1,1] middle = random"),
        {"first": zeroing(np.s_[:8]), "last": zeroing(np.s_[:, :8])},
    ),
    "the size that a channel is expanded to is 1": (
        Case(
            rows("a = MatMul(x, first) s = Shape(m) e = Expand(a, s) h = Sigmoid(e)", inputs=", float[B,S,N] m"),
            shapes={"x": (3, 5, 24), "m": (3, 5, 1)},
        ),
        {"last": zeroing(np.s_[:8])},
    ),
    "a convolution with a fed kernel has the channels in its batch": (
        Case(
            """g (float[2,3,8,6] x, float[2,1,3,3] blur) => (float[2,4,8,6] y) <float[16,3,1,1] first = random,
            float[4,32,1,1] last = random, float[2] bias = random, int64[4] flat = {-1,1,8,6},
            int64[4] back = {2,32,8,6}>
            { c = Conv(x, first) f = Reshape(c, flat) k = Conv<pads=[1,1,1,1]>(f, blur, bias) h = Reshape(k, back)
              y = Conv(h, last) }""",
            shapes={"x": (2, 3, 8, 6), "blur": (2, 1, 3, 3)},
        ),
        {"last": zeroing(np.s_[:, :16])},
    ),
}


@pytest.mark.parametrize("name", TEMPTING)
def test_the_result_is_exact_where_a_wrong_cut_is_tempting(name):
    case, edits = TEMPTING[name]
    assert_alike(model := case.model(**edits), onnxkit.slim(model, verify=False).to_proto(), case.feed())
