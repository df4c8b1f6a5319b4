"""A user's rules that spell an op out, or build an op of their own."""

from dataclasses import replace

import numpy as np
import pytest
from lowering import lacking
from models import parse, run

import onnxkit
from onnxkit import op
from onnxkit.errors import RuleError
from onnxkit.passes.lowering import legalizer_for
from onnxkit.rewrite import RuleSet, Settings
from onnxkit.rewrite.driver import rewrite

GELU = "g (float[n,4] x) => (float[n,4] y) { t = Gelu(x) u = Sin(t) y = Gelu(u) }"
SPELLED = """g (float[n,4] x) => (float[n,4] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    d = Div(x, root) e = Erf(d) s = Add(e, one) p = Mul(x, s) y = Mul(p, half) }"""
FEED = {"x": np.linspace(-2, 2, 8, dtype=np.float32).reshape(2, 4)}


@onnxkit.rule("Gelu")
def spell_out(b, node):
    x = node.inputs[0]
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Erf(b.Div(x, 2**0.5)), 1))


@onnxkit.rule(lambda x: op.Gelu(x), keep_function=True)
def use_plugin(b, x):
    return b.domain("my").Gelu(x, mode="fast")


@onnxkit.rule(lambda x, c: op.Sin(x * op.scalar(c)), keep_function=True)
def use_wave(b, x):
    return b.domain("my").Wave(x)


def slim(model, *rules, **options):
    """The result, once it has given the original's outputs."""
    original = parse(model, 20) if isinstance(model, str) else model
    result = onnxkit.slim(original, rules=onnxkit.DEFAULT_RULES + rules, strict=True, **options)
    proto = onnxkit.to_proto(result.model)
    np.testing.assert_allclose(run(proto, FEED)["y"], run(original, FEED)["y"], atol=1e-5)
    return proto


def ops(proto):
    return [f"{node.domain}::{node.op_type}".removeprefix("::") for node in proto.graph.node]


@pytest.mark.parametrize("model", [GELU, SPELLED])
def test_a_decomposition_wins_over_the_fusion_and_is_stable(model):
    result = slim(model, spell_out)
    assert "Gelu" not in ops(result) and not any(node.metadata_props for node in result.graph.node)
    assert slim(result, spell_out) == result
    assert "Gelu" in ops(slim(result))


def test_a_part_that_is_taken_out_of_an_op_stays_out():
    @onnxkit.rule("Gemm")
    def take_out_bias(b, node):
        return b.Add(b.like(node, *node.inputs[:2]), node.inputs[2]) if len(node.inputs) == 3 else None

    model = "g (float[n,4] x) => (float[n,4] y) <float[4,4] w = random, float[4] c = random> { y = Gemm(x, w, c) }"
    result = slim(model, take_out_bias)
    assert "Add" in ops(result)
    assert slim(result, take_out_bias) == result


def test_own_rules_that_undo_each_other_are_an_error():
    @onnxkit.rule(lambda x: x * 0.5 * (op.Erf(x / op.near(2**0.5)) + 1))
    def fuse(b, x):
        return b.Gelu(x)

    with pytest.raises(RuleError, match="never reach a fixed point"):
        onnxkit.slim(parse(GELU, 20), rules=spell_out + fuse)


def test_the_fusion_feeds_a_plugin_whose_function_is_kept():
    result = slim(SPELLED, use_plugin)
    assert ops(result) == ["my::Gelu"]
    assert [node.op_type for node in result.functions[0].node] == ["Gelu"]
    assert slim(result, use_plugin) == result


def test_equal_bodies_share_a_function_and_others_do_not():
    model = """g (float[n,4] x) => (float[n,4] y) <float two = {2}, float three = {3}> {
        a = Mul(x, two) b = Sin(a) c = Mul(b, three) d = Sin(c) e = Mul(d, two) y = Sin(e) }"""
    result = slim(model, use_wave)
    assert [node.overload for node in result.graph.node] == ["", "1", ""]
    assert len(result.functions) == 2


def test_a_kept_function_does_not_capture_a_kernels_node():
    model = parse("g (float[n,4] x) => (float[n,4] y) { t = my.Gelu(x) y = Gelu(t) }", 20, {"my": 1})
    result = onnxkit.slim(model, rules=use_plugin, verify=False).model
    assert [node.op_identifier() in result.functions for node in result.graph] == [False, True]


def test_a_plugin_stays_under_a_target_that_does_not_know_it():
    model, settings = onnxkit.load(parse(GELU, 20)), Settings(RuleSet(use_plugin), lacking("my::Gelu"))
    rewrite(model, replace(settings, rules=use_plugin + legalizer_for(settings).as_rule()))
    assert [node.domain for node in model.graph] == ["my", "", "my"]


@pytest.mark.parametrize(
    ("build", "message"),
    [(lambda b, x, z: b.domain("my").Both(x), "does not read"), (lambda b, x, z: b.Max(x, z), "another domain")],
)
def test_what_cannot_be_kept_is_an_error(build, message):
    rule = onnxkit.rule(lambda x, z: op.Min(x, z), keep_function=True, name="mine")(build)
    with pytest.raises(RuleError, match=message):
        onnxkit.slim(parse("g (float[2] x, float[2] z) => (float[2] y) { y = Min(x, z) }"), rules=rule)
