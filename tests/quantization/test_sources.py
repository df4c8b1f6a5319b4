"""The formats of calibration data."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse
from PIL import Image
from quantizable import MLP, build, feeds, normal, section

import onnxkit
from onnxkit import edits
from onnxkit.cli import main
from onnxkit.data.feeds import bind
from onnxkit.data.reader import Data

NET = """g (float[N,3,8,8] x) => (float[N,16,6,6] y) <float[16,3,3,3] w> { y = Conv(x, w) }"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def quantized(data):
    result = onnxkit.quantize(build(MLP), calibration=data, scheme="int8/channel/static-minmax")
    return result.to_proto().SerializeToString()


def test_each_format_of_arrays_gives_the_same_model():
    data = feeds(16, 64, count=12)
    for index, feed in enumerate(data):
        np.save(f"data/{index:02}.npy", feed["x"])
        (case := Path(f"cases/test_data_set_{index}")).mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(feed["x"]), case / "input_0.pb")
    Path("data/notes.txt").write_text("no data")
    np.save("stack.npy", [feed["x"] for feed in data])
    assert {quantized(it) for it in ("data", "cases", "stack.npy")} == {quantized(data)}


def test_more_samples_than_a_fixed_batch_takes_are_several_feeds():
    np.save("all.npy", normal(16, 64))
    found = section(onnxkit.quantize(build(MLP.replace("[N,", "[2,")), calibration="all.npy", max_error=0.2))
    assert (found["calibration_feeds"], found["held_out_feeds"]) == (6, 2)


def test_images_are_prepared_as_the_image_input_says(capsys):
    onnx.save(build(NET), "m.onnx")
    rng = np.random.default_rng(0)
    for index, (mode, suffix) in enumerate([("RGB", "png"), ("L", "jpg"), ("RGBA", "png"), ("P", "bmp")]):
        Image.fromarray(rng.integers(0, 256, (9 + index, 12, 3), np.uint8)).convert(mode).save(f"data/{index}.{suffix}")
    command = ["quantize", "m.onnx", "--calibration", "data"]
    assert main(command) == 2
    assert "--image-input says how" in capsys.readouterr().err
    assert main([*command, "--image-input", "x:mean=0.5,std=0.5"]) == 0
    assert "calibrated on 3 feeds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("a.npy", "a.npy"), ("test_data_set_0/input_0.pb", "as a tensor"), ("a.csv", "is neither")]
)
def test_a_broken_file_is_named(name, message):
    (path := Path("data", name)).parent.mkdir(exist_ok=True)
    path.write_bytes(b"\xff\xff not an array")
    with pytest.raises(onnxkit.OptionError, match=message):
        quantized("data")


def pixels(data, model=None):
    model = model or onnxkit.load(parse("g (uint8[1,h,w,3] x) => (uint8[1,h,w,3] y) { y = Identity(x) }"))
    return [feed["x"][0] for feed in bind(Data.of(data).feeds(), model)]


GREY = np.uint8([[0, 100, 255], [7, 50, 200]])
WIDE = GREY.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.png", Image.fromarray(WIDE)),
        ("a.pgm", Image.fromarray(WIDE)),
        ("a.TIF", Image.fromarray(WIDE)),
        ("a.tif", Image.frombytes("I;16B", (3, 2), WIDE.astype(">u2").tobytes())),
        ("a.tif", Image.fromarray(np.int32(WIDE))),
        ("a.tif", Image.fromarray(np.int32(GREY))),
        ("a.tif", Image.fromarray(np.float32(GREY / 255))),
        ("a.tif", Image.fromarray(np.float32(GREY))),
        ("a.tif", Image.fromarray(GREY).convert("CMYK")),
        ("a.png", Image.fromarray(GREY).convert("LA")),
        ("a.gif", Image.fromarray(GREY)),
    ],
)
def test_each_depth_and_mode_of_an_image_gives_the_same_pixels(name, image):
    image.save(name)
    np.testing.assert_array_equal(pixels(name)[0], np.stack([GREY] * 3, -1))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_an_image_is_turned_upright(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(WIDE).save(name, exif=exif)
    np.testing.assert_array_equal(pixels(name)[0][..., 0], np.rot90(GREY, -1))


def test_an_input_that_was_given_bgr_gets_blue_first():
    Image.new("RGB", (8, 8), (200, 100, 0)).save("a.png")
    onnxkit.edit(build(NET), [edits.ImageInput("x", bgr=True)], "bgr.onnx")
    onnxkit.slim("bgr.onnx", "slim.onnx", edits=[edits.Strip()])
    assert pixels("a.png", onnxkit.load("slim.onnx"))[0][0, 0].tolist() == [0, 100, 200]
    planar = onnxkit.edit("bgr.onnx", [edits.Layout.parse("x=nchw")]).model
    assert pixels("a.png", planar)[0][:, 0, 0].tolist() == [0, 100, 200]


@pytest.mark.parametrize("beside", ["labels.txt", "preview.png"])
def test_images_in_class_subfolders(beside):
    for level, name in enumerate(["cat/0.png", "cat/1.PNG", "dog/x/0.png", ".thumbs/0.png", "dog/._0.png", beside]):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), level).save(Path("data", name), "png")
    levels = [int(image[0, 0, 0]) for image in pixels("data")]
    assert levels == ([0, 1, 2, 5] if beside == "preview.png" else [0, 1, 2])


def test_arrays_in_a_subfolder_count_only_without_any_at_the_top():
    Path("data/test").mkdir()
    np.save("data/test/a.npy", normal(16, 64))
    assert Data.of("data").files == [Path("data/test/a.npy")]
    np.save("data/b.npy", normal(16, 64))
    assert Data.of("data").files == [Path("data/b.npy")]


def test_a_dangling_link_among_the_data_is_left_out_with_a_warning():
    np.save("data/a.npy", normal(16, 64))
    Path("data/b.npy").symlink_to("nowhere")
    Path("data/again").symlink_to(".")
    report = onnxkit.quantize(build(MLP), calibration="data", scheme="int8/channel/static-minmax").report
    assert any("b.npy" in warning for warning in report.warnings)
