"""Runs models in turn, and holds them against one model that stands for them all."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from onnxkit.engines.session import Feed, Outputs, ResourceError, RunError, Runtime
from onnxkit.graph import walk
from onnxkit.graph.structure import Structure
from onnxkit.metrics.tolerance import compare_runs
from onnxkit.verify import verdicts
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.remapping import shown
from onnxkit.verify.verdicts import Verification


@dataclass(frozen=True)
class Link:
    model: Executable
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    """Each gives, for the model's own name, that of the tensor in the whole."""


def run_in_turn(links: Sequence[Link], feeds: Sequence[Feed], runtime: Runtime) -> list[Outputs]:
    """With one model in memory at a time."""
    known = [dict(feed) for feed in feeds]
    for link in links:
        own = [{name: each[whole] for name, whole in link.inputs.items() if whole in each} for each in known]
        for each, outputs in zip(known, link.model.each_run(own, runtime), strict=True):
            each.update({whole: outputs[name] for name, whole in link.outputs.items()})
    return known


def has_structure_of(whole: Executable, links: Sequence[Link]) -> bool:
    """Whether the whole computes the outputs of each part just as the part does."""
    numbers: dict[Hashable, int] = {}
    structure, graph = Structure(whole.model, numbers), whole.model.graph
    structure.assume(graph.inputs, map(structure.number, graph.inputs))
    values = {value.name: value for value in walk.own_values(graph)}
    for link in links:
        part = link.model.model
        is_converted = part.opset_imports.get("") != whole.model.opset_imports.get("")
        if is_converted or not values.keys() >= {*link.inputs.values(), *link.outputs.values()}:
            return False
        own = Structure(part, numbers)
        fed = [value for value in part.graph.inputs if value.name in link.inputs]
        own.assume(fed, structure.of([values[link.inputs[value.name or ""]] for value in fed]))
        results = [values[link.outputs[value.name or ""]] for value in part.graph.outputs]
        if own.of(part.graph.outputs) != structure.of(results):
            return False
    return True


def verdict(whole: Executable, links: Sequence[Link], conditions: Conditions, is_proved: bool) -> Verification:
    """`is_proved` says that the whole has the structure of its parts, so that what no feed shows is right too."""
    reference = Reference.of(whole, conditions)
    if reference.obstacle is not None:
        if not reference.is_exhausted and _runs_on_made_up_data(whole, links, conditions):
            return Verification("failed", f"the parts run in turn, but as one model, {reference.obstacle}")
        proof = f"its structure is that of the parts; {reference.obstacle}"
        return Verification("passed", proof) if is_proved else Verification("skipped", reference.obstacle)
    try:
        runs = run_in_turn(links, reference.feeds, conditions.runtime)
    except RunError as error:
        return Verification(
            "skipped" if isinstance(error, ResourceError) else "failed", f"a part does not run: {error}"
        )
    found = replace(
        verdicts.passed(reference),
        outputs=compare_runs(reference.expected, runs, conditions.tolerance, reference.layouts),
    )
    if not (failed := {name: it for name, it in found.outputs.items() if not it.passed}):
        return found if is_proved else shown(reference, found)
    name, difference = next(iter(failed.items()))
    reason = f"output {name!r} differs from that of the parts in turn: {difference}"
    if whole.random_outputs:
        return replace(found, status="passed" if is_proved else "skipped", reason="it draws random numbers", outputs={})
    is_noise = all(verdicts.is_within(it, reference.noise[name]) for name, it in failed.items())
    return replace(
        found, status="skipped" if is_noise and not conditions.tolerance.is_given else "failed", reason=reason
    )


def _runs_on_made_up_data(whole: Executable, links: Sequence[Link], conditions: Conditions) -> bool:
    try:
        feeds = list(islice(FeedMaker(whole.model, conditions.distinct_dims).candidates(0, {}), 1))
        return bool(run_in_turn(links, feeds, conditions.runtime))
    except RunError:
        return False
