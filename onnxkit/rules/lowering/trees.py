"""Tree ensembles as tensors: every test is made at once, and a leaf is reached if all the tests on its path agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.classical import best_labels, listed, rows_of, transformed
from onnxkit.rules.lowering.cutting import LARGEST_TABLE, joined, padded
from onnxkit.rules.lowering.signatures import require

_FLOAT = ir.DataType.FLOAT
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
"""In the order in which TreeEnsemble numbers them."""
_MISSING = "missing_value_tracks_true"
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


class _Leaf(NamedTuple):
    row: int
    """In the forest's votes."""


@dataclass(frozen=True)
class _Test:
    feature: int
    mode: str
    thresholds: Sequence[float]
    """One, or the members of a set."""
    holds_if_missing: bool
    children: tuple[int | _Leaf, int | _Leaf]
    """Where a row goes if the test holds, and if it does not. A number is the place of another test."""


@dataclass(frozen=True)
class _Forest:
    tests: Sequence[_Test]
    roots: Sequence[int | _Leaf]
    votes: Array
    """What each leaf adds to each score."""

    def paths(self) -> Iterator[tuple[_Leaf, list[int]]]:
        """Each way to a leaf. A step is a test's place if it holds, and that plus the number of tests if not."""
        pending: list[tuple[int | _Leaf, list[int]]] = [(root, []) for root in self.roots]
        steps = 0
        while pending:
            place, path = pending.pop()
            require((steps := steps + len(path)) <= LARGEST_TABLE, "its trees are too large")
            if isinstance(place, _Leaf):
                yield place, path
                continue
            if_true, if_false = self.tests[place].children
            pending += [(if_true, [*path, place]), (if_false, [*path, place + len(self.tests)])]


@lowering("ai.onnx.ml::TreeEnsemble")
def lower_tree_ensemble(b: Builder, node: ir.Node) -> Replacement:
    """TreeEnsemble that sums or averages is Gathers, comparisons and a MatMul with the leaves' weights."""
    aggregate = _AGGREGATES[b.attribute(node, "aggregate_function", 1)]
    transform = _TRANSFORMS[b.attribute(node, "post_transform", 0)]
    require(transform == "NONE" or b.attribute(node, "n_targets") > 1, "onnxkit cannot lower its transform")
    return transformed(b, _scores(b, node, _packed_forest(b, node), aggregate), transform)


@lowering("ai.onnx.ml::TreeEnsembleRegressor")
def lower_tree_regressor(b: Builder, node: ir.Node) -> Replacement:
    """So is TreeEnsembleRegressor without a transform."""
    require(b.attribute(node, "post_transform", "NONE") == "NONE", "onnxkit cannot lower its transform")
    forest = _listed_forest(b, node, "target", b.attribute(node, "n_targets", 1))
    return _scores(b, node, forest, b.attribute(node, "aggregate_function", "SUM"))


@lowering("ai.onnx.ml::TreeEnsembleClassifier")
def lower_tree_classifier(b: Builder, node: ir.Node) -> Replacement:
    """So is TreeEnsembleClassifier with three or more integer labels. The standard leaves the case of two open."""
    labels = listed(b, node, "classlabels_int64s")
    require(labels.size > 2, "it does not have three or more integer labels")
    scores = _scores(b, node, _listed_forest(b, node, "class", labels.size), "SUM")
    return best_labels(b, scores, labels), transformed(b, scores, b.attribute(node, "post_transform", "NONE"))


def _packed_forest(b: Builder, node: ir.Node) -> _Forest:
    """TreeEnsemble lists its tests and its leaves apart."""

    def children(side: str) -> list[int | _Leaf]:
        places, are_leaves = (listed(b, node, f"nodes_{side}{part}").tolist() for part in ("nodeids", "leafs"))
        return [_Leaf(place) if is_leaf else place for place, is_leaf in zip(places, are_leaves, strict=True)]

    members = listed(b, node, "membership_values")
    sets = (part[~np.isnan(part)].tolist() for part in np.split(members, np.flatnonzero(np.isnan(members))))
    modes, features, splits, missing = (
        listed(b, node, f"nodes_{name}").tolist() for name in ("modes", "featureids", "splits", _MISSING)
    )
    tests = []
    for place, pair in enumerate(zip(children("true"), children("false"), strict=True)):
        mode = _MODES[modes[place]]
        thresholds = next(sets) if mode == "BRANCH_MEMBER" else [splits[place]]
        tests.append(_Test(features[place], mode, thresholds, bool(missing and missing[place]), pair))

    weights = listed(b, node, "leaf_weights")
    votes = np.zeros((weights.size, b.attribute(node, "n_targets")))
    votes[np.arange(weights.size), listed(b, node, "leaf_targetids")] = weights
    return _Forest(tests, listed(b, node, "tree_roots").tolist(), votes)


