"""Replaces an attention block by the op that the target runs best."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.rounding import regroups
from onnxkit.analysis.views import View, shortest
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.rules.fusion.attention import masks
from onnxkit.rules.fusion.attention.heads import SWAP_HEADS, HeadLayout, HeadOperand, repeated
from onnxkit.rules.fusion.attention.scores import Block, NotAttentionError, find_block, leads_to_softmax
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, product
from onnxkit.targets.onnxruntime import ATTENTION_UNASKED

_MULTI_HEAD = "com.microsoft::MultiHeadAttention"
_LONG_SEQUENCE = 512
"""From here on, MultiHeadAttention's tiled kernel beats the standard op. It is used only where there is no mask."""


@rule("Softmax", late=True)
@regroups
def fuse_attention(b: Builder, node: ir.Node) -> Replacement:
    """softmax(scale * Q @ K^T + mask) @ V becomes one op, with the split and merge of heads and a key/value cache.

    It is the standard Attention op at opsets 23 and 24, or MultiHeadAttention where the target runs that.
    Under the default target, `--opset` must ask for it. The scores and the probabilities must have no other reader.
    docs/reference/fusions.md lists the spellings.
    """
    try:
        block = find_block(b, node)
        if not b.runs("Attention", block.dtype) and not b.runs(_MULTI_HEAD, block.dtype):
            if not b.runs("Attention", block.dtype, opset=23):
                raise NotAttentionError(f"the target has no attention op for {block.dtype.name.lower()}")
            return b.decline("it needs opset 23 or 24", "attention block(s) would fuse with --opset 23")
        if b.wants(ATTENTION_UNASKED):
            remedy = f"attention block(s) would fuse with --opset {b.opset}"
            return b.decline("TensorRT and WebGPU do not take Attention, and no flag asks for it", remedy)
        return _Fusion(b, block).best()
    except NotAttentionError as obstacle:
        return b.decline(str(obstacle))


@rule("Shape", late=True)
def measure_before_scores(b: Builder, node: ir.Node) -> Replacement:
    """Sizes that are read off attention's scores are taken from earlier tensors, so that the block can fuse."""
    scores = first(node)
    elements = b.elements(node.outputs[0])
    can_fuse = b.runs("Attention", b.dtype(scores)) or b.runs(_MULTI_HEAD, b.dtype(scores))
    if (
        not can_fuse
        or b.wants(ATTENTION_UNASKED)
        or not elements
        or not b.producer(scores)
        or not leads_to_softmax(b, scores)
    ):
        return None
    carriers = (b.earlier_axis(size) for size in elements if not isinstance(size, int))
    is_elsewhere = all(found is not None and not leads_to_softmax(b, found[0]) for found in carriers)
    return size_builder.size_list(b, elements) if is_elsewhere else None


@dataclass(frozen=True)
class _Cache:
    keys: ir.Node
    values: ir.Node
    length: Dim


