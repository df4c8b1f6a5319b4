"""Takes `--bound context=N` out of the options of a folder, and makes a pass of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.data.roles import Role, fixed_size
from onnxkit.errors import OptionError, unknown_name
from onnxkit.io import hub
from onnxkit.passes.bound.bounding import CONTEXT, BoundRequest
from onnxkit.passes.bound.decoders import StaticDecoder
from onnxkit.passes.bound.edit import Bound
from onnxkit.passes.edit.input_shapes import dimension_names
from onnxkit.workloads.bundle import Bundle
from onnxkit.workloads.decode.wiring import ModelChain, chains_of, context_of, input_for

_DEFAULT_CHUNK = 32


@dataclass(frozen=True)
class StaticPlan:
    options: Options
    """Without the sizes, which the pass sets."""
    step: StaticDecoder | None = None
    """None if no context is asked for, or the decoder has it already."""
    members: tuple[str, ...] = ()
    """The models that the pass takes. Other decoders for the same encoder would no longer fit it."""

    @classmethod
    def of(cls, bundle: Bundle, options: Options) -> StaticPlan:
        bounds = [edit for edit in options.edits if isinstance(edit, Bound)]
        asked = [
            bound for bound in bounds if any(each.name == CONTEXT and each.axis is None for each in bound.requests)
        ]
        if not asked or bundle.folder is None:
            return cls(options)
        models = {name: executable.model for name, executable in bundle.models.items()}
        chains = chains_of(models)
        if not chains or any(CONTEXT in dimension_names(model) for model in models.values()):
            return cls(options)
        if options.shares_cache or options.tune or options.input_shapes:
            raise OptionError(
                f"--bound {CONTEXT}=N cannot go with --input-shape, --tune or the target onnxruntime-genai"
            )

        chain, request = _main_chain(chains, models), _only_request(asked)
        labels = {label for model in models.values() for label in dimension_names(model)}
        if unknown := sorted(options.dims.keys() - labels):
            raise unknown_name("input dimension", unknown[0], labels)
        rest = replace(options, edits=[edit for edit in options.edits if edit not in bounds], dims={})
        chunk = request.chunk or _DEFAULT_CHUNK
        if (context := context_of(models[chain.later])) is not None:
            tokens = input_for(models[chain.first], Role.TOKENS)
            if (context, tokens and fixed_size(tokens, 1)) != (request.most, chunk):
                raise OptionError(f"the decoder is static already, with a context of {context}; bound its original")
            return cls(rest)
        if chunk < 2:
            raise OptionError("a chunk holds two tokens or more")
        others = [bound for bound in bounds if bound not in asked]
        if others and chain.encoder is None:
            raise OptionError(f"the {CONTEXT} fixes all the sizes of this decoder, so it takes no other bound")
        step = StaticDecoder(chain, request.most, chunk, options.conditions(), options.dims, others)
        related = (other for other in chains if set(other.names) & set(chain.names))
        members = tuple(dict.fromkeys(name for other in related for name in other.names))
        if taken := sorted({*step.made.names} & models.keys() - {*members}):
            raise OptionError(f"the folder has another model with the name {taken[0]}, which the static decoder needs")
        return cls(rest, step, members)

    def options_of(self, name: str, model: ir.Model) -> Options:
        """The other models of the folder keep the sizes that the user has given."""
        if self.step is None or name in self.members:
            return self.options
        own = dimension_names(model)
        return replace(self.options, dims={label: size for label, size in self.step.dims.items() if label in own})


def _only_request(bounds: Sequence[Bound]) -> BoundRequest:
    first, *others = dict.fromkeys(request for bound in bounds for request in bound.requests)
    if others or first.per_row:
        raise OptionError(f"a decoder has one {CONTEXT}, for all its rows")
    return first


def _main_chain(chains: Sequence[ModelChain], models: Mapping[str, ir.Model]) -> ModelChain:
    """A folder from the hub has its decoder in several types, and with an encoder in several forms."""
    in_float = [chain for chain in chains if not any(map(hub.is_variant, chain.names))] or chains
    chain = min(in_float, key=lambda chain: input_for(models[chain.later], Role.HAS_CACHE) is not None)
    if unrelated := [other for other in in_float if not set(other.names) & set(chain.names)]:
        raise OptionError(f"both {chain} and {unrelated[0]} generate, and a folder holds one static decoder")
    return chain
