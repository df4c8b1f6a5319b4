"""What becomes of a size's formula once some of its symbols have an upper bound."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import reduce
from itertools import product as each_combination

from onnxkit.shapes import dims
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.polynomial import Atom, Dim, Sizes, product, symbols, terms_of

_MOST_TRIED = 4096
"""A size that does not simply rise is periodic, so its greatest value is among this many near the bound."""
_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "min": dims.minimum,
    "max": dims.maximum,
    "floordiv": dims.floor_divide,
    "broadcast": dims.broadcast,
}


class SizeLimits:
    def __init__(self, mosts: Mapping[Atom, int]) -> None:
        """The symbols learn their bounds, so that inference proves more. None may have been used yet."""
        self.mosts = dict(mosts)
        for symbol, most in mosts.items():
            symbol.high = most
        self._padded: dict[Dim, Dim] = {}

    def is_bounded(self, size: Dim) -> bool:
        return not isinstance(size, int) and not symbols(size).isdisjoint(self.mosts)

    def padded(self, size: Dim) -> Dim:
        """The fixed size that holds this one on every run. Symbols without a bound stay in it."""
        if not self.is_bounded(size):
            return size
        if size not in self._padded:
            is_searched = self.is_closed(size) and not _rises(size)
            self._padded[size] = max(self.values(size)) if is_searched else substituted(size, self.mosts)
        return self._padded[size]

    def closed_sizes(self) -> list[Dim]:
        """The sizes that were padded so far, and that the bounded ones alone decide."""
        return list(filter(self.is_closed, self._padded))

    def rising_sizes(self) -> list[Dim]:
        """Those closed sizes that only grow with the bounded ones, and are not 0 at the bounds."""
        return [size for size in self.closed_sizes() if _rises(size) and self._padded[size] != 0]

    def is_closed(self, size: Dim) -> bool:
        """Whether the size varies, and the bounded ones alone decide it."""
        return self.is_bounded(size) and symbols(size) <= self.mosts.keys()

    def decided(self, demands: Iterable[Demand]) -> list[Demand]:
        """Those that the bounded sizes alone decide, each once."""
        distinct = {(demand.left, demand.relation, demand.right): demand for demand in demands}
        return [each for each in distinct.values() if symbols(each.left) | symbols(each.right) <= self.mosts.keys()]

    def values(self, size: Dim) -> set[int]:
        """The values that a size of bounded symbols takes near their bounds, and near their least."""
        return {dims.evaluate(size, setting) for setting in self._settings(symbols(size))}

    def reach_of_one(self, size: Dim, others: Collection[Dim]) -> int | None:
        """The most that any of the others is while this size is 1. None if that is not known."""
        rivals = [other for other in others if not dims.at_least(size, other)]
        if not rivals or dims.at_least(size, 2):
            return 1
        if not (used := symbols(size).union(*map(symbols, rivals))) <= self.mosts.keys():
            return None
        settings = (setting for setting in self._settings(used) if dims.evaluate(size, setting) == 1)
        return max([1, *(dims.evaluate(other, setting) for setting in settings for other in rivals)])

    def _settings(self, used: Collection[Atom]) -> Iterator[Sizes]:
        ordered = sorted(used, key=lambda symbol: symbol.key)
        each = round(_MOST_TRIED ** (1 / len(used))) // 2 if used else 1
        ranges = []
        for symbol in ordered:
            every = range(int(symbol.low), self.mosts[symbol] + 1)
            ranges.append({*every[:each], *every[-each:]})
        return (dict(zip(ordered, numbers, strict=True)) for numbers in each_combination(*ranges))


def _rises(size: Dim) -> bool:
    def atom_rises(atom: Atom) -> bool:
        if atom.function == "floordiv":
            return isinstance(atom.arguments[1], int) and _rises(atom.arguments[0])
        return atom.function in ("", "min", "max", "broadcast") and all(map(_rises, atom.arguments))

    def term_rises(atoms: tuple[Atom, ...], factor: int) -> bool:
        is_natural = len(atoms) == 1 or all(atom.low >= 0 for atom in atoms)
        return factor > 0 and is_natural and all(map(atom_rises, atoms))

    return all(term_rises(atoms, factor) for atoms, factor in terms_of(size).items() if atoms)


def substituted(size: Dim, numbers: Mapping[Atom, Dim]) -> Dim:
    def value_of(atom: Atom) -> Dim:
        if atom.symbols.isdisjoint(numbers):
            return atom.as_dim()
        if not atom.function:
            return numbers[atom]
        arguments = [substituted(argument, numbers) for argument in atom.arguments]
        if atom.function == "is_zero":
            return dims.equal(arguments[0], 0)
        if atom.function == "is_negative":
            return dims.less(arguments[0], 0)
        return reduce(_FUNCTIONS[atom.function], arguments)

    terms = (product([factor, *map(value_of, atoms)]) for atoms, factor in terms_of(size).items())
    return sum(terms, start=0)


def formula(size: Dim, names: Mapping[Atom, str]) -> str:
    """The size in Python's syntax."""

    def spelled(atom: Atom) -> str:
        arguments = [formula(argument, names) for argument in atom.arguments]
        match atom.function:
            case "":
                return names[atom]
            case "floordiv":
                return "({} // {})".format(*(text if " " not in text else f"({text})" for text in arguments))
            case "is_zero" | "is_negative":
                return f"({arguments[0]} {'==' if atom.function == 'is_zero' else '<'} 0)"
        return f"{'min' if atom.function == 'min' else 'max'}({', '.join(arguments)})"

    text = ""
    for atoms, factor in sorted(terms_of(size).items(), key=lambda term: (not term[0], term[1] < 0)):
        numbers = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
        text += f" {'-' if factor < 0 else '+'} {' * '.join([*numbers, *map(spelled, atoms)])}"
    return text[3:] if text[1] == "+" else f"-{text[3:]}"
