"""Every scheme, on every form of layer, for every target."""

import numpy as np
import onnx
import pytest
from models import ops, run
from quantizable import MLP, build, error, feeds, normal, planned, section

import onnxkit
from onnxkit.compress.quantize import grids
from onnxkit.compress.quantize.candidates import find_layers
from onnxkit.compress.quantize.schemes import SchemeSpace
from onnxkit.targets import target_named

IDS = {"x": np.array([[0, 5, -1], [39, 7, 7]])}
LAYERS = {
    "ragged blocks": ("(float[B,L,80] x) => (float[B,L,33] y) <float[80,33] w> { [it] y = MatMul(x, w) }", (2, 7, 80)),
    "vector": ("(float[65] x) => (float[31] y) <float[65,31] w> { [it] y = MatMul(x, w) }", (65,)),
    "gemm": (
        "(float[N,64] x) => (float[N,24] y) <float[24,64] w, float[24] b> { [it] y = Gemm<transB=1>(x, w, b) }",
        (7, 64),
    ),
    "conv": (
        "(float[N,16,H,W] x) => (float[N,24,P,Q] y) <float[24,16,2,2] w, float[24] b>"
        "{ [it] c = Conv<strides=[2,1], pads=[1,0,0,1]>(x, w, b)  y = Relu(c) }",
        (2, 16, 6, 5),
    ),
    "grouped": (
        "(float[N,18,L] x) => (float[N,48,P] y) <float[48,9,3] w> { [it] y = Conv<group=2>(x, w) }",
        (2, 18, 9),
    ),
    "table": ("(int64[B,L] x) => (float[B,L,64] y) <float[40,64] w> { [it] y = Gather(w, x) }", None),
}


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "tensorrt"])
@pytest.mark.parametrize("form", LAYERS)
def test_each_scheme_is_valid_and_as_accurate_as_its_bits(form, target):
    text, shape = LAYERS[form]
    model, feed = build(f"g {text}", opset=11), {"x": normal(*shape)} if shape else IDS
    (layer,) = find_layers(onnxkit.load(model))
    schemes = SchemeSpace().schemes(layer, target_named(target), 21)
    assert schemes or (form, target) == ("table", "tensorrt")
    for scheme in schemes if target != "onnxruntime" else [it for it in schemes if it.block]:
        result = planned(model, feed, {"it": str(scheme)}, target=target, verify=False)
        onnx.checker.check_model(result.to_proto(), full_check=True)
        limit = 0.025 if scheme.bits == 8 else 0.17
        assert 0 < error(model, result, feed) < limit, scheme
        assert section(result)["error"] < limit, scheme
        assert (
            max(tensor.const_value.nbytes for tensor in result.model.graph.initializers.values())
            < layer.tensor.nbytes / 2
        )
        assert result.report.after.nonstandard_domains == ["com.microsoft"] * (
            target == "onnxruntime" and layer.kind == "matmul"
        )


@pytest.mark.parametrize(
    ("scheme", "raised"),
    [("int8/channel/dynamic-tensor", None), ("int8/channel/static-minmax", 13), ("int8/32/float", 21), ("float", None)],
)
def test_the_opset_is_raised_only_as_far_as_a_scheme_needs(scheme, raised):
    result = planned(build(MLP, opset=11), feeds(8, 64), {"first": scheme})
    assert (result.report.after.opsets[""], section(result)["raised_opset"]) == (raised or 11, raised)
    assert ("the opset was raised from 11" in str(result.report)) == bool(raised)


def test_tensorrt_gets_symmetric_pairs():
    result = planned(
        build(MLP), feeds(8, 64), dict.fromkeys(("first", "second"), "int8/channel/static-minmax"), target="tensorrt"
    )
    assert (ops(result)["QuantizeLinear"], ops(result)["DequantizeLinear"]) == (2, 4)
    zeros = [
        node.inputs[2].const_value.numpy() for node in result.model.graph if node.op_type.endswith("uantizeLinear")
    ]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


@pytest.mark.parametrize("scheme", ["int8/channel/dynamic-row", "int8/channel/dynamic-tensor"])
def test_rows_of_zeros_stay_zeros(scheme):
    result = planned(build(MLP, b1=np.zeros_like), feeds(4, 64, count=1), {"first": scheme, "second": scheme})
    assert not run(result.to_proto(), {"x": np.zeros((2, 64), np.float32)})["y"].any()


def test_no_pair_of_weights_can_saturate_16_bits():
    weights = np.concatenate([normal(50, 63), np.ones((1, 63), np.float32), np.zeros((1, 63), np.float32)])
    grid = grids.fitted_grid(weights.T, grids.WeightFormat(8, is_unsaturating=True))
    integers = grid.levels(grids.in_blocks(weights.T, None))[0]
    assert np.abs(integers[:, :50]).max(0).mean() > 80  # 7 bits would give 64
    pushed = grids.unsaturated(np.clip(2 * integers, -128, 127).astype(np.int8), taps=1)
    for pairs in (grids.in_blocks(it.astype(int), 2) for it in (integers, pushed)):
        assert 255 * max(np.maximum(pairs, 0).sum(1).max(), -np.minimum(pairs, 0).sum(1).min()) < 2**15


def test_layers_that_share_a_weight_share_the_quantised_one():
    model = build(
        "g (float[N,64] x) => (float[N,64] y) <float[64,64] w> { a = MatMul(x, w) t = Tanh(a) y = MatMul(t, w) }"
    )
    result = onnxkit.quantize(model, calibration=feeds(16, 64))
    assert section(result)["quantized_layers"] == 2
    assert sum(it.const_value.size == 64 * 64 for it in result.model.graph.initializers.values()) == 1


def test_a_head_that_is_tied_to_the_table_leaves_no_float_copy():
    model = build(
        "g (int64[B,L] x) => (float[B,L,400] y) <float[400,64] w>"
        "{ [table] e = Gather(w, x)  t = Transpose(w)  [head] y = MatMul(e, t) }"
    )
    result = planned(model, IDS, {"table": "int8/channel/float", "head": "int8/channel/dynamic-row"})
    assert error(model, result, IDS) < 0.02
    assert result.report.after.size_bytes < 0.6 * result.report.before.size_bytes
