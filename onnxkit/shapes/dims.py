"""The functions of sizes that are not polynomials. Each simplifies where it can prove that it may."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import TypeAlias

from onnxkit.shapes.polynomial import (
    Atom,
    Dim,
    Polynomial,
    TooComplexError,
    bounds,
    common_factor,
    exact_quotient,
    from_terms,
    lone_atom,
    terms_of,
)

Shape: TypeAlias = tuple[Dim, ...]

LARGEST_SIZE = 2**31 - 1
"""No dynamic axis is assumed to be longer. Exporters write this number to mean "to the end"."""

_PROOF_DEPTH = 3
_MOST_SYMBOLS = 64


def _apply(function: str, arguments: Iterable[Dim], low: float, high: float) -> Dim:
    given = tuple(arguments)
    if low == high:
        return int(low)
    atom = Atom(f"{function}({','.join(map(repr, given))})", low, high, function, given)
    if len(atom.symbols) > _MOST_SYMBOLS:
        raise TooComplexError
    return atom.as_dim()


def at_least(left: Dim, right: Dim) -> bool:
    """Whether `left >= right` on every run."""
    if isinstance(left, int) and isinstance(right, int):
        return left >= right
    return _nonnegative(left - right, _PROOF_DEPTH)


def _nonnegative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    for monomial, factor in terms_of(dim).items():
        if len(monomial) != 1:
            continue
        atom = monomial[0]
        rest = dim - atom.as_dim() * factor
        if atom.function in ("min", "max"):
            enough = any if (atom.function == "max") == (factor > 0) else all
            if enough(_nonnegative(rest + argument * factor, depth - 1) for argument in atom.arguments):
                return True
        elif atom.function == "floordiv" and isinstance(divisor := atom.arguments[1], int):
            # n - (d - 1) <= d * floor(n / d) <= n
            multiple = atom.arguments[0] - (divisor - 1 if factor > 0 else 0)
            if _nonnegative(rest * divisor + multiple * factor + divisor - 1, depth - 1):
                return True
    return False


def is_nonzero(dim: Dim) -> bool:
    low, high = bounds(dim)
    return low > 0 or high < 0


def never_falls(dim: Dim) -> bool:
    """Whether the size can only rise as its symbols do."""

    def rises(atom: Atom) -> bool:
        if atom.function == "floordiv":
            return isinstance(atom.arguments[1], int) and never_falls(atom.arguments[0])
        return atom.function in ("", "min", "max") and all(map(never_falls, atom.arguments))

    terms = terms_of(dim).items()
    return all(not atoms or (factor > 0 and len(atoms) == 1 and rises(atoms[0])) for atoms, factor in terms)


def vanishes_with(dim: Dim, cause: Dim) -> bool:
    """Whether `dim` is zero on every run on which `cause` is."""
    if is_nonzero(cause) or dim == cause:
        return True
    if len(terms := terms_of(cause)) == 1 and cause:
        suspects = [atom.as_dim() for atom in next(iter(terms)) if atom.low <= 0]
        return all(exact_quotient(dim, suspect) is not None for suspect in suspects)
    return exact_quotient(dim * common_factor(cause), cause) is not None


def minimum(left: Dim, right: Dim) -> Dim:
    if at_least(right, left):
        return left
    if at_least(left, right):
        return right
    lows, highs = zip(bounds(left), bounds(right), strict=True)
    return _apply("min", sorted((left, right), key=repr), min(lows), min(highs))


def maximum(left: Dim, right: Dim) -> Dim:
    if at_least(left, right):
        return left
    if at_least(right, left):
        return right
    lows, highs = zip(bounds(left), bounds(right), strict=True)
    return _apply("max", sorted((left, right), key=repr), max(lows), max(highs))


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Python's `//`, for runs on which the divisor is not zero."""
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    if isinstance(divisor, Polynomial):
        low, high = bounds(dividend) if at_least(divisor, 0) else (-math.inf, math.inf)
        low, high = 0 if at_least(dividend, 0) and at_least(divisor, 0) else min(low, 0), max(high, 0)
        return _apply("floordiv", (dividend, divisor), low, high)
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor <= 0:
        return floor_divide(-dividend, -divisor) if divisor else 1 // divisor
    terms = dividend.terms.items()
    whole = from_terms({atoms: factor // divisor for atoms, factor in terms if not atoms or not factor % divisor})
    rest = dividend - whole * divisor
    if (shared := math.gcd(common_factor(rest), divisor)) > 1:
        return whole + floor_divide(floor_divide(rest, shared), divisor // shared)
    inner = lone_atom(rest - (offset := terms_of(rest).get((), 0)))
    if inner and inner.function == "floordiv" and isinstance(first := inner.arguments[1], int):
        return whole + floor_divide(inner.arguments[0] + offset * first, first * divisor)
    low, high = (bound // divisor if math.isfinite(bound) else bound for bound in bounds(rest))
    return whole + _apply("floordiv", (rest, divisor), low, high)


def ceil_divide(dividend: Dim, divisor: int) -> Dim:
    """The quotient rounded up, for a positive divisor."""
    return floor_divide(dividend + (divisor - 1), divisor)


def broadcast(left: Dim, right: Dim) -> Dim:
    """The size that two axes broadcast to. Either may be 1 at run time, so it proves nothing about them."""
    if left == right or right == 1:
        return left
    if left == 1:
        return right
    for dim in sorted((left, right), key=lambda dim: isinstance(dim, Polynomial)):
        if isinstance(dim, int) or bounds(dim)[0] > 1:
            return dim
    members = {member for dim in (left, right) for member in _broadcast_members(dim)}
    members -= {member for member in members if _is_capped_copy(member, members)}
    if len(members) == 1:
        return members.pop()
    lows, highs = zip(*map(bounds, members), strict=True)
    return _apply("broadcast", sorted(members, key=repr), max(0, min(lows)), max(highs))


def _broadcast_members(dim: Dim) -> Shape:
    atom = lone_atom(dim)
    return atom.arguments if atom and atom.function == "broadcast" else (dim,)


def _is_capped_copy(dim: Dim, others: set[Dim]) -> bool:
    """`min(n, 512)` broadcasts against n only when it is n, and `min(n, 1)` gives n anyway."""
    atom = lone_atom(dim)
    if not atom or atom.function != "min":
        return False
    return any(size in others and at_least(cap, 1) for size, cap in (atom.arguments, atom.arguments[::-1]))


def equal(left: Dim, right: Dim) -> Dim:
    """1 or 0."""
    difference = left - right
    if not difference or not (
        _nonnegative(difference - 1, _PROOF_DEPTH) or _nonnegative(-difference - 1, _PROOF_DEPTH)
    ):
        return _apply("is_zero", (min(difference, -difference, key=repr),), 0, 1) if difference else 1
    return 0


def less(left: Dim, right: Dim) -> Dim:
    """1 or 0."""
    if at_least(left, right):
        return 0
    return 1 if at_least(right, left + 1) else _apply("is_negative", (left - right,), 0, 1)


def choose(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if isinstance(condition, int):
        return if_true if condition else if_false
    atom = lone_atom(condition)
    gap = if_true - if_false
    if atom and atom.function == "is_zero" and atom.arguments[0] in (gap, -gap):
        return if_false
    return if_false + condition * gap


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "floordiv": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
    "is_zero": lambda number: int(number == 0),
    "is_negative": lambda number: int(number < 0),
}


def evaluate(dim: Dim, sizes: Mapping[Atom, int]) -> int:
    """The size on a run, given the value of each of its symbols."""
    return dim if isinstance(dim, int) else _evaluated(dim, ChainMap({}, sizes))  # type: ignore[arg-type]


def _evaluated(dim: Dim, known: MutableMapping[Atom, int]) -> int:
    total = 0
    for atoms, factor in terms_of(dim).items():
        for atom in atoms:
            if atom not in known:
                known[atom] = _FUNCTIONS[atom.function](*(_evaluated(argument, known) for argument in atom.arguments))
            factor *= known[atom]
        total += factor
    return total


def static(shape: Iterable[Dim] | None) -> list[int] | None:
    """The sizes as integers, when none is symbolic."""
    if shape is None:
        return None
    dims = list(shape)
    numbers = [dim for dim in dims if isinstance(dim, int)]
    return numbers if len(numbers) == len(dims) else None


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape != result[(start := len(result) - len(shape)) :]:
            result = (*result[:start], *map(broadcast, result[start:], shape))
    return result


def fits_into(shape: Shape, target: Shape) -> bool:
    """Whether broadcasting `shape` against `target` leaves `target` as it is."""
    return broadcast_shapes(target, shape) == target
