import onnx
import pytest
from model_files import answer, dense, expected, slim, write

import onnxkit
from onnxkit import edits

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format")
FORMATS = {"textproto": "textproto", "json": "json", "onnxtxt": "onnxtxt", "PBTXT": "textproto"}


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_text_model_is_read_verified_and_written_as_text(suffix, tmp_path):
    onnx.save(dense(), path := tmp_path / f"m.{suffix}", FORMATS[suffix])
    assert slim(path, "--in-place", "--strict") == 0
    result = onnx.load(path, FORMATS[suffix])
    assert len(result.graph.node) == 1
    assert answer(write(tmp_path / "m.onnx", result)) == expected()


def test_a_text_model_may_have_a_data_file(tmp_path):
    assert slim(write(tmp_path / "m.onnx", location="w.bin"), "-o", out := tmp_path / "out.json", "--strict") == 0
    assert answer(write(tmp_path / "again.onnx", onnx.load(out))) == expected()


def test_a_binary_model_under_a_text_name_loads(tmp_path):
    onnx.save(dense(), path := tmp_path / "m.json", "protobuf")
    assert len(onnxkit.load(path).graph) == 2


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("content", [b'{"model_type": "bert"}', b"\xff\x00\xfe", b"[1]", b"{}"])
def test_other_text_is_refused(suffix, content, tmp_path):
    (path := tmp_path / f"m.{suffix}").write_bytes(content)
    with pytest.raises(onnxkit.ModelError, match="cannot load"):
        onnxkit.load(path)


def test_what_onnx_syntax_cannot_hold_is_not_dropped(tmp_path):
    model = dense()
    model.graph.node[1].doc_string = "a note"
    with pytest.raises(onnxkit.ModelError, match="cannot hold this model exactly"):
        onnxkit.save(onnxkit.load(model), tmp_path / "m.onnxtxt")


@pytest.mark.parametrize(
    "edit", [edits.Rename({"y": "\udcff"}), edits.Metadata({"\udcff": "a"}), edits.InputShapes({"x": ["\ud83d", 32]})]
)
def test_an_edit_with_undecodable_text_is_refused(edit):
    with pytest.raises(onnxkit.OptionError, match="is not UTF-8"):
        onnxkit.edit(dense(), [edit])
