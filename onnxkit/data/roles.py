"""What an input of a text or speech model is for. Exporters name them after the arguments of transformers."""

from __future__ import annotations

from collections.abc import Sequence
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


def role_of(value: ir.Value) -> Role | None:
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.type.dtype == ir.DataType.STRING:
        return None
    name, rank, is_float = (value.name or "").lower(), len(value.shape), value.type.dtype.is_floating_point()
    if name.startswith("past") and rank >= 2:
        return Role.CACHE
    if "mask" in name:
        return None if rank != 2 else Role.ENCODER_MASK if "encoder" in name else Role.MASK
    if is_float:
        is_sound = rank in (2, 3) and any(word in name for word in ("features", "values", "audio", "mel", "wav"))
        return Role.ENCODING if rank == 3 and "encoder" in name else Role.SOUND if is_sound else None
    if rank < 2:
        words = {"use_cache": Role.HAS_CACHE, "cache_position": Role.CACHE_POSITIONS, "to_keep": Role.KEPT_LOGITS}
        return next((role for word, role in words.items() if word in name), None)
    words = {"position": Role.POSITIONS, "type": Role.SEGMENTS, "segment": Role.SEGMENTS, "": Role.TOKENS}
    return next(role for word, role in words.items() if word in name) if rank == 2 else None


def fixed_size(value: ir.Value, axis: int) -> int | None:
    size = (value.shape or ())[axis]
    return size if isinstance(size, int) and size > 0 else None


def typed(value: ir.Value, data: object) -> Array:
    assert value.dtype is not None
    return np.asarray(data).astype(value.dtype.numpy(), copy=False)


def padded(
    rows: Sequence[Sequence[int] | Array], fill: int, length: int | None = None, left: bool = False
) -> tuple[Array, Array]:
    """The rows as one array, and the mask of their own elements."""
    lengths, columns = np.array([len(row) for row in rows]), np.arange(length or max(map(len, rows)))
    mask = (columns[::-1] if left else columns) < lengths[:, None]
    joined = np.concatenate(rows)
    (array := np.full(mask.shape, fill, joined.dtype))[mask] = joined
    return array, mask
