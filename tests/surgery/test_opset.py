import numpy as np
import onnx
import pytest
from models import parse, run

import onnxkit
from onnxkit.io.save import to_proto
from onnxkit.passes.opset import convert_opset

X = np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype(np.float32)
SCALES = "float[4] s = {1, 1, 1.7, 2}, float[4] mixed = {1, 1, 0.7, 1.5}, float[0] none = {}"
MODE = "coordinate_transformation_mode"
ROI = "float[1, 4] r = {0.5, 1, 3, 4}, int64[1] i = {1}"
GRID = "float[2, 2, 2, 2] g = random"
NORM = "float[4] s = positive, float[4] b = random"


def graph(body, constants=""):
    """`y` may have any rank and type, so the output is its shape and its elements."""
    return f"""g (float[n, 4, h, 6] x) => (float[1, ?] flat, int64[?] shape) <{constants or "float unused = {0}"}> {{
        {body}
        real = Cast <to = 1> (y)  flat = Flatten <axis = 0> (real)  shape = Shape(y)
    }}"""


def converted(model, opset):
    convert_opset(result := onnxkit.load(model), opset)
    onnx.checker.check_model(proto := to_proto(result), full_check=True)
    assert {item.version for root in (proto, *proto.functions) for item in root.opset_import if not item.domain} == {
        opset
    }
    return proto


