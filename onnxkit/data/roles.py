"""What an input of a text or speech model is for. Exporters name them after the arguments of transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from onnxkit.graph.tensors import Array


class Role(Enum):
    TOKENS = auto()
    MASK = auto()
    POSITIONS = auto()
    SEGMENTS = auto()
    SOUND = auto()
    CACHE = auto()
    HAS_CACHE = auto()
    CACHE_POSITIONS = auto()
    ENCODING = auto()
    ENCODER_MASK = auto()
    KEPT_LOGITS = auto()


_SOUND_WORDS = ("features", "values", "audio", "mel", "wav")
_VECTOR_WORDS = {"use_cache": Role.HAS_CACHE, "cache_position": Role.CACHE_POSITIONS, "to_keep": Role.KEPT_LOGITS}
_MATRIX_WORDS = {"position": Role.POSITIONS, "type": Role.SEGMENTS, "segment": Role.SEGMENTS}


def role_of(value: ir.Value) -> Role | None:
    """The role that an input's name, rank and type suggest, if any."""
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.type.dtype == ir.DataType.STRING:
        return None
    name, rank = (value.name or "").lower(), len(value.shape)
    if name.startswith("past") and rank >= 2:
        return Role.CACHE
    if "mask" in name:
        if rank != 2:
            return None
        return Role.ENCODER_MASK if "encoder" in name else Role.MASK
    if value.type.dtype.is_floating_point():
        return _role_of_floats(name, rank)
    if rank < 2:
        return _role_by_word(name, _VECTOR_WORDS)
    if rank == 2:
        return _role_by_word(name, _MATRIX_WORDS) or Role.TOKENS
    return None


def _role_of_floats(name: str, rank: int) -> Role | None:
    if rank == 3 and "encoder" in name:
        return Role.ENCODING
    if rank in (2, 3) and any(word in name for word in _SOUND_WORDS):
        return Role.SOUND
    return None


def _role_by_word(name: str, roles: Mapping[str, Role]) -> Role | None:
    return next((role for word, role in roles.items() if word in name), None)


def fixed_size(value: ir.Value, axis: int) -> int | None:
    """The size of an axis, or None if it is dynamic."""
    size = (value.shape or ())[axis]
    return size if isinstance(size, int) and size > 0 else None


def typed(value: ir.Value, data: object) -> Array:
    """The data as an array of the input's element type."""
    assert value.dtype is not None
    return np.asarray(data).astype(value.dtype.numpy(), copy=False)


def padded(
    rows: Sequence[Sequence[int] | Array], fill: int, length: int | None = None, left: bool = False
) -> tuple[Array, Array]:
    """The rows as one array, and the mask of their own elements."""
    lengths = np.array([len(row) for row in rows])
    columns = np.arange(length or lengths.max())
    if left:
        columns = columns[::-1]
    mask = columns < lengths[:, None]
    elements = np.concatenate(rows)
    array = np.full(mask.shape, fill, elements.dtype)
    array[mask] = elements
    return array, mask
