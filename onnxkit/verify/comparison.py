"""The verdict on two models whose edits are not known."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.graph import identity, walk
from onnxkit.graph.structure import Structure
from onnxkit.verify.branches import Branch, live_branches, watching
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.executable import Executable
from onnxkit.verify.inner import Inner, compare_inner
from onnxkit.verify.reference import Reference
from onnxkit.verify.verdicts import Verification


def verdict(reference: Reference, result: Executable, claim: Exact | Approximate) -> Verification:
    """It passes only if each output was evidence and each branch ran, but for those that are the same in both."""
    verification = reference.judge(result, claim)
    if verification.status != "passed" or reference.original is None:
        return verification
    model, ours = reference.original.model, reference.branches_not_run
    theirs = _not_run(reference, result)
    names = list(dict.fromkeys(map(str, (*ours, *theirs))))
    verification = replace(
        verification, coverage=Coverage(branches_not_run=names, silent_outputs=reference.silent_outputs)
    )
    if not (names or reference.silent_outputs):
        return verification
    read = (it for branch in ours for it in walk.operands(branch.owner) if it.graph is model.graph and it.producer())
    is_about_outputs = isinstance(claim, Approximate) and reference.has_budget(claim)
    inner = Inner() if is_about_outputs else compare_inner(reference, result, claim, [*dict.fromkeys(read)])
    if inner.failure:
        return replace(verification, status="failed", reason=inner.failure)

    numbers: dict[Hashable, int] = {}
    first, second = (_Parts(it, inner.agreeing, numbers) for it in (model, result.model))
    shared = Counter(map(first.of_branch, ours)) & Counter(map(second.of_branch, theirs))
    sides = ((first, ours), (second, theirs))
    doubtful = Coverage(
        branches_not_run=[
            *dict.fromkeys(str(it) for side, each in sides for it in each if side.of_branch(it) not in shared)
        ],
        silent_outputs=[name for name in reference.silent_outputs if first.of_output(name) != second.of_output(name)],
    )
    if gap := doubtful.gap():
        return replace(
            verification, status="skipped", reason=f"{gap}, and the models differ there; --feed gives real data"
        )
    return verification


def _not_run(reference: Reference, model: Executable) -> list[Branch]:
    if not (live := live_branches(model.model, reference.conditions.distinct_dims)):
        return []
    feeds = [model.adapted(feed) for feed in reference.feeds]
    try:
        with watching(model, reference.runtime) as session:
            for feed in feeds:
                session.run(feed)
    except RunError:  # as for bfloat16, which ran only in emulation
        return live
    return [it for it in live if it.number not in session.entered(*feeds)]


class _Parts:
    """Keys that are equal for the outputs and branches that two models compute in the same way."""

    def __init__(self, model: ir.Model, agreeing: Collection[str], numbers: dict[Hashable, int]) -> None:
        self._model, self._structure = model, Structure(model, numbers)
        fed = {value.name for value in walk.required_inputs(model)}.union(agreeing)
        given = [value for value in walk.own_values(model.graph) if value.name in fed]
        self._structure.assume(given, (self._structure.number(value.name) for value in given))
        self._users: defaultdict[ir.Graph | None, list[ir.Node]] = defaultdict(list)
        """For a body or a function, the nodes that run it."""
        for node in walk.model_nodes(model):
            function = model.functions.get(node.op_identifier())
            for body in walk.subgraphs(node) if function is None else [function.graph]:
                self._users[body].append(node)

    def of_output(self, name: str) -> Hashable:
        return self._structure.of([it for it in self._model.graph.outputs if it.name == name])

    def of_branch(self, branch: Branch) -> Hashable:
        """With all that may reach its nodes: the operands and states of the loops and calls around it."""
        place, of = tuple(value.name for value in branch.owner.outputs), self._structure.of
        parts: list[Hashable] = [branch.attribute, place, of([*branch.owner.inputs, *branch.body.outputs])]
        around = list(self._users[branch.owner.graph])
        for node in around:
            parts.append((identity.op_key(node), of(node.inputs if node.op_type == "If" else node.outputs)))
            around += (it for it in self._users[node.graph] if it not in around)
        return tuple(parts)
