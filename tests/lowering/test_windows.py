import numpy as np
import pytest
from lowering import assert_lowers, assert_stays, lacking, lowered
from one_node import ints, model_of

from onnxkit.targets.limits import Limit, LimitTable, Objection

POOLS = ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]
WINDOWS = [
    ("n,2,h,w", "kernel_shape=[3,2], pads=[1,0,2,1], strides=[2,1]"),
    ("n,2,h,w", "kernel_shape=[3,2], pads=[1,1,1,1], strides=[2,3], ceil_mode=1"),
    ("n,2,6,5", "kernel_shape=[3,2], pads=[1,1,1,1], strides=[2,2], ceil_mode=1"),
    ("n,2,6,7", "kernel_shape=[2,3], dilations=[2,2], pads=[1,0,0,2], strides=[2,2], ceil_mode=1"),
    ("n,2,6,5", 'kernel_shape=[3,2], strides=[2,2], auto_pad="SAME_LOWER"'),
    ("n,2,w", 'kernel_shape=[2], auto_pad="SAME_UPPER"'),
]


def pool(op, shape, window, outputs="y"):
    return model_of(f"float[{shape}] x", f"{outputs} = {op}{window}>(x)", outputs=outputs)


@pytest.mark.parametrize("op", POOLS)
@pytest.mark.parametrize(("shape", "window"), WINDOWS[:-1])
def test_pool_as_slices(op, shape, window):
    assert_lowers("lower_pool_to_slices", pool(op, shape, window), "MaxPool", "AveragePool")


@pytest.mark.parametrize("op", POOLS)
def test_pool_after_a_pad(op):
    assert_lowers("lower_pool_padding", pool(op, *WINDOWS[2]), "MaxPool: with pads", "AveragePool: with pads")


@pytest.mark.parametrize("op", POOLS[:2])
@pytest.mark.parametrize(
    ("case", "limit"), [(1, "with ceil_mode 1"), (4, "with auto_pad SAME_LOWER"), (5, "on 3 axes")]
)
def test_a_plainer_pool(op, case, limit):
    assert_lowers("lower_pool_to_plain", pool(op, *WINDOWS[case]), f"{op[:-1]}: {limit}")


def test_a_pool_that_is_computed_wrongly_is_not_just_spelled_otherwise():
    limit = Limit("the test's engine", Objection.WRONG, frozenset({"with ceil_mode 1"}))
    target = lacking().limited_by(LimitTable(limit.source).adding("MaxPool", limit))
    assert "lower_pool_padding" in lowered(pool("MaxPool<", *WINDOWS[2]), target)[1]


def test_the_overhang_of_ceil_mode_is_no_padding_that_counts():
    assert_stays("lower_pool_to_plain", pool(POOLS[2], *WINDOWS[2]), "AveragePool: with ceil_mode 1")


@pytest.mark.parametrize("op", POOLS)
def test_pool_of_a_volume(op):
    model = pool(op, "n,2,4,h,5", "kernel_shape=[2,3,2], strides=[2,1,2], pads=[1,1,0,0,1,1]")
    assert_lowers("lower_pool_by_axis", model, "MaxPool: on 5 axes", "AveragePool: on 5 axes")


@pytest.mark.parametrize(
    ("shape", "window"),
    [("1,1,9,9", 'kernel_shape=[2,2], dilations=[2,2], auto_pad="SAME_UPPER"'), ("1,1,80", "kernel_shape=[70]")],
)
def test_pools_that_stay(shape, window):
    assert_stays("lower_pool_to_slices", pool("MaxPool<", shape, window), "MaxPool")


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(("shape", "window"), WINDOWS[1:4])
def test_max_pool_indices(shape, window, order):
    model = pool(f"MaxPool<storage_order={order}, ", shape, window, "y, i")
    assert_lowers("lower_max_pool_indices", model, "MaxPool: with the output Indices")


def test_max_pool_indices_take_the_first_of_equals():
    model = pool("MaxPool<", "1,2,4,4", "kernel_shape=[3,3], pads=[1,1,1,1]", "y, i")
    assert_lowers("lower_max_pool_indices", model, "MaxPool", feed={"x": np.arange(32).reshape(1, 2, 4, 4) % 3})


@pytest.mark.parametrize("power", [1, 2, 3])
def test_lp_pool(power):
    assert_lowers("lower_lp_pool", pool(f"LpPool<p={power}, ", *WINDOWS[3]), "LpPool")
    assert_lowers("lower_lp_pool", model_of("float[n,2,3,w] x", f"y = GlobalLpPool<p={power}>(x)"), "GlobalLpPool")


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pool(op):
    assert_lowers("lower_global_pool", model_of("float[n,2,3,w] x", f"y = {op}(x)"), op)


