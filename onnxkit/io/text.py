"""Protobuf strings, which come back as bytes when they are not UTF-8."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from onnxkit.errors import ModelError


def text(field: str | bytes) -> str:
    """Prose, where a stray byte does no harm."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def identifier(field: str | bytes) -> str:
    """A name that other things refer to, and which must therefore be kept exactly."""
    if isinstance(field, str):
        return field
    raise ModelError(f"the name {field!r} is not UTF-8")


def decode_metadata(entries: Sequence[onnx.StringStringEntryProto]) -> dict[str, str] | None:
    return {text(entry.key): text(entry.value) for entry in entries} if entries else None


def encode_metadata(
    entries: RepeatedCompositeFieldContainer[onnx.StringStringEntryProto], metadata: Mapping[str, str]
) -> None:
    for key, value in metadata.items():
        entries.add(key=key, value=value)
