"""The edits with which a probe makes a part of a model adjustable from a feed."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder
from onnxkit.verify.taps import Taps

_FLOAT = ir.DataType.FLOAT
_NO_FRACTION = 1.5 * 2**23
"""A float32 of this size is whole, so adding it and taking it away rounds. The op Round takes ten times as long."""
_UNCLIPPED = 2.0**-40


def feed_operand(taps: Taps, result: str, position: int, like: Array) -> str:
    """Put a new input in the place of an operand of the node with that result, and return its name."""
    node, rewriter = taps.values[result].producer(), taps.rewriter
    assert node is not None
    value = rewriter.add_input(rewriter.names().unused("tap"), ir.DataType.from_numpy(like.dtype), like.shape)
    node.resize_inputs(max(len(node.inputs), position + 1))
    rewriter.rewire(node, position, value)
    return value.name or ""


class RoundingSwitch:
    """Rounds a tensor to a grid that a feed sets, or leaves it as it is."""

    def __init__(self, taps: Taps) -> None:
        self._inverse_step = taps.input(_FLOAT)
        self._step = taps.input(_FLOAT)
        self._lowest = taps.input(_FLOAT)
        self._highest = taps.input(_FLOAT)
        self._rounder = taps.input(_FLOAT)
        self._is_on = taps.input(ir.DataType.BOOL)

    @classmethod
    def after(cls, taps: Taps, name: str) -> RoundingSwitch:
        """A switch for all readers of the tensor with that name."""
        value, switch = taps.values[name], cls(taps)
        shape = value.shape
        taps.rewriter.wrap(value, switch._rounded)
        value.shape = shape  # the body of a Scan must declare the shapes of its outputs
        return switch

    @classmethod
    def before(cls, taps: Taps, result: str) -> RoundingSwitch:
        """A switch on the first operand of the node with that result, and for that node alone."""
        node, switch = taps.values[result].producer(), cls(taps)
        assert node is not None and node.inputs[0] is not None
        taps.rewriter.rewire(node, 0, switch._rounded(taps.rewriter.at(node), node.inputs[0]))
        return switch

    @property
    def off(self) -> Feed:
        return self._feed(0, 0, 0, 0, 0, False)

    def rounding(self, scale: Array, zero: Array, factors: Array | None = None) -> Feed:
        """With `factors`, the tensor is rounded after its last axis is multiplied by them. A 0 spares a channel."""
        factors = np.ones((), np.float32) if factors is None else factors
        limits = np.iinfo(zero.dtype)
        lowest, highest = limits.min - int(zero), limits.max - int(zero)
        inverse_steps = np.where(factors, factors / scale, _UNCLIPPED)
        return self._feed(inverse_steps, 1 / inverse_steps, lowest, highest, np.where(factors, _NO_FRACTION, 0), True)

    def _feed(self, *settings: Array | int) -> Feed:
        inputs = self._inverse_step, self._step, self._lowest, self._highest, self._rounder, self._is_on
        return {value.name or "": np.asarray(data) for value, data in zip(inputs, settings, strict=True)}

    def _rounded(self, b: Builder, value: ir.Value) -> ir.Value:
        dtype = b.dtype(value) or _FLOAT

        def rounded() -> list[ir.Value]:
            wide = value if dtype == _FLOAT else b.Cast(value, to=_FLOAT)
            levels = b.Clip(b.Mul(wide, self._inverse_step), self._lowest, self._highest)
            result = b.Mul(b.Sub(b.Add(levels, self._rounder), self._rounder), self._step)
            return [result if dtype == _FLOAT else b.Cast(result, to=dtype)]

        # Most runs have the switch off, and in a branch it then costs them nothing.
        unchanged = b.body([], lambda: [value])
        return b.If(self._is_on, then_branch=b.body([], rounded), else_branch=unchanged)
