"""Loads a model from a file or from memory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxkit.errors import ModelError
from onnxkit.graph import marks, walk
from onnxkit.graph.data_file import DataFile
from onnxkit.io import text_models, wire
from onnxkit.io.copy import copy
from onnxkit.io.decode import decode
from onnxkit.io.weights import WeightReader

PathLike: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = PathLike | onnx.ModelProto | ir.Model

LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a torch checkpoint; unpack it, or export it to ONNX",
    b"\x80\x02": "a pickle or a torch checkpoint; export it to ONNX",
    b"\x80\x04": "a pickle or a torch checkpoint; export it to ONNX",
    b"\x80\x05": "a pickle or a torch checkpoint; export it to ONNX",
    b"\x1f\x8b": "a gzip archive; unpack it",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 or Keras file; export it to ONNX",
}


class LfsPointerError(ModelError):
    """A file is the stand-in that Git LFS leaves until the real one is fetched."""


def load(source: ModelSource) -> ir.Model:
    """A model to edit, from a path, a ModelProto or another model. The source is never changed.

    Weights in files stay there until something reads them, so those files must outlive the model.
    """
    with walk.collector_paused():
        if isinstance(source, ir.Model):
            return copy(source)
        if isinstance(source, onnx.ModelProto):
            proto = onnx.ModelProto()
            proto.CopyFrom(source)
            return decode(proto, WeightReader(None))
        path = Path(source)
        try:
            weights = WeightReader(path)  # first, so that a change while the file is read is noticed
            model = decode(read_skeleton(path), weights)
        except ModelError as error:
            _reject_pointer_data(path)
            raise type(error)(f"cannot load {path}: {error}") from None
        except OSError as error:
            is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink() and not path.exists()
            cause = f"it is a link to {path.readlink()}, which is missing" if is_dangling else error.strerror
            raise ModelError(f"cannot load {path}: {cause}") from error
        model.meta[marks.SOURCE], model.meta[marks.PATH] = weights.own_file, path
        return model


def path_of(source: object) -> Path | None:
    return Path(source) if isinstance(source, (str, os.PathLike)) else None


def files_of(model: ir.Model) -> list[DataFile]:
    """The files that the model was loaded from, as they were then."""
    return [*filter(None, [model.meta.get(marks.SOURCE)]), *model.meta.get(marks.EXTERNAL_DATA, {}).values()]


def read_skeleton(path: Path) -> onnx.ModelProto:
    """The file's ModelProto, with a token in place of each large payload."""
    if path.is_dir():
        raise ModelError("it is a folder; name one of its models")
    if path.exists() and not path.is_file():
        raise ModelError("it is not a regular file")
    with path.open("rb") as file:
        _reject_other_formats(head := file.read(256))
        if (text_format := text_models.format_of(path)) and not head.startswith(text_models.FIRST_BINARY_BYTE):
            return text_models.read(path, text_format)
        pieces = wire.replace_payloads(file, path.stat().st_size, wire.Payload.token)
        if wire.total_bytes(pieces) > wire.MAX_MESSAGE_BYTES:
            raise ModelError("it holds more than 2 GB besides its weights, which protobuf cannot parse")
        skeleton = b"".join(_read(file, piece) for piece in pieces)
    try:
        return onnx.ModelProto.FromString(skeleton)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise wire.too_deep() from None
        raise ModelError(f"it is corrupt or not an ONNX model: {error}") from None


def data_paths(path: Path) -> list[Path]:
    """The paths that the model's data files would have. A name that no file can have is left out."""
    return [path.parent / name for name in sorted(data_locations(path)) if "\0" not in name]


def data_locations(path: Path) -> set[str]:
    """The data files that the model at `path` names; none when it is not a readable model."""
    try:
        proto = read_skeleton(path)
    except (ModelError, OSError):
        return set()
    if b"location" not in proto.SerializeToString():  # much quicker than visiting every node
        return set()
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    tensors: list[onnx.TensorProto] = []
    while pending:
        body = pending.pop()
        tensors += getattr(body, "initializer", ())
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            tensors += [attribute.t, *attribute.tensors]
            pending += [attribute.g, *attribute.graphs] if attribute.HasField("g") else attribute.graphs
    return {str(entry.value) for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


def _read(file: BinaryIO, piece: wire.Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    assert isinstance(piece, wire.Span)
    file.seek(piece.start)
    return file.read(piece.nbytes)


def _reject_other_formats(head: bytes) -> None:
    if not head:
        raise ModelError("it is empty")
    if head.startswith(LFS_POINTER):
        raise LfsPointerError("it is a Git LFS pointer; fetch the model with `git lfs pull`")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise ModelError("it is an HTML page, not a model; download the raw file")
    if head[4:8] == b"ORTM":
        raise ModelError("it is in onnxruntime's .ort format, not ONNX")
    if head[5:10] == b'\0\0\0{"':
        raise ModelError("it is a safetensors file, which holds only weights; export the model to ONNX")
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise ModelError(f"it is {description}")


def _reject_pointer_data(path: Path) -> None:
    """A data file that seems too short may simply not have been fetched."""
    for location in data_locations(path):
        data = path.parent / location
        if Path(location).name == location and os.path.isfile(data):  # noqa: PTH113 (it tolerates a NUL)
            with data.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    message = f"cannot load {path}: data file {location!r} is a Git LFS pointer; run `git lfs pull`"
                    raise LfsPointerError(message) from None
