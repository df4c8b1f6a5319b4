"""Rounding that looks at a layer's input."""

import numpy as np
import pytest
from models import run
from quantizable import MLP, build, error, feeds, normal, section

import onnxkit
from onnxkit.compress.quantize import layer_statistics
from onnxkit.compress.quantize.compensation import Curvature
from onnxkit.compress.statistics.moments import Moments, Observer, ReceptiveField
from onnxkit.compress.statistics.spool import Spool

PRODUCT = "g (float[N,128] x) => (float[N,32] y) <float[128,32] w, float[32] b> { [it] y = Gemm(x, w, b) }"
CONV = "g (float[N,8,H,W] x) => (float[N,16,P,Q] y) <float[16,GROUP,4,4] w> { [it] y = Conv<ATTRIBUTES>(x, w) }"
GROUPED = CONV.replace("GROUP", "4").replace("ATTRIBUTES", "group=2")


def correlated_rows(seed):
    return {"x": normal(256, 12, seed=seed) @ normal(12, 128, seed=100) + 0.1 * normal(256, 128, seed=seed + 50)}


def smooth_images(seed):
    return {"x": normal(4, 8, 24, 24, seed=seed).cumsum(2).cumsum(3)}


@pytest.mark.parametrize(
    ("text", "data", "scheme"),
    [
        (PRODUCT, correlated_rows, "int4/32/float"),
        (PRODUCT, correlated_rows, "uint4/64/float"),
        (CONV.replace("GROUP", "8").replace("ATTRIBUTES", "strides=[2,1]"), smooth_images, "int4/channel/float"),
        (GROUPED, smooth_images, "int4/32/float"),
    ],
)
def test_later_weights_make_up_for_earlier_ones(text, data, scheme):
    model = build(text)
    fitted, plain = (onnxkit.quantize(model, calibration=it, scheme=scheme) for it in ([*map(data, range(8))], None))
    assert (section(fitted)["compensated"], section(plain)["compensated"]) == (True, False)
    assert error(model, fitted, data(20)) < 0.6 * error(model, plain, data(20))


def test_weights_are_not_fitted_to_data_that_nothing_else_can_judge():
    assert not section(onnxkit.quantize(build(MLP), calibration=feeds(4, 64, count=1), max_error=0.2))["compensated"]


def test_the_bias_keeps_the_mean_output():
    model, data = build(PRODUCT), [{"x": feed["x"] + 5} for feed in feeds(256, 128, count=9)]
    results = (onnxkit.quantize(model, calibration=it, scheme="int4/channel/float") for it in (data[1:], None))
    fitted, plain = (
        np.abs((run(it.to_proto(), data[0])["y"] - run(model, data[0])["y"]).mean(0)).max() for it in results
    )
    assert fitted < plain / 10


def test_zero_points_pay_for_weights_of_one_sign():
    model, feed = build(PRODUCT, w=lambda it: it + 0.6), {"x": normal(64, 128)}
    shifted, symmetric = (
        error(model, onnxkit.quantize(model, scheme=f"{it}/32/float"), feed) for it in ("uint4", "int4")
    )
    assert shifted < 0.8 * symmetric


@pytest.mark.parametrize("is_centred", [False, True])
def test_the_factors_give_back_the_gram_matrix_of_wild_channels(is_centred):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((2, 9000, 5)) @ rng.standard_normal((2, 5, 300)) + 300 * rng.standard_normal((2, 1, 300))
    rows *= 10.0 ** rng.uniform(-1, 1, 300)
    gram, mean = rows.swapaxes(1, 2) @ rows / 9000, rows.mean(1)
    moments = Moments(9000, mean.astype("f"), np.square(rows).mean(1).astype("f"), lambda: gram.astype("f"))
    found = Curvature.of(moments, is_centred, False, Spool())
    for group, order in enumerate(found.order):
        wanted = (gram[group] - 0.99 * is_centred * np.outer(mean[group], mean[group]))[np.ix_(order, order)]
        factor = found.factor()[group].astype("d")
        rebuilt = factor.T * found.pivots[group, order] @ factor
        assert np.array_equal(np.triu(factor), np.eye(300))
        np.testing.assert_allclose(
            np.triu(rebuilt - 0.99 * wanted, 1) / np.sqrt(np.outer(*[np.diag(rebuilt)] * 2)), 0, atol=1e-4
        )


def test_channels_that_hardly_vary_do_not_stop_the_factorisation():
    """Their Gram matrix, less the mean's square, is all rounding."""
    mean = np.ones((1, 512), np.float32)
    moments = Moments(1e6, mean, mean, lambda: np.ones((1, 512, 512), np.float32) * np.float32(1.0002))
    pivots = Curvature.of(moments, True, False, Spool()).pivots
    assert np.isfinite(pivots).all() and (pivots > 0).all()


@pytest.mark.parametrize(("text", "data"), [(PRODUCT, correlated_rows), (GROUPED, smooth_images)])
def test_a_deep_layer_is_compensated_within_its_panels(monkeypatch, text, data):
    monkeypatch.setattr(layer_statistics, "_WIDEST_GRAM", 40)
    monkeypatch.setattr(layer_statistics, "_WIDEST_PATCH_GRAM", 40)
    model = build(text)
    fitted, plain = (
        onnxkit.quantize(model, calibration=it, scheme="int4/32/float") for it in ([*map(data, range(8))], None)
    )
    assert error(model, fitted, data(20)) < 0.7 * error(model, plain, data(20))


@pytest.mark.parametrize(("depth", "panels"), [(48, 1), (96, 2), (100, 2), (101, 1), (134, 2)])
def test_panels_are_the_blocks_on_the_diagonal_of_the_gram_matrix(depth, panels):
    rows, reads = normal(200, depth), ReceptiveField()
    observer = Observer(depth, [reads], feeds=1, widest_gram=64)
    observer.see(0, rows)
    gram, width = rows.T @ rows / 200, depth // panels
    blocks = [gram[start : start + width, start : start + width] for start in range(0, depth, width)]
    np.testing.assert_allclose(observer.result(Spool()).moments[reads].gram(), blocks, atol=1e-5)