def conv(op, shape, kernel, attributes, variable=""):
    weights = {"w": f"float[4,2,{kernel}] w", "b": "float[4] b"}
    ports = [f"float[{shape}] x", *(weights.pop(name) for name in variable)]
    constants = ", ".join(f"{weight} = random" for weight in weights.values())
    return model_of(
        ", ".join(ports), f"y = {op}<{', '.join(filter(None, ['group=2', attributes]))}>(x, w, b)", constants
    )


@pytest.mark.parametrize(
    ("name", "shape", "kernel", "attributes", "limit"),
    [
        ("to_plain", "n,4,6,5", "3,2", 'auto_pad="SAME_LOWER", strides=[2,3]', "with auto_pad SAME_LOWER"),
        ("to_plain", "n,4,h,w", "2,2", 'auto_pad="SAME_UPPER"', "with auto_pad SAME_UPPER"),
        ("to_plain", "n,4,w", "2", "pads=[1,2], dilations=[2]", "on 3 axes"),
        ("padding", "n,4,h,w", "3,2", "pads=[1,0,2,1]", "with uneven pads"),
        ("of_volume", "n,4,d,4,5", "2,3,2", "pads=[1,0,1,1,1,0], strides=[2,1,2], dilations=[2,1,1]", "on 5 axes"),
        ("groups", "n,4,h,w", "2,2", "", "with groups"),
        ("to_product", "n,4,h,w", "2,3", "pads=[1,0,2,1], strides=[2,1], dilations=[2,1]", ""),
    ],
)
def test_conv(name, shape, kernel, attributes, limit):
    assert_lowers(f"lower_conv_{name}", conv("Conv", shape, kernel, attributes), f"Conv: {limit}")


def test_conv_with_variable_weights():
    assert_lowers("lower_conv_bias", conv("Conv", "1,4,5,5", "2,2", "", "b"), "Conv: with variable B")
    assert_lowers("lower_conv_to_product", conv("Conv", "1,4,5,5", "2,2", "", "w"), "Conv: with variable W")


def test_convs_that_stay():
    assert_stays("lower_conv_to_product", conv("Conv", "1,4,9,9", "9,9", ""), "Conv")
    model = conv("Conv", "1,4,h,w", "3,3", 'auto_pad="SAME_UPPER", strides=[2,2]')
    assert_stays("lower_conv_to_plain", model, "Conv: with auto_pad SAME_UPPER")


@pytest.mark.parametrize("variable", ["", "w"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ("n,4,h,w", "strides=[2,3], pads=[1,0,0,2], output_padding=[1,2]"),
        ("n,4,4,5", "dilations=[2,1], pads=[0,2,1,2]"),
        ("n,4,3,4", "strides=[2,2], output_shape=[6,9]"),
        ("n,4,h,w", 'strides=[2,2], auto_pad="SAME_UPPER"'),
        ("n,4,h,w", 'strides=[2,1], auto_pad="SAME_LOWER"'),
    ],
)
def test_conv_transpose(shape, attributes, variable):
    assert_lowers("lower_conv_transpose", conv("ConvTranspose", shape, "3,2", attributes, variable), "ConvTranspose")


@pytest.mark.parametrize(
    ("name", "attributes", "limit"),
    [
        ("lower_conv_to_plain", "strides=[2,2], output_shape=[6,9]", "with output_shape"),
        ("lower_conv_padding", "strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]", "with output_padding"),
    ],
)
def test_a_plainer_conv_transpose(name, attributes, limit):
    assert_lowers(name, conv("ConvTranspose", "n,4,3,4", "3,2", attributes), f"ConvTranspose: {limit}")


@pytest.mark.parametrize(("name", "lacks"), [("lower_col2im_to_gather", []), ("lower_col2im_to_conv", ["ReduceSum"])])
def test_col2im(name, lacks):
    body = "y = Col2Im<strides=[2,1], pads=[1,0,0,1], dilations=[1,2]>(x, image, block)"
    model = model_of("float[n,12,12] x", body, f"{ints('image', 7, 5)}, {ints('block', 3, 2)}")
    assert_lowers(name, model, "Col2Im", *lacks, *(f"Gather: with data of {rank} axes" for rank in (2, 3) if lacks))
