"""The simple formulas of the sizes that give a number as each export has it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.rewrite import Builder
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim

Samples: TypeAlias = Mapping[Dim, Sequence[int]]
"""For each size, what it is in each export."""

_DIVISORS = (*range(1, 17), 32, 64, 128)
_LARGEST_NUMERATOR = 8
_SIMPLE_DIVISOR = 4


@dataclass(frozen=True)
class SizeFit:
    """A formula of the sizes that gives a number in every export."""

    size: Dim
    cost: int
    """How many numbers had to be chosen to make it fit."""


def linear_fits(numbers: Sequence[int], sizes: Samples) -> Iterator[SizeFit]:
    """The formulas of the form `offset + size * p / q`, rounded down or up, that give these numbers."""
    for size, samples in sizes.items():
        low, high = (samples.index(extreme(samples)) for extreme in (min, max))
        if low == high:
            continue
        slope = (numbers[high] - numbers[low]) / (samples[high] - samples[low])
        sign = -1 if slope < 0 else 1
        for divisor in _DIVISORS:
            factor = max(round(abs(slope) * divisor), 1)
            if divisor > 1 and (factor > _LARGEST_NUMERATOR or math.gcd(factor, divisor) > 1):
                continue
            for rounding in dict.fromkeys((0, divisor - 1)):
                scaled = [sign * ((sample * factor + rounding) // divisor) for sample in samples]
                offsets = {number - part for number, part in zip(numbers, scaled, strict=True)}
                if len(offsets) == 1:
                    offset = offsets.pop()
                    formula = dims.floor_divide(size * factor + rounding, divisor) * sign + offset
                    yield SizeFit(formula, _cost(factor, divisor, offset))


def _cost(factor: int, divisor: int, offset: int) -> int:
    """Halving and doubling are so common that they are free beside an offset. 3/4 counts as one number."""
    if offset and factor * divisor == 2:
        return 1
    if not offset and divisor <= _SIMPLE_DIVISOR:
        return int((factor, divisor) != (1, 1))
    return (factor > 1) + (divisor > 1) + (offset != 0)


def remainder_fits(numbers: Sequence[int], size: Dim, samples: Sequence[int]) -> Iterator[SizeFit]:
    """The formulas that give these numbers as what the size lacks to the next multiple of some step."""
    common = math.gcd(*(sample + number for sample, number in zip(samples, numbers, strict=True)))
    if min(numbers) < 0:
        return
    for step in range(max(*numbers, 1) + 1, common + 1):
        if common % step == 0:
            yield SizeFit(dims.ceil_divide(size, step) * step - size, 1)


def multiple_fits(numbers: Sequence[int], size: Dim, samples: Sequence[int]) -> Iterator[SizeFit]:
    """The formulas that give these numbers as the size, rounded down to a multiple of some step."""
    cuts = [sample - number for sample, number in zip(samples, numbers, strict=True)]
    common = math.gcd(*numbers)
    if min(cuts) < 0 or len(set(cuts)) == 1:
        return
    for step in range(max(cuts) + 1, common + 1):
        if common % step == 0:
            yield SizeFit(dims.floor_divide(size, step) * step, 1)


@dataclass(frozen=True)
class _SizeFunction:
    spelling: str
    compute: Callable[[float], float]
    build: Callable[[Builder, ir.Value], ir.Value]


SIZE = _SizeFunction("{}", lambda n: n, lambda b, n: n)
RECIPROCAL = _SizeFunction("1/{}", lambda n: 1 / n, lambda b, n: b.Reciprocal(n))
_CURVES = (
    SIZE,
    RECIPROCAL,
    _SizeFunction("sqrt({})", math.sqrt, lambda b, n: b.Sqrt(n)),
    _SizeFunction("1/sqrt({})", lambda n: n**-0.5, lambda b, n: b.Reciprocal(b.Sqrt(n))),
    _SizeFunction("({} - 1)", lambda n: n - 1, lambda b, n: b.Sub(n, 1.0)),
    _SizeFunction("1/({} - 1)", lambda n: 1 / (n - 1), lambda b, n: b.Reciprocal(b.Sub(n, 1.0))),
    _SizeFunction("{0}/({0} - 1)", lambda n: n / (n - 1), lambda b, n: b.Div(n, b.Sub(n, 1.0))),
    _SizeFunction("({0} - 1)/{0}", lambda n: (n - 1) / n, lambda b, n: b.Div(b.Sub(n, 1.0), n)),
    _SizeFunction("log({})", math.log, lambda b, n: b.Log(n)),
    _SizeFunction("1/log({})", lambda n: 1 / math.log(n), lambda b, n: b.Reciprocal(b.Log(n))),
    _SizeFunction("{}^2", lambda n: n * n, lambda b, n: b.Mul(n, n)),
    _SizeFunction("1/{}^2", lambda n: n**-2, lambda b, n: b.Reciprocal(b.Mul(n, n))),
)


@dataclass(frozen=True)
class Scale:
    """A real number that follows from a size: a factor times a curve of it."""

    size: Dim
    curve: _SizeFunction = SIZE
    factor: float = 1.0

    def at(self, size: int) -> float:
        return self.factor * self.curve.compute(max(size, 2))

    def spelled(self, size: str) -> str:
        curve = self.curve.spelling.format(size if size.isidentifier() or self.curve is SIZE else f"({size})")
        return curve if self.factor == 1 else f"{self.factor:.6g} * {curve}"

    def build(self, b: Builder, size: ir.Value) -> ir.Value:
        """The number in float32, from the size as an integer."""
        curve = self.curve.build(b, b.Cast(size, to=ir.DataType.FLOAT.value))
        return curve if self.factor == 1 else b.Mul(curve, self.factor)


def scale_fits(numbers: Sequence[float], sizes: Samples, tolerance: float) -> list[Scale]:
    """The curves that give these numbers, those without a factor first. Any one number has a factor that fits."""
    plain = []
    scaled = []
    for size, samples in sizes.items():
        for curve in _CURVES:
            if min(samples) < 2 and curve not in (SIZE, RECIPROCAL):
                continue
            factors = [number / curve.compute(max(sample, 1)) for number, sample in zip(numbers, samples, strict=True)]
            if all(math.isclose(factor, 1, rel_tol=tolerance) for factor in factors):
                plain.append(Scale(size, curve))
            elif len(set(numbers)) > 1 and all(math.isclose(own, factors[0], rel_tol=tolerance) for own in factors):
                scaled.append(Scale(size, curve, factors[0]))
    return plain + scaled
