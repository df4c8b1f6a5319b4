"""The targets that follow a stored table, which need no engine."""

import json
from collections import Counter
from importlib import resources

import numpy as np
import onnx
import pytest
from models import ops, parse, run
from quantizable import MLP, build, error, feeds

import onnxkit

TABLES = {
    path.name.removesuffix(".json"): path for path in resources.files("onnxkit.targets").joinpath("tables").iterdir()
}
FEED = {"x": np.random.default_rng(0).standard_normal((1, 2, 4, 4)).astype(np.float32)}


def model_of(body, constants="float unused = {0}", opset=17):
    text = f"g (float[1,2,4,4] x) => (float[?,?,?,?] y) <{constants}> {{ {body} }}"
    return parse(text, opset, {"example": 1} if "example." in body else None)


@pytest.mark.parametrize("name", TABLES)
def test_a_table_names_real_ops_and_its_origin(name):
    table = json.loads(TABLES[name].read_bytes())
    standard = {op for op in table["ops"] if "::" not in op} - {"*", "SimplifiedLayerNormalization"}
    assert [op for op in standard if not onnx.defs.has(op)] == []
    assert table["origin"].endswith("not run") == (name in ("coreml", "nnapi"))


@pytest.mark.parametrize(
    ("target", "body", "gone"),
    [
        ("webgpu", "y = Sum(x, x, x)", "Sum"),
        ("web", "n = IsNaN(x)  t = Tanh(x)  y = Where(n, x, t)", "IsNaN"),
        ("qnn", "y = Softsign(x)", "Softsign"),
        ("tensorrt", "y = MaxPool<kernel_shape = [2,2], dilations = [2,2]>(x)", "MaxPool"),
        ("coreml", "y = HardSwish(x)", "HardSwish"),
        ("nnapi", "y = Softsign(x)", "Softsign"),
    ],
)
def test_what_a_target_lacks_is_lowered(target, body, gone):
    original = model_of(body)
    result = onnxkit.slim(original, target=target, strict=True)
    assert gone not in ops(result)
    np.testing.assert_allclose(run(result.to_proto(), FEED)["y"], run(original, FEED)["y"], atol=1e-6)
    assert not onnxkit.slim(result.to_proto(), target=target).changed


def test_a_table_that_was_not_run_says_so():
    assert "not run" in str(onnxkit.slim(model_of("y = Relu(x)"), target="coreml").report)


def test_the_nodes_that_are_left_are_grouped_in_one_warning():
    model = model_of("a = example.Warp(x)  b = example.Warp(a)  c = example.Warp(b)  y = example.Warp(c)")
    (warning,) = onnxkit.slim(model, target="tensorrt", verify=False).report.warnings
    assert warning.startswith("example::Warp 'a', 'b', 'c' and 1 more: tensorrt refuses it")


def test_many_kinds_of_node_make_few_lines():
    body = " ".join(f"v{index + 1} = example.Op{index}(v{index})" for index in range(50))
    model = model_of(f"v0 = Relu(x)  {body}  y = Relu(v50)")
    assert len(onnxkit.slim(model, target="tensorrt", verify=False).report.warnings) == 13


def test_symmetric_pairs_are_kept_for_tensorrt():
    text = """g (float[1, 4] x) => (float[1, 4] y) <float s = {0.1}, int8 z = {0}, float[4, 4] w = random> {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        v = QuantizeLinear(w, s, z)  b = DequantizeLinear(v, s, z)
        y = MatMul(a, b)
    }"""
    counts = ops(onnxkit.slim(parse(text), target="tensorrt", strict=True))
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (2, 2)


@pytest.mark.parametrize(("target", "count"), [("onnx", 1), ("tensorrt", 0)])
def test_a_rule_declines_what_the_table_lacks(target, count):
    @onnxkit.rule(lambda x: onnxkit.op.Sub(-1, x))
    def invert_bits(b, x):
        return b.BitwiseNot(x)

    model = parse("g (int32[2] x) => (int32[2] y) <int32 m = {-1}> { y = Sub(m, x) }", 18)
    assert ops(onnxkit.slim(model, rules=invert_bits, target=target)).get("BitwiseNot", 0) == count


