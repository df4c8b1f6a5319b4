"""Finds feeds that enter the bodies which ordinary made-up feeds miss."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, ResourceError, RunError
from onnxkit.graph import constants, walk
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Atom, Dim, Sizes, lone_atom, symbols
from onnxkit.verify.branches import Branch, Watched
from onnxkit.verify.feeds.maker import FeedMaker

_MOST_RUNS, _MOST_RUNS_FOR_ONE = 160, 24
_MOST_COMBINATIONS, _LARGEST_CONE = 4096, 512
_MOST_SOLUTIONS, _MOST_FEEDS_FOR_A_SOLUTION = 6, 13
_LARGEST_NUMBER, _ALWAYS_AFFORDABLE = 1 << 20, 600
_SEARCHED = (*range(2, 1281), 1, 0, -1, *(1 << power for power in range(11, 17)))


class Steering:
    def __init__(self, maker: FeedMaker, session: Watched, live: Sequence[Branch]) -> None:
        """The branches are those of the maker's model."""
        self._maker, self._facts, self._session = maker, maker.facts, session
        self._branches = {branch.body: branch for branch in live if branch.body in maker.facts.owners}
        self._runs_left = _MOST_RUNS

    def further_runs(self, feeds: Sequence[Feed]) -> list[tuple[Feed, Outputs]]:
        """For each body that these feeds miss, up to two runs that enter it."""
        tried, found = list(feeds), list[tuple[Feed, Outputs]]()
        with suppress(ResourceError):  # later runs would take as long
            for branch in self._branches.values():
                if branch.number in self._session.entered(*tried):
                    continue
                for turn, seed in enumerate(self._seeds(branch, tried)[:2]):
                    run = self._first_that_enters(branch, seed, turn)
                    if run is None:
                        break
                    found.append(run)
                    tried.append(run[0])
        return found

    def _seeds(self, branch: Branch, feeds: Sequence[Feed]) -> list[Feed]:
        """The feeds that get as far as the branch's node."""
        around = self._branches.get(branch.owner.graph or branch.body)
        return [feed for feed in feeds if around is None or around.number in self._session.entered(feed)]

    def _first_that_enters(self, branch: Branch, seed: Feed, turn: int) -> tuple[Feed, Outputs] | None:
        for feed in islice(self._proposals(branch, seed, turn), min(self._runs_left, _MOST_RUNS_FOR_ONE)):
            self._runs_left -= 1
            try:
                outputs = self._session.run(feed)
            except ResourceError:
                raise
            except RunError:
                continue
            if branch.number in self._session.entered(feed):
                return feed, outputs
        return None

    def _proposals(self, branch: Branch, seed: Feed, turn: int) -> Iterator[Feed]:
        """Changes to the seed that may enter the branch: by solving its condition, or else by moving the data."""
        inputs, numbers = _deciding(branch.owner)
        condition, known = branch.condition(self._facts), self._symbols_in(seed)
        if condition is None or not symbols(condition) <= known.keys():
            fed = [value for value in inputs if value.name in seed and value.graph is self._facts.root]
            yield from _with_other_data(seed, fed, numbers)
            return
        held: Sizes = {}  # so that the branches around it are still entered
        for body in self._facts.scopes(branch.body)[1:-1]:
            if (outer := self._branches[body].condition(self._facts)) is not None:
                held |= {atom: known[atom] for atom in symbols(outer) if atom in known}
        for change in islice(_solutions(condition, known, numbers), _MOST_SOLUTIONS):
            yield from islice(self._at(seed, turn, held | change), _MOST_FEEDS_FOR_A_SOLUTION)

    def _symbols_in(self, feed: Feed) -> Sizes:
        """The value of each symbol that stands for an input's size or element."""
        known: Sizes = {}
        for value in self._facts.root.inputs:
            if isinstance(data := feed.get(value.name or ""), np.ndarray):
                fact = self._facts[value]
                pairs = chain(
                    zip(fact.shape or (), data.shape, strict=False), zip(fact.elements or (), data.flat, strict=False)
                )
                known.update({atom: int(number) for size, number in pairs if (atom := lone_atom(size))})
        return known

    def _at(self, seed: Feed, turn: int, wanted: Sizes) -> Iterator[Feed]:
        """Feeds in which these symbols have these values. Short lists, such as flags, are otherwise the seed's."""
        known, arrays = self._symbols_in(seed) | wanted, {}
        for value in self._facts.root.inputs:
            like = seed.get(name := value.name or "")
            if like is not None and (elements := self._facts[value].elements) is not None:
                numbers = [dims.evaluate(element, known) for element in elements]
                arrays[name] = np.array(numbers).astype(like.dtype).reshape(like.shape)
        sizes = {atom: size for atom, size in wanted.items() if self._facts.origins[atom][1] is not None}
        if all(self._symbols_in(seed)[atom] == size for atom, size in sizes.items()):
            yield {**seed, **arrays}
        if max(sizes.values(), default=0) <= _ALWAYS_AFFORDABLE or self._maker.sizes.is_affordable(sizes):
            yield from self._maker.at_sizes(turn, sizes, arrays)


