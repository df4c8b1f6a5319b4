"""The formats of calibration data."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse
from PIL import Image
from quantizable import MLP, build, feeds, normal, section

import onnxkit
from onnxkit.cli import main
from onnxkit.passes.calibration.sources import Sources
from onnxkit.verify.feeds.maker import FeedMaker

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


def test_an_image_of_16_bits_is_scaled_and_not_clipped():
    Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)).save("data/grey.png")
    model = onnxkit.load(parse("g (uint8[1,4,4,3] x) => (uint8[1,4,4,3] y) { y = Identity(x) }"))
    (feed,) = Sources.of("data", None).feeds(model, FeedMaker(model))
    assert (feed["x"] == 100).all()
