"""Makes one graph of a decoder static: it takes a fixed number of tokens, and its cache holds the last positions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.data.roles import Role, role_of
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.names import cache_key
from onnxkit.io.copy import copy
from onnxkit.passes import Context
from onnxkit.passes.bound.attempts import with_fewest_changes
from onnxkit.passes.bound.layouts import AxisLayout, Factor, Junk, Padded, Slots, plain
from onnxkit.passes.bound.limits import SizeLimits
from onnxkit.passes.bound.padder import Padder
from onnxkit.passes.bound.sizes import INDEX
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.shapes.annotate import describe, forget_shapes
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, Dim
from onnxkit.workloads.decode.wiring import input_for, logits_of

_PAST, _NEW = "past", "new"
_MASK = "attention_mask"
_BY_TOKEN = (Role.TOKENS, Role.POSITIONS, Role.SEGMENTS)


@dataclass(frozen=True)
class StaticStep:
    """The sizes of one graph."""

    batch: int
    context: int
    tokens: int
    shapes: Mapping[str, Sequence[int]]
    """Those of the caches and of what comes from the encoder, by input."""
    length_axes: Mapping[str | None, int]
    """For each cache that grows, by its key, the axis that counts positions."""

    def fixed(self, original: ir.Model) -> ir.Model:
        """The model with its sizes fixed, which is right if its own mask and positions see to the padding."""
        model = copy(original)
        self._declare(model, self.context, self.tokens, self.context + self.tokens)
        self._keep_the_last(model)
        return model

    def padded(self, original: ir.Model, context: Context) -> ir.Model:
        """The model with masks wherever the padding would show. Raises ModelError."""
        if self.batch != 1:
            raise OptionError("this decoder does not hide padding by a mask and positions, so its batch must be 1")
        model = copy(original)
        mask = input_for(model, Role.MASK)
        self._declare(model, _PAST, _NEW if self.tokens > 1 else 1, None)
        if mask is not None:
            self._fill_mask(model, mask)
        name, dtype = (_MASK, ir.DataType.INT64) if mask is None else (mask.name or "", mask.dtype)
        order = [value.name for value in original.graph.inputs]
        result, _ = with_fewest_changes(model, context, lambda trial: self._pad(trial, name, dtype))
        inputs = sorted(result.graph.inputs, key=lambda value: [*order, name].index(value.name))
        result.graph.inputs[:] = inputs
        self._keep_the_last(result)
        return result

    def _declare(self, model: ir.Model, past: int | str, new: int | str, total: int | None) -> None:
        for value in walk.required_inputs(model):
            role, shape = role_of(value), list[int | str | None](self.shapes.get(value.name or "", ()))
            if role is Role.CACHE and (axis := self.length_axes.get(cache_key(value.name))) is not None:
                shape[axis] = past
            elif role in _BY_TOKEN or role is Role.MASK:
                shape = [self.batch, total if role is Role.MASK else new]
            elif role is Role.CACHE_POSITIONS:
                shape = [new]
            value.shape = ir.Shape(shape) if shape else value.shape
        forget_shapes(model.graph)
        for value in model.graph.outputs:
            value.shape = value.shape and ir.Shape([None] * len(value.shape))

    def _fill_mask(self, model: ir.Model, mask: ir.Value) -> None:
        """To the original, the valid positions are all that there are, so its own mask is all ones."""
        tokens, pasts = input_for(model, Role.TOKENS), self._growing(walk.required_inputs(model))
        with Rewriter(model, VERBATIM) as rewriter:
            b = rewriter.after(mask)
            total = b.Gather(b.Shape(tokens), [1])
            if pasts:
                past, axis = next(iter(pasts.items()))
                total = b.Add(total, b.Gather(b.Shape(past), [axis]))
            ones = b.Expand(b.constant([[1]], mask.dtype), b.Concat([1], total, axis=0))
            for reader, position in list(mask.uses()):
                rewriter.rewire(reader, position, ones)
        model.graph.inputs.remove(mask)

    def _pad(self, model: ir.Model, mask_name: str, mask_type: ir.DataType | None) -> None:
        with Rewriter(model, VERBATIM) as rewriter:
            facts = rewriter.facts()
            symbols = {label: symbol for symbol, label in facts.labels.items() if label in (_PAST, _NEW)}
            if _NEW in symbols:
                symbols[_NEW].low = 1
            counts = {_PAST: self.context, _NEW: self.tokens}
            padder = Padder(rewriter, SizeLimits({symbol: counts[label] for label, symbol in symbols.items()}))
            facts.infer_all()
            mask = padder.add_input(mask_name, ir.TensorType(mask_type or INDEX), [1, self.context + self.tokens])
            slots = self._slots(padder, mask, symbols)

            def layout_of(size: Dim) -> AxisLayout:
                return (Factor(size, slots[size]),) if size in slots else plain(size)

            for value in model.graph.inputs:
                axes = tuple(map(layout_of, facts[value].shape or ()))
                port = padder.add_input_like(
                    value, [size if isinstance(size, int) else None for size in padder.paddings.shape(axes)]
                )
                padder.stand_in(value, Padded(port, axes, Junk.FINITE))
            padder.convert(model.graph)

            outputs = []
            for value in model.graph.outputs:
                result = padder.padded_of(value)
                for axis in padder.paddings.padded_axes(result):
                    result = self._as_given(padder, result, axis, slots, value)
                outputs.append(port := padder.output(value.name or "", result.value))
                port.type, port.shape = value.type, value.shape
        model.graph = padder.finish(outputs)

    def _slots(self, padder: Padder, mask: ir.Value, symbols: Mapping[str, Atom]) -> dict[Dim, Slots]:
        """The mask says which places of the cache and of the tokens are valid, and so how many."""
        emit, found = padder.emit, dict[Dim, Slots]()
        emit.stem = mask.name or ""
        row = emit.Reshape(emit.Cast(mask, to=INDEX), [-1])
        for label, symbol in symbols.items():
            start, end = (0, self.context) if label == _PAST else (self.context, self.context + self.tokens)
            marks = emit.Slice(row, [start], [end])
            padder.sizes.given[symbol] = emit.ReduceSum(marks)
            found[symbol.as_dim()] = Slots((label,), end - start, emit.Greater(marks, 0))
        return found

    def _as_given(
        self, padder: Padder, result: Padded, axis: int, slots: Mapping[Dim, Slots], output: ir.Value
    ) -> Padded:
        """An output with its positions where the mask has them. A cache stays finite, as the next step relies on."""
        paddings, size = padder.paddings, (padder.facts[output].shape or ())[axis]
        is_cache = cache_key(output.name) in self.length_axes
        parts: list[AxisLayout] = [
            (Factor(own, held),)
            for label in ((_PAST, _NEW) if is_cache else (_NEW,))
            for own, held in slots.items()
            if held.parts == (label,)
        ]
        if is_cache and self.tokens == 1:
            parts.append(())
        layout = parts[0] if len(parts) == 1 else (Factor(size, paddings.joined_slots(parts)),)
        result = paddings.laid_out(result, axis, layout)
        return paddings.finite(result, [axis]) if is_cache else result

    def _keep_the_last(self, model: ir.Model) -> None:
        """Cut each cache to the context, and the logits to the last token."""
        logits, presents = logits_of(model), self._growing(model.graph.outputs)
        has_past = bool(self._growing(model.graph.inputs))
        length = self.context * has_past + self.tokens

        with Rewriter(model, VERBATIM) as rewriter:
            for value, axis in presents.items():
                b, rank = rewriter.after(value), len(rewriter.facts()[value].shape or ())
                if length >= self.context:
                    last = b.Slice(value, starts=[length - self.context], ends=[length], axes=[axis])
                else:
                    last = b.Pad(value, [self.context - length if place == axis else 0 for place in range(2 * rank)])
                _return_instead(rewriter, value, last)
            if logits is not None and len(rewriter.facts()[logits].shape or ()) == 2:
                _return_instead(rewriter, logits, rewriter.after(logits).Unsqueeze(logits, axes=[1]))
            elif logits is not None and self.tokens > 1:
                last = rewriter.after(logits).Slice(logits, starts=[-1], ends=[self.tokens], axes=[1])
                _return_instead(rewriter, logits, last)
        forget_shapes(model.graph)
        for value in model.graph.outputs:
            value.shape = None
        describe(Facts(model.graph), model.graph.outputs)

    def _growing(self, values: Sequence[ir.Value]) -> dict[ir.Value, int]:
        keys = {value: cache_key(value.name) for value in values}
        return {value: self.length_axes[key] for value, key in keys.items() if key in self.length_axes}


def _return_instead(rewriter: Rewriter, output: ir.Value, new: ir.Value) -> None:
    """The new value takes the output's name and place. Nodes go on reading the old one."""
    name, graph = output.name or "", rewriter.model.graph
    rewriter.rewire(graph, graph.outputs.index(output), new)
    rewriter.rename(output, rewriter.names().unused(f"{name}_whole"))
    rewriter.rename(new, name)
    new.type = output.type
