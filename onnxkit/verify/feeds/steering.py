"""Finds feeds that enter the bodies which ordinary made-up feeds miss."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
_LARGEST_NUMBER, _ALWAYS_AFFORDABLE = 1 << 20, 600
_SEARCHED = (*range(2, 1281), 1, 0, -1, *(1 << power for power in range(11, 17)))


class Steering:
    def __init__(self, maker: FeedMaker, session: Watched, live: Sequence[Branch]) -> None:
        """The branches are those of the maker's model."""
        self._maker, self._facts, self._session = maker, maker.facts, session
        self._branches = {it.body: it for it in live if it.body in maker.facts.owners}

    def further_runs(self, feeds: Sequence[Feed]) -> list[tuple[Feed, Outputs]]:
        """For each body that these feeds miss, up to two runs that enter it."""
        feeds, session, found, allowance = [*feeds], self._session, list[tuple[Feed, Outputs]](), _MOST_RUNS
        for branch in (it for it in self._branches.values() if it.number not in session.entered(*feeds)):
            around = self._branches.get(branch.owner.graph or branch.body)
            seeds = [feed for feed in feeds if around is None or around.number in session.entered(feed)]
            for turn, seed in enumerate(seeds[:2]):
                for feed in islice(self._proposals(branch, seed, turn), min(allowance, _MOST_RUNS_FOR_ONE)):
                    allowance -= 1
                    try:
                        outputs = session.run(feed)
                    except ResourceError:
                        return found
                    except RunError:
                        continue
                    if branch.number in session.entered(feed):
                        found.append((feed, outputs))
                        feeds.append(feed)
                        break
                else:
                    break
        return found

    def _proposals(self, branch: Branch, seed: Feed, turn: int) -> Iterator[Feed]:
        inputs, numbers = _cone(branch.owner)
        condition, known = branch.condition(self._facts), self._symbols_in(seed)
        if condition is None or not symbols(condition) <= known.keys():
            yield from _with_other_data(
                seed, [it for it in inputs if it.name in seed and it.graph is self._facts.root], numbers
            )
            return
        outer = (self._branches[body].condition(self._facts) for body in self._facts.scopes(branch.body)[1:-1])
        held = {atom: known[atom] for it in outer if it is not None for atom in symbols(it) if atom in known}
        for change in islice(_solutions(condition, known, numbers), 6):
            yield from islice(self._at(seed, turn, held | change), 13)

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
                arrays[name] = (
                    np.array([dims.evaluate(it, known) for it in elements]).astype(like.dtype).reshape(like.shape)
                )
        sizes = {atom: size for atom, size in wanted.items() if self._facts.origins[atom][1] is not None}
        if all(self._symbols_in(seed)[atom] == size for atom, size in sizes.items()):
            yield {**seed, **arrays}
        if max(sizes.values(), default=0) <= _ALWAYS_AFFORDABLE or self._maker.sizes.is_affordable(sizes):
            yield from self._maker.at_sizes(turn, sizes, arrays)


def _cone(owner: ir.Node) -> tuple[list[ir.Value], list[float]]:
    """The inputs that decide the node's course, and the numbers that they meet on the way."""
    reached = [it for it in owner.inputs[: 2 if owner.op_type == "Loop" else 1] if it is not None]
    numbers: list[float] = []
    for value in reached:
        if (tensor := constants.tensor_of(value)) is not None:
            numbers += (
                tensor.numpy().ravel().tolist() if tensor.size <= 8 and tensor.dtype != ir.DataType.STRING else []
            )
        elif (node := value.producer()) is not None and len(reached) < _LARGEST_CONE:
            reached += [it for it in dict.fromkeys(walk.operands(node)) if it not in reached]
    usable = (it for it in dict.fromkeys(numbers) if not isinstance(it, complex) and abs(it) <= _LARGEST_NUMBER)
    return [it for it in reached if it.is_graph_input()], list(usable)


def _solutions(condition: Dim, known: Sizes, numbers: Sequence[float]) -> Iterator[Sizes]:
    """Changes that make the condition hold: of one symbol, and then of all."""
    atoms = sorted(symbols(condition), key=lambda atom: atom.key)
    near = list(dict.fromkeys([*(int(it) + step for step in (0, 1, -1) for it in numbers), 2, 1, 0]))

    def within(atom: Atom, values: Sequence[int]) -> list[int]:
        """An empty axis shows little, so a size of 0 comes last."""
        return sorted((it for it in dict.fromkeys(values) if atom.low <= it <= atom.high), key=lambda it: it == 0)

    single = ({atom: it} for atom in atoms for it in within(atom, [*near, *_SEARCHED]))
    joint = (dict(zip(atoms, each, strict=True)) for each in product(*(within(it, [known[it], *near]) for it in atoms)))
    for change in chain(single, islice(joint, _MOST_COMBINATIONS * (len(atoms) > 1))):
        try:
            if dims.evaluate(condition, known | change) > 0:
                yield {atom: known[atom] for atom in atoms} | change
        except ZeroDivisionError:
            continue


def _with_other_data(seed: Feed, inputs: Sequence[ir.Value], numbers: Sequence[float]) -> Iterator[Feed]:
    """The seed with one input moved to or past a number that it may be compared with, the mildest change first."""
    centres = [
        *(it + step for it in numbers[:3] for step in (0, 1, -1)),
        0,
        1,
        -1,
        *(2 * it for it in numbers[:3]),
        30,
        -30,
    ]
    arrays = {it.name or "": data for it in inputs if isinstance(data := seed[it.name or ""], np.ndarray)}
    arrays = {name: data for name, data in arrays.items() if data.dtype.kind in "biuf"}
    for is_shift, centre in chain(
        product([True], dict.fromkeys(centres)), product([False], dict.fromkeys([*numbers[:3], 0, 1]))
    ):
        for name, data in arrays.items():
            spread = data * (is_shift and data.dtype.kind == "f" and data.size > 1)
            yield {**seed, name: np.asarray(spread + np.float64(centre)).astype(data.dtype)}
