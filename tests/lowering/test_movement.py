import numpy as np
import pytest
from lowering import assert_lowers, assert_stays
from one_node import ints, model_of

MODES = ["constant", "edge", "reflect", "wrap"]


def slicing(size, start, end, step):
    bounds = ", ".join([ints("s", start, 1), ints("e", end, 3), ints("a", -1, 0), ints("t", step, 1)])
    return model_of(f"float[3,{size}] x", "y = Slice(x, s, e, a, t)", bounds)


@pytest.mark.parametrize("size", ["7", "n"])
@pytest.mark.parametrize("bounds", [(1, 2**63 - 1, 2), (-1, -(2**63), -1), (9, 0, -2), (-9, -1, 1)])
def test_slice_as_gather(size, bounds):
    assert_lowers("lower_slice_to_gather", slicing(size, *bounds), "Slice")


def test_slice_with_a_variable_start():
    model = model_of("float[6] x, int64[1] s", "y = Slice(x, s, e)", ints("e", 5))
    assert_lowers("lower_slice_to_gather", model, "Slice", feed={"s": [-4]})


def test_slice_backwards_to_the_largest_integer_stays():
    assert_stays("lower_slice_to_gather", slicing("7", 3, 2**63 - 1, -1), "Slice")


def test_slice_by_axis():
    assert assert_lowers("lower_slice_by_axis", slicing("n", 1, 9, 2), "Slice: along several axes") == {"Slice": 2}


def test_slice_with_a_variable_step_stays():
    model = model_of(
        "float[6] x, int64[1] t", "y = Slice(x, s, e, s, t)", f"{ints('s', 0)}, {ints('e', 5)}", feed={"t": [1]}
    )
    assert_stays("lower_slice_to_gather", model, "Slice")


@pytest.mark.parametrize(("size", "split"), [("5", "<axis=-1>(x, s)"), ("n", "<axis=1, num_outputs=2>(x)")])
def test_split(size, split):
    assert_lowers(
        "lower_split", model_of(f"float[2,{size}] x", f"y, z = Split{split}", ints("s", 1, 4), outputs="y, z"), "Split"
    )


@pytest.mark.parametrize(
    ("name", "limit"), [("lower_concat_to_pairs", "Concat: with several inputs"), ("lower_concat_to_sum", "Concat")]
)
def test_concat(name, limit):
    assert_lowers(name, model_of("float[n,2] x, float[n,3] z", "y = Concat<axis=-1>(x, z, x)"), limit)


def test_tile():
    assert_lowers("lower_tile_to_concat", model_of("float[n,2] x", "y = Tile(x, r)", ints("r", 2, 3)), "Tile")
    assert_lowers("lower_tile_to_expand", model_of("float[n,2] x", "y = Tile(x, r)", ints("r", 2, 70)), "Tile")
    assert_lowers("lower_tile_to_expand", model_of("float[n,2] x", "r = Shape(x)  y = Tile(x, r)"), "Tile")


@pytest.mark.parametrize("target", ["s = Constant<value_ints=[2, 1, 4]>()", "s = Shape(z)"])
def test_expand(target):
    model = model_of("float[n,1] x, float[2,n,m] z", f"{target}  y = Expand(x, s)")
    assert_lowers("lower_expand_to_tile", model, "Expand")
    assert_lowers("lower_expand_to_product", model, "Expand", "Tile")


def test_expand_of_an_axis_that_may_be_one_is_no_tile():
    model = model_of("float[n] x", "y = Expand(x, s)", ints("s", 3))
    assert_stays("lower_expand_to_tile", model, "Expand")


@pytest.mark.parametrize("view", ["Flatten<axis=-1>(x)", "Squeeze(x, a)", "Unsqueeze(x, a)"])
@pytest.mark.parametrize("shape", ["2,3,1,4", "n,m,1,k"])
def test_views(view, shape):
    model = model_of(f"float[{shape}] x", f"y = {view}", ints("a", -2))
    assert_lowers("lower_view_to_reshape", model, "Flatten", "Squeeze", "Unsqueeze")


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_and_space(mode):
    limits = "DepthToSpace", "SpaceToDepth", "*: on 6 or more axes"
    model = model_of("float[n,12,h,3] x", f'y = DepthToSpace<blocksize=2, mode="{mode}">(x)')
    assert_lowers("lower_depth_to_space", model, *limits)
    model = model_of("float[n,3,4,6] x", f'y = SpaceToDepth<blocksize=2, mode="{mode}">(x)', opset=28)
    assert_lowers("lower_space_to_depth", model, *limits)


