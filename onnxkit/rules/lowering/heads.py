"""The parts that all attention ops share. No tensor here has more than four axes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxkit.rewrite import Builder
from onnxkit.rules.lowering.signatures import plus, require
from onnxkit.rules.lowering.sizes import (
    Size,
    fixed_size,
    known_shape,
    known_type,
    product_of,
    reshaped,
    size_of,
    size_vector,
)

_LARGEST_STORED_MASK = 512 * 512


def split_heads(b: Builder, x: ir.Value, heads: int) -> ir.Value:
    """[batch, length, heads * width] as [batch, heads, length, width]. Four axes are split already."""
    if (rank := len(known_shape(b, x))) == 4:
        return x
    require(rank == 3 and heads, "its operands are not split into heads, and cannot be")
    width = size_of(b, x, 2)
    width = width // heads if isinstance(width, int) else b.Div(width, heads)
    return b.Transpose(reshaped(b, x, size_of(b, x, 0), size_of(b, x, 1), heads, width), perm=[0, 2, 1, 3])


def merge_heads(b: Builder, x: ir.Value) -> ir.Value:
    """[batch, heads, length, width] as [batch, length, heads * width]."""
    x = b.Transpose(x, perm=[0, 2, 1, 3])
    return reshaped(b, x, size_of(b, x, 0), size_of(b, x, 1), product_of(b, size_of(b, x, 2), size_of(b, x, 3)))


def part(b: Builder, x: ir.Value, axis: int, start: int, end: int) -> ir.Value:
    return b.Slice(x, starts=[start], ends=[end], axes=[axis])


def as_index(b: Builder, number: Size) -> ir.Value:
    """In int32, which more engines compute with than int64."""
    if isinstance(number, int):
        return b.constant(number, ir.DataType.INT32)
    return b.Cast(number, to=ir.DataType.INT32.value)


def places(b: Builder, count: Size) -> ir.Value:
    """The int32 numbers from 0 up to `count`."""
    if isinstance(count, int):
        return b.constant(np.arange(count, dtype=np.int32))
    return as_index(b, b.Range(0, b.Squeeze(count, axes=[0]), 1))


def rotated(b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, is_interleaved: bool) -> ir.Value:
    """Turns pairs of channels in [batch, heads, length, width]. The tables are [batch or 1, length, pairs]."""
    width, pairs = fixed_size(b, x, 3), fixed_size(b, cos, -1)
    require(2 * pairs <= width, "its tables are wider than half a head")
    cos, sin = b.Unsqueeze(cos, axes=[1]), b.Unsqueeze(sin, axes=[1])
    if is_interleaved:
        real, imaginary = (b.Gather(x, np.arange(start, 2 * pairs, 2), axis=3) for start in (0, 1))
    else:
        real, imaginary = part(b, x, 3, 0, pairs), part(b, x, 3, pairs, 2 * pairs)
    parts = [b.Sub(b.Mul(real, cos), b.Mul(imaginary, sin)), b.Add(b.Mul(real, sin), b.Mul(imaginary, cos))]
    if 2 * pairs < width:
        parts.append(part(b, x, 3, 2 * pairs, width))
    result = b.Concat(*parts, axis=3)
    if not is_interleaved:
        return result
    order = np.arange(2 * pairs).reshape(2, pairs).T.ravel()
    return b.Gather(result, np.concatenate([order, np.arange(2 * pairs, width)]), axis=3)


class AdditiveMask:
    """What is added to the scores. It is -inf where a query may not see a key."""

    def __init__(self, b: Builder, query: ir.Value, key: ir.Value, bias: ir.Value | None = None) -> None:
        self._b, self._query, self._key, self._dtype = b, query, key, known_type(b, query)
        self.bias = bias

    def allow_only(self, allowed: ir.Value) -> None:
        b = self._b
        bias, hidden = self.bias or b.constant(0, self._dtype), b.constant(-math.inf, self._dtype)
        if b.tensor(allowed) is not None and b.tensor(bias) is not None:
            arrays = [np.asarray(b.array(value)) for value in (allowed, bias, hidden)]
            if np.broadcast(*arrays).size <= _LARGEST_STORED_MASK:
                self.bias = b.constant(np.where(*arrays))
                return
        self.bias = b.Where(allowed, bias, hidden)

    def allow_first(self, counts: ir.Value) -> None:
        """Each batch entry sees as many keys as `counts` gives for it."""
        b = self._b
        self.allow_only(b.Less(places(b, size_of(b, self._key, 2)), reshaped(b, as_index(b, counts), -1, 1, 1, 1)))

    def allow_band(self, offset: Size, before: int | None, after: int | None) -> None:
        """Query i stands at key `offset + i`, and sees that many keys on either side. None is no bound."""
        b = self._b
        if before is None and after is None:
            return
        keys = places(b, size_of(b, self._key, 2))
        queries = b.Add(b.Unsqueeze(places(b, size_of(b, self._query, 2)), axes=[1]), as_index(b, offset))
        if after is not None:
            self.allow_only(self._less(keys, b.Add(queries, after + 1)))
        if before is not None:
            self.allow_only(self._less(b.Sub(queries, before + 1), keys))

    def _less(self, left: ir.Value, right: ir.Value) -> ir.Value:
        arrays = self._b.array(left), self._b.array(right)
        if arrays[0] is None or arrays[1] is None or np.broadcast(arrays[0], arrays[1]).size > _LARGEST_STORED_MASK:
            return self._b.Less(left, right)
        return self._b.constant(arrays[0] < arrays[1])


@dataclass(frozen=True)
class ScoreStages:
    """[batch, heads, queries, keys], after each step."""

    scaled: ir.Value
    capped: ir.Value


def scores_of(b: Builder, query: ir.Value, key: ir.Value, scale: float | None, softcap: float = 0) -> ScoreStages:
    """The queries are scaled first, so that the product cannot overflow where the scores do not."""
    query = b.Mul(query, scale or 1 / math.sqrt(fixed_size(b, query, 3)))
    scaled = grouped_product(b, query, b.Transpose(key, perm=[0, 1, 3, 2]))
    return ScoreStages(scaled, b.Mul(b.Tanh(b.Div(scaled, softcap)), softcap) if softcap > 0 else scaled)


def grouped_product(b: Builder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Each head on the right serves a run of heads on the left. Their rows are stacked, so no cache is repeated."""
    if known_shape(b, left)[1] == known_shape(b, right)[1]:
        return b.MatMul(left, right)
    heads, groups = fixed_size(b, left, 1), fixed_size(b, right, 1)
    require(heads % groups == 0, "its heads do not fall into equal groups")
    batch, rows = size_of(b, left, 0), size_of(b, left, 2)
    stacked = reshaped(b, left, batch, groups, product_of(b, heads // groups, rows), size_of(b, left, 3))
    return reshaped(b, b.MatMul(stacked, right), batch, heads, rows, size_of(b, right, 3))


def weights_of(b: Builder, scores: ir.Value, bias: ir.Value | None, sink: ir.Value | None = None) -> ir.Value:
    """The softmax over the keys. A sink is one more score for each head, whose weight is dropped."""
    scores = plus(b, scores, bias)
    if sink is None:
        return b.Softmax(scores, axis=3)
    column = size_vector(b, *(size_of(b, scores, axis) for axis in range(3)), 1)
    extended = b.Concat(scores, b.Expand(reshaped(b, sink, -1, 1, 1), column), axis=3)
    return part(b, b.Softmax(extended, axis=3), 3, 0, -1)


def guarded_weights_of(b: Builder, scores: ir.Value, bias: ir.Value, is_binary: bool) -> ir.Value:
    """Like `weights_of`, but a row whose bias is all -inf, or all the type's lowest number, gets zeros.

    A binary bias holds only 0 and -inf. It is compared with -1, since engines in float16 lose both extremes.
    """
    dtype = known_type(b, scores)
    lowest = -1.0 if is_binary else float(ml_dtypes.finfo(dtype.numpy()).min)  # type: ignore[no-untyped-call]
    if (stored := b.array(bias)) is not None and (stored.max(axis=-1, initial=-math.inf) > lowest).all():
        return weights_of(b, scores, bias)
    sees_a_key = b.Greater(b.ReduceMax(bias, axes=[len(known_shape(b, bias)) - 1]), lowest)
    weights = weights_of(b, scores, b.Where(sees_a_key, bias, 0.0))
    return b.Mul(weights, b.Where(sees_a_key, b.constant(1, dtype), 0.0))
