"""Turns a block's masks into the one additive mask that a fused op takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.views import View, chain_above, shortest, view_of
from onnxkit.graph import traits
from onnxkit.rewrite import Builder
from onnxkit.rules.fusion.attention.causal import triangle_of
from onnxkit.rules.fusion.attention.heads import HeadLayout, repeated
from onnxkit.rules.fusion.attention.scores import Mask, NotAttentionError
from onnxkit.shapes.polynomial import Dim

_HIDES = -1e4
"""A score this far below the others gets the weight 0. See "Assumptions" in docs/reference/guarantees.md."""
_ABSORBS = -1e30
"""In float32, adding a score to this leaves it as it is."""
_LEAST_KEPT, _SHRINK = -(2.0**90), 2.0**-32
"""`max(m, m * _SHRINK + _LEAST_KEPT)` keeps minus infinity and all above -1.2e27, and puts the rest above -1e29."""
_MOVES = traits.VIEW_OPS | {"Expand", "Tile", "Slice", "Gather", "GatherElements", "Trilu"}
_ORDINARY = ("Sigmoid", "Tanh", "Log", "Range")
_DEEPEST = 10


def is_causal(b: Builder, masks: Sequence[Mask], queries: Dim, past: Dim) -> bool:
    """Whether the masks only hide from each query the keys that come after it."""
    if len(masks) != 1 or (mask := masks[0]).kind == "floor":
        return False
    if (triangle := triangle_of(b, mask.value)) is None or not triangle.is_causal(queries, past):
        return False
    seen, hidden = triangle.numbers.tolist()
    if mask.kind == "add":
        return bool(seen == 0 and hidden * mask.number <= _HIDES)
    return (seen, hidden) == ((True, False) if mask.kind == "keep" else (False, True)) and mask.number <= _HIDES


class MaskBuilder:
    """A fused op reads the type's lowest number as minus infinity, and gives zeros for a row of those.

    Unfused, such a row gives the mean of the values. So in float16 the next number up takes its place.
    onnxruntime's CUDA kernels draw that line at -1e30, so in wider types huge numbers move above it, in their order.
    """

    def __init__(self, b: Builder, layout: HeadLayout, dtype: ir.DataType) -> None:
        self._b, self._layout, self._dtype = b, layout, dtype
        self._lowest = float(ml_dtypes.finfo(dtype.numpy()).min)  # type: ignore[no-untyped-call]
        self._is_narrow = self._lowest > _ABSORBS
        self._next_lowest = float(np.nextafter(np.array(self._lowest, dtype.numpy()), np.zeros((), dtype.numpy())))

    def additive(self, masks: Sequence[Mask]) -> ir.Value | None:
        """One mask that broadcasts against [batch, heads, queries, keys]."""
        b, total = self._b, None
        for mask in masks:
            if mask.kind == "add":
                if b.dtype(mask.value) != self._dtype:
                    raise NotAttentionError("its mask is of a wider type than its queries")
                term = self._by_head(mask.value, mask)
                term = term if mask.number == 1 else b.Mul(term, mask.number)
                total = term if total is None else b.Add(total, term)
            elif mask.kind == "floor":
                if mask.number > _ABSORBS:
                    raise NotAttentionError(f"its scores are clipped at {mask.number}")
                total = total and b.Max(total, max(mask.number, self._lowest))
            else:
                choices = [total or self._number(0), self._number(self._fill(mask, is_alone=len(masks) == 1))]
                total = b.Where(self._by_head(mask.value, mask), *choices[:: 1 if mask.kind == "keep" else -1])
        return total and self._raised(total)

    def _number(self, number: float) -> ir.Value:
        return self._b.constant(number, self._dtype)

    def _fill(self, mask: Mask, is_alone: bool) -> float:
        """What to add to a score so that it becomes the mask's number, or acts like it."""
        if mask.number == -math.inf:
            return mask.number
        if self._lowest <= mask.number <= _ABSORBS:
            return mask.number
        if is_alone and self._lowest < _ABSORBS < mask.number <= _HIDES:
            return _ABSORBS
        raise NotAttentionError(f"its mask sets scores to {mask.number:g}, which adding a mask cannot do")

    def _raised(self, value: ir.Value) -> ir.Value:
        b = self._b
        if not self._may_be_lowest(value, _DEEPEST):
            return value
        if (array := b.array(value)) is not None and b.affords(array.nbytes, [value]):
            if self._is_narrow:
                return b.constant(np.where(array == self._lowest, self._next_lowest, array), self._dtype)
            return b.constant(np.maximum(array, array * _SHRINK + _LEAST_KEPT), self._dtype)
        if (node := b.producer(value, "Where")) is not None and all(
            b.scalar(choice) is not None for choice in node.inputs[1:]
        ):
            return b.Where(first(node), *map(self._raised, inputs(node)[1:]))
        if (node := b.producer(value, "Expand", *traits.VIEW_OPS)) is not None:
            return b.like(node, self._raised(first(node)), *node.inputs[1:])
        if self._is_narrow:
            return b.Where(b.Equal(value, self._lowest), self._number(self._next_lowest), value)
        return b.Max(value, b.Add(b.Mul(value, _SHRINK), _LEAST_KEPT))

    def _may_be_lowest(self, value: ir.Value, depth: int) -> bool:
        """Whether the value may hold the type's lowest number. A position bias, made of ordinary ones, does not."""
        b = self._b
        if (dtype := b.dtype(value)) is not None and not dtype.is_floating_point():
            return False
        if (array := b.array(value)) is not None:
            magnitudes = np.abs(array.astype(np.float64))
            return bool(((magnitudes > -max(self._lowest / 2**10, _LEAST_KEPT)) & (magnitudes < math.inf)).any())
        node = b.producer(
            value, *_ORDINARY, *_MOVES, "Add", "Sub", "Mul", "Div", "Neg", "Cast", "Where", "Concat", "MatMul"
        )
        if node is None or not depth:
            return True
        operands = () if node.op_type in _ORDINARY else inputs(node)[: 1 if node.op_type in _MOVES else None]
        return any(self._may_be_lowest(operand, depth - 1) for operand in operands)

    def _by_head(self, value: ir.Value, mask: Mask) -> ir.Value:
        """The mask's value, with leading axes that broadcast against the batch and the heads."""
        b, layout, lead = self._b, self._layout, mask.shape[:-2]
        shape = b.shape(value) or ()
        if layout.is_plain or len(shape) <= 2 or lead == (layout.batch, layout.heads):
            return value
        chain = chain_above(b, value, traits.VIEW_OPS | {"Expand"})
        views = []
        for start, source in enumerate([*map(first, chain), value]):
            view = view_of(b, source, chain[start:])
            view = view and view.expanded((*lead, *shape[-2:]))
            view = view and _without_idle_axes(view.reshaped((layout.batch, layout.heads, *shape[-2:])))
            views += [(source, view)] if view else []
        if (regrouped := shortest(b, views)) is not None:
            return regrouped
        heads = shape[-3] if lead[-1] == layout.heads else layout.heads
        whole = repeated(b, value, (*lead[:-1], heads if lead[-1] == layout.heads else lead[-1], *shape[-2:]))
        if (regrouped := size_builder.reshape(b, whole, (layout.batch, heads, *shape[-2:]))) is None:
            raise NotAttentionError("its mask cannot be arranged by head")
        return regrouped


def _without_idle_axes(view: View) -> View | None:
    """Axes that only repeat get the size 1. None if an axis both repeats and advances."""
    if (axes := view.axes()) is None:
        return None
    moving = [[run for run in runs if run.stride != 0] for runs in axes]
    if any(kept and kept != runs for kept, runs in zip(moving, axes, strict=True)):
        return None
    shape = tuple(size if runs else 1 for size, runs in zip(view.shape, moving, strict=True))
    return View.from_runs([run for runs in moving for run in runs], shape)
