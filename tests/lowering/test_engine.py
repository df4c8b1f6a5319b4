"""`--engine`, with stand-ins whose faults are known."""

import shlex
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from models import parse, run
from stand_ins import Picky, all_nodes

import onnxkit
from onnxkit.engines.command import CommandEngine
from onnxkit.engines.engine import CrashError

CHAIN = """g (float[n,8] x) => (float[n,8] y) <float[8,8] w = random, float[8] s = positive> {
    p = MatMul(x, w)  h = HardSwish(p)  t = Tanh(h)  m = Mish(t)  y = LayerNormalization(m, s) }"""
FEED = {"x": np.random.default_rng(1).standard_normal((3, 8)).astype(np.float32)}


def slimmed(text, engine, opset=18, feed=FEED, **options):
    original = parse(text, opset)
    result = onnxkit.slim(original, engine=engine, **options)
    np.testing.assert_allclose(run(result.to_proto(), feed)["y"], run(original, feed)["y"], atol=1e-5)
    return result, {node.op_type for node in all_nodes(result.to_proto().graph)}, result.report.to_dict()["target"]


def test_a_model_that_is_taken_at_once_costs_one_load():
    engine = Picky()
    result, ops, target = slimmed(CHAIN, engine, strict=True)
    assert (engine.loads, target["lowered"], target["was_run"]) == (1, [], True)
    assert {"HardSwish", "Mish"} <= ops
    assert "on picky" in result.report.verification.reason


def test_what_is_refused_is_lowered_and_so_is_what_that_builds():
    _, ops, target = slimmed(CHAIN, Picky(lambda op, _: op in ("HardSwish", "HardSigmoid", "Mish")), strict=True)
    assert ops.isdisjoint({"HardSwish", "HardSigmoid", "Mish"}) and "LayerNormalization" in ops
    assert target["partitions"] == {"before": None, "after": 1}


def test_what_falls_back_is_lowered():
    _, ops, target = slimmed(CHAIN, Picky(falls_back=["Mish", "HardSwish"]), strict=True)
    assert ops.isdisjoint({"HardSwish", "Mish"})
    assert target["partitions"] == {"before": 3, "after": 1}


def test_what_is_computed_wrongly_is_lowered_and_what_only_passes_the_error_on_stays():
    _, ops, _ = slimmed(CHAIN, Picky(mistakes=["HardSwish"]), strict=True)
    assert "HardSwish" not in ops and {"Tanh", "Mish", "LayerNormalization"} <= ops


def test_a_refusal_that_needs_two_nodes_is_cured():
    result, ops, _ = slimmed(CHAIN, Picky(lambda op, source: (op, source) == ("Mish", "Tanh")), strict=True)
    assert all(node.inputs[0].producer().op_type != "Tanh" for node in result.model.graph if node.op_type == "Mish")
    assert "HardSwish" in ops


def test_a_node_in_a_branch_is_blamed_and_not_the_if():
    text = """g (bool c, float[3,8] x) => (float[3,8] y) {
        y = If<then_branch = a () => (float[3,8] p) { t = Tanh(x)  p = Mish(t) },
               else_branch = b () => (float[3,8] q) { q = Neg(x) }>(c) }"""
    _, ops, _ = slimmed(text, Picky(lambda op, _: op == "Mish"), feed=FEED | {"c": np.array(True)}, strict=True)
    assert "Mish" not in ops and "If" in ops


def test_an_opset_that_is_too_new_is_lowered():
    _, _, target = slimmed(CHAIN, Picky(newest_opset=17), opset=21, strict=True)
    assert target["opset"] == 17


def test_a_node_that_is_left_is_named_and_fails_a_strict_run():
    text = 'g (float[3,8] x) => (float[k] y) { t = Tanh(x)  ["odd"] y = Unique(t) }'
    result, _, target = slimmed(text, Picky(lambda op, _: op == "Unique"))
    assert [(node["node"], node["fault"]) for node in target["left"]] == [("odd", "refused")]
    assert result.report.verification.status == "skipped"
    with pytest.raises(onnxkit.VerificationError, match=r"'odd'.*not supported"):
        onnxkit.slim(parse(text), engine=Picky(lambda op, _: op == "Unique"), strict=True)


def test_an_engine_that_refuses_everything_is_an_error():
    with pytest.raises(onnxkit.OptionError, match="even a model of one Relu: not supported"):
        onnxkit.slim(parse(CHAIN, 18), engine=Picky(lambda op, _: True))


def test_lower_takes_globs_under_any_target_and_a_second_run_changes_nothing():
    result = onnxkit.slim(parse(CHAIN, 18), lower="Hard*,LayerNormalization", strict=True, verify_edits=True)
    assert not {"HardSwish", "HardSigmoid", "LayerNormalization"} & result.report.after.op_counts.keys()
    session = onnxruntime.InferenceSession(result.to_proto().SerializeToString())
    np.testing.assert_allclose(session.run(None, FEED)[0], run(parse(CHAIN, 18), FEED)["y"], atol=1e-5)
    assert not onnxkit.slim(result.to_proto(), lower="Hard*,LayerNormalization").changed


def test_lower_refuses_a_misspelt_op():
    with pytest.raises(onnxkit.OptionError, match="did you mean 'HardSwish'"):
        onnxkit.slim(parse(CHAIN, 18), lower="Hardswish")


