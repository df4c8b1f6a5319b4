"""The search, with errors that do not follow the prediction."""

import math

import pytest

from onnxkit.compress.search.climb import Search
from onnxkit.compress.search.frontier import Frontier, Option
from onnxkit.metrics.scoring import Score

DEPTH = 40


@pytest.fixture(scope="module")
def frontier():
    options = {
        index: [Option("float", 1 / DEPTH, 0), Option("int8", 0.7 / DEPTH, (0.001 * (DEPTH - index)) ** 2)]
        for index in range(DEPTH)
    }
    return Frontier(options)


def climbed(frontier, measure, **settings):
    search = Search(lambda it: Score({"y": measure(it)}, upper_bound=measure(it)), 0.05, power=2, trials=12, **settings)
    search.climb(frontier)
    return search


def test_the_least_sensitive_layers_come_first(frontier):
    assert [step.part for step in frontier.steps[:2]] == [39, 38]


@pytest.mark.parametrize("factor", [0.5, 1, 4])
def test_a_biased_prediction_is_corrected_in_a_few_trials(frontier, factor):
    search = climbed(frontier, lambda it: factor * math.sqrt(it.variance))
    assert 0.035 < factor * math.sqrt(search.best.variance) <= 0.05
    assert len(search.tried) <= 3


@pytest.mark.parametrize("cliff", [39, 38, 31])
def test_a_cliff_that_was_not_predicted_is_never_crossed(frontier, cliff):
    search = climbed(frontier, lambda it: math.inf if it.choices[cliff] == "int8" else math.sqrt(it.variance))
    assert search.best.choices[cliff] == "float"
    assert len(search.best.differences(frontier.start)) >= 7


def test_a_cautious_climb_keeps_the_prediction_within_the_budget_too(frontier):
    assert 0.04 < math.sqrt(climbed(frontier, lambda it: 0.001, is_cautious=True).best.variance) <= 0.05


def test_an_earlier_error_leaves_less_room(frontier):
    search = climbed(frontier, lambda it: math.sqrt(0.04**2 + it.variance), floor=0.04)
    assert 0.02 < math.sqrt(search.best.variance) <= 0.03
