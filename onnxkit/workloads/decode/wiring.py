"""Finds out from their inputs and outputs which models generate together."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath

import onnx_ir as ir

from onnxkit.data.roles import Role, fixed_size, role_of
from onnxkit.graph import walk
from onnxkit.graph.names import cache_key

PREFILL, DECODE = "prefill.onnx", "decode.onnx"
"""The two graphs of a static decoder."""


@dataclass(frozen=True)
class ModelChain:
    """The names of models that generate together. One model may take the first step and the later ones."""

    first: str
    later: str
    encoder: str | None = None

    @property
    def names(self) -> list[str]:
        return [*dict.fromkeys(filter(None, (self.encoder, self.first, self.later)))]

    def __str__(self) -> str:
        return " + ".join(self.names)


def logits_of(model: ir.Model) -> ir.Value | None:
    """The float output of that name, or the only one that is no cache."""
    outputs = (value for value in model.graph.outputs if cache_key(value.name) is None)
    floats = [value for value in outputs if value.dtype and value.dtype.is_floating_point()]
    candidates = floats if len(floats) == 1 else filter(_is_named_logits, floats)
    return next((value for value in candidates if value.shape is None or len(value.shape) in (2, 3)), None)


def _is_named_logits(value: ir.Value) -> bool:
    return "logits" in (value.name or "").lower()


def input_for(model: ir.Model, role: Role) -> ir.Value | None:
    return next((value for value in walk.required_inputs(model) if role_of(value) is role), None)


def context_of(decoder: ir.Model) -> int | None:
    """For a static decoder, how many earlier positions its mask covers beside its tokens."""
    tokens, mask = input_for(decoder, Role.TOKENS), input_for(decoder, Role.MASK)
    new, total = (value and fixed_size(value, 1) for value in (tokens, mask))
    return total - new if isinstance(new, int) and isinstance(total, int) and total > new else None


def chains_of(models: Mapping[str, ir.Model]) -> list[ModelChain]:
    """A folder may hold several chains: a merged decoder beside unmerged ones, or each model at several precisions."""
    decoders = [name for name, model in models.items() if _is_decoder(model)]
    encoders = [name for name, model in models.items() if name not in decoders and not _pasts(model)]
    laters = [name for name in decoders if _pasts(models[name]) and not _is_prefill(models[name])]
    chains = (_chain_ending_in(name, models, decoders, encoders) for name in laters)
    return [chain for chain in chains if chain is not None]


def _chain_ending_in(
    later: str, models: Mapping[str, ir.Model], decoders: Sequence[str], encoders: Sequence[str]
) -> ModelChain | None:
    """The chain in which this decoder takes the steps on a cache, if all that it needs is there."""

    def encoder_for(decoder: str) -> str | None:
        return _nearest(decoder, (name for name in encoders if _feeds(models[name], models[decoder])))

    encoder, pasts = encoder_for(later), _pasts(models[later])
    first: str | None = later
    if (context := context_of(models[later])) is not None:
        alike = (name for name in decoders if name != later and context_of(models[name]) == context)
        first = _nearest(later, (name for name in alike if _presents(models[name]) >= _presents(models[later])))
    elif not _starts(models[later], _presents(models[encoder]) if encoder else set()):
        starters = (name for name in decoders if not _pasts(models[name]) and _presents(models[name]) >= pasts)
        first = _nearest(later, starters)
    if first is None:
        return None
    if input_for(models[first], Role.ENCODING):
        encoder = encoder_for(first)
    roles = (Role.ENCODING, Role.ENCODER_MASK)
    needs_encoder = any(input_for(models[name], role) for name in (first, later) for role in roles)
    return ModelChain(first, later, encoder) if encoder or not needs_encoder else None


def may_generate(model: ir.Model, alone: bool = False) -> bool:
    return bool(chains_of({"": model})) if alone else _is_decoder(model)


def _pasts(model: ir.Model) -> set[str | None]:
    return {cache_key(value.name) for value in walk.required_inputs(model) if role_of(value) is Role.CACHE}


def _presents(model: ir.Model) -> set[str | None]:
    return {cache_key(value.name) for value in model.graph.outputs} - {None}


def _is_decoder(model: ir.Model) -> bool:
    roles = [role_of(value) for value in walk.required_inputs(model)]
    is_known = roles.count(Role.TOKENS) == 1 and None not in roles and Role.SOUND not in roles
    is_cross_only = not _pasts(model) and not any(map(_is_named_logits, model.graph.outputs))
    return is_known and logits_of(model) is not None and bool(_presents(model)) and not is_cross_only


def _is_prefill(decoder: ir.Model) -> bool:
    tokens = input_for(decoder, Role.TOKENS)
    return context_of(decoder) is not None and tokens is not None and fixed_size(tokens, 1) != 1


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
    states = (value for value in encoder.graph.outputs if cache_key(value.name) is None and not _is_named_logits(value))
    return next((value for value in states if value.shape is None or len(value.shape) == 3), None)


def _nearest(name: str, candidates: Iterable[str]) -> str | None:
    """The partner of `decoder_fp16.onnx` is `encoder_fp16.onnx`."""
    ours = PurePosixPath(name)

    def closeness(other: str) -> tuple[bool, int, int]:
        theirs = PurePosixPath(other)
        words = zip(*(reversed(path.stem.split("_")) for path in (ours, theirs)), strict=False)
        shared_ending = list(takewhile(lambda pair: pair[0] == pair[1], words))
        return theirs.parent == ours.parent, len(shared_ending), -len(other)

    return max(candidates, key=closeness, default=None)


def static_pairs(names: Collection[str]) -> list[tuple[str, str]]:
    """The graphs of each static decoder among these files."""
    prefills = (name for name in names if name.rpartition("/")[2] == PREFILL)
    return [(name, partner) for name in prefills if (partner := name.removesuffix(PREFILL) + DECODE) in names]
