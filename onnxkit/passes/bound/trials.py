"""Chooses the true sizes at which a bounded model is verified."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterator, Sequence

from onnxkit.passes.bound.limits import SizeLimits
from onnxkit.shapes import dims
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.polynomial import Dim, Sizes

_MOST_SEARCHED = 4096
_MOST_TRIALS = 24
_FEWEST_BETWEEN = 3


def least_settings(demands: Sequence[Demand], limits: SizeLimits) -> list[Sizes]:
    """The least sizes at which inference sees nothing fail, and then larger ones, in case the runtime does."""
    least = dict(limits.mosts)
    for symbol, most in limits.mosts.items():
        sizes = range(int(symbol.low), min(most, int(symbol.low) + _MOST_SEARCHED))
        least[symbol] = next((size for size in sizes if _may_run(demands, limits, {**least, symbol: size})), most)
    found, step = [least], 1
    while found[-1] != limits.mosts:
        found.append({symbol: min(size + step, limits.mosts[symbol]) for symbol, size in least.items()})
        step *= 2
    return found


def trial_settings(demands: Sequence[Demand], limits: SizeLimits, strides: Collection[tuple[Dim, int]]) -> list[Sizes]:
    """The bounds, and sizes below them that leave each remainder under each stride."""
    closed = [(size, step) for size, step in strides if limits.is_closed(size)]
    chosen = [dict(limits.mosts)]

    def remainders(sizes: Sizes) -> set[tuple[Dim, int, int]]:
        return {(size, step, dims.evaluate(size, sizes) % step) for size, step in closed}

    seen = remainders(chosen[0])
    runnable = list(_drawn(demands, limits))
    while runnable and len(chosen) < _MOST_TRIALS:
        best = max(runnable, key=lambda sizes: len(remainders(sizes) - seen))
        if remainders(best) <= seen and len(chosen) > _FEWEST_BETWEEN:
            break
        chosen.append(best)
        runnable.remove(best)
        seen |= remainders(best)
    return chosen


def _drawn(demands: Sequence[Demand], limits: SizeLimits, count: int = 96) -> Iterator[Sizes]:
    """Settings in a seeded order. Where one does not run, each size in turn goes down to one that does."""
    chooser, found = random.Random(0), [dict(limits.mosts)]
    for _ in range(count):
        sizes = dict(limits.mosts)
        for symbol, most in limits.mosts.items():
            start = chooser.randint(int(symbol.low), most)
            below = range(start, max(int(symbol.low) - 1, start - _MOST_SEARCHED // count), -1)
            sizes[symbol] = next((size for size in below if _may_run(demands, limits, {**sizes, symbol: size})), most)
        if sizes not in found:
            found.append(sizes)
            yield sizes


def _may_run(demands: Sequence[Demand], limits: SizeLimits, sizes: Sizes) -> bool:
    """Engines do not agree on what a window or a mean makes of an empty tensor."""
    if any(dims.evaluate(size, sizes) < 1 for size in limits.rising_sizes()):
        return False
    return all(each.holds(dims.evaluate(each.left, sizes), dims.evaluate(each.right, sizes)) for each in demands)
