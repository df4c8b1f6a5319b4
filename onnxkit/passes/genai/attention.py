"""The pass: each attention op with a cache becomes GroupQueryAttention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.data.roles import Role, role_of
from onnxkit.errors import OptionError
from onnxkit.graph import edges, marks, walk
from onnxkit.io.companions import Companions
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.genai.probing import Probe
from onnxkit.rewrite import Builder, Rewriter, Settings
from onnxkit.rewrite.builder import Op
from onnxkit.rewrite.driver import rewrite
from onnxkit.targets.onnxruntime import GENAI
from onnxkit.verify.claims import Remapped
from onnxkit.workloads.decode.wiring import input_for, logits_of, may_generate

DEFAULT_CONTEXT = 2048
"""In tokens, where no settings say."""
_GROUPED = "com.microsoft::GroupQueryAttention"
_SWAP_HEADS = (0, 2, 1, 3)
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class ShareCache(Pass):
    """The result takes padding only on the right, and counts positions itself."""

    settings: Settings
    name = "the conversion to GroupQueryAttention"
    is_edit = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if not may_generate(model, alone=True):
            _refuse("it is not a whole decoder that takes tokens and a cache")
        _require_port_types(model)
        if (flag := input_for(model, Role.HAS_CACHE)) is not None:
            self._take_cached_branch(model, flag)
        caches = [value for value in walk.required_inputs(model) if role_of(value) is Role.CACHE]
        if all(walk.op_name(node) in (_GROUPED, "Shape") for value in caches for node in edges.readers(value)):
            return Outcome(False, Remapped())
        if input_for(model, Role.MASK) is None:
            _refuse("it takes no attention mask, from which the length of the cache would be read")
        companions = Companions.of(model.meta.get(marks.PATH))
        length = companions.context_length or DEFAULT_CONTEXT
        probe = Probe(copy(model), length, context.conditions.runtime)
        with Rewriter(model, Settings(target=GENAI)) as rewriter:
            conversion = _AttentionConversion(rewriter, probe, caches)
            for node in [node for node in model.graph if walk.op_name(node) == "Attention"]:
                conversion.convert(node)
            conversion.measure_by_mask()
        for node in (node for value in caches for node in edges.readers(value) if walk.op_name(node) != _GROUPED):
            _refuse(f"its cache is read by {walk.describe(node)}, which is no attention that could be fused")
        model.graph.inputs[:] = [
            value for value in model.graph.inputs if edges.is_read(value) or value.is_graph_output()
        ]
        exchanged = {value.name or "": value.name or "" for value in model.graph.outputs}
        return Outcome(True, Remapped(exchanged, stand_ins="agree"), warnings=_missing_settings(companions))

    def _take_cached_branch(self, model: ir.Model, flag: ir.Value) -> None:
        """The cached branch of a merged decoder takes an empty cache too."""
        with Rewriter(model, self.settings) as rewriter:
            always = np.ones([1] * len(flag.shape or ()), (flag.dtype or ir.DataType.BOOL).numpy())
            rewriter.replace(flag, rewriter.after(flag).constant(always))
        rewrite(model, self.settings)


def _missing_settings(companions: Companions) -> list[str]:
    warnings = []
    if companions.context_length is None:
        warnings.append(f"config.json gives no max_position_embeddings, so the context is {DEFAULT_CONTEXT} tokens")
    if not companions.numbers("eos_token_id"):
        warnings.append("config.json gives no eos_token_id, so onnxruntime-genai will stop at token 0")
    return warnings


def _require_port_types(model: ir.Model) -> None:
    ports = [(input_for(model, role), _INTEGERS) for role in (Role.TOKENS, Role.MASK, Role.POSITIONS)]
    for port, allowed in (*ports, (logits_of(model), _FLOATS)):
        if port is not None and port.dtype not in allowed:
            names = " or ".join(dtype.numpy().name for dtype in allowed)
            _refuse(f"{port.name!r} must be {names}, which --io-type can make it")


def _refuse(reason: str) -> NoReturn:
    raise OptionError(f"the model cannot be made for onnxruntime-genai: {reason}")


class _AttentionConversion:
    def __init__(self, rewriter: Rewriter, probe: Probe, caches: Sequence[ir.Value]) -> None:
        self._rewriter, self._caches = rewriter, caches
        self._visibility, self._tables = cache(probe.visibility), cache(probe.tables)
        self._stored: dict[tuple[ir.Value | None, ...], list[ir.Value]] = {}
        tokens, mask = (input_for(rewriter.model, role) for role in (Role.TOKENS, Role.MASK))
        assert tokens is not None and mask is not None
        self._tokens, self._mask = tokens, mask

    def convert(self, node: ir.Node) -> None:
        query, key, value, mask, *pasts = [*node.inputs, None, None, None][:6]
        if not set(pasts) <= {*self._caches} or len(node.outputs) != 3 or query is None or key is None or value is None:
            return
        lengths, b = self._lengths, self._rewriter.at(node)
        (_, groups, _, width), query_shape = b.shape(pasts[0] or key) or (0,) * 4, b.shape(query) or ()
        heads = query_shape[1] if len(query_shape) == 4 else b.attribute(node, "q_num_heads")
        if not isinstance(width, int) or width % 8 or (b.shape(pasts[1] or value) or ())[-1:] != (width,):
            _refuse(f"the keys and values of {walk.describe(node)} do not have one head size that is a multiple of 8")
        seen = None if mask is None else self._visibility(mask)
        if seen is None and (mask is not None or not b.attribute(node, "is_causal")):
            _refuse(f"the mask of {walk.describe(node)} is neither causal nor a sliding window")
        if seen and seen.is_biased and seen.window:
            _refuse(f"{walk.describe(node)} has both a sliding window and a bias")
        bias = self._by_cache_slot(b, mask) if mask is not None and seen and seen.is_biased else None
        query, key, tables, rotation = self._unrotated(b, query, key, width)
        operands = _packed(b, [_flat(b, operand) for operand in (query, key, value)])
        result, *presents = b.domain("com.microsoft").GroupQueryAttention(
            *operands,
            *pasts,
            *lengths,
            *tables,
            None,
            bias,
            outputs=3,
            num_heads=heads,
            kv_num_heads=groups,
            scale=b.attribute(node, "scale"),
            softcap=b.attribute(node, "softcap") or None,
            local_window_size=seen and seen.window,
            **rotation,
        )
        if len(query_shape) == 4:
            result = b.Transpose(b.Reshape(result, [0, 0, heads, width]), perm=_SWAP_HEADS)
        self._rewriter.replace(dict(zip(node.outputs, (result, *presents), strict=True)))

    @cached_property
    def _lengths(self) -> tuple[ir.Value, ir.Value]:
        """The index of each row's last token, and the length of the longest."""
        b = self._rewriter.after(self._mask)
        counts = b.ReduceSum(b.Cast(self._mask, to=ir.DataType.INT32), axes=[1], keepdims=0)
        lengths = b.Sub(counts, 1), b.Cast(b.Gather(b.Shape(self._mask), 1), to=ir.DataType.INT32)
        self._rewriter.insert(*lengths)
        return lengths

    def _unrotated(
        self, b: Builder, query: ir.Value, key: ir.Value, width: int
    ) -> tuple[ir.Value, ir.Value, Sequence[ir.Value | None], dict[str, int]]:
        """The rotation moves into the op if both share it, and the kernel takes its sizes."""
        outside = query, key, [None, None], dict[str, int]()
        one, other = (b.sole_producer(operand, "RotaryEmbedding") for operand in (query, key))
        if (
            one is None
            or other is None
            or len(angles := one.inputs[1:]) != 2
            or angles != other.inputs[1:]
            or width % 16
        ):
            return outside
        if any(b.attribute(one, name) != b.attribute(other, name) for name in ("interleaved", "rotary_embedding_dim")):
            return outside
        if (tables := self._tables(*angles)) is None or tables[0].shape[1] % 8:
            return outside
        if tuple(angles) not in self._stored:
            self._stored[tuple(angles)] = [b.constant(table) for table in tables]
        rotation = {"do_rotary": 1, "rotary_interleaved": b.attribute(one, "interleaved")}
        return first(one), first(other), self._stored[tuple(angles)], rotation

    def _by_cache_slot(self, b: Builder, bias: ir.Value) -> ir.Value:
        """The op closes the gap that padding leaves in the cache, so a bias is computed from a mask without one."""
        last = b.Cast(b.Unsqueeze(self._lengths[0], axes=[1]), to=ir.DataType.INT64)
        is_filled = b.LessOrEqual(b.Range(0, b.Gather(b.Shape(self._mask), 1), 1), last)

        @cache
        def gapless(value: ir.Value) -> ir.Value:
            if value is self._mask:
                return b.Cast(is_filled, to=self._mask.dtype)
            if (node := value.producer()) is None or node.op_type == "Shape":
                return value
            if (operands := tuple(operand and gapless(operand) for operand in node.inputs)) == tuple(node.inputs):
                return value
            build: Op = getattr(b.domain(node.domain), node.op_type)
            return build(*operands, outputs=len(node.outputs), **b.attributes(node))[value.index() or 0]

        return gapless(bias)

    def measure_by_mask(self) -> None:
        """The buffer is longer than the cache that it holds, so that length is now the mask's less the new tokens'."""
        shapes = [node for past in self._caches for node in edges.readers(past) if walk.op_name(node) == "Shape"]
        for node in shapes:
            b, buffer = self._rewriter.at(node), first(node)
            length = b.Sub(b.Shape(self._mask, start=1), b.Shape(self._tokens, start=1))
            parts = [b.Shape(self._tokens, end=1), *([size] for size in (b.shape(buffer) or ())[1:])]
            parts[2] = length
            self._rewriter.replace(
                node.outputs[0], b.Concat(*parts[b.attribute(node, "start") : b.attribute(node, "end")], axis=0)
            )
        self._rewriter.remove_dead_nodes()


def _flat(b: Builder, value: ir.Value) -> ir.Value:
    shape = b.shape(value) or ()
    return b.Reshape(b.Transpose(value, perm=_SWAP_HEADS), [0, 0, shape[1] * shape[3]]) if len(shape) == 4 else value


def _packed(b: Builder, operands: list[ir.Value]) -> Sequence[ir.Value | None]:
    """The op splits a packed projection itself."""
    split = b.producer(operands[0], "Split")
    is_whole = split is not None and list(split.outputs) == operands and b.attribute(split, "axis") in (-1, 2)
    return [first(split), None, None] if split is not None and is_whole else operands
