"""What `--append` can do to an output. Each step is there twice: as nodes, and in numpy to check them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder


class Step:
    suffixes: ClassVar[Sequence[str]] = ("",)
    """What is added to the output's name for each result."""
    least_opset: ClassVar[int] = 0
    least_rank: ClassVar[int] = 1
    mask: str | None = None
    """The name of a tensor that `build` and `compute` get too."""

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        raise NotImplementedError

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        """Floats come as float64."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator, x: Array) -> Array:
        return x


class Softmax(Step):
    least_opset = 11

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        return [b.Softmax(x, axis=-1)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        return [(powers := np.exp(x - x.max(-1, keepdims=True))) / powers.sum(-1, keepdims=True)]


class Sigmoid(Step):
    least_rank = 0

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        return [b.Sigmoid(x)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        return [1 / (1 + np.exp(-x))]


class ArgMax(Step):
    least_opset = 11

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        return [b.ArgMax(x, axis=-1, keepdims=0)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        return [x.argmax(-1)]


@dataclass(frozen=True)
class TopK(Step):
    count: int
    suffixes = ("_values", "_indices")
    least_opset = 11

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        if self.count < 1 or (isinstance(length := (b.shape(x) or [None])[-1], int) and length < self.count):
            raise OptionError(f"topk={self.count} must be from 1 to the length of the last axis")
        return b.TopK(x, [self.count], axis=-1, outputs=2)

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        indices = np.argsort(-x.astype(np.float64), -1, stable=True)[..., : self.count]
        return np.take_along_axis(x, indices, -1), indices


class L2Norm(Step):
    """As in torch, a vector of zeros stays one."""

    least_opset = 11

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        wide = _widened(b, x)
        return [_like(b, b.Div(wide, b.Max(b.ReduceL2(wide, axes=[-1]), 1e-12)), x)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        return [x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)]


@dataclass(frozen=True)
class MeanPool(Step):
    """Over axis 1, as sentence-transformers does it."""

    mask: str | None = None
    least_opset, least_rank = 11, 3

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        wide = _widened(b, x)
        if mask is None:
            return [_like(b, b.ReduceMean(wide, axes=[1], keepdims=0), x)]
        weights = b.Unsqueeze(_like(b, mask, wide), axes=list(range(2, b.rank(x) or 3)))
        total, count = (b.ReduceSum(it, axes=[1], keepdims=0) for it in (b.Mul(wide, weights), weights))
        return [_like(b, b.Div(total, b.Max(count, 1e-9)), x)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        weights = np.ones(x.shape[:2]) if mask is None else mask
        return [np.array([np.average(row, 0, shares) for row, shares in zip(x, weights, strict=True)])]


@dataclass(frozen=True)
class LastToken(Step):
    """Along axis 1. With a mask it is the last that is not padding, on whichever side that is."""

    mask: str | None = None
    least_opset, least_rank = 12, 2

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        if mask is None or (b.shape(x) or ())[1:2] == (1,):
            return [b.Gather(x, np.int64(-1), axis=1)]
        last = b.ArgMax(b.Cast(mask, to=ir.DataType.FLOAT.value), axis=1, select_last_index=1)
        # From the end, since a decoder's mask also covers its cache.
        return [b.GatherND(x, b.Sub(last, b.Gather(b.Shape(mask), [1])), batch_dims=1)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        if mask is None or x.shape[1] == 1:
            return [x[:, -1]]
        return [np.array([row[np.flatnonzero(kept)[-1] - len(kept)] for row, kept in zip(x, mask, strict=True)])]


def _widened(b: Builder, x: ir.Value) -> ir.Value:
    """A sum of many halves overflows."""
    is_half = b.dtype(x) in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return b.Cast(x, to=ir.DataType.FLOAT.value) if is_half else x


def _like(b: Builder, x: ir.Value, other: ir.Value) -> ir.Value:
    return x if (dtype := b.dtype(other)) is None or dtype == b.dtype(x) else b.Cast(x, to=dtype.value)
