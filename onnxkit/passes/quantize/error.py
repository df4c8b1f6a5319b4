"""The one number that the budget bounds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxkit.runtime.session import Outputs
from onnxkit.verify.difference import Tolerance, compare


def output_error(expected: Outputs, actual: Outputs) -> float:
    """The largest relative L2 error of a float output; for a model without one, the share of elements that change.

    Labels and indices flip at near ties under any rounding, so where there are scores, the scores are judged.
    """
    pairs = [pair for name in expected for pair in _arrays(expected[name], actual[name])]
    if any(want.shape != got.shape for want, got in pairs):
        return math.inf
    if floats := [compare(want, got, Tolerance()) for want, got in pairs if want.dtype.kind in "fV"]:
        return max(math.inf if difference.mismatch else difference.relative_l2 for difference in floats)
    return max((float(np.mean(want != got)) for want, got in pairs if want.size), default=0.0)


def _arrays(expected: Any, actual: Any) -> Iterator[tuple[Any, Any]]:
    """Looks inside sequences and maps."""
    if isinstance(expected, dict):
        expected, actual = np.array(list(expected.values())), np.array(list(actual.values()))
    if not isinstance(expected, list):
        yield np.asarray(expected), np.asarray(actual)
    elif len(expected) != len(actual):
        yield np.empty(len(expected)), np.empty(len(actual))
    else:
        for want, got in zip(expected, actual, strict=True):
            yield from _arrays(want, got)
