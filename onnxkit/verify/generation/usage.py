"""How a set of models is used: which of them generate, on what, and what each of them is fed as they do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnxkit.data.samples import Samples, has_real_data, main_input
from onnxkit.engines.session import RunError
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.names import cache_key
from onnxkit.verify.executable import Executable
from onnxkit.verify.generation.reference import Generation
from onnxkit.verify.generation.wiring import Stack, stacks_of
from onnxkit.verify.reference import Conditions


@dataclass
class Usage:
    models: Mapping[str, Executable]
    generations: list[Generation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, models: Mapping[str, Executable], conditions: Conditions, only: str | None = None) -> Usage:
        """Runs the originals. `only` leaves out all but one of the stacks that hold that model."""
        usage, stacks = cls(models), stacks_of({name: it.model for name, it in models.items()})
        for stack in stacks if only is None else [it for it in stacks if only in it.names][:1]:
            usage._add(stack, conditions)
        for name in (name for name in models if only in (None, name) and _has_cache(models[name])):
            if not any(name in stack.names for stack in stacks):
                usage.warnings.append(f"how {name} generates is not understood, so it is handled alone")
        return usage

    def _add(self, stack: Stack, conditions: Conditions) -> None:
        samples = conditions.samples.beside(self.models[stack.first].path)
        try:
            self.generations.append(generation := Generation(stack, self.models, samples, conditions))
        except RunError as error:
            if samples.files:
                raise OptionError(f"the original does not generate from the given data: {error}") from error
            self.warnings.append(f"the original does not generate, so each file is handled alone: {error}")
            return
        if generation.is_made_up:
            cause = "" if stack.encoder else ", because there is no tokenizer.json or no text extra"
            self.warnings = [*dict.fromkeys([*self.warnings, f"the prompts are made up{cause}"])]

    def generation_of(self, name: str) -> Generation | None:
        return next((it.about(name) for it in self.generations if name in it.stack.names), None)

    def turn_of(self, name: str) -> int:
        """A model's errors are met by those that run after it, so those are worked on later."""
        return max((it.stack.names.index(name) for it in self.generations if name in it.stack.names), default=0)

    def conditions_for(self, name: str, given: Conditions, is_lossy: bool, allows_padding: bool = True) -> Conditions:
        """The user's data goes to those models that take it."""
        original = self.models[name]
        own = given.suiting(original.model)
        if len(self.models) == 1 or not any(given.suiting(it.model).feeds for it in self.models.values()):
            own = given  # so that the model's own run says what is wrong with them
        if (generation := self.generation_of(name)) is not None:
            recorded = [it for it in generation.recorded[name] if allows_padding or not it.is_padded]
            return replace(own, feeds=[*recorded, *own.feeds], samples=Samples(), workload=generation)
        if main_input(original.model) is None:
            is_taken = self.generations or any(main_input(it.model) for it in self.models.values())
            return replace(own, samples=Samples()) if is_taken else own
        if is_lossy and not own.feeds and has_real_data(samples := own.samples.beside(original.path), original.model):
            return replace(own, samples=samples)
        return own


def _has_cache(model: Executable) -> bool:
    return any(cache_key(value.name) is not None for value in walk.required_inputs(model.model))
