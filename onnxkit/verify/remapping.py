"""Holds an edit of the interface to its claim.

The part of the model that the edit leaves alone is proved to be the original, by its structure. Only the nodes around
it run, alone and against numpy. So no feed has to reach them, and custom ops or ill-conditioning are no obstacle.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.errors import OptionError
from onnxkit.graph import identity, walk
from onnxkit.graph.names import rename_shadows
from onnxkit.graph.structure import Structure
from onnxkit.graph.tensors import Array
from onnxkit.io.copy import copy
from onnxkit.io.excerpts import Excerpts
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import compare_runs
from onnxkit.rewrite.cut import give_types
from onnxkit.verify.checks import examine
from onnxkit.verify.claims import Adapter, Approximate, Remapped
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.findings import Covered, Fault, Finding, Gap, Measured, is_clear, without
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.workload import Single

_FEEDS = 4


def examine_remapped(
    before: Executable, after: Executable, claim: Remapped, conditions: VerificationOptions
) -> list[Finding]:
    """Where the new nodes are meant to differ, a `Measured` finding says how far the outputs have moved."""
    if (untruth := next(disproofs(before.model, after.model, claim), None)) is not None:
        return [Fault(untruth)]
    try:
        for adapter, part in zip(claim.adapters, _adapter_parts(after.model, claim.adapters), strict=True):
            if (finding := _check_adapter(part, adapter, conditions)) is not None:
                return [finding]
    except OptionError as error:
        return [Fault(str(error))]
    if claim.stand_ins is None:
        return [Covered(coverage=Coverage(1, locally=1))]

    reference = Reference.of(before, conditions.suiting(before.model))
    if claim.stand_ins == "agree":
        return as_one_edit(examine(Comparison(reference, Single(after))))
    if reference.obstacle is not None:
        return [Gap(reference.obstacle)]
    moved = reference.measure(Single(after), Approximate())
    if not moved.ways:
        return [Fault(f"it does not run: {moved.failure}")]
    return [Measured(outputs=reference.differences(moved)), Covered(coverage=Coverage(1, 1))]


def as_one_edit(findings: Sequence[Finding]) -> list[Finding]:
    """The findings on an edit that only the feeds can show, with the coverage of that one edit."""
    return [*without(Covered, findings), Covered(coverage=Coverage(1, end_to_end=int(is_clear(findings))))]


def disproofs(before: ir.Model, after: ir.Model, claim: Remapped) -> Iterator[str]:
    """What is untrue in the claim. `after` began as a copy of `before`."""
    old, new = _by_name(before), _by_name(after)
    returned = _names(after.graph.outputs)
    promised = _names(before.graph.outputs) if claim.outputs is None else list(claim.outputs)
    if returned != promised:
        yield f"its outputs are {returned}, not {promised}"

    adapted = {name for adapter in claim.adapters for name in adapter.results}
    fed = set(_names(after.graph.inputs))
    given = {name: name for name in _names(before.graph.inputs) if name in fed} | dict(claim.given)
    kept = {name: name for name in returned if name not in adapted} | dict(claim.kept)
    missing = [*({*given.values(), *kept, *adapted} - new.keys()), *({*given, *kept.values()} - old.keys())]
    if missing:
        yield f"it has no tensor {missing[0]!r}"
        return

    numbers: dict[Hashable, int] = {}
    first, second = (Structure(model, numbers, identity.stored_key) for model in (before, after))
    second.assume(after.graph.inputs, (second.number(value) for value in after.graph.inputs))
    first.assume([old[name] for name in given], second.of([new[name] for name in given.values()]))
    for name, source in kept.items():
        if set(first.of([old[source]])).isdisjoint(second.of(list(_with_inner_sources(new[name])))):
            yield f"{name!r} is not computed as {source!r} was"

    required = walk.required_inputs(after)
    for source, name in given.items():
        if old[source].is_graph_input() and new[name] in required:
            yield from _wrong_sizes(old[source], new[name], claim.dims)


def _wrong_sizes(old: ir.Value, new: ir.Value, dims: Mapping[str, int | str]) -> Iterator[str]:
    for was, now in zip(old.shape or (), new.shape or (), strict=False):
        wanted = dims.get(str(was))
        if wanted is not None and str(now) != str(wanted):
            yield f"input {new.name!r} has the size {now} in place of {was}, not {wanted}"


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]


def _by_name(model: ir.Model) -> dict[str, ir.Value]:
    rename_shadows(model.graph)
    return {value.name or "": value for graph in walk.graphs(model.graph) for value in walk.own_values(graph)}


def _with_inner_sources(value: ir.Value) -> Iterator[ir.Value]:
    """The value, and the tensors of a body that leave it as this output of the body's node."""
    yield value
    node = value.producer()
    if node is None:
        return
    index = value.index() or 0
    if node.op_type == "Loop":
        index += 1  # a Loop's body first returns its condition
    for body in walk.subgraphs(node):
        for inner in body.outputs[index : index + 1]:
            yield from _with_inner_sources(inner)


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


def _check_adapter(part: ir.Model, adapter: Adapter, conditions: VerificationOptions) -> Finding | None:
    """What speaks against an adapter's nodes, when they run beside the same steps in numpy."""
    try:
        samples = _samples(part, adapter, conditions)
        feeds = [dict(zip(adapter.sources, arrays, strict=True)) for arrays in samples]
        runs = Executable(part).run(feeds, conditions.runtime)
    except RunError as error:
        types = {value.dtype for value in (*part.graph.inputs, *part.graph.outputs)}
        kind = Gap if ir.DataType.BFLOAT16 in types else Fault  # for which the runtime lacks most kernels
        return kind(f"its new nodes do not run: {error}")
    if not runs:
        return Gap("its tensors are too large to make up")
    expected = [dict(zip(adapter.results, adapter.compute(*arrays), strict=True)) for arrays in samples]
    for name, want in expected[0].items():
        if want.dtype.kind in "biuf" and want.dtype != runs[0][name].dtype:
            return Fault(f"{name!r} has the type {runs[0][name].dtype}, not {want.dtype}")
    for name, difference in compare_runs(expected, runs, conditions.tolerance, Layouts(part, feeds)).items():
        if not difference.passed:
            return Fault(f"{name!r} differs from the same steps in numpy: {difference}")
    return None


def _samples(part: ir.Model, adapter: Adapter, conditions: VerificationOptions) -> list[list[Array]]:
    """Made-up arrays for the adapter's sources."""
    maker, rng = FeedMaker(part, conditions.distinct_dims), np.random.default_rng(0)
    samples = []
    for index in range(_FEEDS):
        for feed in islice(maker.at_sizes(index, {}), 1):
            arrays = [feed[name] for name in adapter.sources]
            samples.append(list(adapter.sample(rng, *arrays)) if adapter.sample else arrays)
    return samples
