"""The bodies of If, Loop and Scan: which can run, and which did."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime, Session
from onnxkit.graph import edges, marks, walk
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.shapes.polynomial import Dim, product
from onnxkit.verify.executable import Executable
from onnxkit.verify.taps import Taps

_NUMBER = f"{marks.INHERITED}branch."


@dataclass(frozen=True)
class Branch:
    number: int
    """The branch's place among the model's bodies, which is the same in a copy."""
    owner: ir.Node
    attribute: str
    body: ir.Graph

    def __str__(self) -> str:
        return f"the {self.attribute} of {walk.describe(self.owner)}"

    def condition(self, facts: Facts) -> Dim | None:
        """An expression that is above 0 exactly when the body is entered, if there is one."""
        op = walk.op_name(self.owner)
        deciding = self.owner.inputs[: {"If": 1, "Loop": 2}.get(op, 0)]
        known = [facts[value].elements for value in deciding if value is not None]
        sizes = [elements[0] for elements in known if elements and len(elements) == 1]
        if any(isinstance(size, int) and size <= 0 for size in sizes) and op == "Loop":
            return 0
        if not sizes or len(sizes) < len(known):
            return None
        return 1 - sizes[0] if self.attribute == "else_branch" else product(sizes)


def branches(model: ir.Model) -> list[Branch]:
    """All bodies of the model, each before those inside it."""

    def inside(graph: ir.Graph) -> Iterator[tuple[ir.Node, str, ir.Graph]]:
        for node in graph:
            if not walk.subgraphs(node):
                continue
            for name, attribute in sorted(edges.attributes(node).items()):
                if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
                    yield node, name, attribute.value
                    yield from inside(attribute.value)

    places = (place for root in walk.roots(model) for place in inside(root))
    return [Branch(number, *place) for number, place in enumerate(places)]


def live_branches(model: ir.Model, distinct_dims: bool = False) -> list[Branch]:
    """The branches but those that provably never run or can only fail, and SequenceMap's, which is no choice."""
    if not (every := branches(model)):
        return []
    facts, dead = Facts(model.graph, Assumptions(distinct_dims)), set[ir.Graph | None]()
    for branch in every:
        if branch.body not in facts.owners:
            continue
        condition = branch.condition(facts)
        is_never_entered = branch.owner.graph in dead or (isinstance(condition, int) and condition <= 0)
        if is_never_entered or facts.always_fails(branch.body):
            dead.add(branch.body)
    return [branch for branch in every if branch.body not in dead and branch.owner.op_type != "SequenceMap"]


def _with_taps(original: Executable) -> tuple[Executable, dict[str, int]]:
    """A copy with an output for each body that is empty unless the body ran, and the body's number for each."""
    if not branches(original.model):
        return original, {}
    marked = copy(original.model)
    for branch in branches(marked):
        branch.owner.metadata_props[f"{_NUMBER}{branch.attribute}"] = str(branch.number)
    if any(walk.subgraphs(node) for function in marked.functions.values() for node in function):
        inline_all(marked)
    taps, numbers = Taps(marked), {}
    for branch in branches(taps.model):
        if branch.body not in taps.facts.owners or not taps.can_reach(branch.body):
            continue
        flag = taps.rewriter.inside(branch.body).Identity(np.ones(1, bool))
        taps.rewriter.insert(flag)
        numbers[taps.show(flag)] = int(branch.owner.metadata_props[f"{_NUMBER}{branch.attribute}"])
    return (taps.executable() if numbers else original), numbers


class Watched:
    """A session of a model with branch taps, which gives the model's own outputs and notes what ran."""

    def __init__(self, session: Session, numbers: dict[str, int]) -> None:
        self._session, self._numbers, self.provider = session, numbers, session.provider
        self._entered: dict[int, tuple[Feed, set[int]]] = {}

    def run(self, feed: Feed) -> Outputs:
        outputs = self._session.run(feed)
        if self._numbers:  # the feed is kept, so that no other can take its id
            self._entered[id(feed)] = feed, {number for name, number in self._numbers.items() if outputs.pop(name).size}
        return outputs

    def entered(self, *feeds: Feed) -> set[int]:
        """The numbers of the bodies that ran on these feeds."""
        return {number for feed in feeds if id(feed) in self._entered for number in self._entered[id(feed)][1]}

    def close(self) -> None:
        self._session.close()


@contextmanager
def watching(model: Executable, runtime: Runtime) -> Iterator[Watched]:
    tapped, numbers = _with_taps(model)
    with ExitStack() as stack:
        try:
            session = stack.enter_context(tapped.opened(runtime))
        except RunError:
            if not numbers:
                raise
            session, numbers = stack.enter_context(model.opened(runtime)), {}  # for its own error, or as it is
        yield Watched(session, numbers)
