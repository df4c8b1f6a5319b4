"""Tells whether the ONNX checker would reject a list of sizes as the constant target of a Reshape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims

_MOST_READERS = 64


def is_rejected_target(b: Builder, value: ir.Value, sizes: Sequence[int]) -> bool:
    """Whether a Reshape of the main graph reads the value, and the model would stop loading if that were constant.

    onnxruntime runs some of those, such as -1 beside 0 under `allowzero`. Bodies are left to `shield_failing_nodes`.
    """
    if not b.in_main_graph or b.use_count(value) > _MOST_READERS:
        return False
    reshapes = (node for node in b.readers(value, "Reshape") if node.inputs[1] is value)
    return any(_is_rejected(b, node, list(sizes)) for node in reshapes)


def _is_rejected(b: Builder, reshape: ir.Node, target: list[int]) -> bool:
    if target.count(-1) > 1 or min(target, default=0) < -1:
        return True
    source = b.shape(first(reshape))
    copied = [] if b.attribute(reshape, "allowzero") else [axis for axis, size in enumerate(target) if size == 0]
    if source is not None and any(axis >= len(source) for axis in copied):
        return True
    if -1 not in target:
        return False
    given = math.prod(size for axis, size in enumerate(target) if size != -1 and axis not in copied)
    if given == 0 or any(source is not None and source[axis] == 0 for axis in copied):
        return True
    others = None if source is None else dims.static(size for axis, size in enumerate(source) if axis not in copied)
    return others is not None and math.prod(others) % given != 0
