"""Finds out from their inputs and outputs which models generate together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath

import onnx_ir as ir

from onnxkit.data.roles import Role, fixed_size, role_of
from onnxkit.graph import walk
from onnxkit.graph.names import cache_key


@dataclass(frozen=True)
class ModelChain:
    """Models, by name. One model may take the first step and the later ones."""

    first: str
    later: str
    encoder: str | None = None

    @property
    def names(self) -> list[str]:
        return [*dict.fromkeys(filter(None, (self.encoder, self.first, self.later)))]

    def __str__(self) -> str:
        return " + ".join(self.names)


def logits_of(model: ir.Model) -> ir.Value | None:
    others = [
        it for it in model.graph.outputs if cache_key(it.name) is None and it.dtype and it.dtype.is_floating_point()
    ]
    named = [it for it in others if "logits" in (it.name or "").lower()] or others[: len(others) == 1]
    return next((it for it in named if it.shape is None or len(it.shape) in (2, 3)), None)


def input_for(model: ir.Model, role: Role) -> ir.Value | None:
    return next((value for value in walk.required_inputs(model) if role_of(value) is role), None)


def chains_of(models: Mapping[str, ir.Model]) -> list[ModelChain]:
    """A folder may hold several: a merged decoder beside unmerged ones, or each model at several precisions."""
    decoders = [name for name, model in models.items() if _is_decoder(model)]
    encoders = [name for name, model in models.items() if name not in decoders and not _pasts(model)]
    chains = []
    for later in (name for name in decoders if _pasts(models[name])):
        model = models[later]
        encoder = _nearest(later, (it for it in encoders if _feeds(models[it], model)))
        given = _presents(models[encoder]) if encoder else set()
        starters = (it for it in decoders if not _pasts(models[it]) and _presents(models[it]) >= _pasts(model))
        first = later if _starts(model, given) else _nearest(later, starters)
        if first is not None and input_for(models[first], Role.ENCODING):
            encoder = _nearest(first, (it for it in encoders if _feeds(models[it], models[first])))
        needs = (
            input_for(models[it], role) for it in (first or later, later) for role in (Role.ENCODING, Role.ENCODER_MASK)
        )
        if first is not None and (encoder or not any(needs)):
            chains.append(ModelChain(first, later, encoder))
    return chains


def may_generate(model: ir.Model, alone: bool = False) -> bool:
    return bool(chains_of({"": model})) if alone else _is_decoder(model)


def _pasts(model: ir.Model) -> set[str | None]:
    return {cache_key(it.name) for it in walk.required_inputs(model) if role_of(it) is Role.CACHE}


def _presents(model: ir.Model) -> set[str | None]:
    return {cache_key(it.name) for it in model.graph.outputs} - {None}


def _is_decoder(model: ir.Model) -> bool:
    roles = [role_of(value) for value in walk.required_inputs(model)]
    is_known = roles.count(Role.TOKENS) == 1 and None not in roles and Role.SOUND not in roles
    is_cross_only = not _pasts(model) and not any("logits" in (it.name or "") for it in model.graph.outputs)
    return is_known and logits_of(model) is not None and bool(_presents(model)) and not is_cross_only


def _starts(decoder: ir.Model, given: set[str | None]) -> bool:
    """Whether it takes a whole prompt, and fills its own cache."""
    tokens = input_for(decoder, Role.TOKENS)
    return tokens is not None and fixed_size(tokens, 1) is None and _pasts(decoder) <= _presents(decoder) | given


def _feeds(encoder: ir.Model, decoder: ir.Model) -> bool:
    if (wanted := input_for(decoder, Role.ENCODING)) is None:
        return not _presents(encoder).isdisjoint(_pasts(decoder))
    if (given := encoding_of(encoder)) is None:
        return False
    return given.shape is None or len({fixed_size(given, 2), fixed_size(wanted, 2)} - {None}) < 2


def encoding_of(encoder: ir.Model) -> ir.Value | None:
    states = (it for it in encoder.graph.outputs if cache_key(it.name) is None and "logits" not in (it.name or ""))
    return next((it for it in states if it.shape is None or len(it.shape) == 3), None)


def _nearest(name: str, candidates: Iterable[str]) -> str | None:
    """The partner of `decoder_fp16.onnx` is `encoder_fp16.onnx`."""
    ours = PurePosixPath(name)

    def closeness(other: str) -> tuple[bool, int, int]:
        theirs = PurePosixPath(other)
        words = zip(*(reversed(it.stem.split("_")) for it in (ours, theirs)), strict=False)
        return theirs.parent == ours.parent, len([*takewhile(lambda pair: pair[0] == pair[1], words)]), -len(other)

    return max(candidates, key=closeness, default=None)
