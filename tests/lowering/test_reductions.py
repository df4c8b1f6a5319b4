"""Reductions, scans, softmaxes, norms and losses."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from lowering import assert_lowers, assert_stays, lacking, lowered
from models import parse, run
from onnx.reference import ReferenceEvaluator

from onnxkit.targets.target import HALF_ARITHMETIC

MASKED = np.array([[-np.inf] * 3, [1000, -np.inf, 999], [np.inf, 0, 1]])


def model_of(call, shape="n,4,5", constants="", outputs="y", opset=20):
    """The outputs get the types that ONNX infers."""
    proto = parse(f"g (float[{shape}] x) => ({outputs}) <{constants}> {{ {outputs} = {call} }}", opset)
    return onnx.shape_inference.infer_shapes(proto, strict_mode=True)


def reduction(op, axes, keepdims=1, **options):
    constant = f"int64[{len(axes)}] axes = {{{', '.join(map(str, axes))}}}"
    return model_of(f"{op}<keepdims={keepdims}>(x, axes)", constants=constant, **options)


@pytest.mark.parametrize(("axes", "keepdims"), [([-1], 1), ([0, 2], 0)])
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("lower_reduce_l1", "ReduceL1"),
        ("lower_reduce_l2", "ReduceL2"),
        ("lower_reduce_sum_square", "ReduceSumSquare"),
        ("lower_reduce_log_sum", "ReduceLogSum"),
        ("lower_reduce_log_sum_exp", "ReduceLogSumExp"),
        ("mean_as_sum", "ReduceMean"),
        ("mirror_extreme", "ReduceMin"),
    ],
)
def test_a_reduction_in_others(name, op, axes, keepdims):
    assert_lowers(name, reduction(op, axes, keepdims), op)


@pytest.mark.parametrize(
    ("name", "op", "axes", "keepdims", "limit"),
    [
        ("spell_out_axes", "ReduceSum", [-1], 1, "with a negative axis"),
        ("flip_keepdims", "ReduceMax", [0, 2], 0, "with keepdims 0"),
        ("flip_keepdims", "ReduceMax", [1], 1, "with keepdims 1"),
        ("reduce_axis_by_axis", "ReduceLogSumExp", [0, 2], 0, "along several axes"),
        ("reduce_axis_by_axis", "ReduceMean", [0, 1], 1, "along several axes"),
        ("sum_as_product", "ReduceSum", [2], 0, ""),
        ("reduce_by_halves", "ReduceProd", [1, 2], 0, ""),
    ],
)
def test_a_reduction_in_a_plainer_form(name, op, axes, keepdims, limit):
    assert_lowers(name, reduction(op, axes, keepdims), f"{op}: {limit}")


def test_a_reduction_over_no_axis_keeps_its_elementwise_step():
    assert set(assert_lowers("lower_reduce_l1", model_of("ReduceL1<noop_with_empty_axes=1>(x)"), "ReduceL1")) == {"Abs"}


def test_near_misses():
    assert_stays("reduce_by_halves", reduction("ReduceProd", [0]), "ReduceProd")
    assert_stays("scan_by_doubling", model_of("CumSum(x, a)", constants="int64 a = {0}"), "CumSum")
    integers = "g (int32[3,3] x) => (int32[1,1] y) { y = ReduceMean<axes=[0,1]>(x) }"
    assert_stays("reduce_axis_by_axis", integers, "ReduceMean: along several axes", opset=17)


def test_log_sum_exp_is_right_on_masked_rows():
    result = lowered(reduction("ReduceLogSumExp", [1], 0, shape="3,3"), lacking("ReduceLogSumExp"))[0]
    np.testing.assert_allclose(run(result, {"x": np.float32(MASKED)})["y"], np.logaddexp.reduce(MASKED, 1), 1e-6)


def test_a_running_log_sum_exp_is_right_on_masked_rows():
    if onnx.defs.onnx_opset_version() < 29:
        pytest.skip("the installed onnx lacks the op")
    result, _, left = lowered(model_of("LogCumSumExp<axis=1>(x)", "3,3", opset=29), lacking("LogCumSumExp"))
    with np.errstate(all="ignore"):
        (actual,) = ReferenceEvaluator(result).run(None, {"x": np.float32(MASKED)})
    assert not left
    np.testing.assert_allclose(actual, np.logaddexp.accumulate(MASKED, 1), 1e-6)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(("name", "limits"), [("mirror_search", []), ("search_by_reduction", ["ArgMax", "ArgMin"])])
def test_a_search_breaks_ties_alike(op, last, name, limits):
    model = model_of(f"{op}<axis=0, keepdims={last}, select_last_index={last}>(x)", "n,2")
    assert_lowers(name, model, op, *limits, feed={"x": [[1, 0], [3, 0], [3, 5], [1, 5], [2, 1]]})


def test_the_last_position_is_searched_backwards():
    model = model_of("ArgMax<axis=-1, select_last_index=1>(x)", "1,n")
    assert_lowers("search_backwards", model, "ArgMax: with select_last_index 1", feed={"x": [[3, 1, 3, 0]]})


@pytest.mark.parametrize(("op", "opset"), [("CumSum", 20), ("CumProd", 26)])
@pytest.mark.parametrize("attributes", ["reverse=0", "reverse=1", "exclusive=1", "exclusive=1, reverse=1"])
def test_scans(op, opset, attributes):
    model = model_of(f"{op}<{attributes}>(x, a)", constants="int64 a = {-1}", opset=opset)
    assert_lowers("scan_by_doubling", model, op)


@pytest.mark.parametrize(("name", "trait"), [("scan_inclusively", "exclusive"), ("scan_forwards", "reverse")])
def test_plainer_scans_keep_dynamic_sizes(name, trait):
    model = model_of("CumSum<exclusive=1, reverse=1>(x, a)", constants="int64 a = {0}")
    assert_lowers(name, model, f"CumSum: with {trait} 1")


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmaxes_follow_their_opset(op, opset):
    name = "lower_hardmax" if op == "Hardmax" else "lower_softmax"
    assert_lowers(name, model_of(f"{op}<axis=1>(x)", opset=opset), op)


VECTORS = "float[4] s = random, float[4] t = random, float[4] m = random, float[4] v = positive"
MATRICES = "float[4,5] s = random, float[4,5] t = random"


@pytest.mark.parametrize(
    ("name", "call", "options"),
    [
        ("lower_batch_norm", "BatchNormalization<epsilon=0.1>(x, s, t, m, v)", {}),
        ("lower_batch_norm", "BatchNormalization<training_mode=1>(x, s, t, m, v)", {"outputs": "y, p, q"}),
        ("lower_instance_norm", "InstanceNormalization<epsilon=0.1>(x, s, t)", {"shape": "n,4,h,3"}),
        ("lower_layer_norm", "LayerNormalization<axis=1>(x, s, t)", {"constants": MATRICES, "outputs": "y, p, q"}),
        ("lower_layer_norm", "RMSNormalization<epsilon=0.1>(x, s)", {"shape": "n,4", "opset": 23}),
        ("lower_lp_norm", "LpNormalization<p=1, axis=1>(x)", {}),
        ("lower_lp_norm", "LpNormalization(x)", {}),
        ("lower_mean_variance_norm", "MeanVarianceNormalization<axes=[0,2]>(x)", {}),
        ("lower_lrn", "LRN<size=3, alpha=0.5, bias=2.0>(x)", {"shape": "n,4,2,2"}),
    ],
)
def test_norms(name, call, options):
    model = model_of(call, **{"constants": VECTORS, **options})
    assert_lowers(name, model, model.graph.node[0].op_type)


def test_group_norm():
    model = f"g (float[n,4,h] x) => (float[n,4,h] y) <{VECTORS}> {{ y = GroupNormalization<num_groups=2>(x, s, t) }}"
    assert_lowers("lower_group_norm", model, "GroupNormalization", opset=21)


def test_a_zero_vector_is_normalized_to_zeros():
    assert_lowers(
        "lower_lp_norm", model_of("LpNormalization(x)", "2,2"), "LpNormalization", feed={"x": [[0, 0], [3, 4]]}
    )


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        ("LayerNormalization<axis=1>(x, s, t)", "along an inner axis"),
        ("LayerNormalization<axis=1>(x, s)", "without B"),
        ("LayerNormalization<axis=1>(x, x, t)", "with variable Scale"),
    ],
)
def test_a_layer_norm_in_its_plainest_form(call, limit):
    ops = assert_lowers("normalize_last_axis", model_of(call, "2,4,5", MATRICES), f"LayerNormalization: {limit}")
    assert ops["LayerNormalization"] == 1


def test_no_square_overflows_on_a_target_that_computes_in_float16():
    proto = model_of("LayerNormalization(x, s)", "1,4", VECTORS)
    result = lowered(proto, replace(lacking("LayerNormalization"), features=frozenset({HALF_ARITHMETIC})))[0]
    feed = {"x": np.float32([[5000, -300, 1, 2]])}
    steps = ReferenceEvaluator(result).run(None, feed, intermediate=True)
    assert max(np.abs(step).max() for step in steps.values() if step is not None) < 65504
    np.testing.assert_allclose(steps["y"], run(proto, feed)["y"], 1e-5)


@pytest.mark.parametrize("reduced", ["mean", "sum", "none"])
@pytest.mark.parametrize(("attribute", "weights"), [("", ""), (", ignore_index=1", ""), (", ignore_index=0", ", w")])
def test_losses(reduced, attribute, weights):
    shape = "[n,5,2]" if reduced == "none" else ""
    model = f"""g (float[n,4,5,2] x, int64[n,5,2] t) => (float{shape} y, float[n,4,5,2] p)
        <float[4] w = positive> {{
        y, p = SoftmaxCrossEntropyLoss<reduction="{reduced}"{attribute}>(x, t{weights}) }}"""
    assert_lowers("lower_cross_entropy", model, "SoftmaxCrossEntropyLoss")


def test_an_ignored_target_adds_nothing_even_where_its_entry_is_infinite():
    model = "g (float[2,2] x, int64[2] t) => (float y) { y = NegativeLogLikelihoodLoss<ignore_index=-100>(x, t) }"
    feed = {"x": [[-np.inf, -1], [-2, -3]], "t": [-100, 1]}
    assert_lowers("lower_likelihood_loss", model, "NegativeLogLikelihoodLoss", feed=feed)
