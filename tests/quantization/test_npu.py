"""Full-integer models."""

import numpy as np
import onnx
import pytest
from models import parse, run
from quantizable import MLP, build, error, feeds, normal, section

import onnxkit
from onnxkit.engines.session import Runtime
from onnxkit.metrics.tolerance import Tolerance, compare
from onnxkit.verify.regridding import is_rounding, rounding_noise

NET = """g (float[1,8,16,16] x) => (float[1,10] y)
<float[16,8,3,3] w1, float[16] b1, float[16,1,3,3] w2, float[16,16,1,1] w3, float[32,10] w4, float[10] b4> {
    c = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(c)  d = Conv<pads=[1,1,1,1], group=16>(r, w2)
    s = Sigmoid(d)  gated = Mul(d, s)  [point] e = Conv(gated, w3)  sum = Add(e, r)
    both = Concat<axis=1>(sum, r)  small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(both)
    mean = GlobalAveragePool(small)  flat = Flatten(mean)  y = Gemm(flat, w4, b4) }"""
ATTENTION = """g (float[1,6,32] x, float[1,1,6] keep) => (float[1,6,32] y)
<float[32,32] wq, float[32,32] wv, float[32] g, float[32] b> {
    one = Constant<value_float=1.0>()  least = Constant<value_float=-3.4e38>()  hide = Sub(one, keep)
    bias = Mul(hide, least)  n = LayerNormalization(x, g, b)  q = MatMul(n, wq)  k = Transpose<perm=[0,2,1]>(n)
    s = MatMul(q, k)  masked = Add(s, bias)  p = Softmax(masked)  v = MatMul(n, wv)  y = MatMul(p, v) }"""
DATA = feeds(1, 8, 16, 16, count=8)
PAIRS = ("QuantizeLinear", "DequantizeLinear")


def for_npu(model, data=DATA, **options):
    result = onnxkit.quantize(model, calibration=data, target="npu", **options)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    return result


def steps(result):
    return [node for node in result.model.graph if node.op_type not in PAIRS]


def grid(pair):
    return tuple((it.dtype, it.const_value.numpy().tolist()) for it in pair.inputs[1:])


def float_ops(result):
    """Found from the graph alone."""

    def is_paired(node):
        sources = (it.producer() for it in node.inputs if it is not None and it.dtype != onnx.TensorProto.INT64)
        readers = [use.node.op_type for use in node.outputs[0].uses()]
        return all(it and it.op_type == PAIRS[1] for it in sources) and readers == [PAIRS[0]]

    return [node.op_type for node in steps(result) if not is_paired(node)]


@pytest.mark.parametrize(("budget", "precisions"), [(0.2, {"uint8"}), (0.008, {"uint16"})])
def test_every_op_is_between_pairs_as_narrow_as_the_budget_allows(budget, precisions):
    result = for_npu(model := build(NET), max_error=budget)
    assert (float_ops(result), section(result)["float_ops"]) == ([], [])
    assert precisions <= {it.partition("-")[0] for it in section(result)["precisions"]}
    assert budget < 0.1 or "uint16" not in section(result)["precisions"]
    assert error(model, result, {"x": normal(1, 8, 16, 16, seed=30)}) < 1.5 * budget


def test_biases_have_the_scale_of_the_sums_and_moving_data_keeps_its_scale():
    for node in steps(for_npu(build(NET), max_error=0.02)):
        given, (result,) = [it.producer() for it in node.inputs], [use.node for use in node.outputs[0].uses()]
        if node.op_type in ("Conv", "Gemm") and len(given) > 2:
            data, weight, bias = (it.inputs[1].const_value.numpy() for it in given)
            assert given[2].inputs[0].dtype == onnx.TensorProto.INT32
            np.testing.assert_allclose(bias, data * weight, 1e-6)
        if node.op_type in ("Concat", "MaxPool", "Flatten"):
            assert {*map(grid, given)} == {grid(result)}
        assert grid(given[0])[1][0] == grid(result)[1][0]


def test_a_mask_does_not_set_the_range_of_the_scores():
    keep = np.float32([[[1, 1, 1, 1, 0, 0]]])
    data = [{**feed, "keep": keep} for feed in feeds(1, 6, 32, count=9)]
    result = for_npu(model := build(ATTENTION), data[1:], max_error=0.05)
    assert float_ops(result) == []
    assert error(model, result, data[0]) < 0.06


