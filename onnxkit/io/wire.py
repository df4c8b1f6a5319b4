"""Finds the large tensor payloads of a serialised model without reading them.

Loading swaps each payload for a short token, and parses what is left. Saving does the reverse.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Protocol, TypeAlias

from onnxkit.errors import ModelError

BULK_BYTES = 1024
"""A payload of this size or more stays on disk."""
MAX_MESSAGE_BYTES = 2**31 - 1
MAX_MESSAGE_DEPTH = 100
"""Protobuf's own limit, which is about 30 levels of subgraphs."""

RAW_DATA, FLOAT_DATA, DOUBLE_DATA = 9, 4, 10
_PAYLOADS = (RAW_DATA, FLOAT_DATA, DOUBLE_DATA)  # packed floats have the same bytes as raw_data
_VARINT, _FIXED64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)
_LEADS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph"},
}
_MOST_MODEL_FIELDS = 1 << 20
"""Some files of raw numbers parse as an endless run of tiny fields."""
_WINDOW_BYTES, _LONGEST_HEADER = 4096, 20
_TOKEN = struct.Struct("<16sQQB")
_NONCE = os.urandom(16)  # so that no file can hold a token


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class Span:
    """Bytes of the source that are copied as they are."""

    start: int
    nbytes: int


class Payload(NamedTuple):
    """Where a tensor's bytes lie, and the TensorProto field that held them."""

    offset: int
    length: int
    field: int

    def token(self) -> bytes:
        return _TOKEN.pack(_NONCE, *self)

    @classmethod
    def from_token(cls, data: bytes) -> Payload | None:
        return cls(*_TOKEN.unpack(data)[1:]) if len(data) == _TOKEN.size and data.startswith(_NONCE) else None


Piece: TypeAlias = bytes | Sized


class _Field(NamedTuple):
    number: int
    start: int
    body: int
    end: int


def replace_payloads(source: BinaryIO, size: int, replace: Callable[[Payload], Piece]) -> list[Piece]:
    """The pieces of the model in `source`, once each large payload has become `raw_data` of `replace`'s choice."""

    def message(kind: str, start: int, end: int, depth: int) -> list[Piece]:
        if depth > MAX_MESSAGE_DEPTH:
            raise too_deep()
        pieces: list[Piece] = []
        for field in _large_fields(source, kind, start, end):
            if kind == "tensor":
                number = RAW_DATA
                body = [replace(Payload(field.body, field.end - field.body, field.number))]
            else:
                number = field.number
                body = message(_LEADS_TO_TENSORS[kind][number], field.body, field.end, depth + 1)
            header = _varint(number << 3 | _DELIMITED) + _varint(total_bytes(body))
            pieces += [Span(start, field.start - start), header, *body]
            start = field.end
        return [*pieces, Span(start, end - start)]

    return message("model", 0, size, 0)


def total_bytes(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def too_deep() -> ModelError:
    return ModelError(f"it is nested more than {MAX_MESSAGE_DEPTH} messages deep (about 30 levels of subgraphs)")


def _large_fields(source: BinaryIO, kind: str, start: int, end: int) -> list[_Field]:
    if kind != "tensor":
        fields = _fields(source, start, end, BULK_BYTES, _MOST_MODEL_FIELDS if kind == "model" else end)
        return [field for field in fields if field.number in _LEADS_TO_TENSORS[kind]]
    # Repeated floats may come in several runs; those are left for protobuf to join.
    payloads = [field for field in _fields(source, start, end, 0, end) if field.number in _PAYLOADS]
    return [field for field in payloads if len(payloads) == 1 and field.end - field.body >= BULK_BYTES]


def _fields(source: BinaryIO, position: int, end: int, shortest: int, most: int) -> Iterator[_Field]:
    """The fields of one message whose body has at least `shortest` bytes. Only a delimited field has a body."""
    open_groups, window, window_start = 0, b"", position
    for _ in range(most):
        if position == end:
            return
        if position + _LONGEST_HEADER > window_start + len(window):
            window_start = source.seek(position)
            window = source.read(_WINDOW_BYTES)
        key, index = _read_varint(window, position - window_start, position)
        wire_type, length = key & 7, 0
        if wire_type == _DELIMITED:
            length, index = _read_varint(window, index, position)
        elif wire_type == _VARINT:
            index = _read_varint(window, index, position)[1]
        elif wire_type in (_FIXED32, _FIXED64):
            index += 4 if wire_type == _FIXED32 else 8
        elif wire_type in (_GROUP_START, _GROUP_END):
            open_groups += 1 if wire_type == _GROUP_START else -1
        if wire_type > _FIXED32 or key < 8 or open_groups < 0:
            raise ModelError(f"it is corrupt or not an ONNX model: byte {position} starts no protobuf field")
        if (following := window_start + index + length) > end:
            raise ModelError(
                f"it is truncated or corrupt: the field at byte {position} needs {following - position} bytes, "
                f"and only {end - position} are left"
            )
        if length >= shortest and not open_groups:
            yield _Field(key >> 3, position, following - length, following)
        position = following
    if position < end:
        raise ModelError(f"it is not an ONNX model: it has more than {most} top-level fields")


def _read_varint(data: bytes, index: int, position: int) -> tuple[int, int]:
    if index < len(data) and data[index] < 0x80:
        return data[index], index + 1
    value = 0
    for count, byte in enumerate(data[index : index + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, index + count + 1
    raise ModelError(f"it is truncated or corrupt: the number at byte {position} does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
