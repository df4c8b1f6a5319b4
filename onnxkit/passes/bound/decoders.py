"""`--bound context=N`, which makes two static graphs of a decoder, and fixes the sizes of its encoder."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

import numpy as np
import onnx_ir as ir

from onnxkit.data.roles import Role, role_of
from onnxkit.engines.session import RunError
from onnxkit.errors import ModelError, OptionError
from onnxkit.graph import walk
from onnxkit.graph.names import cache_key
from onnxkit.io.companions import Companions
from onnxkit.io.copy import copy
from onnxkit.metrics.tolerance import Tolerance, compare
from onnxkit.passes import BundleOutcome, BundlePass, Context
from onnxkit.passes.bound.attempts import simplify
from onnxkit.passes.bound.caches import StaticStep
from onnxkit.passes.bound.edit import Bound
from onnxkit.passes.edit.input_shapes import dimension_names, set_shapes
from onnxkit.passes.edit.inputs_and_outputs import SetInput
from onnxkit.passes.opset import convert_opset
from onnxkit.report.section import Section
from onnxkit.shapes import dims
from onnxkit.shapes.bounds import Bounds
from onnxkit.shapes.facts import Facts
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import VerificationOptions
from onnxkit.workloads.decode.decoding import EmptyCache, Prompt
from onnxkit.workloads.decode.wiring import DECODE, PREFILL, ModelChain, encoding_of, input_for
from onnxkit.workloads.decode.workload import LOGITS, Decode, Transcript

_TRIED_STEPS = 2


@dataclass(frozen=True)
class StaticDecoder(BundlePass):
    chain: ModelChain
    context: int
    chunk: int
    conditions: VerificationOptions
    dims: Mapping[str, int] = field(default_factory=dict)
    source_bounds: Sequence[Bound] = ()
    """For the encoder's length, which is otherwise bounded by the context."""

    @property
    def made(self) -> ModelChain:
        folder = PurePosixPath(self.chain.later).parent
        return ModelChain(str(folder / PREFILL), str(folder / DECODE), self.chain.encoder)

    def run(self, models: Mapping[str, Executable]) -> BundleOutcome:
        chain, made = self.chain, self.made
        companions = Companions.of(models[chain.first].path)
        if (longest := companions.context_length) and self.context > longest:
            raise OptionError(f"the model has room for {longest} tokens, so not for a context of {self.context}")

        first, later = (
            self._for_step(models[name].model, has_cache)
            for name, has_cache in ((chain.first, False), (chain.later, True))
        )
        batch = self._batch(later, models)
        results = {} if chain.encoder is None else {chain.encoder: self._encoder(models[chain.encoder].model, batch)}
        shapes, length_axes = self._cache_shapes(later, batch, companions)
        shapes |= self._from_encoder(results.values(), first)
        prefill = StaticStep(batch, self.context, self.chunk, shapes, length_axes)

        plainly = self._plainly(models, first, later, prefill, companions)
        results[made.first] = plainly[made.first] if plainly else prefill.padded(first, Context(self.conditions))
        shapes |= _presents_as_pasts(results.values(), later)
        decode = StaticStep(batch, self.context, 1, shapes, length_axes)
        results[made.later] = plainly[made.later] if plainly else decode.padded(later, Context(self.conditions))
        for name, model in results.items():
            _require_fixed(name, model)
        return BundleOutcome(results, lambda *_: [], lambda _: self._section(), chains={chain: made})

    def _section(self) -> Section:
        made = self.made
        lines = [
            f"made of {self.chain}",
            f"{made.first} takes {self.chunk} tokens, padded on the left, and {made.later} takes one",
            f"each cache holds the last {self.context} positions",
        ]
        return Section("static", "static decoder", lines, data={"context": self.context, "chunk": self.chunk})

    def _batch(self, decoder: ir.Model, originals: Mapping[str, Executable]) -> int:
        tokens = input_for(decoder, Role.TOKENS)
        assert tokens is not None and tokens.shape is not None
        size = tokens.shape[0]
        of_encoder = dimension_names(originals[self.chain.encoder].model) if self.chain.encoder else ()
        if fixed := sorted(self.dims.keys() & set(dimension_names(decoder)) - {str(size), *of_encoder}):
            raise OptionError(f"the context and the chunk fix {fixed[0]!r}, so --dim cannot")
        return size if isinstance(size, int) and size > 0 else self.dims.get(str(size), 1)

    def _for_step(self, original: ir.Model, has_cache: bool) -> ir.Model:
        """A copy. Of a merged decoder it has only the branch for the first step, or that for the later ones."""
        model = copy(original)
        if model.opset_imports[""] < Bound.least_opset:
            convert_opset(model, Bound.least_opset)
        switches = {Role.HAS_CACHE: has_cache or self.chain.encoder is None, Role.KEPT_LOGITS: 0}
        settings = [
            SetInput(value.name or "", switches[role])
            for value in walk.required_inputs(model)
            if (role := role_of(value)) in switches
        ]
        if settings:
            SetInput.apply_all(settings, model, [])
            simplify(model, Context(self.conditions))
            facts = Facts(model.graph)
            model.graph.outputs[:] = [value for value in model.graph.outputs if 0 not in (facts[value].shape or ())]
            simplify(model, Context(self.conditions))
            read = {value for node in model.graph for value in walk.operands(node)}
            model.graph.inputs[:] = [value for value in model.graph.inputs if value in read]
        return model

    def _encoder(self, original: ir.Model, batch: int) -> ir.Model:
        model = copy(original)
        inputs = walk.required_inputs(model)
        rows: dict[str, list[int | None]] = {}
        for value in inputs:
            if value.shape:
                later_axes = [None] * (len(value.shape) - 1)
                rows[value.name or ""] = [batch, *later_axes]
        set_shapes(model, rows, {label: size for label, size in self.dims.items() if label in dimension_names(model)})
        free = next(
            (
                (value, axis)
                for value in inputs
                for axis, size in enumerate(value.shape or ())
                if not isinstance(size, int)
            ),
            None,
        )
        if free is None:
            return model
        bound, *others = self.source_bounds or [Bound(free[0].name or "", free[1], self.context)]
        for other in others:
            bound = bound.joined(other) or bound
        bound.run(model, Context(self.conditions))
        if (bounds := Bounds.of(model)) is None or not all(size.mask for size in bounds.sizes):
            raise OptionError("no mask of the encoder hides its padding from the decoder; --dim fixes its length")
        return model

    def _cache_shapes(
        self, later: ir.Model, batch: int, companions: Companions
    ) -> tuple[dict[str, Sequence[int]], dict[str | None, int]]:
        """The shape of each cache that grows, and the axis along which it does."""
        empty_cache, shapes, axes = EmptyCache(later, companions), dict[str, Sequence[int]](), {}
        presents = {cache_key(value.name) for value in later.graph.outputs}
        for value in walk.required_inputs(later):
            if role_of(value) is Role.CACHE and (key := cache_key(value.name)) in presents:
                empty, full = (empty_cache(value, batch, tokens).shape for tokens in (0, self.context))
                shapes[value.name or ""] = full
                axes[key] = next(axis for axis, size in enumerate(full) if size != empty[axis])
        return shapes, axes

    def _from_encoder(self, encoders: Collection[ir.Model], first: ir.Model) -> dict[str, Sequence[int]]:
        found = _presents_as_pasts(encoders, first)
        for encoder in encoders:
            encoding = encoding_of(encoder)
            if encoding is None or (shape := dims.static(Facts(encoder.graph)[encoding].shape)) is None:
                raise ModelError("the size of the encoder's output cannot be worked out")
            by_role = {Role.ENCODING: shape, Role.ENCODER_MASK: shape[:2]}
            found |= {
                value.name or "": by_role[role]
                for value in walk.required_inputs(first)
                if (role := role_of(value)) in by_role
            }
        return found

    def _plainly(
        self,
        originals: Mapping[str, Executable],
        first: ir.Model,
        later: ir.Model,
        prefill: StaticStep,
        companions: Companions,
    ) -> dict[str, ir.Model] | None:
        """The two graphs with only their sizes fixed, if a test shows that the decoder's own mask hides padding."""
        if self.chain.encoder or self.chain.first != self.chain.later or input_for(later, Role.MASK) is None:
            return None
        made = self.made
        models = {made.first: prefill.fixed(first), made.later: replace(prefill, tokens=1).fixed(later)}
        # Where there is room, a short chunk follows a whole one. Padding then fills the rest of the cache.
        has_room = self.context >= 2 * self.chunk + _TRIED_STEPS
        length = self.chunk + 1 if has_room else max(1, min(self.chunk, self.context - _TRIED_STEPS) - 1)
        tokens = np.random.default_rng(0).integers(2, 10, (length + _TRIED_STEPS, prefill.batch))
        transcript = Transcript(Prompt(tokens[:length].T.tolist()), tokens[length:], np.zeros(0))
        static = {name: Executable(model) for name, model in models.items()}
        try:
            ((expected,), (actual,)) = (
                Decode(chain, each, companions, most_logits=1).run([transcript], self.conditions.runtime)
                for chain, each in ((self.chain, originals), (made, static))
            )
        except RunError:
            return None
        return models if compare(expected[LOGITS], actual[LOGITS], Tolerance(rtol=1e-3)).passed else None


def _presents_as_pasts(earlier: Collection[ir.Model], decoder: ir.Model) -> dict[str, Sequence[int]]:
    """The shapes of the decoder's caches, as far as these models return them."""
    shapes = dict[str | None, list[int] | None]()
    for model in earlier:
        facts = Facts(model.graph)
        shapes |= {cache_key(value.name): dims.static(facts[value].shape) for value in model.graph.outputs}
    pasts = (value for value in walk.required_inputs(decoder) if role_of(value) is Role.CACHE)
    return {value.name or "": shape for value in pasts if (shape := shapes.get(cache_key(value.name))) is not None}


def _require_fixed(name: str, model: ir.Model) -> None:
    facts = Facts(model.graph)
    for value in (*walk.required_inputs(model), *model.graph.outputs):
        if dims.static(facts[value].shape) is None:
            raise ModelError(f"in {name}, the size of {value.name!r} cannot be fixed")