def test_inspect_says_which_nodes_slim_would_lower():
    text = 'g (float[6] x) => (float[n] y) { ["sum"] s = Sum(x, x, x)  t = Tanh(s)  ["odd"] y = Unique(t) }'
    inspection = onnxkit.inspect(parse(text), target="webgpu")
    found = inspection.to_dict()["target"]
    assert {node["node"]: node["obstacle"] is None for node in found["illegal"]} == {"sum": True, "odd": False}
    assert [node["node"] for node in found["left"]] == ["odd"]
    assert "Sum 'sum': webgpu leaves it to the CPU; slim lowers or removes it" in str(inspection)
    assert onnxkit.inspect(parse(text)).target is None


def test_inspect_takes_the_sizes_that_an_npu_needs():
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = Tanh(x) }")
    assert "takes only fixed sizes" in str(onnxkit.inspect(model, target="qnn"))
    assert "takes only fixed sizes" not in str(onnxkit.inspect(model, target="qnn", dims={"n": 1}))


ON_THE_CPU = {"DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear"}


@pytest.mark.parametrize("target", ["web", "webgpu"])
def test_the_search_chooses_only_what_stays_on_webgpu(target):
    model, data = build(MLP), feeds(8, 64)
    result = onnxkit.quantize(model, calibration=data, target=target, max_error=0.2, strict=True)
    assert ON_THE_CPU.isdisjoint(ops(result)) and "com.microsoft::MatMulNBits" in ops(result)
    assert error(model, result, data[0]) < 0.2


@pytest.mark.parametrize("named", [{"scheme": "int8/channel/dynamic-tensor"}, {"activations": "dynamic-tensor"}])
def test_activations_that_the_user_names_are_for_wasm_alone(named):
    result = onnxkit.quantize(build(MLP), calibration=feeds(8, 64), target="web", **named)
    assert ops(result)["MatMulInteger"] == 2
    assert Counter("WebGPU" in warning for warning in result.report.warnings)[True] == 1
    asked = onnxkit.quantize(build(MLP), calibration=feeds(8, 64), target="wasm", **named)
    assert not any("WebGPU" in warning for warning in asked.report.warnings)


def test_the_web_gets_no_cast_of_4_bit_integers():
    text = "g (float[1,16,4,4] x) => (float[1,16,2,2] y) <float[16,16,3,3] w> { y = Conv(x, w) }"
    result = onnxkit.quantize(build(text, 21), target="web", runtime_version="1.31", scheme="int4/channel/float")
    assert {tensor.data_type for tensor in result.to_proto().graph.initializer} == {1, onnx.TensorProto.INT8}


SOFT = "g (float[8,64] x) => (float[8,64] y) <float[64,64] w> { m = MatMul(x, w)  s = Softsign(m)  y = Tanh(s) }"


def test_a_model_is_lowered_before_it_is_quantised_and_its_plan_applies_again():
    first = onnxkit.quantize(build(SOFT), calibration=feeds(8, 64), target="npu")
    found = first.report.to_dict()["quantization"]
    assert found["float_ops"] == [] and "Softsign" not in ops(first)
    again = onnxkit.quantize(build(SOFT), calibration=feeds(8, 64), target="npu", plan=found["plan"])
    assert again.to_proto() == first.to_proto()


def test_a_plan_from_before_the_lowering_still_applies():
    plan = {"format_version": 1, "layers": {}, "tensors": {"m": "uint16", "s": "uint16"}}
    result = onnxkit.quantize(build(SOFT), calibration=feeds(8, 64), target="npu", plan=plan)
    assert "Softsign" not in ops(result) and error(build(SOFT), result, feeds(8, 64)[0]) < 0.05


def test_an_op_that_the_npu_refuses_at_its_width_is_reported():
    text = "g (float[1,4,8,8] x) => (float[1,4,8,8] y) <float[4,1,1] slope> { y = PRelu(x, slope) }"
    result = onnxkit.quantize(build(text), calibration=feeds(1, 4, 8, 8), target="npu", max_error=0.001)
    assert [node["op"] for node in result.report.to_dict()["quantization"]["float_ops"]] == ["PRelu"]
