"""The places in a decoder's caches that hold padding, which no later step reads."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.data.roles import Role
from onnxkit.engines.session import Feed, Outputs
from onnxkit.graph.names import cache_key
from onnxkit.workloads.decode.wiring import input_for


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
