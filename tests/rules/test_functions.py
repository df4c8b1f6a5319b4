import pytest
from models import ops, parse

import onnxkit
from onnxkit.graph import walk

HEADER = '<domain: "local", opset_import: ["": 17, "local": 1]>'
LONG = f"{HEADER} Long (a) => (d) {{ b = Exp(a) c = Sin(b) d = Abs(c) }}"


def slimmed(body, functions):
    model = parse(f"g (float[N] x) => (float[N] y) {{ {body} }} {functions}", domains={"local": 1})
    result = onnxkit.slim(model, strict=True)
    assert not onnxkit.slim(result.model, verify=False).changed
    return result


def test_a_function_with_one_call_is_inlined():
    result = slimmed("y = local.Long(x)", LONG)
    assert (ops(result), result.report.after.opsets) == ({"Exp": 1, "Sin": 1, "Abs": 1}, {"": 17})


def test_a_function_with_many_calls_stays():
    assert ops(slimmed("p = local.Long(x) q = local.Long(p) y = local.Long(q)", LONG))["local::Long"] == 3


def test_a_function_is_inlined_when_its_body_then_vanishes():
    idle = f"{HEADER} Idle (a) => (d) {{ s = Shape(a) b = Cast<to=1>(a) c = Expand(b, s) d = Tanh(c) }}"
    assert ops(slimmed("p = local.Idle(x) q = local.Idle(p) y = local.Idle(q)", idle)) == {"Tanh": 3}


def test_each_call_keeps_its_own_attributes():
    leak = f"{HEADER} Leak <slope: float = 0.25> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}"
    result = slimmed("p = local.Leak<slope=0.5>(x) y = local.Leak(p)", leak)
    assert [node.attributes["alpha"].value for node in result.model.graph] == [0.5, 0.25]


def test_the_body_of_a_function_that_stays_is_slimmed():
    body = "k = Constant<value_float=2.0>() n = Neg(k) i = Identity(a) b = Mul(i, n) c = Sin(b) d = Abs(c)"
    result = slimmed("p = local.F(x) q = local.F(p) y = local.F(q)", f"{HEADER} F (a) => (d) {{ {body} }}")
    assert ops(result) == {"Abs": 1, "Mul": 1, "Sin": 1, "local::F": 3}


def nest(levels, calls):
    head = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    text = f"g (float[4] x) => (float[4] y) {{ y = local.F{levels}(x) }} {head} F0 (v0) => (b) {{ b = Sin(v0) }}"
    for level in range(levels):
        body = " ".join(f"v{index + 1} = local.F{level}(v{index})" for index in range(calls))
        text += f"{head} F{level + 1} (v0) => (v{calls}) {{ {body} }}"
    return parse(text, 17, {"local": 1})


@pytest.mark.parametrize(("levels", "calls", "cause"), [(30, 2, "more than 1,000,000 nodes"), (101, 1, "100 levels")])
def test_calls_past_the_limits_are_refused(levels, calls, cause):
    with pytest.raises(onnxkit.ModelError, match=cause):
        onnxkit.inspect(nest(levels, calls))


def test_inlining_visits_each_node_a_fixed_number_of_times(monkeypatch):
    def visits(count):
        calls = " ".join(f"v{index + 1} = local.F{index}(v{index})" for index in range(count))
        body = '<domain: "local", opset_import: ["": 17]> F{} (a) => (b) {{ b = Sin(a) }}'
        text = f"g (float[4] v0) => (float[4] v{count}) {{ {calls} }}" + "".join(map(body.format, range(count)))
        seen.clear()
        assert onnxkit.slim(parse(text, 17, {"local": 1}), verify=False).report.after.op_counts == {"Sin": count}
        return len(seen)

    seen, subgraphs = [], walk.subgraphs
    monkeypatch.setattr(walk, "subgraphs", lambda node: seen.append(node) or subgraphs(node))
    assert visits(200) < 4.5 * visits(50)