def python(code):
    return shlex.join([sys.executable, "-S", "-c", code, "{}"])


def test_a_command_gets_the_path_as_one_word_with_no_shell(tmp_path):
    path = tmp_path / "a b; echo $HOME.onnx"
    with pytest.raises(onnxkit.RefusedError, match=r"a b; echo \$HOME.onnx$"):
        CommandEngine(python("import sys; sys.exit(sys.argv[1])")).load(path, {})


def test_a_command_with_an_output_must_write_it(tmp_path):
    CommandEngine(python("import sys; open(sys.argv[2], 'w')") + " {out}.bin").load(tmp_path, {})
    with pytest.raises(onnxkit.RefusedError, match="Converted Failed"):
        CommandEngine(python("print('Converted Failed')") + " {out}.bin").load(tmp_path, {})


def test_a_command_that_hangs_is_stopped(tmp_path):
    with pytest.raises(CrashError, match="did not end"):
        CommandEngine(python("import time; time.sleep(60)"), deadline=0.2).load(tmp_path, {})


@pytest.mark.parametrize(
    ("engine", "message"),
    [("webgpv", "did you mean 'webgpu'"), ("no-such-converter {}", "not a program"), ("python3 -V", "needs {}")],
)
def test_a_bad_engine_is_refused(engine, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        onnxkit.slim(parse(CHAIN, 18), engine=engine)


def test_a_refusal_of_dynamic_sizes_names_the_flags_that_fix_them():
    class OnlyFixed(onnxkit.Engine):
        def load(self, model, feed):
            ports = onnx.load(model).graph.input
            if any(not size.dim_value for port in ports for size in port.type.tensor_type.shape.dim):
                raise onnxkit.RefusedError("a size is dynamic")
            return onnxkit.Loaded()

    result, _, _ = slimmed("g (float[n,8] x) => (float[n,8] y) { y = Relu(x) }", OnlyFixed())
    assert any("takes the model at fixed sizes; --input-shape" in warning for warning in result.report.warnings)


def test_a_body_that_falls_back_with_its_if_is_not_lowered():
    class NoIf(Picky):
        def load(self, model, feed):
            graph = onnx.load(model).graph
            on_cpu = [node.name for node in all_nodes(graph)] if "If" in {n.op_type for n in graph.node} else []
            return onnxkit.Loaded(None, [name for name in on_cpu if name != "flag"], 1 + bool(on_cpu))

    text = """g (float[3,8] x) => (float[3,8] y) <float zero = {0}> {
        [sum] s = ReduceSum<keepdims=0>(x)  [flag] c = Greater(s, zero)
        y = If<then_branch = t () => (float[3,8] a) { a = HardSwish(x) },
               else_branch = e () => (float[3,8] b) { b = Mish(x) }>(c) }"""
    _, ops, _ = slimmed(text, NoIf())
    assert {"HardSwish", "Mish", "Where"} <= ops


def test_a_lowering_that_the_rules_undo_gives_way_to_the_next():
    text = "g (float[n,8] x) => (float[n,8] y) <float two = {2}> { y = Sub(two, x) }"
    _, ops, target = slimmed(text, Picky(refuses=lambda op, _: op == "Sub"), strict=True)
    assert "Sub" not in ops
    assert not any("axes" in row["lowering"] for row in target["lowered"])


def test_the_users_tolerance_holds_on_the_engine():
    class Coarse(onnxkit.Engine):
        def load(self, model, feed):
            proto = onnx.load(model)
            return onnxkit.Loaded(lambda feed: {name: 1.005 * data for name, data in run(proto, feed).items()})

    model = parse("g (float[2,8] x) => (float[2,8] y) <float[8,8] w = random> { y = MatMul(x, w) }")
    statuses = [onnxkit.slim(model, engine=Coarse(), rtol=rtol).report.verification.status for rtol in (None, 0.05)]
    assert statuses == ["skipped", "passed"]


def test_dynamic_sizes_do_not_pass_where_the_engine_takes_none():
    report = onnxkit.slim(parse(CHAIN, 18), target="qnn").report
    assert (report.verification.status, report.to_dict()["target"]["partitions"]["after"]) == ("skipped", 0)
    assert onnxkit.slim(parse(CHAIN, 18), target="qnn", dims={"n": 2}).report.verification.status == "passed"


@pytest.mark.parametrize("pattern", ["einsum*", "com.microsft::*"])
def test_lower_refuses_a_misspelt_pattern(pattern):
    with pytest.raises(onnxkit.OptionError, match=r"no (op|domain) is named"):
        onnxkit.slim(parse(CHAIN, 18), lower=pattern)


def test_a_command_that_cannot_start_is_an_error(tmp_path):
    (script := tmp_path / "no_interpreter").write_text("exit 0")
    script.chmod(0o755)
    with pytest.raises(onnxkit.OptionError, match="cannot start"):
        onnxkit.slim(parse(CHAIN, 18), engine=f"{script} {{}}")


def test_no_layer_gets_a_partial_block_where_the_engine_takes_none():
    text = "g (float[n,48] x) => (float[n,64] y) <float[48,64] w = random> { y = MatMul(x, w) }"
    result = onnxkit.quantize(parse(text, 21), scheme="int4/32/float", target="openvino").to_proto()
    assert not [each for node in result.graph.node for each in node.attribute if each.name == "block_size"]
