"""Each op that mixes positions, against onnxruntime on the unpadded input, at every size, with NaN in the padding."""

import numpy as np
import pytest
from bounded_graphs import MOST, check, differences
from models import parse
from one_node import ints

import onnxkit
from onnxkit.edits import Bound

W = "float[3,3,3] w = random, float[3] b = random"
LSTM = "float[2,8,3] lw = random, float[2,8,2] lr = random, float[2,16] lb = random"


def bounded(body, constants="", opset=20, shape="2,3,n"):
    model = parse(f"g (float[{shape}] x) => (float[] y) <{constants}> {{ {body} }}".replace("<>", ""), opset)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    result = onnxkit.slim(model, edits=[Bound("n", MOST)], verify=False).to_proto()
    assert differences(model, result, "n", {}, np.random.default_rng(0)) >= 3
    sizes = [size for port in (*result.graph.input, *result.graph.output) for size in port.type.tensor_type.shape.dim]
    assert all(size.dim_value for size in sizes)
    return result


@pytest.mark.parametrize(
    "window",
    [
        "pads=[1,1]",
        "pads=[2,0], strides=[2]",
        "dilations=[2], pads=[2,2]",
        'auto_pad="SAME_UPPER", strides=[2]',
        'auto_pad="SAME_LOWER", strides=[3]',
        'auto_pad="VALID", strides=[2]',
    ],
)
@pytest.mark.parametrize(
    "call", ["Conv<%s>(a, w, b)", "MaxPool<%s>(a)", "AveragePool<%s>(a)", "AveragePool<%s, count_include_pad=1>(a)"]
)
def test_windows(call, window):
    bounded(f"a = Cos(x)  y = {call % f'kernel_shape=[3], {window}'}", W)


