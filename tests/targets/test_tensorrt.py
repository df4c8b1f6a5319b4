import onnx
import pytest
from models import ops, parse
from onnxkit.targets.tensorrt import TENSORRT

import onnxkit


def rejected(body, constants="float unused = {0}", opset=17, **options):
    text = f"g (float[1, 2, 4, 4] x, int64[1] i) => (float[?, ?, ?, ?] y) <{constants}> {{ {body} }}"
    model = parse(text, opset, {"example": 1})
    warnings = onnxkit.slim(model, target="tensorrt", verify=False, rules=[], **options).report.warnings
    return [line.removeprefix("target tensorrt would reject ") for line in warnings if "would reject" in line]


def test_the_table_names_real_ops():
    assert {op for op in TENSORRT.kernels if not onnx.defs.has(op)} <= {
        "ImageScaler",
        "ParametricSoftplus",
        "ScaledTanh",
    }


def test_a_supported_model_gets_no_warning():
    assert rejected("a = Relu(x)  y = MaxPool <kernel_shape = [2, 2], dilations = [1, 1]> (a)") == []


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("y = Bernoulli(x)", "1 Bernoulli node: 'y'"),
        ("y = example.Warp(x)", "1 example::Warp node unless a plugin provides it: 'y'"),
        ("a = Cast <to = 6> (x)  b = MatMul(a, a)  y = Cast <to = 1> (b)", "1 MatMul node on int32: 'b'"),
        ("y = ReduceSum(x, i)", "1 ReduceSum node with a variable axes: 'y'"),
        ("y = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (x)", "1 MaxPool node with dilations: 'y'"),
        ("y, where = MaxPool <kernel_shape = [2, 2]> (x)", "1 MaxPool node with more than one output: 'y'"),
        ('y = Resize <mode = "cubic"> (x, , , i)', "1 Resize node with mode 'cubic': 'y'"),
    ],
)
def test_each_cause_is_named(body, line):
    assert rejected(body) == [line]


def test_nodes_are_grouped():
    body = "a = Bernoulli(x)  b = Bernoulli(a)  c = Bernoulli(b)  y = Bernoulli(c)"
    assert rejected(body) == ["4 Bernoulli nodes: 'a', 'b', 'c', ..."]


def test_many_kinds_of_node_make_few_lines():
    body = " ".join(f"v{index} = example.Op{index}(x)" for index in range(50))
    assert len(rejected(f"{body}  y = Relu(x)")) == 13


def test_an_opset_outside_the_range_is_named():
    assert rejected("y = Relu(x)", opset=25) == ["opset 25: it takes 9 to 24, and --opset converts"]


@pytest.mark.parametrize(("zero_point", "count"), [("int8 z = {0}", 0), ("int8 z = {3}", 2), ("uint8 z = {0}", 2)])
def test_quantization_must_be_signed_and_symmetric(zero_point, count):
    body = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    assert len(rejected(body, f"float s = {{0.1}}, {zero_point}")) == count


def test_quantization_pairs_are_kept():
    text = """g (float[1, 4] x) => (float[1, 4] y) <float s = {0.1}, int8 z = {0}, float[4, 4] w = random> {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        v = QuantizeLinear(w, s, z)  b = DequantizeLinear(v, s, z)
        y = MatMul(a, b)
    }"""
    counts = ops(onnxkit.slim(parse(text), target="tensorrt"))
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (2, 2)


@pytest.mark.parametrize(("target", "count"), [("onnx", 1), ("tensorrt", 0)])
def test_a_rule_declines_what_the_table_lacks(target, count):
    @onnxkit.rule(lambda x: onnxkit.op.Sub(-1, x))
    def invert_bits(b, x):
        return b.BitwiseNot(x)

    model = parse("g (int32[2] x) => (int32[2] y) <int32 m = {-1}> { y = Sub(m, x) }", 18)
    assert ops(onnxkit.slim(model, rules=invert_bits, target=target)).get("BitwiseNot", 0) == count
