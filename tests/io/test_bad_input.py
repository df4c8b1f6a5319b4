import gzip
import pickle

import onnx
import pytest
from model_files import answer, dense, expected, listing, slim, write
from models import parse

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n"
WHOLE = dense().SerializeToString()


def text(body):
    return parse(f"g (float[2] x) => (float[2] y) {{ {body} }}").SerializeToString()


def weight(**fields):
    model = dense()
    model.graph.initializer[0].CopyFrom(onnx.TensorProto(**{"name": "w", "data_type": 1, **fields}))
    return model.SerializeToString()


def nested(depth):
    """Built on the wire, because protobuf will not copy a message that is so deep."""

    def field(number, body):
        return bytes([number << 3 | 2]) + onnx.TensorProto(raw_data=body).SerializeToString()[1:]

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return b"\x08\x08" + field(7, graph)


FILES = {
    "empty": (b"", "it is empty"),
    "truncated": (WHOLE[:-100], "truncated"),
    "cut in a number": (b"\x08\x80", "truncated"),
    "no graph": (b"\x08\x08", "holds no graph"),
    "zeros": (bytes(5000), "not an ONNX model"),
    "endless fields": (b"\x08" * (1 << 22), "not an ONNX model"),
    "pointer": (POINTER, "Git LFS pointer"),
    "html": (b"\n<!DOCTYPE html><html>", "HTML page"),
    "zip": (b"PK\x03\x04....", "zip archive or a torch checkpoint"),
    "pickle": (pickle.dumps({}, 2), "pickle or a torch checkpoint"),
    "gzip": (gzip.compress(WHOLE, mtime=0), "gzip"),
    "safetensors": (b'\x40\0\0\0\0\0\0\0{"w":', "safetensors"),
    "cycle": (text("a = Add(x, b)  b = Neg(a)  y = Abs(b)"), "cycle through"),
    "own input": (text("y = Add(x, y)"), "cycle through Add"),
    "undefined": (text("y = Add(x, ghost)"), "'ghost', read by Add, is not defined"),
    "undefined output": (text("a = Neg(x)"), "'y', read by a graph output, is not defined"),
    "defined twice": (text("y = Neg(x)  y = Abs(x)"), "'y' is defined twice"),
    "huge shape": (weight(dims=[1 << 40, 1 << 40]), "impossible shape"),
    "negative shape": (weight(dims=[-1]), "impossible shape"),
    "short data": (weight(dims=[1 << 30], raw_data=bytes(2048)), "needs 4294967296 bytes"),
    "unknown type": (weight(data_type=99), "unknown element type 99"),
    "nested": (nested(40), "nested more than"),
    "nested far": (nested(2000), "nested more than"),
}


@pytest.fixture
def refusal(capsys):
    def message(*arguments):
        assert slim(*arguments) == 2
        output = capsys.readouterr()
        (line,) = output.err.splitlines()
        assert not output.out
        return line

    return message


@pytest.mark.parametrize("kind", FILES)
def test_a_bad_file_gets_one_line_that_names_the_cause(kind, tmp_path, refusal):
    data, cause = FILES[kind]
    (path := tmp_path / "m.onnx").write_bytes(data)
    assert cause in refusal(path)
    assert listing(tmp_path) == ["m.onnx"]


def test_a_missing_file_and_a_folder(tmp_path, refusal):
    assert "No such file" in refusal(tmp_path / "m.onnx")
    assert "holds no .onnx file" in refusal(tmp_path)


@pytest.mark.parametrize(("data", "cause"), [(None, "is missing"), (b"abc", "too short"), (POINTER, "Git LFS pointer")])
def test_a_bad_data_file(data, cause, tmp_path, refusal):
    path = write(tmp_path / "m.onnx", location="w.bin")
    (tmp_path / "w.bin").unlink() if data is None else (tmp_path / "w.bin").write_bytes(data)
    assert cause in (message := refusal(path))
    assert "w.bin" in message


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "../w.bin", "outside the model's folder"),
        ("location", "sub/../../w.bin", "outside the model's folder"),
        ("location", "..\\w.bin", "outside the model's folder"),
        ("location", "{folder}/w.bin", "outside the model's folder"),
        ("location", "link.bin", "link that leads outside"),
        ("location", "loop.bin", "is missing"),
        ("location", "w" * 5000, "too long"),
        ("offset", "-4", "bad external offset"),
        ("offset", "4", "too short"),
        ("length", "8", "needs 4096 bytes"),
    ],
    ids=lambda word: word[:20],
)
def test_a_bad_reference_to_data(key, value, cause, tmp_path, refusal):
    path = write(tmp_path / "model" / "m.onnx", location="w.bin")
    (tmp_path / "w.bin").write_bytes(bytes(4096))
    path.with_name("link.bin").symlink_to("../w.bin")
    path.with_name("loop.bin").symlink_to("loop.bin")
    model = onnx.load(path, load_external_data=False)
    entry = next(entry for entry in model.graph.initializer[0].external_data if entry.key == key)
    entry.value = value.format(folder=tmp_path)
    path.write_bytes(model.SerializeToString())
    assert cause in refusal(path)


@pytest.mark.parametrize("output", ["nowhere/out.onnx", ".", "m.onnx/out.onnx", "o" * 300])
def test_an_unwritable_output(output, tmp_path, refusal):
    assert "cannot write" in refusal(write(tmp_path / "m.onnx"), "-o", tmp_path / output)
    assert listing(tmp_path) == ["m.onnx"]


def test_one_bad_file_does_not_stop_the_others(tmp_path):
    (tmp_path / "bad.onnx").write_bytes(POINTER)
    assert slim(tmp_path / "bad.onnx", write(tmp_path / "good.onnx")) == 2
    assert answer(tmp_path / "good.slim.onnx") == expected()
