"""Models that run in turn, and how they are held against one model that stands for them all."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.graph import walk
from onnxkit.graph.structure import Structure
from onnxkit.verify.checks import examine
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.findings import Fault, Finding, Gap
from onnxkit.verify.loading import refusal
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.workload import Single, Workload


@dataclass(frozen=True)
class Link:
    """What the inputs and outputs of one model of a chain are called in the whole, by their own names."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    @classmethod
    def by_name(cls, model: ir.Model) -> Link:
        """The link of a model whose inputs and outputs keep their names."""
        inputs, outputs = ([value.name or "" for value in side] for side in (model.graph.inputs, model.graph.outputs))
        return cls({name: name for name in inputs}, {name: name for name in outputs})


class Chain(Workload):
    """The models run in the order of `links`, with one in memory at a time."""

    does_not_run = "a part does not run"
    outputs_name = "that of the parts in turn"

    def __init__(self, models: Mapping[str, Executable], links: Mapping[str, Link]) -> None:
        super().__init__(models)
        self.links = links

    def each_run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        known = [dict(feed) for feed in cases]
        for name, link in self.links.items():
            part = Single(self.models[name])
            feeds = [
                {own: tensors[whole] for own, whole in link.inputs.items() if whole in tensors} for tensors in known
            ]
            for tensors, outputs in zip(known, part.run(feeds, runtime, optimize), strict=True):
                tensors.update({whole: outputs[own] for own, whole in link.outputs.items()})
            self.provider = part.provider
        yield from known

    def has_structure_of(self, whole: ir.Model) -> bool:
        """Whether the whole computes the outputs of each part just as the part does."""
        numbers: dict[Hashable, int] = {}
        structure = Structure(whole, numbers)
        structure.assume(whole.graph.inputs, map(structure.number, whole.graph.inputs))
        values = {value.name: value for value in walk.own_values(whole.graph)}
        for name, link in self.links.items():
            part = self.models[name].model
            is_converted = part.opset_imports.get("") != whole.opset_imports.get("")
            if is_converted or not values.keys() >= {*link.inputs.values(), *link.outputs.values()}:
                return False
            own = Structure(part, numbers)
            fed = [value for value in part.graph.inputs if value.name in link.inputs]
            own.assume(fed, structure.of([values[link.inputs[value.name or ""]] for value in fed]))
            results = [values[link.outputs[value.name or ""]] for value in part.graph.outputs]
            if own.of(part.graph.outputs) != structure.of(results):
                return False
        return True


def examine_chain(whole: Executable, chain: Chain, conditions: VerificationOptions, is_proved: bool) -> list[Finding]:
    """Hold a model and its parts against each other. The feeds are found on the whole, whichever of them is new.

    `is_proved` says that the whole has the structure of its parts, so that what no feed reaches is right too.
    """
    reference = Reference.of(whole, conditions)
    if reference.obstacle is not None and not reference.is_exhausted:
        if _runs_on_made_up_data(whole, chain, conditions):
            return [Fault(f"the parts run in turn, but as one model, {reference.obstacle}")]
        if (error := refusal(reference.workload, conditions.runtime)) is not None:
            return [Gap(f"the runtime refuses the whole model: {error}")]
    proof = "its structure is that of the parts" if is_proved else None
    return examine(Comparison(reference, chain, proof=proof))


def _runs_on_made_up_data(whole: Executable, chain: Chain, conditions: VerificationOptions) -> bool:
    try:
        feeds = list(islice(FeedMaker(whole.model, conditions.distinct_dims).candidates(0, {}), 1))
        return bool(chain.run(feeds, conditions.runtime))
    except RunError:
        return False
