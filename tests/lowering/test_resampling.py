import pytest
from lowering import assert_lowers, assert_stays
from one_node import floats, ints, model_of

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
METHODS = [
    'mode="linear"',
    'mode="cubic", cubic_coeff_a=-0.5',
    *(f'nearest_mode="{rounding}"' for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
]


def by_scales(shape, attributes, *scales):
    return model_of(f"float[{shape}] x", f'y = Resize<{attributes}>(x, "", s)', floats("s", *scales))


def by_sizes(shape, attributes, *sizes):
    return model_of(f"float[{shape}] x", f'y = Resize<{attributes}>(x, "", "", s)', ints("s", *sizes))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_resize(method, coordinates):
    attributes = f'{method}, coordinate_transformation_mode="{coordinates}"'
    assert_lowers("lower_resize_to_gathers", by_scales("n,2,7,4", attributes, 1, 1, 0.6, 2.5), "Resize")
    check = assert_stays if "nearest" in method and coordinates == "half_pixel_symmetric" else assert_lowers
    check("lower_dynamic_resize", by_scales("1,2,h,w", attributes, 1, 1, 2, 0.75), "Resize")


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="linear", antialias=1',
        'mode="cubic", antialias=1',
        'mode="cubic", antialias=1, exclude_outside=1',
        'mode="cubic", exclude_outside=1',
        'mode="linear", keep_aspect_ratio_policy="not_larger"',
        'keep_aspect_ratio_policy="not_smaller"',
    ],
)
def test_resize_variants_need_fixed_sizes(attributes):
    assert_lowers("lower_resize_to_gathers", by_sizes("1,2,9,14", f"{attributes}, axes=[3, 2]", 5, 4), "Resize")
    assert_stays("lower_dynamic_resize", by_sizes("1,2,h,w", f"{attributes}, axes=[3, 2]", 5, 4), "Resize")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_that_crops(mode):
    attributes = f'mode="{mode}", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0'
    constants = f"{floats('r', 0, 0, 0.2, -0.3, 1, 1, 1.4, 0.8)}, {ints('s', 1, 2, 4, 3)}"
    model = model_of("float[1,2,5,6] x", f'y = Resize<{attributes}>(x, r, "", s)', constants)
    assert_lowers("lower_resize_to_gathers", model, "Resize")


def test_resize_to_measured_sizes():
    model = model_of("float[n,2,h,4] x, float[n,2,a,b] z", 's = Shape(z)  y = Resize<mode="linear">(x, "", "", s)')
    assert_lowers("lower_dynamic_resize", model, "Resize")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode):
    model = model_of("float[1,2,3,4] x", f'y = Upsample<mode="{mode}">(x, s)', floats("s", 1, 1, 2, 3), opset=9)
    assert_lowers("lower_resize_to_gathers", model, "Upsample")


@pytest.mark.parametrize(
    ("shape", "attributes", "limit"),
    [
        ("n,2,3,4", 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"', "with nearest_mode floor"),
        ("n,2,3,4", 'mode="linear", antialias=1', "with antialias 1"),
        ("n,2,3", 'mode="linear"', "on 3 axes"),
    ],
)
def test_a_plainer_resize(shape, attributes, limit):
    model = by_scales(shape, attributes, 1, 1, *[2] * (shape.count(",") - 1))
    assert assert_lowers("lower_resize_to_plain", model, f"Resize: {limit}")["Resize"] == 1


def test_no_plainer_resize_has_other_weights():
    model = by_scales("1,2,8,8", 'mode="linear", antialias=1', 1, 1, 0.5, 0.5)
    assert_stays("lower_resize_to_plain", model, "Resize: with antialias 1")


def test_interpolated_integers_stay():
    model = model_of("uint8[1,1,3,3] x", 'y = Resize<mode="linear">(x, "", s)', floats("s", 1, 1, 2, 2))
    assert_stays("lower_resize_to_gathers", model, "Resize")


@pytest.mark.parametrize("is_aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, is_aligned):
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={is_aligned}>(x, grid)'
    assert_lowers("lower_grid_sample", model_of("float[2,3,4,5] x, float[2,6,7,2] grid", body), "GridSample")


@pytest.mark.parametrize(
    "ports", ["float[n,c,h,w] x, float[n,a,b,2] grid", "float[2,2,3,4,1] x, float[2,4,5,6,3] grid"]
)
@pytest.mark.parametrize("padding", ["zeros", "reflection"])
def test_grid_sample_of_other_shapes(ports, padding):
    model = model_of(ports, f'y = GridSample<padding_mode="{padding}">(x, grid)')
    assert_lowers("lower_grid_sample", model, "GridSample")


@pytest.mark.parametrize("is_aligned", [0, 1])
@pytest.mark.parametrize(("theta", "image"), [("2,2,3", "2,1,4,5"), ("n,2,3", "n,1,h,w"), ("2,3,4", "2,1,3,4,5")])
def test_affine_grid(theta, image, is_aligned):
    body = f"s = Shape(x)  y = AffineGrid<align_corners={is_aligned}>(theta, s)"
    assert_lowers("lower_affine_grid", model_of(f"float[{theta}] theta, float[{image}] x", body), "AffineGrid")


def roi_align(attributes):
    body = f"y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, rois, images)"
    return model_of("float[2,3,h,5] x, float[3,4] rois, int64[3] images", body, feed=ROIS)


ROIS = {"rois": [[0.3, 1.1, 7.2, 5.3], [-5.1, -4.2, 15.3, 13.1], [2.1, 2.2, 2.6, 2.9]]}


@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode, coordinates):
    model = roi_align(f'sampling_ratio=2, mode="{mode}", coordinate_transformation_mode="{coordinates}"')
    assert_lowers("lower_roi_align", model, "RoiAlign", feed=ROIS)


def test_adaptive_roi_align_stays():
    assert_stays("lower_roi_align", roi_align("sampling_ratio=0"), "RoiAlign")


@pytest.mark.parametrize("lacks", [[], ["GridSample"]])
def test_deform_conv(lacks):
    ports = "float[n,4,5,6] x, float[n,24,3,3] offset, float[n,12,3,3] mask"
    attributes = "group=2, offset_group=2, pads=[1,0,0,1], strides=[2,1], dilations=[1,2]"
    weights = "float[6,2,2,3] w = random, float[6] bias = random"
    model = model_of(ports, f"y = DeformConv<{attributes}>(x, w, offset, bias, mask)", weights)
    assert_lowers("lower_deform_conv", model, "DeformConv", *lacks)
