"""Measures how far each of many small changes to a model moves its outputs.

The model is cut into stages. A change turns a knob of one stage, and only that stage and the later ones run again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.compress.statistics.observation import TAP_OPSET
from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.graph import walk
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.scoring import Scorer
from onnxkit.passes.opset import at_opset
from onnxkit.shapes.facts import Facts
from onnxkit.terminal import progress
from onnxkit.verify.executable import Executable
from onnxkit.verify.stages import Stage, cut
from onnxkit.verify.taps import Taps

_MOST_STAGES, _PROBES_A_STAGE = 10, 6


@dataclass(frozen=True)
class Knob:
    rest: Feed
    """What its inputs get while nothing is changed."""
    turns: Callable[[], Iterator[Feed]]


@dataclass(frozen=True)
class Probe:
    sites: Sequence[str]
    """The results of the nodes that it edits. They end up in one stage."""
    install: Callable[[Taps], Knob]


def effects(
    model: ir.Model, probes: Sequence[Probe], feeds: Sequence[Feed], metrics: Metrics, runtime: Runtime
) -> list[list[float]]:
    """For each turn of each probe's knob, the variance that it causes."""
    stages, places = _stages(model := at_opset(model, TAP_OPSET), probes)
    returned, found = {value.name or "" for value in model.graph.outputs}, dict[int, list[float]]()
    layouts = Layouts(model, feeds)
    with ExitStack() as stack, progress("measuring sensitivity", len(probes), "probe") as bar:

        def opened(part: ir.Model, until: ExitStack) -> Callable[[Feed], Outputs]:
            session = until.enter_context((executable := Executable(part)).opened(runtime, optimize=True))
            return lambda feed: session.run(executable.adapted(feed))

        runs = [opened(stage.model(feeds[0])[0], stack) for stage in stages[1:]]
        lives = [dict(feed) for feed in feeds]
        for index, stage in enumerate(stages):
            taps, own = Taps(stage.model(feeds[0])[0], in_place=True), [it for it in places if places[it] == index]
            knobs = {number: probes[number].install(taps) for number in own}
            taps.rewriter.remove_dead_nodes()
            rest = {name: data for knob in knobs.values() for name, data in knob.rest.items()}
            with ExitStack() as meanwhile:
                chain = [opened(taps.executable().model, meanwhile), *runs[index:]]
                scorer = Scorer(metrics, _outputs(chain, lives, rest, returned), layouts)
                for number, knob in knobs.items():
                    found[number] = [_effect(scorer, chain, lives, {**rest, **it}, returned) for it in knob.turns()]
                    bar.update()
                lives = _outputs(chain[:1], lives, rest, stage.read_later | returned)
    return [found.get(number, []) for number in range(len(probes))]


def _stages(model: ir.Model, probes: Sequence[Probe]) -> tuple[list[Stage], dict[int, int]]:
    """And the stage of each probe that can reach an output."""
    owners = {it.name: top for top in model.graph for node in walk.with_bodies(top) for it in node.outputs}
    order = {node: index for index, node in enumerate(model.graph)}
    spans = [sorted(order[owners[site]] for site in probe.sites) for probe in probes]
    starts, inside = Counter(span[0] for span in spans), {at + 1 for span in spans for at in range(span[0], span[-1])}
    share = min(_MOST_STAGES, len(probes) // _PROBES_A_STAGE + 1) / (len(probes) + 1)
    stages = cut(
        Facts(model.graph),
        model,
        set(model.graph.outputs),
        lambda node: starts[order[node]] * share,
        lambda node: order[node] not in inside,
    )
    numbers = {order[node]: number for number, stage in enumerate(stages) for node in stage.nodes}
    return stages, {index: numbers[span[0]] for index, span in enumerate(spans) if numbers.keys() >= set(span)}


def _outputs(
    chain: Sequence[Callable[[Feed], Outputs]], lives: Sequence[Feed], setting: Feed, names: frozenset[str] | set[str]
) -> list[Outputs]:
    found = []
    for live in lives:
        known = {**live, **setting}
        for run in chain:
            known |= run(known)
        found.append({name: data for name, data in known.items() if name in names})
    return found


def _effect(
    scorer: Scorer, chain: Sequence[Callable[[Feed], Outputs]], lives: Sequence[Feed], setting: Feed, names: set[str]
) -> float:
    try:
        return scorer.variance(_outputs(chain, lives, setting, names))
    except RunError:  # the change made a size or an index wrong
        return math.inf
