"""The flags, alone and with the rest of `slim`."""

import json

import numpy as np
import onnx
import pytest
from halving import FLOAT, FLOAT16, Halved
from models import parse, run

import onnxkit
from onnxkit import op
from onnxkit.cli import main
from onnxkit.compress.half.compressor import MOST_TRIALS, HalfCompressor
from onnxkit.compress.search.climb import Budget
from onnxkit.compress.search.search import search
from onnxkit.compress.search.trials import TrialResult, Trials
from onnxkit.metrics.scoring import OutputError, Score

PAIR = """g (float[N,4] x, float[N,4] w) => (float[N,4] y, float[N,4] z)
    { ["block/mul"] p = Mul(x, w)  ["block/tanh"] t = Tanh(p)  [last] y = Elu(t)  z = Selu(x) }"""


def test_one_command_fixes_a_shape_drops_outputs_and_halves_one_input(tmp_path):
    source, result = tmp_path / "model.onnx", tmp_path / "out.onnx"
    model = parse("""g (float[N,8] x, double[N,8] d) => (float[N,3] best, int64[N,3] where, double[N,8] e)
        <int64[1] k = {3}> { f = Cast <to = 1> (d)  s = Add(x, f)  best, where = TopK(s, k)  e = Neg(d) }""")
    onnx.save(model, source)
    flags = ["--input-shape", "x:2,8", "--outputs", "best", "--fp16", "--keep-fp32", "d", "--opset", "21", "--strict"]
    assert main(["slim", str(source), "-o", str(result), *flags, "--report", str(tmp_path / "r.json")]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    ports = [(it["name"], it["type"], it["shape"]) for it in report["after"]["inputs"] + report["after"]["outputs"]]
    assert ports == [("x", "float16", [2, 8]), ("d", "float64", [2, 8]), ("best", "float16", [2, 3])]
    assert report["precision"]["dtype"] == "float16"
    assert report["verification"]["outputs"]["best"]["cosine"] > 0.9999
    best = run(result, {"x": np.arange(16, dtype=np.float16).reshape(2, 8), "d": np.ones((2, 8))})["best"]
    assert best.tolist() == [[8, 7, 6], [16, 15, 14]]


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("w", ["input 'w'"]),
        ("z", ["output 'z'"]),
        ("last", ["Elu 'last'"]),
        ("t", ["Tanh 'block/tanh'"]),
        ("Tanh,w", ["input 'w'", "Tanh 'block/tanh'"]),
        (["block/*"], ["Mul 'block/mul'", "Tanh 'block/tanh'"]),
    ],
)
def test_keep_fp32_takes_ports_nodes_tensors_ops_and_globs(words, kept):
    halved = Halved(PAIR, keep_fp32=words)
    assert halved.section["kept"]["--keep-fp32"] == kept
    assert (halved.types["x"], halved.types["w"]) == (FLOAT16, FLOAT if "input 'w'" in kept else FLOAT16)
    assert not any(node.metadata_props for node in halved.proto.graph.node)


@pytest.mark.parametrize("opset", [None, 21])
def test_whatever_replaces_a_kept_node_is_kept(opset):
    @onnxkit.rule(lambda x: op.Elu(op.Tanh(x)))
    def respell(b, x):
        return b.Elu(b.Div(b.Sinh(x), b.Cosh(x)))

    rules = onnxkit.DEFAULT_RULES + respell
    result = onnxkit.slim(parse(PAIR), fp16=True, keep_fp32="block/tanh", rules=rules, opset=opset)
    assert len(result.report.to_dict()["precision"]["kept"]["--keep-fp32"]) == 4