def test_what_stays_in_float_is_listed():
    result = for_npu(build(NET.replace("Sigmoid", "Softplus")), max_error=0.1, exclude="point")
    reasons = {it["op"]: it["reason"] for it in section(result)["float_ops"]}
    assert reasons == {"Softplus": "accelerators have no integer form of it", "Conv": "it is left out"}
    assert "2 ops stay in float" in str(result.report)


def test_scores_beside_boxes_keep_their_precision():
    model = build(
        "g (float[8,64] x) => (float[8,8] y) <float[64,4] u, float[64,4] v> {"
        "boxes = MatMul(x, u) logits = MatMul(x, v) scores = Sigmoid(logits) y = Concat<axis=1>(boxes, scores) }",
        u=lambda it: it * 1e5,
    )
    result, feed = for_npu(model, feeds(8, 64, count=8), max_error=0.05), {"x": normal(8, 64, seed=30)}
    want, got = (run(it, feed)["y"][:, 4:] for it in (model, result.to_proto()))
    assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)
    assert [it["op"] for it in section(result)["float_ops"]] == ["Concat"]


def test_a_plan_gives_the_same_bytes():
    result = for_npu(build(NET), max_error=0.01)
    assert for_npu(build(NET), plan=section(result)["plan"]).to_proto() == result.to_proto()
    with pytest.raises(onnxkit.OptionError, match="made for --target npu"):
        onnxkit.quantize(build(NET), calibration=DATA, plan=section(result)["plan"])


def test_free_sizes_get_a_warning():
    assert "takes only fixed sizes" in for_npu(build(MLP), feeds(8, 64)).report.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fp16": True}, "nothing for --fp16"), ({"weights": 4}, "takes only"), ({"opset": 12}, "needs opset 13")],
)
def test_options_that_it_cannot_follow_are_refused(options, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        for_npu(build(MLP), feeds(8, 64), **options)


def test_the_body_of_a_scan_is_quantised():
    model = build(
        """g (float[T,4,64] x) => (float[4,64] y) <float[64,64] w, float[4,64] start> {
        y = Scan<num_scan_inputs=1, body = b (float[4,64] state, float[4,64] row) => (float[4,64] next) {
            a = Add(state, row) m = MatMul(a, w) next = Tanh(m) }>(start, x) }"""
    )
    assert section(for_npu(model, feeds(3, 4, 64)))["quantized_layers"] == 1


def test_a_relu_is_left_to_the_rounding_only_at_8_bits():
    narrow = for_npu(build(NET), max_error=0.2)
    plan = section(narrow)["plan"]
    wide = for_npu(build(NET), plan=plan | {"tensors": dict.fromkeys(plan["tensors"], "uint16")})
    assert ["Relu" in it.report.after.op_counts for it in (narrow, wide)] == [False, True]


@pytest.mark.parametrize("shape", ["24,1", "24,32", "2,24,32"])
def test_qnn_gets_the_constant_of_a_product_second(shape):
    depth = int(shape.split(",")[-1])
    model = build(f"g (float[2,{depth},8] x) => (float[2,24,8] y) <float[{shape}] w> {{ y = MatMul(w, x) }}")
    data = [{"x": np.random.default_rng(seed).standard_normal((2, depth, 8), np.float32)} for seed in range(8)]
    result = onnxkit.quantize(model, target="qnn", calibration=data, max_error=0.1).to_proto()
    stored = {tensor.name for tensor in result.graph.initializer}
    weights = {node.output[0] for node in result.graph.node if node.input[0] in stored}
    assert not any(node.op_type == "MatMul" and node.input[0] in weights for node in result.graph.node)
    want, got = (run(each, data[0])["y"] for each in (model, result))
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)


def test_another_rounding_is_told_from_a_wrong_result():
    model = parse("""g (float[N] x) => (float[N] y) <float s = {0.5}, uint8 z = {128}> {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""")
    feed = {"x": 3 * np.random.default_rng(0).standard_normal(4000, np.float32)}
    want = run(model, feed)
    noise = rounding_noise(onnxkit.load(model), [feed], [want], Runtime())

    def is_excused(got):
        return is_rounding({"y": compare(want["y"], got, Tolerance())}, noise)

    assert is_excused(np.rint(feed["x"] * 2 + 0.3) / 2)
    assert not is_excused(want["y"] + 1)
