"""Holds an edit of the interface to its claim.

The part of the model that the edit leaves alone is proved to be the original, by its structure. Only the nodes around
it run, alone and against numpy. So no feed has to reach them, and custom ops or ill-conditioning are no obstacle.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.errors import OptionError
from onnxkit.graph import identity, walk
from onnxkit.graph.names import rename_shadows
from onnxkit.graph.structure import Structure
from onnxkit.io.copy import copy
from onnxkit.io.excerpts import Excerpts
from onnxkit.metrics.tolerance import compare, worst
from onnxkit.rewrite.cut import give_types
from onnxkit.verify.claims import Adapter, Approximate, Exact, Remapped
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.verdicts import Verification

_FEEDS = 4


def verdict(before: Executable, after: Executable, claim: Remapped, conditions: Conditions) -> Verification:
    """For stand-ins that differ, `outputs` says how far the model's have moved."""
    if (fault := next(disproofs(before.model, after.model, claim), None)) is not None:
        return Verification("failed", fault)
    try:
        for adapter, part in zip(claim.adapters, _adapter_parts(after.model, claim.adapters), strict=True):
            if (found := _adapter_verdict(part, adapter, conditions)).status != "passed":
                return found
    except OptionError as error:
        return Verification("failed", str(error))
    if claim.stand_ins is None:
        return Verification("passed", coverage=Coverage(1, locally=1))
    reference = Reference.of(before, conditions.suiting(before.model))
    if reference.obstacle is not None:
        return Verification("skipped", reference.obstacle)
    return (_agreement if claim.stand_ins == "agree" else _movement)(reference, after)


def disproofs(before: ir.Model, after: ir.Model, claim: Remapped) -> Iterator[str]:
    """What is untrue in the claim. `after` began as a copy of `before`."""
    old, new = _by_name(before), _by_name(after)
    results = {name for adapter in claim.adapters for name in adapter.results}
    returned = [value.name or "" for value in after.graph.outputs]
    promised = [value.name or "" for value in before.graph.outputs] if claim.outputs is None else list(claim.outputs)
    if returned != promised:
        yield f"its outputs are {returned}, not {promised}"
    fed = {value.name or "" for value in after.graph.inputs}
    given = {name: name for value in before.graph.inputs if (name := value.name or "") in fed} | {**claim.given}
    kept = {name: name for name in returned if name not in results} | {**claim.kept}
    for name in [*({*given.values(), *kept, *results} - new.keys()), *({*given, *kept.values()} - old.keys())]:
        yield f"it has no tensor {name!r}"
        return

    numbers: dict[Hashable, int] = {}
    first, second = (Structure(model, numbers, identity.stored_key) for model in (before, after))
    second.assume(after.graph.inputs, (second.number(value) for value in after.graph.inputs))
    first.assume([old[name] for name in given], second.of([new[name] for name in given.values()]))
    for name, source in kept.items():
        if not set(first.of([old[source]])) & set(second.of(list(_with_inner_sources(new[name])))):
            yield f"{name!r} is not computed as {source!r} was"
    required = {value.name for value in walk.required_inputs(after)}
    for source, name in given.items():
        if old[source].is_graph_input() and new[name].is_graph_input():
            for was, now in zip(old[source].shape or (), new[name].shape or (), strict=False):
                if (size := claim.dims.get(str(was))) is not None and str(now) != str(size) and name in required:
                    yield f"input {name!r} has the size {now} in place of {was}, not {size}"


def _by_name(model: ir.Model) -> dict[str, ir.Value]:
    rename_shadows(model.graph)
    return {value.name or "": value for graph in walk.graphs(model.graph) for value in walk.own_values(graph)}


def _with_inner_sources(value: ir.Value) -> Iterator[ir.Value]:
    """A tensor of a body leaves it through an output of the body's node."""
    yield value
    if (node := value.producer()) is not None:
        index = (value.index() or 0) + (node.op_type == "Loop")
        for body in walk.subgraphs(node):
            yield from (it for inner in body.outputs[index : index + 1] for it in _with_inner_sources(inner))


def _adapter_parts(model: ir.Model, adapters: Sequence[Adapter]) -> Iterator[ir.Model]:
    """The nodes of each adapter, as a model."""
    if not adapters:
        return
    model = copy(model)
    values = {value.name: value for value in walk.own_values(model.graph)}
    ends = [values[name] for adapter in adapters for name in (*adapter.sources, *adapter.results)]
    give_types(model, [value for value in ends if not value.is_graph_input() and not value.is_graph_output()])
    excerpts = Excerpts(model)
    for adapter in adapters:
        yield excerpts.between([values[name] for name in adapter.sources], [values[name] for name in adapter.results])


def _adapter_verdict(part: ir.Model, adapter: Adapter, conditions: Conditions) -> Verification:
    maker, rng = FeedMaker(part, conditions.distinct_dims), np.random.default_rng(0)
    types = {value.dtype for value in (*part.graph.inputs, *part.graph.outputs)}
    try:
        made_up = [feed for index in range(_FEEDS) for feed in islice(maker.at_sizes(index, {}), 1)]
        samples = [[feed[name] for name in adapter.sources] for feed in made_up]
        samples = [[*adapter.sample(rng, *arrays)] for arrays in samples] if adapter.sample else samples
        feeds = [dict(zip(adapter.sources, arrays, strict=True)) for arrays in samples]
        runs = Executable(part).run(feeds, conditions.runtime)
    except RunError as error:
        status = "skipped" if ir.DataType.BFLOAT16 in types else "failed"
        return Verification(status, f"its new nodes do not run: {error}")  # type: ignore[arg-type]
    for arrays, outputs in zip(samples, runs, strict=True):
        for name, want in zip(adapter.results, adapter.compute(*arrays), strict=True):
            if want.dtype.kind in "biuf" and want.dtype != outputs[name].dtype:
                return Verification("failed", f"{name!r} has the type {outputs[name].dtype}, not {want.dtype}")
            if not (difference := compare(want, outputs[name], conditions.tolerance)).passed:
                return Verification("failed", f"{name!r} differs from the same steps in numpy: {difference}")
    return Verification("passed") if runs else Verification("skipped", "its tensors are too large to make up")


def _agreement(reference: Reference, after: Executable) -> Verification:
    try:
        with after.opened(reference.runtime):
            pass
    except RunError as error:
        if "not a registered" in str(error) or "No implementation" in str(error):
            return Verification("skipped", "the runtime lacks the new op; --custom-op-library loads its kernel")
    return shown(reference, reference.judge(after, Exact()))


def shown(reference: Reference, verification: Verification) -> Verification:
    """For an edit that only the feeds can show."""
    branches = [str(branch) for branch in reference.branches_not_run]
    gap = Coverage(branches_not_run=branches, silent_outputs=reference.silent_outputs).gap()
    if verification.status == "passed" and gap:
        return replace(verification, status="skipped", reason=f"{gap}; --feed gives real data")
    return replace(verification, coverage=Coverage(1, int(verification.status == "passed")))


def _movement(reference: Reference, after: Executable) -> Verification:
    moved = reference.differences(reference.measure(after, Approximate()))
    if (failure := worst(moved.values()).mismatch or "").startswith("it does not run"):
        return Verification("failed", failure)
    return Verification("passed", outputs=moved, coverage=Coverage(1, 1))