def test_a_name_may_be_of_an_output_that_is_dropped():
    assert Halved(PAIR, outputs="y").types["y"] == FLOAT16
    assert onnxkit.slim(parse(PAIR), fp16=True, outputs="y", keep_fp32="z").changed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fp16", "--keep-fp32", "lats"], "did you mean 'last'"),
        (["--fp16", "--keep-fp32", "nothing/*"], "nothing/*"),
        (["--fp16", "--bf16"], "cannot go with"),
        (["--keep-io-types"], "needs --fp16"),
        (["--fp16", "--max-error", "-1"], "above 0"),
        (["--fp16", "--max-error", "1e-7"], "--keep-io-types"),
    ],
)
def test_bad_flags_are_named_and_nothing_is_written(tmp_path, capsys, flags, message):
    onnx.save(parse(PAIR), source := tmp_path / "model.onnx")
    assert main(["slim", str(source), *flags]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_check_passes_once_the_model_is_converted(tmp_path):
    onnx.save(parse(PAIR), source := tmp_path / "model.onnx")
    flags = ["slim", str(source), "--fp16", "--keep-io-types"]
    assert [main([*flags, mode]) for mode in ("--check", "--in-place", "--check")] == [1, 0, 0]


def test_a_model_without_floats_is_left_alone():
    assert not onnxkit.slim(parse("g (int64[N] x) => (int64[N] y) { y = Neg(x) }"), fp16=True).changed


def test_a_slightly_wrong_rule_does_not_hide_in_the_half_tolerance():
    @onnxkit.rule(lambda x: op.Selu(x))
    def nearly(b, x):
        return b.Selu(x, gamma=1.052)

    with pytest.raises(onnxkit.VerificationError, match="--skip nearly"):
        onnxkit.slim(parse(PAIR), fp16=True, rules=onnxkit.DEFAULT_RULES + nearly)


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_ties_that_half_precision_flips_are_no_failure(keep_io_types):
    text = """g (float[N,2000] x) => (float[N,2000] t, int64[N,500] where) <int64[1] k = {500}>
        { t = Tanh(x)  best, where = TopK(t, k) }"""
    assert Halved(text, keep_io_types=keep_io_types).report.verification.flipped_share > 0


CANCELLING = """g (float[N,32] x) => (float[N,32] y)
    <float[32,32] w = random, float[32] big = positive, float k = {2000}>
    { m = MatMul(x, w)  t = Tanh(m)  o = Mul(big, k)  [up] a = Add(t, o)  r = Relu(a)  [down] s = Sub(r, o)
      e = Elu(s)  y = MatMul(e, w) }"""


def test_too_large_an_error_fails_and_max_error_mends_it():
    with pytest.raises(onnxkit.VerificationError, match="--max-error"):
        onnxkit.slim(parse(CANCELLING), fp16=True)
    halved = Halved(CANCELLING, max_error=0.005)
    kept = [name for names in halved.section["kept"].values() for name in names]
    assert sorted(name.split()[0] for name in kept) == ["Add", "Relu", "Sub"]
    assert halved.report.verification.outputs["y"].relative_l2 < 0.005


def test_an_ill_conditioned_model_is_skipped_with_both_figures():
    text = """g (float[N,32] x) => (float[N,32] y) <float[32,32] w = random, float k = {30}>
        { p = MatMul(x, w)  t = Tanh(p)  m = MatMul(t, w)  s = Mul(m, k)  y = Sin(s) }"""
    verification = onnxkit.slim(parse(text), fp16=True).report.verification
    assert verification.status == "skipped"
    assert "one rounding of its weights" in verification.reason
    with pytest.raises(onnxkit.VerificationError):
        onnxkit.slim(parse(text), fp16=True, rtol=0.02)


def test_a_generous_max_error_keeps_nothing_and_passes():
    assert Halved(CANCELLING, max_error=2).casts == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_few_culprits_among_many(seed):
    culprits = set(np.random.default_rng(seed).choice(1000, 3, replace=False).tolist())

    def error_of(kept):
        return (len(culprits - kept) * 1e-2 + (1000 - len(kept)) * 1e-8) ** 0.5

    kept, trials = searched(1000, error_of)
    assert kept == culprits
    assert trials <= MOST_TRIALS


def test_the_search_parts_two_nodes_that_do_harm_only_together():
    kept, _ = searched(200, lambda kept: 0.001 if kept & {30, 150} else 1.0)
    assert kept & {30, 150}
    assert len(kept) < 10


def searched(nodes, error_of):
    """The nodes that the search keeps in float32 under a limit of 0.01, and its count of trials."""

    def kept_under(choices):
        return set(range(nodes)).difference(*(run for run, is_half in choices.items() if is_half))

    trials = Trials(lambda choices, limit: TrialResult(0, Score([OutputError("y", error_of(kept_under(choices)))])))
    budget = Budget(0.01, has_margin=False)
    return kept_under(search(HalfCompressor(nodes, None, trials, budget), trials, budget).choices), len(trials.results)
