"""Finds out how the models of a bundle are run: which of them generate together, and what each is fed as they do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnxkit.data.samples import Samples, has_real_data, main_input
from onnxkit.engines.session import RunError
from onnxkit.errors import ModelError, OptionError
from onnxkit.graph import walk
from onnxkit.graph.names import cache_key
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import VerificationOptions
from onnxkit.workloads.decode.generation import Generation
from onnxkit.workloads.decode.wiring import ModelChain, chains_of


@dataclass
class Workloads:
    """A model that belongs to none of the generations is a single workload."""

    models: Mapping[str, Executable] = field(default_factory=dict)
    """The originals that were looked at. A lone file's neighbours may be among them."""
    generations: list[Generation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, models: Mapping[str, Executable], conditions: VerificationOptions, only: str | None = None
    ) -> Workloads:
        """Let the originals generate. With `only`, just the first chain that holds that model does."""
        workloads = cls(models)
        chains = chains_of({name: executable.model for name, executable in models.items()})
        wanted = chains if only is None else [chain for chain in chains if only in chain.names][:1]
        for chain in wanted:
            workloads._add(chain, conditions)
        understood = {name for chain in chains for name in chain.names}
        for name, executable in models.items():
            if only in (None, name) and name not in understood and _has_cache(executable):
                workloads.warnings.append(f"how {name} generates is not understood, so it is handled alone")
        return workloads

    def _add(self, chain: ModelChain, conditions: VerificationOptions) -> None:
        samples = conditions.samples.beside(self.models[chain.first].path)
        try:
            generation = Generation(chain, self.models, samples, conditions)
        except RunError as error:
            if samples.files:
                raise OptionError(f"the original does not generate from the given data: {error}") from error
            self.warnings.append(f"the original does not generate, so each file is handled alone: {error}")
            return
        self.generations.append(generation)
        if generation.prompter.is_made_up:
            cause = "" if chain.encoder else ", because there is no tokenizer.json or no text extra"
            warning = f"the prompts are made up{cause}"
            if warning not in self.warnings:
                self.warnings.append(warning)

    def follow(self, old: ModelChain, new: ModelChain, models: Mapping[str, Executable]) -> None:
        """Let these models take the place of a chain, and of any other that shares a model with it."""
        replaced = [generation for generation in self.generations if set(generation.chain.names) & set(old.names)]
        self.generations = [generation for generation in self.generations if generation not in replaced]
        for original in (generation for generation in replaced if generation.chain == old):
            try:
                self.generations.append(original.followed_by(new, models))
            except RunError as error:
                raise ModelError(f"{new} do not generate: {error}") from error

    def conditions_of_derived(self, name: str, given: VerificationOptions) -> VerificationOptions:
        """The feeds that were recorded for the models that it was made of would not fit it."""
        generation = self.generation_of(name)
        return given if generation is None else replace(given, feeds=generation.recorded[name], samples=Samples())

    def generation_of(self, name: str) -> Generation | None:
        """The reference for passes that work on this model, if it generates."""
        return next((generation.about(name) for generation in self._generations_with(name)), None)

    def turn_of(self, name: str) -> int:
        """A model's errors are met by those that run after it, so those are worked on later."""
        return max((generation.chain.names.index(name) for generation in self._generations_with(name)), default=0)

    def settle(self, name: str, result: Executable) -> None:
        """Let a lossy result stand in for its original while the models after it are worked on."""
        for generation in self._generations_with(name):
            generation.settled[name] = result

    def unsettle(self) -> None:
        """Forget the lossy results, for another run on the originals."""
        for generation in self.generations:
            generation.settled.clear()

    def conditions_for(
        self, name: str, given: VerificationOptions, is_lossy: bool, allows_padding: bool = True
    ) -> VerificationOptions:
        """The conditions for one model alone. The user's data goes to those models that take it."""
        if name not in self.models:
            return given
        original = self.models[name]
        is_taken = len(self.models) > 1 and any(given.suiting(other.model).feeds for other in self.models.values())
        # If no model takes the feeds, each gets them, so that its own run says what is wrong with them.
        own = given.suiting(original.model) if is_taken else given

        if (generation := self.generation_of(name)) is not None:
            recorded = [feed for feed in generation.recorded[name] if allows_padding or not feed.is_padded]
            return replace(own, feeds=[*recorded, *own.feeds], samples=Samples())
        if main_input(original.model) is None:
            others_take_samples = self.generations or any(main_input(other.model) for other in self.models.values())
            return replace(own, samples=Samples()) if others_take_samples else own
        if is_lossy and not own.feeds:
            samples = own.samples.beside(original.path)
            if has_real_data(samples, original.model):
                return replace(own, samples=samples)
        return own

    def _generations_with(self, name: str) -> list[Generation]:
        return [generation for generation in self.generations if name in generation.chain.names]


def _has_cache(executable: Executable) -> bool:
    return any(cache_key(value.name) is not None for value in walk.required_inputs(executable.model))