def _listed_forest(b: Builder, node: ir.Node, voter: str, width: int) -> _Forest:
    """The older ops list all nodes together, by their tree's number and their own. A tree's first is its root."""
    trees, numbers, modes, features, thresholds, if_true, if_false, missing = (
        listed(b, node, f"nodes_{name}").tolist()
        for name in ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids", _MISSING)
    )
    inner = [row for row, mode in enumerate(modes) if mode != "LEAF"]
    rows = {key: row for row, key in enumerate(zip(trees, numbers, strict=True))}
    votes = np.zeros((len(modes), width))
    columns = (listed(b, node, f"{voter}_{name}").tolist() for name in ("treeids", "nodeids", "ids", "weights"))
    for tree, number, target, weight in zip(*columns, strict=True):
        votes[rows[tree, number], target] += weight

    places: dict[tuple[int, int], int | _Leaf] = {key: _Leaf(row) for key, row in rows.items()}
    places |= {(trees[row], numbers[row]): place for place, row in enumerate(inner)}
    tests = []
    for row in inner:
        children = places[trees[row], if_true[row]], places[trees[row], if_false[row]]
        tests.append(_Test(features[row], modes[row], [thresholds[row]], bool(missing and missing[row]), children))
    roots: dict[int, int | _Leaf] = {}
    for tree, number in zip(trees, numbers, strict=True):
        roots.setdefault(tree, places[tree, number])
    return _Forest(tests, list(roots.values()), votes)


def _scores(b: Builder, node: ir.Node, forest: _Forest, aggregate: str) -> ir.Value:
    x = rows_of(b, node)
    require(b.dtype(x) == _FLOAT and forest.tests, "it does not test floats")
    require(aggregate in ("SUM", "AVERAGE"), "it neither sums nor averages")
    leaves, paths = zip(*forest.paths(), strict=True)
    depth = max(map(len, paths))
    require(len(paths) * max(depth, forest.votes.shape[1]) <= LARGEST_TABLE, "its trees are too large")

    holds, columns = _outcomes(b, x, forest.tests)
    count = len(columns)
    # A short path is filled up with a last column that is always 1.
    agrees = padded(b, b.Concat(holds, b.Sub(1, holds), axis=1), {1: (0, 1)}, fill=1)
    column_of_step = np.array([*columns, *(column + count for column in columns), 2 * count], np.int32)
    steps = np.array([[*path, *[-1] * (depth - len(path))] for path in paths])
    is_reached = b.ReduceMin(b.Gather(agrees, b.constant(column_of_step[steps]), axis=1), axes=[2], keepdims=0)

    votes = forest.votes[[leaf.row for leaf in leaves]] / (len(forest.roots) if aggregate == "AVERAGE" else 1)
    scores = b.MatMul(is_reached, votes.astype(np.float32))
    return b.Add(scores, base.astype(np.float32)) if (base := listed(b, node, "base_values")).size else scores


def _outcomes(b: Builder, x: ir.Value, tests: Sequence[_Test]) -> tuple[ir.Value, list[int]]:
    """A column of ones and zeros for each test, and which column that is. Tests of one kind are made together."""
    groups: dict[tuple[str, bool], list[int]] = {}
    for place, test in enumerate(tests):
        groups.setdefault((test.mode, test.holds_if_missing), []).append(place)
    parts = [_outcomes_of_a_kind(b, x, [tests[place] for place in places]) for places in groups.values()]
    return joined(b, parts, 1), np.argsort([place for places in groups.values() for place in places]).tolist()


def _outcomes_of_a_kind(b: Builder, x: ir.Value, tests: Sequence[_Test]) -> ir.Value:
    mode, most = tests[0].mode, max(len(test.thresholds) for test in tests)
    require(all(len(test.thresholds) for test in tests), "it tests for an empty set")
    thresholds = np.array([np.resize(test.thresholds, most) for test in tests])
    require(np.array_equal(thresholds, thresholds.astype(np.float32)), "its thresholds are finer than float")
    values = b.Gather(x, b.constant(np.array([test.feature for test in tests], np.int32)), axis=1)

    if mode == "BRANCH_MEMBER":
        matches = b.Equal(b.Unsqueeze(values, axes=[2]), thresholds.astype(np.float32))
        holds = b.ReduceMax(b.Cast(matches, to=_FLOAT.value), axes=[2], keepdims=0)
    else:
        holds = b.Cast(_compared(b, mode, values, thresholds[:, 0].astype(np.float32)), to=_FLOAT.value)
    return b.Max(holds, b.Cast(b.IsNaN(values), to=_FLOAT.value)) if tests[0].holds_if_missing else holds


def _compared(b: Builder, mode: str, values: ir.Value, thresholds: Array) -> ir.Value:
    match mode:
        case "BRANCH_LT":
            return b.Less(values, thresholds)
        case "BRANCH_GT":
            return b.Greater(values, thresholds)
        case "BRANCH_EQ":
            return b.Equal(values, thresholds)
        case "BRANCH_NEQ":
            return b.Not(b.Equal(values, thresholds))
        case "BRANCH_LEQ":
            return b.LessOrEqual(values, thresholds)
    return b.GreaterOrEqual(values, thresholds)
