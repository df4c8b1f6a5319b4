import numpy as np
import pytest
from models import ops
from quantizable import build, error, feeds, planned, section

import onnxkit

UNEVEN = np.geomspace(0.05, 50, 48)
HEAD = "g (float[N,48] x) => (float[N,48] y) "
MATRICES = "float[48,48] u, float[48,48] v, float[48,48] w, float[48] g, float[48] b"
BY_ROW = {"w": lambda it: it / UNEVEN[:, None]}
GAIN = {"g": lambda it: UNEVEN, "b": lambda it: it * UNEVEN, **BY_ROW}
COLUMNS = {"u": lambda it: it * UNEVEN, **GAIN}
FOLDABLE = {
    "norm": ("n = LayerNormalization(x, g, b)", GAIN),
    "gain and shift": ("t = Tanh(x)  s = Mul(t, g)  n = Add(s, b)", GAIN),
    "neighbour": ("a = Gemm(x, u, b)  n = Relu(a)", COLUMNS),
    "gate": ("a = MatMul(x, u)  c = MatMul(x, v)  s = Sigmoid(c)  n = Mul(s, a)", COLUMNS),
}
DYNAMIC = "int8/channel/dynamic-tensor"


def equalized(model, data, scheme="float"):
    """With slimming's own folding off, and with every layer but the last in float."""
    names = [node.name or node.output[0] for node in model.graph.node if node.op_type in ("MatMul", "Gemm", "Conv")]
    return planned(model, data, dict.fromkeys(names, "float") | {"last": scheme}, rules=[])


@pytest.mark.parametrize("case", FOLDABLE)
def test_scales_move_exactly_and_save_the_quiet_channels(case):
    body, edits = FOLDABLE[case]
    model, data = build(f"{HEAD}<{MATRICES}> {{ {body}  [last] y = MatMul(n, w) }}", **edits), feeds(64, 48)
    exact = equalized(model, data)
    assert section(exact)["equalized_inputs"] == 1
    assert exact.report.after.nodes == exact.report.before.nodes
    assert error(model, exact, data[0]) < 1e-5
    assert error(model, equalized(model, data, DYNAMIC), data[0]) < 0.2


@pytest.mark.parametrize("group", [1, 2, 48])
def test_scales_move_between_convolutions(group):
    model = build(
        f"g (float[1,48,9,9] x) => (float[1,48,4,4] y)"
        f"<float[48,48,1,1] u, float[48] b, float[48,{48 // group},5,5] w> {{"
        f"a = Conv(x, u, b)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2]>(r)  [last] y = Conv<group={group}>(p, w) }}",
        u=lambda it: it * UNEVEN[:, None, None, None],
        w=lambda it: it / np.repeat(UNEVEN.reshape(group, -1), 48 // group, 0)[..., None, None],
    )
    data = feeds(1, 48, 9, 9)
    exact = equalized(model, data)
    assert section(exact)["equalized_inputs"] == 1
    assert error(model, exact, data[0]) < 1e-5
    assert error(model, equalized(model, data, "int8/channel/static-minmax"), data[0]) < 0.2


@pytest.mark.parametrize(
    "body",
    [
        "n = LayerNormalization(x, g, b)  [last] m = MatMul(n, w)  y = Add(m, n)",
        "n = LayerNormalization(x, g, b)  [last] y = Gemm(n, w, n)",
        "a = Gemm(x, u, b)  n = Relu(a)  [last] m = MatMul(n, w)  y = Add(m, a)",
        "a = Gemm(x, u, b)  n = Softplus(a)  [last] y = MatMul(n, w)",
        "a = Gemm(x, u, x)  n = Relu(a)  [last] y = MatMul(n, w)",
        "a = MatMul(x, u)  n = Mul(a, a)  [last] y = MatMul(n, w)",
    ],
    ids=["residual", "addend", "earlier reader", "not homogeneous", "variable bias", "square"],
)
def test_a_scale_that_would_reach_something_else_stays_with_the_quantised_layer(body):
    model, data = build(f"{HEAD}<{MATRICES}> {{ {body} }}", **COLUMNS), feeds(64, 48)
    exact = equalized(model, data)
    assert section(exact)["equalized_inputs"] == 0
    assert error(model, exact, data[0]) == 0
    assert error(model, equalized(model, data, DYNAMIC), data[0]) < 0.2


def test_a_channel_that_is_large_on_both_sides_stays_in_float():
    spike = np.where(np.arange(96) == 7, 100, 1)
    model = build(
        "g (float[N,96] x) => (float[N,32] y) <float[96,32] w> { [last] y = MatMul(x, w) }",
        w=lambda it: it * spike[:, None],
    )
    data = feeds(32, 96)
    for feed in data:
        feed["x"][:, 7] = 0
        feed["x"][0, 7] = 300
    result = equalized(model, data, DYNAMIC)
    assert ops(result)["MatMul"] == ops(result)["MatMulInteger"] == 1
    assert error(model, result, {"x": np.where(spike > 1, 0, data[0]["x"])}) < 0.02


@pytest.mark.parametrize(("budget", "scheme", "nodes"), [(0.08, DYNAMIC, 6), (0.9, f"{DYNAMIC}/unsmoothed", 5)])
def test_an_input_is_evened_out_only_if_the_budget_needs_it(budget, scheme, nodes):
    uneven = np.geomspace(0.5, 50, 256).astype(np.float32)
    model = build(
        "g (float[N,256] x) => (float[N,256] y) <float[256,256] w> { [last] y = MatMul(x, w) }",
        w=lambda it: it / uneven[:, None],
    )
    data = [{"x": feed["x"] * uneven} for feed in feeds(64, 256, count=5)]
    result = onnxkit.quantize(model, calibration=data[1:], max_error=budget, weights=8, activations="dynamic-tensor")
    assert section(result)["plan"]["layers"] == {"last": scheme}
    assert result.report.after.nodes == nodes
    assert error(model, result, data[0]) < budget
    again = onnxkit.quantize(model, calibration=data[1:], plan=section(result)["plan"])
    assert again.to_proto() == result.to_proto()
