"""The search, with errors that do not follow the prediction."""

import math

import pytest

from onnxkit.compress.search.climb import Budget, Climb
from onnxkit.compress.search.compressor import Compressor
from onnxkit.compress.search.frontier import Frontier, PartOption
from onnxkit.compress.search.search import search
from onnxkit.compress.search.trials import TrialResult, Trials
from onnxkit.metrics.scoring import OutputError, Score

DEPTH = 40


@pytest.fixture(scope="module")
def frontier():
    options = {
        index: [PartOption("float", 1 / DEPTH, 0), PartOption("int8", 0.7 / DEPTH, (0.001 * (DEPTH - index)) ** 2)]
        for index in range(DEPTH)
    }
    return Frontier(options)


def climbed(frontier, measure, is_cautious=False, floor=0.0):
    budget = Budget(0.05, is_cautious=is_cautious)
    climb = Climb(lambda mix: Score([OutputError("y", measure(mix))], upper_bound=measure(mix)), budget, 12, floor)
    climb.ascend(frontier)
    return climb


def test_the_least_sensitive_layers_come_first(frontier):
    assert [step.part for step in frontier.steps[:2]] == [39, 38]


@pytest.mark.parametrize("factor", [0.5, 1, 4])
def test_a_biased_prediction_is_corrected_in_a_few_trials(frontier, factor):
    climb = climbed(frontier, lambda it: factor * math.sqrt(it.variance))
    assert 0.035 < factor * math.sqrt(climb.best.variance) <= 0.05
    assert len(climb.tried) <= 3


@pytest.mark.parametrize("cliff", [39, 38, 31])
def test_a_cliff_that_was_not_predicted_is_never_crossed(frontier, cliff):
    climb = climbed(frontier, lambda it: math.inf if it.choices[cliff] == "int8" else math.sqrt(it.variance))
    assert climb.best.choices[cliff] == "float"
    assert len(climb.best.differences(frontier.start)) >= 7


def test_a_cautious_climb_keeps_the_prediction_within_the_budget_too(frontier):
    assert 0.04 < math.sqrt(climbed(frontier, lambda it: 0.001, is_cautious=True).best.variance) <= 0.05


def test_an_earlier_error_leaves_less_room(frontier):
    climb = climbed(frontier, lambda it: math.sqrt(0.04**2 + it.variance), floor=0.04)
    assert 0.02 < math.sqrt(climb.best.variance) <= 0.03


class Counting(Compressor):
    """Notes whether the search has asked for measurements."""

    def __init__(self, frontier):
        self._frontier, self.has_measured = frontier, False

    def apply(self, model, choices):
        raise AssertionError("these trials build no model")

    def cheapest(self, variance):
        return dict.fromkeys(range(DEPTH), "int8")

    def frontier(self, notable):
        self.has_measured = True
        return self._frontier

    def most_trials(self):
        return 12

    def error(self, choices):
        return math.sqrt(sum(self._frontier.options[part][1].variance for part in choices if choices[part] == "int8"))


@pytest.mark.parametrize(
    ("budget", "measures"),
    [
        (Budget(0.18), False),
        (Budget(0.16), True),  # the error is within it, and its margin is not
        (Budget(0.05), True),
        (Budget(0.18, is_cautious=True), True),
    ],
)
def test_sensitivities_are_measured_only_if_the_cheapest_choices_may_miss_the_budget(frontier, budget, measures):
    compressor = Counting(frontier)

    def evaluate(choices, limit):
        error = compressor.error(choices)
        return TrialResult(0, Score([OutputError("y", error)], upper_bound=1.2 * error))

    trials = Trials(evaluate)
    choices = search(compressor, trials, budget).choices
    assert compressor.has_measured == measures
    assert 0 < compressor.error(choices) <= budget.limit
    assert measures or len(trials.results) == 1


def test_dear_trials_turn_to_a_uniform_selection_when_the_prediction_is_far_off(frontier):
    budget, uniform = Budget(0.05), frontier.after(3)

    def measure(mix):
        error = 4 * math.sqrt(mix.variance)
        return Score([OutputError("y", error)], upper_bound=error)

    for most_trials, is_second in ((4, True), (12, False)):
        climb = Climb(measure, budget, most_trials)
        climb.ascend(frontier, [frontier.end, uniform])
        assert (climb.tried[1][0] is uniform) == is_second
        assert all(mix.cost > frontier.end.cost for mix, _ in climb.tried)


@pytest.mark.parametrize(("held_out", "is_taken"), [(0.045, True), (0.0495, False)])
def test_a_uniform_selection_leaves_a_margin_on_the_held_out_feeds(frontier, held_out, is_taken):
    climb = Climb(lambda mix: Score([OutputError("y", held_out)], held_out, upper_bound=0.06), Budget(0.05), 12)
    climb.try_uniform([frontier.after(3)])
    assert (len(climb.tried), climb.best is not None) == (1, is_taken)