def _deciding(owner: ir.Node) -> tuple[list[ir.Value], list[float]]:
    """The inputs that decide the node's course, and the numbers that they meet on the way."""
    reached = [value for value in owner.inputs[: 2 if owner.op_type == "Loop" else 1] if value is not None]
    numbers: list[float] = []
    for value in reached:
        if (tensor := constants.tensor_of(value)) is not None:
            if tensor.size <= 8 and tensor.dtype != ir.DataType.STRING:
                numbers += tensor.numpy().ravel().tolist()
        elif (node := value.producer()) is not None and len(reached) < _LARGEST_CONE:
            reached += [operand for operand in dict.fromkeys(walk.operands(node)) if operand not in reached]
    real = (number for number in dict.fromkeys(numbers) if not isinstance(number, complex))
    usable = [number for number in real if abs(number) <= _LARGEST_NUMBER]
    return [value for value in reached if value.is_graph_input()], usable


def _solutions(condition: Dim, known: Sizes, numbers: Sequence[float]) -> Iterator[Sizes]:
    """Changes that make the condition hold: of one symbol, and then of all."""
    atoms = sorted(symbols(condition), key=lambda atom: atom.key)
    near = [*(int(number) + step for step in (0, 1, -1) for number in numbers), 2, 1, 0]

    def within(atom: Atom, sizes: Sequence[int]) -> list[int]:
        """An empty axis shows little, so a size of 0 comes last."""
        allowed = (size for size in dict.fromkeys(sizes) if atom.low <= size <= atom.high)
        return sorted(allowed, key=lambda size: size == 0)

    changes: Iterator[Sizes] = ({atom: size} for atom in atoms for size in within(atom, [*near, *_SEARCHED]))
    if len(atoms) > 1:
        combinations = islice(product(*(within(atom, [known[atom], *near]) for atom in atoms)), _MOST_COMBINATIONS)
        changes = chain(changes, (dict(zip(atoms, sizes, strict=True)) for sizes in combinations))
    for change in changes:
        try:
            if dims.evaluate(condition, known | change) > 0:
                yield {atom: known[atom] for atom in atoms} | change
        except ZeroDivisionError:
            continue


def _with_other_data(seed: Feed, inputs: Sequence[ir.Value], numbers: Sequence[float]) -> Iterator[Feed]:
    """The seed with one input moved to or past a number that it may be compared with, the mildest change first."""
    limits = numbers[:3]
    around_limits = [limit + step for limit in limits for step in (0, 1, -1)]
    centres = [*around_limits, 0, 1, -1, *(2 * limit for limit in limits), 30, -30]
    given = {value.name or "": seed[value.name or ""] for value in inputs}
    arrays = {name: data for name, data in given.items() if isinstance(data, np.ndarray) and data.dtype.kind in "biuf"}
    for keeps_spread, targets in ((True, centres), (False, [*limits, 0, 1])):
        for centre, (name, data) in product(dict.fromkeys(targets), arrays.items()):
            has_spread = keeps_spread and data.dtype.kind == "f" and data.size > 1
            spread = data if has_spread else np.zeros_like(data)
            yield {**seed, name: np.asarray(spread + np.float64(centre)).astype(data.dtype)}
