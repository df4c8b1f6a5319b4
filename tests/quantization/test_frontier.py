"""The search, with errors that do not follow the prediction."""

import pytest

from onnxkit.passes.frontier import Frontier, Option

DEPTH = 40


@pytest.fixture(scope="module")
def frontier():
    options = {
        index: [Option("float", 1 / DEPTH, 0), Option("int8", 0.7 / DEPTH, (0.001 * (DEPTH - index)) ** 2)]
        for index in range(DEPTH)
    }
    return Frontier(options)


def test_the_least_sensitive_layers_come_first(frontier):
    assert [step.part for step in frontier.steps[:2]] == [39, 38]


@pytest.mark.parametrize("factor", [0.5, 1, 4])
def test_a_biased_prediction_is_corrected_in_a_few_trials(frontier, factor):
    tried = []
    step = frontier.climb(0.05, lambda step: tried.append(step) or factor * frontier.predicted[step], is_cautious=False)
    assert factor * frontier.predicted[step] <= 0.05 < factor * frontier.predicted[step + 3]
    assert len(tried) <= 3


@pytest.mark.parametrize("cliff", [1, 2, 9])
def test_a_cliff_that_was_not_predicted_is_never_crossed(frontier, cliff):
    step = frontier.climb(0.05, lambda step: float("inf") if step >= cliff else 0.001, is_cautious=False)
    assert min(1, cliff - 1) <= step < cliff


def test_a_cautious_climb_keeps_the_prediction_within_the_budget_too(frontier):
    assert 0.04 < frontier.predicted[frontier.climb(0.05, lambda step: 0.001, is_cautious=True)] <= 0.05