@pytest.mark.parametrize("shape", ["7,2,3", "n,2,m"])
def test_center_crop_pad(shape):
    model = model_of(f"float[{shape}] x", "y = CenterCropPad<axes=[0, -1]>(x, s)", ints("s", 4, 6))
    assert_lowers("lower_center_crop_pad", model, "CenterCropPad")


def padding(mode, size, *pads):
    constants = f"{ints('p', *pads)}, {ints('a', -1, 0)}"
    return model_of(f"float[4,2,{size}] x, float v", f'y = Pad<mode="{mode}">(x, p, v, a)', constants)


@pytest.mark.parametrize("mode", MODES)
def test_pad(mode):
    model = padding(mode, "5", 2, -1, 1, 2)
    assert_lowers("lower_pad_to_plain", model, "Pad: with negative pads", "Pad: with constant axes")
    assert_lowers("lower_pad_to_concat", model, "Pad")


@pytest.mark.parametrize("mode", MODES)
def test_pad_of_a_dynamic_axis(mode):
    name = "lower_pad_to_concat" if mode in ("constant", "edge") else "lower_pad_to_gather"
    assert_lowers(name, padding(mode, "n", 2, 0, 1, 1), "Pad")


@pytest.mark.parametrize("mode", MODES)
def test_pad_by_variable_widths(mode):
    model = model_of("float[5,n] x, int64[4] p", f'y = Pad<mode="{mode}">(x, p)')
    assert_lowers("lower_pad_to_gather", model, "Pad", feed={"p": [-1, 2, 2, 1]})


def test_pad_that_wraps_more_than_once():
    assert_lowers("lower_pad_to_gather", padding("wrap", "3", 7, 0, 4, 0), "Pad")


def test_pad_with_attributes():
    model = model_of("float[n,3] x", "y = Pad<pads=[1, 0, 0, 2], value=1.5>(x)", opset=10)
    assert_lowers("lower_pad_to_concat", model, "Pad")


def test_sizes():
    model = model_of("float[n,m,k] x", "y = Size(x)")
    assert_lowers("lower_size", model, "Size")
    model = model_of("float[n,m] x", "s = Shape(x)  y = ConstantOfShape<value=float[1] {2}>(s)")
    assert_lowers("lower_constant_of_shape", model, "ConstantOfShape")


def test_part_of_a_shape():
    assert_lowers("lower_shape_range", model_of("float[n,m,k] x", "y = Shape<start=1>(x)"), "Shape: of some axes")


@pytest.mark.parametrize(("step", "limit"), [(2, 8), (-3, -7), (2, -5)])
def test_range(step, limit):
    model = model_of("int64 start, int64 limit", "y = Range(start, limit, step)", f"int64 step = {{{step}}}")
    assert_lowers("lower_range", model, "Range", feed={"start": 1, "limit": limit})


def test_range_of_floats_stays():
    assert_stays("lower_range", model_of("float a, float z", "y = Range(a, z, step)", "float step = {0.1}"), "Range")


def test_a_window_too_large_to_fold_is_stored():
    model = model_of("float[2048] x", "w = HannWindow(size)  y = Mul(x, w)", "int64 size = {2048}")
    assert assert_lowers("lower_to_stored_table", model, "HannWindow") == {"Mul": 1}


@pytest.mark.parametrize("ports", ["float[2,3,4] x", "float[n,m] x", "bool[n,3] x", "float[3,4] x, int64 k"])
@pytest.mark.parametrize("upper", [0, 1])
def test_trilu(ports, upper):
    model = model_of(ports, f"y = Trilu<upper={upper}>(x, k)", "" if " k" in ports else "int64 k = {-1}")
    assert_lowers("lower_trilu", model, "Trilu")


def test_trilu_clears_infinities():
    model = model_of("float[3,3] x", "y = Trilu(x)")
    assert_lowers("lower_trilu", model, "Trilu", feed={"x": np.full((3, 3), -np.inf)})


def test_eye_like():
    assert_lowers("lower_eye_like", model_of("float[n,m] x", "y = EyeLike<k=1, dtype=7>(x)"), "EyeLike")


@pytest.mark.parametrize(("dtype", "far"), [("int64", 2**32 + 1), ("float", 9.5)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(dtype, far, axis):
    constants = f"{dtype} depth = {{4}}, float[2] values = {{-1, 3}}"
    model = model_of(f"{dtype}[2,3] x", f"y = OneHot<axis={axis}>(x, depth, values)", constants)
    assert_lowers("lower_one_hot", model, "OneHot", feed={"x": [[0, 3, -1], [-5, 4, far]]})
