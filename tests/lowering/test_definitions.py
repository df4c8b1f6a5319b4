"""A node becomes the function that defines it."""

import pytest
from lowering import assert_lowers, assert_stays, lacking, lowered
from models import parse

from onnxkit.graph import marks
from onnxkit.passes import lowering as gathering
from onnxkit.passes.definitions import DEFINITIONS

CALL = """
g (float[n,3] x) => (float[n,3] y) { t = my.Leak<slope = 0.25>(x) y = my.Leak(t) }
<domain: "my", opset_import: ["": %d]>
Leak <slope: float = 0.5> (a) => (c) { c = LeakyRelu<alpha: float = @slope>(a) }"""


@pytest.fixture(autouse=True)
def _only_definitions(monkeypatch):
    monkeypatch.setattr(gathering, "BUILT_IN_LOWERINGS", DEFINITIONS)


def opaque_call(function_opset=20):
    model = parse(CALL % function_opset, 20, {"my": 1})
    model.functions[0].metadata_props.add(key=marks.OPAQUE, value="1")
    return model


@pytest.mark.parametrize(
    ("op", "call", "opset"),
    [
        ("Selu", "Selu<alpha = 2.0>(x)", 18),
        ("Softsign", "Softsign(x)", 13),
        ("Gelu", 'Gelu<approximate = "tanh">(x)', 23),
        ("LogSoftmax", "LogSoftmax<axis = 0>(x)", 21),
    ],
)
def test_standard_body_at_the_models_opset(op, call, opset):
    assert_lowers("lower_by_definition", f"g (float[n,3] x) => (float[n,3] y) {{ y = {call} }}", op, opset=opset)


def test_bodies_chain():
    model = "g (float[n,3] x) => (float[n,3] y) { y = HardSwish(x) }"
    assert "HardSigmoid" not in assert_lowers("lower_by_definition", model, "HardSwish", "HardSigmoid")


@pytest.mark.parametrize("op", ["Softplus", "Bernoulli", "Sin"])
def test_no_body_that_overflows_or_is_random_or_missing(op):
    assert_stays("lower_by_definition", f"g (float[3] x) => (float[3] y) {{ y = {op}(x) }}", op)


def test_opaque_function_is_inlined_where_it_is_illegal():
    assert assert_lowers("lower_function_call", opaque_call(), "my::Leak") == {"LeakyRelu": 2}
    assert not lowered(opaque_call(), lacking("my::Leak"))[0].functions


def test_function_of_another_opset_stays():
    assert_stays("lower_function_call", opaque_call(function_opset=17), "my::Leak")
