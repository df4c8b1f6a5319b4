"""`debug`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.api.remedies import remedy_for
from onnxkit.api.sources import executable_of
from onnxkit.data.feeds import bind
from onnxkit.diagnosis.disguise import reproducer
from onnxkit.diagnosis.locate import LARGEST_GROUP
from onnxkit.diagnosis.search import FoundFault, Trouble, find_fault, tensors_on_engine, tensors_when_rounded
from onnxkit.diagnosis.specimen import Specimen
from onnxkit.diagnosis.trial import EngineTrials
from onnxkit.engines.in_engine import Onnxruntime
from onnxkit.engines.isolated import IsolatedEngine
from onnxkit.engines.session import Feed, RunError, shapes_in
from onnxkit.errors import MalformedGraphError, ModelError, OptionError
from onnxkit.graph import constants, walk
from onnxkit.io.clashes import require_apart
from onnxkit.io.folder import folder_at
from onnxkit.io.load import PathLike
from onnxkit.options.keywords import DebugKeywords
from onnxkit.pipeline.destinations import Contents, ModelWithFeed, ResultModel
from onnxkit.report.diagnosis import Diagnosis, FaultyNode, SmallModel, TensorRange
from onnxkit.report.layers import layers_section
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import Reference, VerificationOptions

_SUMMARIES = {
    Trouble.REFUSAL: "{} does not load or run the model",
    Trouble.CRASH: "{} crashes or hangs on the model",
    Trouble.WRONG_NUMBERS: "{} gives other numbers than onnxruntime's CPU provider without its optimiser",
    Trouble.NOT_FINITE: "NaN or infinity reaches an output",
    Trouble.HALF_OVERFLOW: "a node overflows where float16 is really rounded, as on a GPU",
}


def debug(model: Any, output: PathLike | None = None, **options: Unpack[DebugKeywords]) -> Diagnosis:
    """Find the node that keeps a model from running on an engine, or that makes NaN or wrong numbers there.

    The engine is onnxruntime unless one is given. `output` gets the smallest model that still shows the fault, and its
    feed goes beside it, as an .npz file. With `layers`, the error of each tensor is measured too.
    """
    started, settings = time.perf_counter(), Options.of("debug", options)
    if folder_at(model) is not None:
        raise OptionError("debug takes one model, and not a folder")
    try:
        executable = executable_of(model)
    except MalformedGraphError as error:
        return Diagnosis("any", Trouble.REFUSAL.value, "no engine can load the model", str(error))
    destination = None if output is None else ModelWithFeed(Path(output))
    if destination is not None:
        require_apart([(executable.path, None)], settings.files, [destination.path, destination.feed_path])
        destination.require_writable()

    conditions = settings.conditions().fitted(executable)
    engine = settings.chosen_engine or IsolatedEngine(Onnxruntime(conditions.runtime), settings.engine_timeout)
    conditions = replace(conditions, runtime=replace(conditions.runtime, provider=None))
    trials = EngineTrials(engine, tolerance=conditions.tolerance)
    try:
        feeds, warnings = _feeds(executable, conditions, trials)
        fault = find_fault(executable, feeds, trials, conditions.runtime)
        diagnosis = _all_clear(trials, feeds) if fault is None else _described(fault, trials)
        if settings.layers:
            diagnosis = replace(diagnosis, layers=_layers(fault, executable, feeds[0], trials, conditions))
        if fault is not None and settings.remedy:
            remedy = remedy_for(fault, executable.model, trials, settings)
            diagnosis = replace(diagnosis, remedy=remedy, has_sought_remedy=True)
        if fault is not None and destination is not None:
            diagnosis = replace(diagnosis, small=_written(fault, destination))
    finally:
        engine.close()
    if fault is not None and destination is not None and diagnosis.small is None:
        warnings.append(f"no part of the model shows the fault alone, so {destination.path} is not written")
    return replace(diagnosis, warnings=[*conditions.warnings, *warnings], seconds=time.perf_counter() - started)


def _feeds(model: Executable, conditions: VerificationOptions, trials: EngineTrials) -> tuple[list[Feed], list[str]]:
    """The feeds to try, and warnings about them. Made-up ones are those on which the model does best."""
    maker = FeedMaker(model.model, conditions.distinct_dims)
    specs = [maker.checked(spec) for spec in bind(conditions.feeds, model.model)]
    try:
        unproved = [next(maker.candidates(number, spec)) for number, spec in enumerate(specs or [{}])]
    except RunError as error:
        raise ModelError(str(error)) from None
    if specs:
        return unproved, []
    runtime = replace(conditions.runtime, is_isolated=trials.engine.is_the_reference)
    feeds = Reference.of(model, replace(conditions, runtime=runtime)).feeds
    return feeds or unproved, ["the inputs are made up, and --feed gives real ones"] if unproved[0] else []


def _all_clear(trials: EngineTrials, feeds: Sequence[Feed]) -> Diagnosis:
    name = trials.engine.name
    summary = f"{name} runs the model, and its outputs are right"
    if not trials.has_compared:
        summary = f"{name} takes the model, but its numbers there could not be checked"
    return Diagnosis(name, None, summary, engine_runs=trials.loads, feeds=list(map(shapes_in, feeds)))


def _described(fault: FoundFault, trials: EngineTrials) -> Diagnosis:
    location, summary = fault.location, _SUMMARIES[fault.trouble].format(trials.engine.name)
    if location is not None and fault.trouble is Trouble.WRONG_NUMBERS and len(location.names) > LARGEST_GROUP:
        nodes, summary = [], f"{summary}, but no few nodes do: the error builds up over {len(location.names)}"
    elif location is not None:
        nodes = [_faulty(location.specimen, node) for node in location.nodes if node.name not in fault.magnifiers]
    elif (named := fault.symptom.named_among(walk.nodes(fault.whole.model.graph))) is not None:
        nodes = [FaultyNode(named.name or "", walk.op_name(named))]
    elif fault.trouble is Trouble.WRONG_NUMBERS:
        nodes, summary = [], f"{summary}, but no node does when its inputs are right, so the model magnifies rounding"
    else:
        nodes, summary = [], f"{summary}, and the fault lies in no node"
    return Diagnosis(
        trials.engine.name,
        fault.trouble.value,
        summary,
        fault.symptom.words,
        nodes,
        within=location.within if location else (),
        magnifiers=fault.magnifiers,
        engine_runs=trials.loads,
        feeds=[shapes_in(fault.whole.feed)],
    )


def _faulty(part: Specimen, node: ir.Node) -> FaultyNode:
    """Zeros that stand in for what could not be computed have no range worth showing."""
    operands = list(dict.fromkeys(walk.operands(node)))
    stored = {value: tensor.numpy() for value in operands if (tensor := constants.tensor_of(value)) is not None}
    computed = part.tensors([value for value in operands if value not in stored])
    ranges = []
    for value in operands:
        found = TensorRange.of(value.name or "", stored[value] if value in stored else computed[value])
        ranges.append(found if part.has_real_data or value in stored else replace(found, low=None, high=None))
    return FaultyNode(node.name or "", walk.op_name(node), ranges)


def _layers(
    fault: FoundFault | None, model: Executable, feed: Feed, trials: EngineTrials, conditions: VerificationOptions
) -> Section | None:
    whole = fault.whole if fault else Specimen.of(model.model, feed, conditions.runtime)
    if fault is not None and fault.trouble is Trouble.HALF_OVERFLOW:
        return layers_section(whole.model, whole.model, whole.feed, partial(tensors_when_rounded, whole))
    if not trials.has_compared and (fault is None or fault.trouble is not Trouble.NOT_FINITE):
        return None
    return layers_section(whole.model, whole.model, whole.feed, partial(tensors_on_engine, whole, trials))


def _written(fault: FoundFault, destination: ModelWithFeed) -> SmallModel | None:
    if fault.location is None or not fault.location.specimen.model.graph.outputs:
        return None
    found = reproducer(fault.location.specimen, fault.shows_in)
    model, feed = found.specimen.model, found.specimen.feed
    summary = Summary.of(model)
    contents = Contents({"": ResultModel(model, is_changed=True, external_data=False)}, feed=feed)
    return SmallModel(
        destination.write(contents)[""],
        feed,
        summary.nodes,
        summary.size_bytes,
        found.real_weights,
        found.real_inputs,
        found.settings,
        found.has_real_names,
    )
