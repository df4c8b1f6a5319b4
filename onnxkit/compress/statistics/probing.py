"""Measures how far each of many small changes to a model moves its outputs.

A probe turns a part of the model into parameters that a feed can set. The model is cut into stages, and for each
setting only the probe's stage and the later ones run again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeAlias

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
from onnxkit.verify.stages import ModelStage, cut
from onnxkit.verify.taps import Taps

_MOST_STAGES, _PROBES_A_STAGE = 10, 6

_StageRun: TypeAlias = Callable[[Feed], Outputs]


@dataclass(frozen=True)
class ProbeParameters:
    neutral: Feed
    """The values that leave the model as it was."""
    settings: Callable[[], Iterator[Feed]]
    """Yields the values for each change that is to be measured."""


@dataclass(frozen=True)
class SensitivityProbe:
    sites: Sequence[str]
    """The results of the nodes that the probe edits. They end up in one stage."""
    install: Callable[[Taps], ProbeParameters]


def measure_effects(
    model: ir.Model, probes: Sequence[SensitivityProbe], feeds: Sequence[Feed], metrics: Metrics, runtime: Runtime
) -> list[list[float]]:
    """For each setting of each probe, the variance that it causes. A probe that reaches no output has none."""
    model = at_opset(model, TAP_OPSET)
    stages, stage_of_probe = _stages(model, probes)
    returned = {value.name or "" for value in model.graph.outputs}
    layouts = Layouts(model, feeds)
    effects: list[list[float]] = [[] for _ in probes]
    with ExitStack() as sessions, progress("measuring sensitivity", len(probes), "probe") as bar:
        later_runs = [_opened(stage.model(feeds[0])[0], runtime, sessions) for stage in stages[1:]]
        stage_inputs: list[Feed] = [dict(feed) for feed in feeds]
        for index, stage in enumerate(stages):
            taps = Taps(stage.model(feeds[0])[0], in_place=True)
            installed = {number: probes[number].install(taps) for number, own in stage_of_probe.items() if own == index}
            taps.rewriter.remove_dead_nodes()
            neutral = {name: data for parameters in installed.values() for name, data in parameters.neutral.items()}
            with ExitStack() as own_session:
                chain = [_opened(taps.executable().model, runtime, own_session), *later_runs[index:]]
                scorer = Scorer(metrics, _run_chain(chain, stage_inputs, neutral, returned), layouts)
                for number, parameters in installed.items():
                    for setting in parameters.settings():
                        effects[number].append(_effect(scorer, chain, stage_inputs, {**neutral, **setting}, returned))
                    bar.update()
                stage_inputs = [*_run_chain(chain[:1], stage_inputs, neutral, stage.read_later | returned)]
    return effects


def _opened(model: ir.Model, runtime: Runtime, until: ExitStack) -> _StageRun:
    executable = Executable(model)
    session = until.enter_context(executable.opened(runtime, optimize=True))
    return lambda feed: session.run(executable.adapted(feed))


def _stages(model: ir.Model, probes: Sequence[SensitivityProbe]) -> tuple[list[ModelStage], dict[int, int]]:
    """Stages with about equal counts of probes, and the stage of each probe that can reach an output."""
    position = {node: index for index, node in enumerate(model.graph)}
    position_of_site = {
        value.name: position[outer]
        for outer in model.graph
        for node in walk.with_bodies(outer)
        for value in node.outputs
    }
    spans = [sorted(position_of_site[site] for site in probe.sites) for probe in probes]
    starts = Counter(span[0] for span in spans)
    inside_a_probe = {index + 1 for span in spans for index in range(span[0], span[-1])}
    share_of_a_stage = min(_MOST_STAGES, len(probes) // _PROBES_A_STAGE + 1) / (len(probes) + 1)
    stages = cut(
        Facts(model.graph),
        model,
        set(model.graph.outputs),
        lambda node: starts[position[node]] * share_of_a_stage,
        lambda node: position[node] not in inside_a_probe,
    )
    stage_at = {position[node]: number for number, stage in enumerate(stages) for node in stage.nodes}
    return stages, {number: stage_at[span[0]] for number, span in enumerate(spans) if stage_at.keys() >= set(span)}


def _run_chain(
    chain: Sequence[_StageRun], inputs: Sequence[Feed], setting: Feed, wanted: Collection[str]
) -> list[Outputs]:
    runs = []
    for feed in inputs:
        known = {**feed, **setting}
        for run_stage in chain:
            known |= run_stage(known)
        runs.append({name: data for name, data in known.items() if name in wanted})
    return runs


def _effect(
    scorer: Scorer, chain: Sequence[_StageRun], inputs: Sequence[Feed], setting: Feed, returned: Collection[str]
) -> float:
    try:
        return scorer.variance(_run_chain(chain, inputs, setting, returned))
    except RunError:  # the change made a size or an index wrong
        return math.inf
