"""Restates the mask of a fused attention op so that it fits a half type, which lets the op be half too."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.rewrite import Builder, Replacement, Rule, rule

MASK_INPUTS = {"Attention": 3, "com.microsoft::MultiHeadAttention": 5, "com.microsoft::GroupQueryAttention": 10}

_OTHER_MASKS = {"Attention": (6,), "com.microsoft::MultiHeadAttention": (3, 4)}
"""Inputs that hide further keys, or that are added to the queries inside the op."""
_OTHER_SETTINGS = ("is_causal", "unidirectional", "softcap")
_HIDES = 8000.0
"""A score this far below the best gets the weight 0."""
_ABSORBS = -5e8
"""In float32, adding an ordinary score to this leaves it as it is."""
_LOWEST = np.finfo(np.float32).min
_NEXT_LOWEST = np.nextafter(_LOWEST, np.float32(0))


def narrowing(nodes: Collection[ir.Node]) -> Rule:
    @rule(*_OTHER_MASKS)
    def narrow_mask(b: Builder, node: ir.Node) -> Replacement:
        """Each row of the mask loses its largest number, which Softmax ignores, and what is then huge becomes -inf.

        In float32 a wholly masked row absorbs its scores, and so weighs all keys alike. A query of zeros does the same.
        """
        if node not in nodes or not _is_plain(node):
            return None
        operands, position = list(node.inputs), MASK_INPUTS[walk.op_name(node)]
        query, mask = operands[0], operands[position]
        assert query is not None and mask is not None
        query_shape, mask_shape = b.shape(query) or (), b.shape(mask) or ()
        has_head_axis = len(query_shape) == 3 and len(mask_shape) > 2
        if len(query_shape) not in (3, 4) or len(mask_shape) < 2 or (has_head_axis and mask_shape[-3] != 1):
            return None
        # A row of -inf must stay one. onnxruntime's standard Attention reads the very lowest number as -inf too.
        best = b.Max(b.ReduceMax(mask, axes=[-1]), float(_LOWEST if node.domain else _NEXT_LOWEST))
        shifted = b.Sub(mask, best)
        hidden = b.constant(-math.inf, ir.DataType.FLOAT)
        operands[position] = b.Where(b.Less(shifted, -_HIDES), hidden, b.Clip(shifted, -_HIDES, 0.0))
        is_live = b.Greater(best, _ABSORBS)
        is_live = b.Squeeze(is_live, axes=[len(mask_shape) - 3]) if has_head_axis else is_live
        operands[0] = b.Mul(query, b.Cast(is_live, to=ir.DataType.FLOAT.value))
        return b.like(node, *operands, outputs=len(node.outputs))

    return narrow_mask


def _is_plain(node: ir.Node) -> bool:
    """Whether the mask alone decides which keys a query sees, and the scores are not returned."""
    others = [value for index, value in enumerate(node.inputs) if index in _OTHER_MASKS[walk.op_name(node)]]
    settings = [item.value for name, item in node.attributes.items() if name in _OTHER_SETTINGS]
    has_window = any("window" in name and item.value != -1 for name, item in node.attributes.items())
    return not (any(others) or any(settings) or has_window) and len(node.outputs) < 4