class _Fusion:
    def __init__(self, b: Builder, block: Block) -> None:
        self._b, self._block = b, block
        self._layout = HeadLayout.of(b, block)
        self._tail = [*block.reordering, *self._views_below(block.result)]
        self._is_standard = b.runs("Attention", block.dtype)
        self._key, self._value = self._keys_and_values(grouped=self._is_standard)
        if self._key.shape[1] != self._value.shape[1]:
            self._key, self._value = self._keys_and_values(grouped=False)
        self._total = self._value.shape[2]
        self._query = HeadOperand.of(b, self._scaled_query(), self._lead(block.scores.product), self._layout)
        self._cache = self._split_off_cache()
        if not all(
            isinstance(operand.shape[3], int) and operand.shape[3] > 0
            for operand in (self._query, self._key, self._value)
        ):
            raise NotAttentionError("the size of its heads is not a known number")
        past = self._cache.length if self._cache else 0
        queries = self._query.shape[2]
        is_square = self._key.shape[2] == queries and len({product(shape[:-2]) for shape in block.scores.shapes}) == 1
        self._is_causal = is_square and masks.is_causal(b, block.scores.masks, queries, past)
        if block.scores.masks and self._key.shape[2] != self._value.shape[2]:
            raise NotAttentionError("its keys and values are not provably as many")
        self._mask_shape: dims.Shape = (1, 1, 1, 1)
        """The mask's shape before it is expanded to the queries and the keys."""
        self._mask = None if self._is_causal else self._full_mask()

    def _lead(self, matmul: ir.Node) -> dims.Shape:
        return (self._b.shape(matmul.outputs[0]) or ())[:-2]

    def _views_below(self, value: ir.Value) -> list[ir.Node]:
        chain = []
        while (node := self._b.sole_reader(value, *traits.VIEW_OPS)) is not None and node.inputs[0] is value:
            chain.append(node)
            value = node.outputs[0]
        return chain

    def _keys_and_values(self, grouped: bool) -> tuple[HeadOperand, HeadOperand]:
        b, layout, scoring, mixing = self._b, self._layout, self._block.scores.product, self._block.mixing
        keys = HeadOperand.of(b, inputs(scoring)[1], self._lead(scoring), layout, transposed=True, grouped=grouped)
        return keys, HeadOperand.of(b, inputs(mixing)[1], self._lead(mixing), layout, grouped=grouped, scaled=False)

    def _scaled_query(self) -> ir.Value:
        query = first(self._block.scores.product)
        for node, factor in self._block.scores.head_factors:
            query = self._b.like(node, query, factor)
        return query

    def _split_off_cache(self) -> _Cache | None:
        b = self._b
        keys = self._key.cache(b)
        values = self._value.cache(b)
        if keys is None or values is None or keys[0] is values[0] or keys[1].shape[:3] != values[1].shape[:3]:
            return None
        if not self._is_standard and keys[1].shape != values[1].shape:
            return None
        if keys[1].shape[0] != self._layout.batch:  # the cache would have to be broadcast too
            return None
        # A step appends one key for each query. Anything else may be empty, which only the past may be.
        if keys[1].shape[2] != self._query.shape[2]:
            return None
        self._key, self._value = keys[1], values[1]
        return _Cache(keys[0], values[0], (b.shape(first(keys[0])) or ())[2])

    def _full_mask(self) -> ir.Value | None:
        """The fused ops broadcast a mask over the batch and the heads only."""
        b = self._b
        mask = masks.MaskBuilder(b, self._layout, self._block.dtype).additive(self._block.scores.masks)
        if mask is None:
            return None
        if (shape := b.shape(mask)) is None:
            raise NotAttentionError("the shape of its mask is unknown")
        self._mask_shape = (1, 1, 1, 1, *shape)[-4:]
        rows, columns = self._mask_shape[2:]
        queries = self._query.shape[2]
        if dims.broadcast(rows, queries) == rows and columns == self._total:
            return (
                mask
                if len(shape) == 4
                else self._required(size_builder.reshape(b, mask, (*[1] * (4 - len(shape)), *shape)))
            )
        front = self._required(size_builder.size_list(b, [1, 1, 1 if rows == queries else queries]))
        return b.Expand(mask, b.Concat(front, self._key_count(columns), axis=0))

    def _key_count(self, known: Dim) -> ir.Value:
        """The number of keys. It is not measured on the cache's output, which the fused op will produce."""
        b = self._b
        parts = [self._cache.length, self._key.shape[2]] if self._cache else [self._total]
        lists = [self._required(size_builder.size_list(b, [size])) for size in ([1] if known == self._total else parts)]
        return b.Add(*lists) if len(lists) == 2 else lists[0]

    @staticmethod
    def _required(value: ir.Value | None) -> ir.Value:
        if value is None:
            raise NotAttentionError("a size that it needs is not at hand")
        return value

    def best(self) -> dict[ir.Value, ir.Value]:
        """The fusion with the heads split inside the op or before it, whichever copies less and leaves fewer nodes."""
        b, operands = self._b, (self._query, self._key, self._value)
        forms = [[operand.flat(b) for operand in operands]]
        if self._is_standard:
            forms.append([operand.by_head(b) for operand in operands])
        elif self._cache is None and self._is_cross and self._key.shape == self._value.shape:
            forms.append([forms[0][0], self._key.by_head(b), self._value.by_head(b)])
        complete = (tensors for form in forms if len(tensors := list(filter(None, form))) == 3)
        options = [
            (self._is_cross and any(map(_is_new_copy, tensors[1:])), swaps)
            for tensors in complete
            if (swaps := self._swaps(self._fused(self._broadcast(tensors)))) is not None
        ]
        if not options:
            raise NotAttentionError("its heads cannot be arranged as a fused op takes them")
        _, swaps = min(options, key=lambda option: (option[0], -b.saves(option[1])))
        if not self._block.inner.isdisjoint(read for node in _new_nodes(swaps.values()) for read in node.inputs):
            raise NotAttentionError("a size that it needs shows only in its scores")
        return swaps

    @property
    def _is_cross(self) -> bool:
        """The keys may then far outnumber the queries, as an encoder's do for one decoded token."""
        return self._key.shape[2] != self._query.shape[2]

    def _broadcast(self, tensors: list[ir.Value]) -> list[ir.Value]:
        """MatMul broadcasts a batch of 1 and a fused op does not, so sizes that may differ are expanded."""
        b = self._b
        result = []
        shapes = [*(b.shape(value) or () for value in tensors), self._mask_shape]
        for index, value in enumerate(tensors):
            wanted = [(0, shape[0]) for shape in shapes]
            wanted += [(len(shapes[0]) - 2, shapes[3][2])] if index == 0 else []
            for axis, size in wanted:
                own = b.shape(value) or ()
                if dims.broadcast(own[axis], size) != own[axis]:
                    value = repeated(b, value, (*own[:axis], size, *own[axis + 1 :]))
            result.append(value)
        return result

    def _fused(self, tensors: list[ir.Value]) -> Sequence[ir.Value]:
        b, scores, cache = self._b, self._block.scores, self._cache
        past = [first(cache.keys), first(cache.values)] if cache else []
        scale = scores.scale * self._query.scale * self._key.scale
        count = 3 if cache else 1
        if not 1e-30 < scale < 1e30:
            raise NotAttentionError(f"its scores are scaled by {scale}")
        is_flat = b.rank(tensors[0]) == 3
        heads = self._layout.heads
        if self._is_standard and not (is_flat and self._suits_tiling()):
            counts = {"q_num_heads": heads, "kv_num_heads": self._key.shape[1]} if is_flat else {}
            return b.Attention(
                *tensors,
                self._mask,
                *past,
                outputs=count,
                scale=scale,
                softcap=scores.softcap,
                is_causal=int(self._is_causal) or None,
                **counts,
            )
        if scores.softcap is not None or (self._block.zeroes_nan and self._mask is not None):
            raise NotAttentionError("MultiHeadAttention neither caps scores nor gives zeros for a wholly masked row")
        return b.domain("com.microsoft").MultiHeadAttention(
            *tensors,
            None,
            None,
            self._mask,
            *past,
            outputs=count,
            num_heads=heads,
            scale=scale,
            unidirectional=int(self._is_causal) or None,
        )

    def _suits_tiling(self) -> bool:
        is_plain = not (self._block.scores.masks or self._block.scores.softcap or self._cache)
        is_long = dims.at_least(self._total, _LONG_SEQUENCE)
        return (
            is_plain
            and is_long
            and self._key.shape[1] == self._layout.heads
            and self._b.runs(_MULTI_HEAD, self._block.dtype)
        )

    def _swaps(self, outputs: Sequence[ir.Value]) -> dict[ir.Value, ir.Value] | None:
        """The result replaces the last of the layout ops below the block that it can."""
        b, result, old = self._b, outputs[0], self._block.mixing.outputs[0]
        replaceable = {self._block.result, *(node.outputs[0] for node in self._tail[len(self._block.reordering) :])}
        presents = (
            dict(zip((self._cache.keys.outputs[0], self._cache.values.outputs[0]), outputs[1:], strict=True))
            if self._cache
            else {}
        )
        shape, wanted = b.shape(result), b.shape(old)
        if shape is None or wanted is None or 0 in shape:
            return None
        view: View | None = View.of(shape)
        if len(shape) == 3:
            view = (
                View.of(shape).reshaped((*shape[:2], self._layout.heads, self._value.shape[3])).transposed(SWAP_HEADS)
            )
        steps = [(old, view and view.reshaped(wanted))]
        if product(shape) == product(wanted):
            for node in self._tail:
                steps.append((node.outputs[0], steps[-1][1] and steps[-1][1].then(b, node)))
        if len(steps) > (index := len(self._block.reordering)):
            steps[index] = self._block.result, steps[index][1]
        for value, last in reversed(steps):
            if value in replaceable and last is not None and (spelled := shortest(b, [(result, last)])) is not None:
                return {value: spelled, **presents}
        return None


def _new_nodes(values: Iterable[ir.Value | None]) -> list[ir.Node]:
    """The nodes that the builder has staged to compute the values."""
    found: dict[ir.Node, None] = {}
    pending = list(values)
    for value in pending:
        if value is not None and (node := value.producer()) is not None and node.graph is None and node not in found:
            found[node] = None
            pending += node.inputs
    return list(found)


def _is_new_copy(value: ir.Value) -> bool:
    return any(node.op_type == "Transpose" for node in _new_nodes([value]))
