"""Slices that onnxruntime would fuse into an op that the target lacks."""

import pytest
from lowering import assert_lowers, lacking, lowered
from models import parse


def focus(size=8, last="both", conv="pads=[1,0,1,1]"):
    return f"""g (float[n,3,{size},6] x) => (float[n,2,h,w] y)
        <int64[2] none = {{0, 0}}, int64[2] down = {{1, 0}}, int64[2] right = {{0, 1}}, int64[2] both = {{1, 1}},
         int64[2] ends = {{99, 99}}, int64[2] axes = {{2, 3}}, int64[2] steps = {{2, 2}},
         float[2,12,3,2] weight = random, float[2] bias = random> {{
        a = Slice(x, none, ends, axes, steps)  b = Slice(x, down, ends, axes, steps)
        c = Slice(x, right, ends, axes, steps)  d = Slice(x, {last}, ends, axes, steps)
        joined = Concat<axis=1>(a, b, c, d)  y = Conv<{conv}>(joined, weight, bias) }}"""


@pytest.mark.parametrize("conv", ["pads=[1,0,1,1]", "strides=[2,1]"])
def test_the_slices_go_into_the_conv(conv):
    assert assert_lowers("fold_focus", focus(conv=conv), "SpaceToDepth") == {"Conv": 1}


@pytest.mark.parametrize(
    ("model", "limits"),
    [
        (focus(), []),
        (focus(last="down"), ["SpaceToDepth"]),
        (focus(conv="dilations=[1,2]"), ["SpaceToDepth"]),
        (focus(conv='auto_pad="SAME_UPPER"'), ["SpaceToDepth"]),
        (focus(size="rows"), ["SpaceToDepth"]),
    ],
)
def test_near_misses(model, limits):
    assert "fold_focus" not in lowered(parse(model), lacking(*limits))[1]
