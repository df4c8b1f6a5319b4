"""ONNX's text formats, which go by a file's extension, as they do for `onnx.load` and `onnx.save`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from onnxkit.errors import ModelError
from onnxkit.io.text_files import read_text

FIRST_BINARY_BYTE = b"\x08"
"""The tag of `ir_version`, with which a binary model starts."""
_SYNTAX = "onnxtxt"
_SYNTAX_ERRORS = (onnx.parser.ParseError, text_format.ParseError, json_format.ParseError, DecodeError)
_UNREADABLE = (*_SYNTAX_ERRORS, ValueError, IndexError, RuntimeError)  # the last three come from onnx's C++ parser


def format_of(path: Path) -> str | None:
    """The text format that the file's name stands for, if any."""
    found = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if found == "protobuf" else found


def read(path: Path, format_name: str) -> onnx.ModelProto:
    try:
        return _parsed(read_text(path), format_name)
    except _UNREADABLE as error:
        cause = " ".join(str(error).split())[:200]
        raise ModelError(f"it is not an ONNX model in the {format_name} format: {cause}") from None


def spelled(binary: bytes, format_name: str) -> bytes:
    """A serialised model, in a text format."""
    model = onnx.ModelProto.FromString(binary)
    try:
        text: bytes = onnx.serialization.registry.get(format_name).serialize_proto(model)
        # ONNX's own syntax leaves out some fields, and rounds some numbers.
        is_exact = format_name != _SYNTAX or _content(_parsed(text.decode(), _SYNTAX)) == _content(model)
    except _UNREADABLE:
        is_exact = False
    if not is_exact:
        raise ModelError(f"the {format_name} format cannot hold this model exactly; write a .onnx or .textproto file")
    return text


def _parsed(text: str, format_name: str) -> onnx.ModelProto:
    if format_name == _SYNTAX:
        return onnx.parser.parse_model(text)  # the serialiser would print a warning
    return onnx.serialization.registry.get(format_name).deserialize_proto(text, onnx.ModelProto())


def _content(message: Message) -> dict[str, Any]:
    """A message's fields, however its tensors are stored, and whether or not its empty strings are set."""
    if isinstance(message, onnx.TensorProto) and not onnx.external_data_helper.uses_external_data(message):
        stored = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(message), message.name)
        return {"tensor": stored, "notes": (message.doc_string, list(message.metadata_props))}
    content = {}
    for field, value in message.ListFields():
        if isinstance(value, Message):
            content[field.name] = _content(value)
        elif field.message_type is not None:
            content[field.name] = {str(index): _content(item) for index, item in enumerate(value)}
        elif value != "":
            content[field.name] = value
    return content
