"""Pad goes into the convolution or pool that reads it."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes import dims
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME


@rule("Conv", "AveragePool", "MaxPool")
def fold_pad(b: Builder, node: ir.Node) -> Replacement:
    """Constant padding of the spatial axes becomes the `pads` of the Conv or pool that reads it.

    The padding must be what the op pads with itself: zeros that count in an average, or, for MaxPool,
    minus infinity or zeros after a Relu. A pool's padding must stay smaller than its kernel.
    OpenCV 4 gets a padded average wrong, and uneven padding of one axis, so those are for onnxruntime's targets.
    """
    pad = b.producer(node.inputs[0], "Pad")
    if (
        pad is None
        or b.attribute(pad, "mode") != "constant"
        or b.attribute(node, "auto_pad") not in ("NOTSET", "VALID")
    ):
        return None
    if (added := _spatial_pads(b, pad)) is None or len(node.outputs) > 1 or b.attribute(node, "ceil_mode"):
        return None
    own = b.attribute(node, "pads", [0] * len(added))
    if len(own) != len(added) or not _fills_alike(b, node, pad, has_own=any(own)):
        return None
    pads = [mine + theirs for mine, theirs in zip(own, added, strict=True)]
    if node.op_type != "Conv" and not _suits_pool(b, node, pads, b.shape(first(pad))):
        return None
    is_uneven_line = len(pads) == 2 and pads[0] != pads[1]
    if (is_uneven_line or (node.op_type == "AveragePool" and not any(own))) and not b.wants(ONLY_ONNXRUNTIME):
        return None
    counts_padding = {"count_include_pad": 1} if node.op_type == "AveragePool" else {}
    return b.like(node, first(pad), *node.inputs[1:], pads=pads, auto_pad=None, **counts_padding)


def _suits_pool(b: Builder, pool: ir.Node, pads: list[int], shape: dims.Shape | None) -> bool:
    """Runtimes differ on a window that holds only padding, or that overhangs the input, and refuse an empty one."""
    kernel = b.attribute(pool, "kernel_shape")
    if (
        shape is None
        or not len(shape) - 2 == len(kernel) == len(pads) // 2
        or set(b.attribute(pool, "dilations", [1])) != {1}
    ):
        return False
    return all(
        dims.is_nonzero(size) and max(before, after) < extent and dims.at_least(size + before + after, extent)
        for size, extent, before, after in zip(shape[2:], kernel, pads, pads[len(kernel) :], strict=False)
    )


def _spatial_pads(b: Builder, pad: ir.Node) -> list[int] | None:
    given = dims.static(b.sizes(pad, "pads"))
    if given is None or min(given, default=0) < 0:
        return None
    rank = b.rank(first(pad)) if b.input(pad, "axes") else len(given) // 2
    axes = b.axes(pad, rank, range(rank or 0))
    if axes is None or rank is None or len(given) != 2 * len(axes):
        return None
    before, after = (dict(zip(axes, half, strict=True)) for half in (given[: len(axes)], given[len(axes) :]))
    if any(side.get(axis) for side in (before, after) for axis in (0, 1)):
        return None
    return [side.get(axis, 0) for side in (before, after) for axis in range(2, rank)]


def _fills_alike(b: Builder, node: ir.Node, pad: ir.Node, has_own: bool) -> bool:
    given = b.input(pad, "constant_value")
    fill = b.attribute(pad, "value", 0) if given is None else b.scalar(given)
    if node.op_type == "MaxPool":
        return fill == -math.inf or (fill == 0 and b.producer(pad.inputs[0], "Relu") is not None)
    return bool(fill == 0 and (node.op_type == "Conv" or not has_own or b.attribute(node, "count_include_pad")))
