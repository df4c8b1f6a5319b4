"""The verdict on two models whose edits are not known."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxkit.graph import constants, identity, walk
from onnxkit.runtime.session import RunError
from onnxkit.verify.branches import Branch, branches, live_branches, watching
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.executable import Executable
from onnxkit.verify.inner import compare_inner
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
    if (inner := compare_inner(reference, result, claim, [*dict.fromkeys(read)])).failure:
        return replace(verification, status="failed", reason=inner.failure)

    numbers: dict[Hashable, int] = {}
    first, second = (_Structure(it, inner.agreeing, numbers) for it in (model, result.model))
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


class _Structure:
    """Numbers values, so that those of two models get one number if they are computed in the same way."""

    def __init__(self, model: ir.Model, agreeing: Collection[str], numbers: dict[Hashable, int]) -> None:
        self._model, self._numbers = model, numbers
        self._of: dict[ir.Value | None, int] = {None: self._number(None)}
        for value in walk.own_values(model.graph):
            if value.name in agreeing or (value.is_graph_input() and not value.is_initializer()):
                self._of[value] = self._number(value.name)
        self._users: defaultdict[ir.Graph | None, list[ir.Node]] = defaultdict(list)
        """For a body or a function, the nodes that run it."""
        for node in walk.model_nodes(model):
            for body in self._bodies(node):
                self._users[body].append(node)
        depths: dict[ir.Graph | None, int] = {function.graph: -1000 for function in model.functions.values()}
        for branch in branches(model):
            depths[branch.body] = depths.get(branch.owner.graph, 0) + 1
        for graph, depth in depths.items():
            for index, value in enumerate(graph.inputs if graph is not None else ()):
                self._of[value] = self._number((depth, index))

    def of_output(self, name: str) -> int:
        return self._of_values([next(it for it in self._model.graph.outputs if it.name == name)])[0]

    def of_branch(self, branch: Branch) -> Hashable:
        """With all that may reach its nodes: the operands and states of the loops and calls around it."""
        place = tuple(value.name for value in branch.owner.outputs)
        parts: list[Hashable] = [branch.attribute, place, self._of_values([*branch.owner.inputs, *branch.body.outputs])]
        around = list(self._users[branch.owner.graph])
        for node in around:
            parts.append(
                (identity.op_key(node), self._of_values(node.inputs if node.op_type == "If" else self._sources(node)))
            )
            around += (it for it in self._users[node.graph] if it not in around)
        return tuple(parts)

    def _of_values(self, values: Sequence[ir.Value | None]) -> tuple[int, ...]:
        pending = list(values)
        while pending:
            if (value := pending[-1]) is None or value in self._of:
                pending.pop()
            elif (tensor := constants.tensor_of(value) or value.const_value) is not None:
                self._of[value] = self._number(identity.tensor_key(tensor))
            elif (node := value.producer()) is None:
                self._of[value] = self._number(value)
            elif missing := [it for it in self._sources(node) if it not in self._of]:
                pending += missing
            else:
                sources = tuple(self._of[it] for it in self._sources(node))
                function = self._model.functions.get(node.op_identifier())
                defaults = repr(sorted(function.attributes.items())) if function is not None else ""
                self._of[value] = self._number((identity.op_key(node), defaults, sources, value.index()))
        return tuple(self._of[value] for value in values)

    def _sources(self, node: ir.Node) -> list[ir.Value | None]:
        return [*node.inputs, *(value for body in self._bodies(node) for value in body.outputs)]

    def _bodies(self, node: ir.Node) -> list[ir.Graph]:
        function = self._model.functions.get(node.op_identifier())
        return identity.bodies_by_name(node) if function is None else [function.graph]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
