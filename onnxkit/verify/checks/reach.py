"""Asks whether the feeds reached all in which two models differ, where no rewrites are known that could be checked."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.graph import identity, walk
from onnxkit.graph.structure import Structure
from onnxkit.shapes.facts import Facts
from onnxkit.verify.branches import Branch, live_branches, watching
from onnxkit.verify.claims import Approximate
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.findings import Covered, Finding, Proof, Unreached
from onnxkit.verify.reference import Reference


def check_reach(comparison: Comparison) -> Iterator[Finding]:
    """Each output must be evidence and each branch must run, but for those that are the same in both models."""
    reference, claim, inconclusive = comparison.reference, comparison.claim, comparison.inconclusive
    if comparison.proof is not None:
        if inconclusive is not None:
            yield Proof(f"{comparison.proof}; {inconclusive.reason}", inconclusive.key)
        return
    if comparison.rewrites is not None or inconclusive is not None or reference.original is None:
        return

    theirs = _branches_not_run(comparison)
    missed = _coverage([*reference.branches_not_run, *theirs], reference.silent_outputs)
    yield Covered(coverage=missed)
    if not missed.gap():
        return
    gap = _differing(comparison, theirs).gap() if comparison.pair else missed.gap()
    if not gap:
        return
    if not isinstance(claim, Approximate):
        yield Unreached(f"{gap}, and the models differ there; --feed gives real data")
    elif len(theirs) > len(reference.branches_not_run) or _hides_floats(reference):
        yield Unreached(f"{gap}, so the error there is not known; {claim.data_flag} gives real data")


def _coverage(branches: Sequence[Branch], outputs: list[str]) -> Coverage:
    return Coverage(branches_not_run=list(dict.fromkeys(map(str, branches))), silent_outputs=outputs)


def _branches_not_run(comparison: Comparison) -> list[Branch]:
    """The result's branches that can run, and that no feed entered."""
    reference, claim, result = comparison.reference, comparison.claim, comparison.result.single
    live = live_branches(result.model, reference.conditions.distinct_dims) if result else []
    if result is None or not live:
        return []
    if isinstance(claim, Approximate) and claim.half is not None:  # the runtime may lack kernels for the type
        result = comparison.result.rounded(claim.half).single or result
    feeds = [result.adapted(feed) for feed in reference.feeds]
    try:
        with watching(result, reference.runtime) as session:
            for feed in feeds:
                session.run(feed)
    except RunError:
        return live
    entered = session.entered(*feeds)
    return [branch for branch in live if branch.number not in entered]


def _differing(comparison: Comparison, theirs: Sequence[Branch]) -> Coverage:
    """What the feeds missed, without what both models compute in the same way from tensors that agree."""
    assert comparison.pair is not None
    reference = comparison.reference
    numbers: dict[Hashable, int] = {}
    original, result = (_StructureKeys(side.model, comparison.agreeing, numbers) for side in comparison.pair)
    ours = reference.branches_not_run
    shared = Counter(map(original.of_branch, ours)) & Counter(map(result.of_branch, theirs))
    branches = [branch for branch in ours if original.of_branch(branch) not in shared]
    branches += [branch for branch in theirs if result.of_branch(branch) not in shared]
    outputs = [name for name in reference.silent_outputs if original.of_output(name) != result.of_output(name)]
    return _coverage(branches, outputs)


def _hides_floats(reference: Reference) -> bool:
    """Whether some node that the feeds did not cover computes floats. A label beside its scores is no loss."""
    assert reference.original is not None
    model = reference.original.model
    uncovered = reference.uncovered(model)
    if not uncovered.issubset(walk.nodes(model.graph)):  # the types inside a function depend on its caller
        return True
    facts = Facts(model.graph)
    types = (facts[value].dtype for node in uncovered for value in node.outputs)
    return any(dtype is None or dtype.is_floating_point() for dtype in types)


class _StructureKeys:
    """Keys that are equal for the outputs and branches that two models compute in the same way."""

    def __init__(self, model: ir.Model, agreeing: Collection[str], numbers: dict[Hashable, int]) -> None:
        self._model = model
        self._structure = Structure(model, numbers)
        known_equal = {value.name for value in walk.required_inputs(model)}.union(agreeing)
        given = [value for value in walk.own_values(model.graph) if value.name in known_equal]
        self._structure.assume(given, (self._structure.number(value.name) for value in given))
        self._callers: defaultdict[ir.Graph | None, list[ir.Node]] = defaultdict(list)
        """For a body or a function, the nodes that run it."""
        for node in walk.model_nodes(model):
            function = model.functions.get(node.op_identifier())
            bodies = walk.subgraphs(node) if function is None else [function.graph]
            for body in bodies:
                self._callers[body].append(node)

    def of_output(self, name: str) -> Hashable:
        return self._structure.of([value for value in self._model.graph.outputs if value.name == name])

    def of_branch(self, branch: Branch) -> Hashable:
        """The key holds all that may reach the branch: the operands and states of the loops and calls around it."""
        place = tuple(value.name for value in branch.owner.outputs)
        own = self._structure.of([*branch.owner.inputs, *branch.body.outputs])
        parts: list[Hashable] = [branch.attribute, place, own]
        around = list(self._callers[branch.owner.graph])
        for node in around:
            values = node.inputs if node.op_type == "If" else node.outputs
            parts.append((identity.op_key(node), self._structure.of(values)))
            around += [caller for caller in self._callers[node.graph] if caller not in around]
        return tuple(parts)
