"""Integer polynomials over atoms, kept in one canonical form so that equal sizes compare equal."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import TypeAlias

_LONGEST_KEY = 120
_MOST_TERMS = 32
_MOST_FACTORS = 16
_by_key = attrgetter("key")


class Atom:
    """An integer that is not a sum or a product: a symbol, or a function such as `min` of other sizes."""

    __slots__ = ("arguments", "function", "high", "is_flag", "key", "low", "symbols")

    def __init__(self, key: str, low: float, high: float, function: str = "", arguments: tuple[Dim, ...] = ()) -> None:
        self.key = _shortened(key)
        self.low = low
        self.high = high
        self.is_flag = (low, high) == (0, 1)
        self.function, self.arguments = function, arguments
        self.symbols: frozenset[Atom] = frozenset().union(*map(symbols, arguments)) if function else frozenset({self})

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def as_dim(self) -> Polynomial:
        return Polynomial({(self,): 1})


Monomial: TypeAlias = tuple[Atom, ...]
Sizes: TypeAlias = dict[Atom, int]
"""The value of each symbol on one run."""
Terms: TypeAlias = dict[Monomial, int]


class TooComplexError(ArithmeticError):
    """A size has grown past what is worth tracking; whoever asked treats it as unknown."""


class Polynomial:
    """A size that is known only when the model runs. `==` means equal on every run."""

    __slots__ = ("_multiples", "key", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._multiples: dict[int, Polynomial] = {}
        spelled = ["*".join((str(factor), *map(_by_key, atoms))) for atoms, factor in terms.items()]
        self.key = _shortened("+".join(sorted(spelled)))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Polynomial and self.key == other.key

    def __repr__(self) -> str:
        return self.key.removeprefix("1*")

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms.items(), *terms_of(other).items())) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Polynomial):
            return self._times(other)
        pairs = ((mine, theirs) for mine in self.terms.items() for theirs in other.terms.items())
        return _collect((_merged(left, right), a * b) for (left, a), (right, b) in pairs)

    def _times(self, number: int) -> Dim:
        """Every layer asks for the same few multiples."""
        if number in (0, 1):
            return self if number else 0
        if number not in self._multiples:
            self._multiples[number] = Polynomial({atoms: factor * number for atoms, factor in self.terms.items()})
        return self._multiples[number]

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other


Dim: TypeAlias = int | Polynomial


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Polynomial) else {(): dim}


def from_terms(terms: Terms) -> Dim:
    return _collect(terms.items())


def atoms(dim: Dim) -> Iterator[Atom]:
    return (atom for monomial in terms_of(dim) for atom in monomial)


def symbols(dim: Dim) -> frozenset[Atom]:
    """Every symbol that the size depends on."""
    return frozenset().union(*(atom.symbols for atom in atoms(dim)))


def lone_atom(dim: Dim) -> Atom | None:
    if isinstance(dim, Polynomial) and len(dim.terms) == 1:
        ((monomial, factor),) = dim.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def bounds(dim: Dim) -> tuple[float, float]:
    """A range that the size lies in, by interval arithmetic."""
    if not isinstance(dim, Polynomial):
        return dim, dim
    lowest: float = 0
    highest: float = 0
    for monomial, factor in dim.terms.items():
        low: float = factor
        high: float = factor
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in (low, high) for b in (atom.low, atom.high)]
            low = min(corners)
            high = max(corners)
        lowest, highest = lowest + low, highest + high
    return lowest, highest


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if not divisor:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    if dividend == divisor:
        return 1
    if isinstance(dividend, int):
        return None if dividend else 0
    if isinstance(divisor, int):
        terms = dividend.terms.items()
        return (
            None
            if any(factor % divisor for _, factor in terms)
            else Polynomial({atoms: factor // divisor for atoms, factor in terms})
        )
    lead, lead_factor = _leading_term(divisor)
    quotient: Dim = 0
    for _ in range(_MOST_TERMS + 1):
        if not dividend:
            return quotient
        monomial, factor = _leading_term(dividend)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % lead_factor:
            return None
        step = from_terms({tuple(rest): factor // lead_factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return None


def product(dims: Iterable[Dim]) -> Dim:
    factor = 1
    result: Dim | None = None
    for dim in dims:
        if isinstance(dim, int):
            factor *= dim
        else:
            result = dim if result is None else result * dim
    return factor if result is None else result * factor


def common_factor(dim: Dim) -> int:
    return math.gcd(*terms_of(dim).values())


def _leading_term(dim: Dim) -> tuple[Monomial, int]:
    return max(terms_of(dim).items(), key=lambda term: (len(term[0]), [atom.key for atom in reversed(term[0])]))


def _merged(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    if len(left) + len(right) > _MOST_FACTORS:
        raise TooComplexError
    # A flag is 0 or 1, so it is its own square.
    return tuple(sorted((*left, *(atom for atom in right if not (atom.is_flag and atom in left))), key=_by_key))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: Terms = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    sums = {monomial: factor for monomial, factor in sums.items() if factor}
    if len(sums) > _MOST_TERMS:
        raise TooComplexError
    return Polynomial(sums) if any(sums) else sums.get((), 0)


def _shortened(key: str) -> str:
    """Sizes nest as deep as the graph, and their keys must not."""
    return key if len(key) <= _LONGEST_KEY else "#" + hashlib.sha256(key.encode()).hexdigest()[:32]