@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<"])
@pytest.mark.parametrize("pads", ["0,0", "1,1"])
def test_ceil_mode(op, pads):
    bounded(f"a = Cos(x)  y = {op}kernel_shape=[3], strides=[2], ceil_mode=1, pads=[{pads}]>(a)")


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = ConvTranspose<strides=[2], pads=[1,1], output_padding=[1]>(a, w, b)", W),
        ('y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(a, w, b)', W),
        ('y = Resize<mode="linear">(a, , s)', "float[3] s = {1,1,2}"),
        ('y = Resize<mode="linear">(a, , s)', "float[3] s = {1,1,0.5}"),
        ('y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, , s)', "float[3] s = {1,1,2}"),
        ("y = Resize(a, , s)", "float[3] s = {1,1,3}"),
        ("y = Resize(a, , s)", "float[3] s = {1,1,1.5}"),
        ('y = Resize<mode="linear">(a, , s)', "float[3] s = {1,1,0.7}"),
        (
            "d = Shape<start=2>(a)  f = Cast<to=1>(d)  m = Mul(f, two)  r = Floor(m)  i = Cast<to=7>(r)"
            "  s = Concat<axis=0>(front, i)  y = Resize(a, , , s)",
            f"float two = {{2}}, {ints('front', 2, 3)}",
        ),
        (
            "h = MaxPool<kernel_shape=[2], strides=[2]>(a)  u = Resize(h, , s)  l = Shape(a)  m = Shape(u)"
            "  d = Sub(l, m)  before = Div(d, two)  after = Sub(d, before)  p = Concat<axis=0>(before, after)"
            "  q = Pad(u, p)  y = Add(a, q)",
            f"float[3] s = {{1,1,2}}, {ints('two', 2)}",
        ),
        ('y = Resize<mode="linear">(a, , , s)', ints("s", 2, 3, 4)),
        *((f'y = Pad<mode="{mode}">(a, p)', ints("p", 0, 0, 1, 0, 0, 2)) for mode in ("reflect", "edge", "wrap")),
        ("y = Pad(a, p, v)", f"{ints('p', 0, 1, 1, 0, 0, 2)}, float v = {{5}}"),
        (
            "l = Shape<start=2>(a)  m = Mod(back, l)  u = Slice(a, z, m, k)  v = Slice(a, m, l, k)"
            "  y = Concat<axis=2>(v, u)",
            f"{ints('back', -2)}, {ints('z', 0)}, {ints('k', 2)}",
        ),
        ("y = GlobalAveragePool(a)", ""),
        ("y = GlobalMaxPool(a)", ""),
        *((f"y = Reduce{op}(a, p)", ints("p", 2)) for op in ("Mean", "Min", "Prod", "L2", "LogSumExp")),
        ("y = InstanceNormalization(a, b, b)", W),
        ("y = GroupNormalization<num_groups=3>(a, b, b)", W),
        ("y = LpNormalization<axis=2>(a)", ""),
        ("y = LogSoftmax(a)", ""),
        ("i = ArgMin<axis=2, select_last_index=1>(a)  y = Cast<to=1>(i)", ""),
        ("y, i = TopK(a, k)", ints("k", 2)),
        ("y = CumSum<reverse=1>(a, k)", "int64 k = {2}"),
        ("y = Gather<axis=2>(a, k)", "int64 k = {-1}"),
        ("y = Slice(a, s, e, k, s)", f"{ints('s', -1)}, {ints('e', -100)}, {ints('k', 2)}"),
        ("y = Slice(a, s, e, k)", f"{ints('s', -2)}, {ints('e', 100)}, {ints('k', 2)}"),
        ("c = Concat<axis=2>(a, w, x)  y = Softmax(c)", "float[2,3,2] w = random"),
        ("r = Reshape(a, s)  y = Softmax(r)", ints("s", 2, -1)),
        ("t = Tile(a, s)  y = Conv(t, w)", f"{ints('s', 1, 1, 2)}, {W}"),
        ("t = Transpose<perm=[0,2,1]>(a)  s = MatMul(t, a)  p = Softmax(s)  y = MatMul(p, t)", ""),
        ('y = Einsum<equation="bct,bdt->bcd">(a, x)', ""),
        ("s = Shape<start=2>(a)  f = Cast<to=1>(s)  r = Sqrt(f)  y = Div(a, r)", ""),
        ('t = Transpose<perm=[2,0,1]>(a)  y = LSTM<hidden_size=2, direction="bidirectional">(t, lw, lr, lb)', LSTM),
        ('t = Transpose<perm=[2,0,1]>(a)  o, y = LSTM<hidden_size=2, direction="bidirectional">(t, lw, lr, lb)', LSTM),
    ],
)
def test_an_op_sees_no_padding(body, constants):
    bounded(f"a = Cos(x)  {body}", constants, opset=21)


def test_cubic_resize():
    bounded('a = Cos(x)  y = Resize<mode="cubic">(a, , s)', "float[4] s = {1,1,2,2}", shape="1,2,4,n")


def test_a_size_that_happens_to_be_1_broadcasts():
    body = "h = MaxPool<kernel_shape=[1], strides=[2]>(x)  u = Resize(h, , s)  a = Add(x, u)  y = Cos(a)"
    bounded(body, "float[3] s = {1,1,2}")


def test_attention():
    bounded("a = Cos(x)  y = Attention<is_causal=0>(a, a, a)", opset=23, shape="1,2,n,4")


def test_short_time_transform():
    bounded("a = Cos(x)  y = STFT(a, step, w)", "int64 step = {2}, float[4] w = random", shape="2,n,1")


def test_blocks_of_a_picture():
    bounded("a = Cos(x)  d = DepthToSpace<blocksize=2>(a)  y = GlobalMaxPool(d)", shape="1,4,2,n")


def test_a_model_that_mixes_nothing_gets_no_node():
    assert [node.op_type for node in bounded("y = Cos(x)").graph.node] == ["Cos"]


@pytest.mark.parametrize("seed", range(0, 60, 20))
def test_random_graphs(seed):
    assert "right" in [check(each) for each in range(seed, seed + 20)]


@pytest.mark.parametrize(
    "seed", [3936, 5782, 6737], ids=["the mean of nothing", "a size of 1 expands", "a free axis is reversed"]
)
def test_rare_random_graphs(seed):
    assert check(seed) == "right"
