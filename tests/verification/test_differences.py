"""How two outputs are compared."""

import numpy as np
import pytest

from onnxkit.metrics.tolerance import Tolerance, compare

NAN, INF, LOW = np.nan, np.inf, np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("expected", "actual", "passed"),
    [
        ([1000, 0], [1000, 0.05], True),
        ([1e-6, 0], [1e-6, 1e-8], False),
        ([0, 0], [0, 1e-9], False),
        ([NAN, INF, -INF, 1], [NAN, INF, -INF, 1], True),
        ([NAN, 1], [1, NAN], False),
        ([1, 1], [NAN, 1], False),
        ([NAN, 1], [1, 1], False),
        ([INF, 1], [-INF, 1], False),
        ([INF, 1], [3e38, 1], False),
        ([INF, 1], [INF, 2], False),
        ([LOW, 1], [LOW, 2], False),
        ([LOW, 1], [-INF, 1], False),
        ([], [], True),
        ([1, 2], [[1, 2]], False),
    ],
)
def test_floats_compare_by_scale_and_non_numbers_by_position(expected, actual, passed):
    assert compare(np.float32(expected), np.float32(actual), Tolerance()).passed is passed


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (np.array([10**15]), np.array([10**15 + 1])),
        (np.array([1], np.int64), np.array([1], np.int32)),
        (np.array([True]), np.array([False])),
        (np.array(["a"], object), np.array(["b"], object)),
        ([np.ones(2)], [np.ones(2), np.ones(2)]),
        ([{"a": 0.5}], [{"b": 0.5}]),
        ([{"a": 0.5}], [{"a": 0.6}]),
        (None, np.ones(1)),
    ],
)
def test_other_types_and_containers(expected, actual):
    assert compare(expected, expected, Tolerance()).passed
    assert not compare(expected, actual, Tolerance()).passed


def test_the_figures():
    difference = compare(np.float32([3, 4]), np.float32([4, 3]), Tolerance())
    assert (difference.max_abs_error, difference.relative_error) == (1, 0.25)
    assert (difference.relative_l2, difference.cosine) == pytest.approx((2**0.5 / 5, 24 / 25))