def assert_same(before, after, feed):
    for wanted, found in zip(run(before, feed).values(), run(after, feed).values(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)


CASES = [
    # the source opset, the others, the nodes, the constants
    (9, "7 10 11 13 23", "y = Upsample(x, s)", SCALES),
    (7, "9 11 23", 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]> (x)', ""),
    (10, "11 13 23", "y = Resize(x, mixed)", SCALES),
    (10, "11 23", 'y = Resize <mode = "linear"> (x, mixed)', SCALES),
    (11, "13 23", f'y = Resize <{MODE} = "tf_half_pixel_for_nn", nearest_mode = "floor"> (x, none, s)', SCALES),
    (11, "13 23", "y = Resize(x, none, none, z)", f"{SCALES}, int64[4] z = {{2, 4, 3, 9}}"),
    (19, "7 10 11", f'y = Resize <{MODE} = "asymmetric", nearest_mode = "floor"> (x, , s)', SCALES),
    (18, "11 13", "y = Resize <axes = [3, -2]> (x, , , z)", "int64[2] z = {3, 9}"),
    (11, "9 13 23", "a = Softmax(x)  b = LogSoftmax <axis = -2> (a)  y = Hardmax <axis = 2> (b)", ""),
    (13, "7 11", "a = Softmax <axis = 1> (x)  y = LogSoftmax(a)", ""),
    (11, "9 13 18", "a, b = Split <axis = -1> (x)  c, y = Split <axis = 1, split = [1, 3]> (b)", ""),
    (18, "13", "a, y = Split <axis = 2, num_outputs = 2> (x)", ""),
    (11, "7 13 18", "a = ReduceSum <axes = [-1]> (x)  b = Squeeze <axes = [-1]> (a)  y = ReduceMax(b)", ""),
    (11, "7 13", "y = Unsqueeze <axes = [-1, 0]> (x)", ""),
    (18, "11 13", "y = ReduceL1 <noop_with_empty_axes = 1> (x)", ""),
    (18, "11 13", "y = ReduceMean <noop_with_empty_axes = 1> (x, i)", "int64[1] i = {1}"),
    (9, "11 23", "a = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 0.5> (x)  y = Clip <max = 0.25> (a)", ""),
    (18, "9 11", "y = Pad(x, p, v, i)", "int64[2] p = {1, 2}, float v = {3}, int64[1] i = {-1}"),
    (13, "9", "top = ReduceMean <keepdims = 0> (x)  y = Clip(x, , top)", ""),
    (9, "10 13", "a, i = TopK <k = 2> (x)  b = Scatter <axis = 3> (x, i, a)  y = Dropout <ratio = 0.1> (b)", ""),
    (9, "10 13", "y = Slice <starts = [1], ends = [3], axes = [1]> (x)", ""),
    (13, "9", "a, i = TopK(x, k)  y = ScatterElements <axis = -1> (x, i, a)", "int64[1] k = {2}"),
    (13, "9", "y = Dropout(x, r)", "float r = {0.5}"),
    (21, "11 18 23", "y = GroupNormalization <num_groups = 2> (x, s, b)", NORM),
    (17, "20", "a = Unsqueeze(x, i)  y = DFT(a)", "int64[1] i = {-1}"),
    (20, "17", "a = Unsqueeze(x, i)  y = DFT(a)", "int64[1] i = {-1}"),
    (16, "20", 'y = GridSample <mode = "bicubic"> (x, g)', GRID),
    (20, "16", "y = GridSample(x, g)", GRID),
    (10, "16 21", "y = RoiAlign(x, r, i)", ROI),
    (7, "9 15", "y = BatchNormalization <spatial = 1> (x, s, b, b, s)", NORM),
    (15, "7 13", "y = BatchNormalization <training_mode = 0> (x, s, b, b, s)", NORM),
    (21, "10 13 23", "q = QuantizeLinear <output_dtype = 3> (x, s)  y = DequantizeLinear(q, s)", "float s = {0.1}"),
    (15, "9 13", "y = Shape <start = -3, end = 3> (x)", ""),
    (17, "9 11 13", "y = LayerNormalization <axis = -1, epsilon = 0.01> (x, s, s)", "float[6] s = random"),
    (24, "11 17 25", 'a = Gelu <approximate = "tanh"> (x)  b = HardSwish(a)  c = Swish(b)  y = Gelu(c)', ""),
    (23, "13 18", "a = RMSNormalization(x, s)  y = Attention <is_causal = 1> (a, x, x)", "float[6] s = random"),
    (14, "11", "a = Trilu(x, k)  y = Trilu <upper = 0> (a)", "int64 k = {-2}"),
    (13, "11", "s = Shape(x)  m = Constant <value_ints = [3]> ()  p = Pow(x, m)  a = Max(s, m)  y = Expand(m, a)", ""),
    (13, "9", "a = Flatten <axis = -1> (x)  y = Gemm <transB = 1> (a, a)", ""),
]


@pytest.mark.parametrize(("source", "others", "body", "constants"), CASES, ids=[case[2][:40] for case in CASES])
def test_a_conversion_computes_the_same(source, others, body, constants):
    model = parse(graph(body, constants), source)
    for opset in map(int, others.split()):
        assert_same(model, converted(model, opset), {"x": X})


def test_a_scale_for_each_group_becomes_one_for_each_channel():
    body = "y = GroupNormalization <num_groups = 2> (x, s, s)"
    old, new = parse(graph(body, "float[2] s = {2, 3}"), 18), parse(graph(body, "float[4] s = {2, 2, 3, 3}"), 21)
    for opset in (13, 21):
        assert_same(new, converted(old, opset), {"x": X})


def test_broadcasting_by_attributes_becomes_an_unsqueeze():
    old = parse(graph("a = Add <broadcast = 1, axis = 1> (x, s)  y = PRelu(a, s)", "float[4] s = {1, 2, 3, 4}"), 6)
    new = parse(graph("a = Add(x, s)  y = PRelu(a, s)", "float[4, 1, 1] s = {1, 2, 3, 4}"), 13)
    assert_same(new, converted(old, 13), {"x": X})


@pytest.mark.parametrize("height", [0, 5])
def test_a_literal_zero_in_a_shape_stays_literal(height):
    body = "t = Transpose <perm = [2, 0, 1, 3]> (x)  s = Shape(t)  y = Reshape <allowzero = 1> (x, s)"
    model = parse(graph(body), 14)
    assert_same(model, converted(model, 13), {"x": X[:, :, :height]})


def test_the_newest_opset_goes_down_to_one_that_loads():
    text = graph("a = Flatten <axis = 3> (x)  b = Gemm <transA = 1> (a, a)  y = GatherND(b, i)", "INDEX[1, 1] i = {2}")
    newest, usual = parse(text.replace("INDEX", "int32"), 29), parse(text.replace("INDEX", "int64"), 21)
    assert_same(usual, converted(newest, 21), {"x": X})


NESTED = """g (float[2, 4, 5, 6] x, bool c) => (float[2, 1, 5, 6] y) {
    y = If(c) <then_branch = t () => (float[2, 1, 5, 6] a) { a = local.Pool <over = [1], top = 0.5> (x) },
               else_branch = e () => (float[2, 1, 5, 6] b) { [kept] b = ReduceMin <axes = [1]> (x) }>
}
<domain: "local", opset_import: ["": 10]>
Pool <over, top> (p) => (s) {
    q = Clip <max: float = @top> (p)  r = Softmax <axis = 2> (q)  s = ReduceMax <axes: ints = @over> (r)
}"""


@pytest.mark.parametrize("condition", [True, False])
def test_functions_subgraphs_and_labels_are_kept(condition):
    model = parse(NESTED, 10, {"local": 1})
    model.metadata_props.add(key="author", value="someone")
    model.graph.node[0].attribute[1].g.node[0].metadata_props.add(key="scope", value="pool")
    result = converted(model, 23)
    assert_same(model, result, {"x": X, "c": np.array(condition)})
    node = result.graph.node[0].attribute[1].g.node[0]
    assert (node.name, node.metadata_props[0].value, result.metadata_props) == ("kept", "pool", model.metadata_props)
    assert [function.name for function in result.functions] == ["Pool"]


@pytest.mark.parametrize(
    ("source", "opset", "inner"),
    [
        (18, 13, "b = ReduceMax(a, axes)"),
        (13, 11, "b = Hardmax <axis = 1> (a)"),
        (13, 18, "b = ReduceMax <axes: ints = @absent> (a)"),
    ],
)
def test_a_function_is_inlined_where_only_its_caller_knows_enough(source, opset, inner):
    header = f'<domain: "local", opset_import: ["": {source}, "local": 1]>'
    text = f"""{graph("t = local.Outer(x, i)  y = local.Plain(t)", "int64[1] i = {1}")}
    {header} Outer (p, q) => (r) {{ r = local.Inner(p, q) }}
    {header} Inner <absent> (a, axes) => (b) {{ {inner} }}
    {header} Plain (c) => (d) {{ d = Neg(c) }}"""
    result = converted(model := parse(text, source, {"local": 1}), opset)
    assert_same(model, result, {"x": X})
    assert {function.name for function in result.functions} - {"Outer"} == {"Plain"}


@pytest.mark.parametrize(("source", "opset", "ir_version"), [(11, 23, 11), (23, 11, 6), (23, 7, 4)])
def test_the_ir_version_follows(source, opset, ir_version):
    assert converted(parse(graph("y = Relu(x)"), source), opset).ir_version == ir_version


def test_a_node_whose_op_only_gained_types_is_not_touched():
    model = onnxkit.load(parse(graph("y = Relu(x)"), 11))
    nodes = list(model.graph)
    convert_opset(model, 23)
    assert list(model.graph) == nodes


@pytest.mark.parametrize(
    ("source", "opset", "body", "message"),
    [
        (17, 22, "y = RandomNormalLike(x)", "RandomNormalLike.*onnxruntime cannot load it from opset 22"),
        (17, 23, "y = RoiAlign(x, r, i)", "RoiAlign.*onnxruntime cannot load it"),
        (29, 23, "y = Bernoulli(x)", "Bernoulli.*onnxruntime cannot load it"),
        (17, 29, "y = Relu(x)", "between 7 and 28"),
        (17, 6, "y = Relu(x)", "between 7 and 28"),
        (17, 13, "y = RoiAlign(x, r, i)", "RoiAlign.*half_pixel"),
        (17, 13, "y = GridSample(x, x)", "GridSample.*no such op"),
        (17, 11, "y = ArgMax <select_last_index = 1> (x)", "ArgMax.*select_last_index"),
        (17, 11, "a = ArgMax(x)  y = Squeeze(x, a)", "Squeeze.*axes is not a constant"),
        (17, 13, "a = Cast <to = 3> (x)  y = Add(a, a)", r"Add.*tensor\(int8\)"),
        (13, 11, "y = Softmax <axis = -9> (x)", "Softmax.*not valid"),
        (11, 13, "y = Softmax <axis = 1.5> (x)", "Softmax.*do not fit its schema"),
        (19, 18, 'y = Pad <mode = "wrap"> (x, i)', "Pad.*wrap"),
    ],
)
def test_a_refusal_names_the_op_and_the_cause(source, opset, body, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        onnxkit.slim(parse(graph(body, ROI), source), opset=opset, verify=False)


def test_a_refusal_leaves_the_model_as_it_was():
    model = onnxkit.load(parse(graph("a = Softmax(x)  y = RandomNormalLike(a)"), 11))
    before = to_proto(model)
    with pytest.raises(onnxkit.OptionError):
        convert_opset(model, 23)
    assert (to_proto(model), len(model.graph.inputs[0].uses())) == (before, 1)


def test_a_target_that_prefers_a_higher_opset_does_without():
    result = onnxkit.slim(parse(graph("y = RoiAlign(x, r, i)", ROI), 17), target="onnxruntime", verify=False)
    assert result.model.opset_imports[""] < 22
