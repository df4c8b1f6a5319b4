"""What `--append` can do to an output. Each step is there twice: as nodes, and in numpy to check them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit import axes
from onnxkit.rewrite import Builder
from onnxkit.shapes.facts import Facts


class Step:
    """One stage of post-processing."""

    suffixes: ClassVar[Sequence[str]] = ("",)
    """What is added to the output's name for each result."""
    least_opset: ClassVar[int] = 0
    least_rank: ClassVar[int] = 1
    mask: str | None = None
    """The name of a tensor that `build` and `compute` get too."""

    def fitted(self, facts: Facts, x: ir.Value, mask: ir.Value | None) -> tuple[Self, list[str]]:
        """The step with the settings that were left out read from the graph, and what had to be guessed."""
        return self, []

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        raise NotImplementedError

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        """The step's results in numpy. Floats come as float64."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator, x: Array) -> Array:
        """An operand like `x` that suits the step."""
        return x


@dataclass(frozen=True, kw_only=True)
class AlongAxis(Step):
    """A step that works along one axis, by default that of the classes."""

    axis: int | None = None
    least_opset = 11

    def fitted(self, facts: Facts, x: ir.Value, mask: ir.Value | None) -> tuple[Self, list[str]]:
        axis, doubt = self._choose(facts, x, mask) if self.axis is None else axes.AxisChoice(self.axis)
        if (shape := facts[x].shape) is not None:
            if not -len(shape) <= axis < len(shape):
                raise OptionError(f"{x.name!r} has {len(shape)} axes, and so no axis {axis}")
            axis = self._spelled(axis % len(shape), len(shape))
        elif self.axis is not None:
            raise OptionError(f"axis= needs the rank of {x.name!r}, which is unknown")
        guesses = [] if doubt is None else [f"the step works along axis {axis}, but {doubt}; axis=N settles it"]
        return replace(self, axis=axis), guesses

    def _choose(self, facts: Facts, x: ir.Value, mask: ir.Value | None) -> axes.AxisChoice:
        return axes.class_axis(facts, x)

    def _spelled(self, axis: int, rank: int) -> int:
        return -1 if axis == rank - 1 else axis

    @property
    def _axis(self) -> int:
        assert self.axis is not None
        return self.axis


class Softmax(AlongAxis):
    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        shape = b.shape(x) or ()
        if b.opset >= 13 or self._axis == -1 or all(size == 1 for size in shape[self._axis + 1 :]):
            return [b.Softmax(x, axis=self._axis)]
        # Before opset 13, Softmax takes all axes from the given one on together.
        swap = list(range(len(shape)))
        swap[self._axis], swap[-1] = swap[-1], swap[self._axis]
        return [b.Transpose(b.Softmax(b.Transpose(x, perm=swap), axis=-1), perm=swap)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        powers = np.exp(x - x.max(self._axis, keepdims=True))
        return [powers / powers.sum(self._axis, keepdims=True)]


class Sigmoid(Step):
    least_rank = 0

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        return [b.Sigmoid(x)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        return [1 / (1 + np.exp(-x))]


class ArgMax(AlongAxis):
    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        return [b.ArgMax(x, axis=self._axis, keepdims=0)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        return [x.argmax(self._axis)]


@dataclass(frozen=True)
class TopK(AlongAxis):
    count: int
    suffixes = ("_values", "_indices")

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        length = shape[self._axis] if (shape := b.shape(x)) else None
        if self.count < 1 or (isinstance(length, int) and length < self.count):
            raise OptionError(f"topk={self.count} must be from 1 to the length of axis {self._axis}")
        return b.TopK(x, [self.count], axis=self._axis, outputs=2)

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        indices = np.argsort(-x.astype(np.float64), self._axis, stable=True).take(range(self.count), self._axis)
        return np.take_along_axis(x, indices, self._axis), indices


class L2Norm(AlongAxis):
    """Scales each vector to a length of 1. As in torch, a vector of zeros stays one."""

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        wide = _widened(b, x)
        return [_like(b, b.Div(wide, b.Max(b.ReduceL2(wide, axes=[self._axis]), 1e-12)), x)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        return [x / np.maximum(np.linalg.norm(x, axis=self._axis, keepdims=True), 1e-12)]


@dataclass(frozen=True)
class AlongPositions(AlongAxis):
    """A step that takes the positions away. It first moves them to axis 1, where a mask has them."""

    mask: str | None = None

    def _choose(self, facts: Facts, x: ir.Value, mask: ir.Value | None) -> axes.AxisChoice:
        return axes.position_axis(facts, x, mask)

    def _spelled(self, axis: int, rank: int) -> int:
        return axis

    def _batch_major(self, b: Builder, x: ir.Value) -> ir.Value:
        if self._axis == 1:
            return x
        perm = [axis for axis in range(b.rank(x) or 0) if axis != self._axis]
        perm.insert(1, self._axis)
        return b.Transpose(x, perm=perm)


class MeanPool(AlongPositions):
    """The mean over the positions that the mask keeps, as sentence-transformers computes it."""

    least_rank = 3

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        x = self._batch_major(b, x)
        wide = _widened(b, x)
        if mask is None:
            return [_like(b, b.ReduceMean(wide, axes=[1], keepdims=0), x)]
        weights = b.Unsqueeze(_like(b, mask, wide), axes=list(range(2, b.rank(x) or 3)))
        total = b.ReduceSum(b.Mul(wide, weights), axes=[1], keepdims=0)
        count = b.ReduceSum(weights, axes=[1], keepdims=0)
        return [_like(b, b.Div(total, b.Max(count, 1e-9)), x)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        x = np.moveaxis(x, self._axis, 1)
        weights = np.ones(x.shape[:2]) if mask is None else mask
        return [np.array([np.average(row, 0, shares) for row, shares in zip(x, weights, strict=True)])]


class LastToken(AlongPositions):
    """The last position, or with a mask the last that is not padding, on whichever side that is."""

    least_opset, least_rank = 12, 2

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        x = self._batch_major(b, x)
        if mask is None or (b.shape(x) or ())[1:2] == (1,):
            return [b.Gather(x, np.int64(-1), axis=1)]
        last = b.ArgMax(b.Cast(mask, to=ir.DataType.FLOAT.value), axis=1, select_last_index=1)
        # From the end, since a decoder's mask also covers its cache.
        return [b.GatherND(x, b.Sub(last, b.Gather(b.Shape(mask), [1])), batch_dims=1)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        x = np.moveaxis(x, self._axis, 1)
        if mask is None or x.shape[1] == 1:
            return [x[:, -1]]
        return [np.array([row[np.flatnonzero(kept)[-1] - len(kept)] for row, kept in zip(x, mask, strict=True)])]


def _widened(b: Builder, x: ir.Value) -> ir.Value:
    """The value in float32 if it has a half type, in which a long sum overflows."""
    is_half = b.dtype(x) in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return b.Cast(x, to=ir.DataType.FLOAT.value) if is_half else x


def _like(b: Builder, x: ir.Value, other: ir.Value) -> ir.Value:
    """The value in the other's type."""
    return x if (dtype := b.dtype(other)) is None or dtype == b.dtype(x) else b.Cast(x, to=dtype.value)
