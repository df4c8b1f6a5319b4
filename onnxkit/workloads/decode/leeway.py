"""The ways in which an engine's outputs for one step of a decoder may differ, and do no harm."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.data.roles import Role
from onnxkit.engines.session import Feed, Outputs
from onnxkit.graph.names import cache_key
from onnxkit.metrics.classes import divergences
from onnxkit.workloads.decode.wiring import input_for, logits_of


def with_padding_of(expected: Outputs, actual: Outputs, decoder: ir.Model, feed: Feed) -> Outputs:
    """The actual outputs, with the expected numbers in the padded places of each cache.

    A padded token attends to nothing, so what it leaves there depends on how an engine rounds the mask. It must be
    finite all the same, since a NaN would spread.
    """
    mask_input = input_for(decoder, Role.MASK)
    mask = None if mask_input is None else feed.get(mask_input.name or "")
    if not isinstance(mask, np.ndarray) or mask.ndim != 2:
        return actual
    excused = dict(actual)
    for name, want in expected.items():
        got, key = actual.get(name), cache_key(name)
        if key is None or "encoder" in key or got is None or np.ndim(want) != 4 or np.shape(got) != want.shape:
            continue
        batch, _, length, _ = want.shape
        if batch == len(mask) and 0 < length <= mask.shape[1]:
            is_padding = mask[:, None, -length:, None] == 0
            excused[name] = np.where(is_padding & np.isfinite(got), want, got)
    return excused


def with_logits_of(expected: Outputs, actual: Outputs, decoder: ir.Model, budget: float) -> Outputs:
    """The actual outputs, with the expected logits if the KL divergence between the two is within the budget."""
    logits = logits_of(decoder) if any(map(cache_key, expected)) else None
    if logits is None or np.shape(actual.get(name := logits.name or "", ())) != np.shape(expected[name]):
        return actual
    want, got = (np.reshape(run[name], (-1, expected[name].shape[-1])) for run in (expected, actual))
    return {**actual, name: expected[name]} if divergences(want, got).mean() <= budget else actual
