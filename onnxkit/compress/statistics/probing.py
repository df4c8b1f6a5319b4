"""Measures how far each of many small changes to a model moves its outputs.

A probe turns a part of the model into parameters that a feed can set. The model is cut into stages, and for each
setting only the probe's stage and some later ones run again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import zip_longest

import onnx_ir as ir

from onnxkit.compress.statistics.observation import TAP_OPSET
from onnxkit.compress.statistics.propagation import Propagation, StageRun, run_stages
from onnxkit.compress.workers import workers
from onnxkit.engines.providers import for_instrumented_models, is_on_cpu
from onnxkit.engines.session import Feed, Runtime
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

_MOST_STAGES, _PROBES_A_STAGE = 24, 5
_MOST_CONCURRENT_BYTES = 1 << 30


@dataclass(frozen=True)
class ProbeParameters:
    neutral: Feed
    """The values that leave the model as it was."""
    settings: Callable[[Sequence[float]], Iterator[Feed]]
    """Yields the values for each change that is to be measured. Its argument grows by the effect of each."""


@dataclass(frozen=True)
class SensitivityProbe:
    sites: Sequence[str]
    """The results of the nodes that the probe edits. They end up in one stage."""
    install: Callable[[Taps], ProbeParameters]


@dataclass(frozen=True)
class _ProbedStage:
    index: int
    end: int
    """The first stage that its probes may run together."""
    model: ir.Model
    parameters: Mapping[int, ProbeParameters]
    """By the number of each probe."""

    @property
    def neutral(self) -> Feed:
        return {name: data for own in self.parameters.values() for name, data in own.neutral.items()}


def measure_effects(
    model: ir.Model,
    probes: Sequence[SensitivityProbe],
    feeds: Sequence[Feed],
    metrics: Metrics,
    runtime: Runtime,
    notable: float = 0.0,
) -> list[list[float]]:
    """For each setting of each probe, the variance that it causes. A probe that reaches no output has none.

    Given a variance that is `notable`, the probes of a stage share runs, as `Propagation` says.
    """
    model, runtime = at_opset(model, TAP_OPSET), for_instrumented_models(runtime)
    stages, stage_of_probe = _stages(model, probes)
    returned = {value.name or "" for value in model.graph.outputs}
    effects: list[list[float]] = [[] for _ in probes]
    # Other engines take one run at a time. A large model fills the cores so, and several stages would fill memory.
    is_concurrent = is_on_cpu(runtime) and _weight_bytes(model) <= _MOST_CONCURRENT_BYTES
    with (
        workers(runtime.threads, is_concurrent) as pool,
        ExitStack() as sessions,
        progress("measuring sensitivity", len(probes), "probe") as bar,
    ):
        runtime = replace(runtime, threads=pool.threads_each)
        lifetimes = [sessions.enter_context(ExitStack()) for _ in stages]
        runs = [_opened(stage.model(feeds[0])[0], runtime, own) for stage, own in zip(stages, lifetimes, strict=True)]
        inputs: list[Sequence[Feed]] = [feeds]
        for stage, run in zip(stages, runs, strict=True):
            inputs.append(run_stages([run], inputs[-1], {}, stage.read_later | returned))
        expected = [{name: data for name, data in run.items() if name in returned} for run in inputs[-1]]
        scorer = Scorer(metrics, expected, Layouts(model, feeds))

        def installed(index: int) -> _ProbedStage:
            taps = Taps(stages[index].model(feeds[0])[0], in_place=True)
            parameters = {number: probes[number].install(taps) for number, at in stage_of_probe.items() if at == index}
            taps.rewriter.remove_dead_nodes()
            end = min(index + (2 if _ends_in_a_fork(stages[index]) else 1), len(stages))
            return _ProbedStage(index, end, taps.executable().model, parameters)

        def measure(stage: _ProbedStage) -> int:
            with ExitStack() as own_session:
                near = [_opened(stage.model, runtime, own_session), *runs[stage.index + 1 : stage.end]]
                far, handed_on = runs[stage.end :], stages[stage.end - 1].read_later
                propagation = Propagation(near, far, inputs[stage.index], stage.neutral, handed_on, scorer)
                for settings in _rounds(stage.parameters, effects):
                    for number, effect in propagation.effects(settings, notable).items():
                        effects[number].append(effect)
            return stage.index

        lifetimes[0].close()  # only a stage after the probed one runs as it is
        counts = Counter(stage_of_probe.values())
        for index in pool.map(measure, map(installed, sorted(counts))):
            bar.update(counts[index])
            # Results come in order, so all that is left probes a later stage, and runs only those after that.
            for lifetime in lifetimes[: index + 2]:
                lifetime.close()
    return effects


def _weight_bytes(model: ir.Model) -> int:
    values = (value for graph in walk.graphs(model.graph) for value in graph.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def _ends_in_a_fork(stage: ModelStage) -> bool:
    """Errors in a branch and in its residual are of unlike weight, and cannot be compared before they have met."""
    types = [stage.facts[value].dtype for value in stage.results if value.name in stage.read_later]
    return sum(dtype is None or dtype.is_floating_point() for dtype in types) > 1


def _rounds(installed: Mapping[int, ProbeParameters], effects: Sequence[Sequence[float]]) -> Iterator[dict[int, Feed]]:
    """The first setting of each probe, then the second of those that have one, and so on."""
    for settings in zip_longest(*(own.settings(effects[number]) for number, own in installed.items())):
        yield {number: setting for number, setting in zip(installed, settings, strict=True) if setting is not None}


def _opened(model: ir.Model, runtime: Runtime, until: ExitStack) -> StageRun:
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
