"""The search, with errors that do not follow the prediction."""

import pytest
from quantizable import build, normal

import onnxkit
from onnxkit.passes.frontier import Frontier
from onnxkit.passes.quantize.layers import find_layers
from onnxkit.passes.quantize.lowering import Context
from onnxkit.passes.quantize.observation import observe
from onnxkit.passes.quantize.schemes import scheme_named

DEPTH = 40


@pytest.fixture(scope="module")
def frontier():
    weights = ", ".join(f"float[32,32] w{index}" for index in range(DEPTH))
    nodes = " ".join(f"x{index + 1} = MatMul(x{index}, w{index})" for index in range(DEPTH))
    model = onnxkit.load(build(f"g (float[N,32] x0) => (float[N,32] x{DEPTH}) <{weights}> {{ {nodes} }}"))
    layers, scheme = find_layers(model), scheme_named("int8/channel/dynamic-tensor")
    context = Context("onnx", observe(model, layers, {"feed": {"x0": normal(4, 32)}}, None), {})
    return Frontier({layer: {scheme: 0.001 * (DEPTH - index)} for index, layer in enumerate(layers)}, context, None)


def test_the_least_sensitive_layers_come_first(frontier):
    assert [step.layers[0].name for step in frontier.steps[:2]] == ["x40", "x39"]


@pytest.mark.parametrize("factor", [0.5, 1, 4])
def test_a_biased_prediction_is_corrected_in_a_few_trials(frontier, factor):
    tried = []
    step = frontier.climb(0.05, lambda step: tried.append(step) or factor * frontier.predicted[step], is_cautious=False)
    assert factor * frontier.predicted[step] <= 0.05 < factor * frontier.predicted[step + 2]
    assert len(tried) <= 3


@pytest.mark.parametrize("cliff", [1, 2, 9])
def test_a_cliff_that_was_not_predicted_is_never_crossed(frontier, cliff):
    step = frontier.climb(0.05, lambda step: float("inf") if step >= cliff else 0.001, is_cautious=False)
    assert min(1, cliff - 1) <= step < cliff


def test_a_cautious_climb_keeps_the_prediction_within_the_budget_too(frontier):
    assert 0.04 < frontier.predicted[frontier.climb(0.05, lambda step: 0.001, is_cautious=True)] <= 0.05
