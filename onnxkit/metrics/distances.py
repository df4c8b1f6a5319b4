"""How far rows of numbers are from those that are right."""

from __future__ import annotations

import numpy as np

from onnxkit.graph.tensors import Array

_BLOCK = 1 << 21


def divergences(expected: Array, actual: Array) -> Array:
    """The KL divergence of each row of logits, in nats. It is infinite where `actual` is not a number."""
    want, got = (it.reshape(-1, it.shape[-1]) for it in (expected, actual))
    rows, found = max(1, _BLOCK // max(1, want.shape[1])), [np.zeros(0)]
    for start in range(0, len(want), rows):
        with np.errstate(all="ignore"):
            ours, theirs = (_log_softmax(it[start : start + rows]) for it in (want, got))
            weights = np.exp(ours)
            found.append(np.where(weights > 0, weights * (ours - theirs), 0).sum(-1, np.float64))
    return np.maximum(np.nan_to_num(np.concatenate(found), nan=np.inf, posinf=np.inf), 0)


def _log_softmax(logits: Array) -> Array:
    shifted: Array = np.subtract(
        logits, logits.max(-1, keepdims=True), dtype=np.promote_types(logits.dtype, np.float32)
    )
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.exp(_log_softmax(logits))))


def cosine_distances(expected: Array, actual: Array) -> Array:
    """One minus the cosine, for each row. Two rows of zeros are equal."""
    want, got = (it.astype(np.float64) for it in (expected, actual))
    ours, theirs = (it / np.maximum(np.linalg.norm(it, axis=-1, keepdims=True), 1e-300) for it in (want, got))
    return np.asarray(np.nan_to_num(np.square(ours - theirs).sum(-1) / 2, nan=np.inf, posinf=np.inf))
