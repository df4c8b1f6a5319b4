"""inspect, compare and bench."""

import csv
import json
from pathlib import Path

import pytest
from models import parse

import onnxkit
from onnxkit.graph.data_file import DataFile

CHAIN = "g (float[n,3] x) => (float[n,3] y) { a = Abs(x) b = Sqrt(a) c = Neg(b) y = Exp(c) }"
CUSTOM = "g (float[2] x) => (float[2] y) { y = com.example.Warp(x) }"


def test_inspect_puts_models_side_by_side_without_reading_weights(cli, write, monkeypatch):
    write(), write("custom.onnx", CUSTOM)
    monkeypatch.setattr(DataFile, "read", lambda *_: pytest.fail("a weight was read"))
    run = cli("inspect model.onnx missing.onnx custom.onnx")
    assert run.code == 2
    assert {
        "input x float32[n, 32] float32[2]",
        "opset 17 17, com.example 1",
        "non-standard domains - com.example",
        "MatMul 1 0",
        "parameters 1,024 0",
        "FLOPs 2.05 k 0",
        "checker passed passed",
        "w float32[32, 32] 4.10 kB",
        "model.onnx: FLOPs and peak memory are for x [1, 32]",
    } <= set(run.rows)


def test_inspect_as_json(cli, write):
    write(), write("bad.onnx", "g (float[2] x) => (int64[2] y) { y = Relu(x) }")
    one = json.loads(cli("inspect model.onnx --json --dim n=5").out)
    assert (one["format_version"], one["flops"], one["flops_at"]) == (1, 2 * 5 * 32 * 32, {"x": [5, 32]})
    assert one["inputs"][0]["shape"] == ["n", 32]
    assert one["largest_tensors"] == [{"name": "w", "type": "float32", "shape": [32, 32], "size_bytes": 4096}]
    both = json.loads(cli("inspect model.onnx bad.onnx --json").out)
    assert [(it["model"], it["checker_passed"]) for it in both] == [("model.onnx", True), ("bad.onnx", False)]


def test_inspect_as_csv_keeps_names_as_text(cli, write):
    write(text='g (float[n,2] "=1+1") => (float[n,2] y) <float[2,2] w = random> { ["a,b"] y = MatMul("=1+1", w) }')
    assert list(csv.DictReader(cli("inspect model.onnx --csv").out.splitlines())) == [
        {
            **{"model": "model.onnx", "graph": "", "name": "a,b", "op": "MatMul", "inputs": "'=1+1; w"},
            **{"outputs": "y", "output_types": "float32[n, 2]", "parameters": "4", "flops": "8"},
        }
    ]


@pytest.mark.parametrize(
    ("inputs", "node", "multiply_adds"),
    [
        ("float[7,2,3] a, float[3,5] b", "MatMul(a, b)", 7 * 2 * 3 * 5),
        ("float[3,2] a, float[3,5] b", "Gemm <transA = 1> (a, b)", 2 * 3 * 5),
        ("float[1,4,8,8] a, float[6,2,3,3] b", "Conv <group = 2> (a, b)", 6 * 6 * 6 * 2 * 9),
        ("float[1,4,8,8] a, float[4,6,3,3] b", "ConvTranspose(a, b)", 4 * 8 * 8 * 6 * 9),
        ("float[7,2,3] a, float[1,3,5] b", 'Einsum <equation = "...ij,...jk->...ik"> (a, b)', 7 * 2 * 3 * 5),
        ("float[7,2,3] a, float[1,20,3] w, float[1,20,5] r", "LSTM <hidden_size = 5> (a, w, r)", 7 * 2 * 20 * 8),
        ("float[1,2,3,4] q, float[1,2,5,4] k, float[1,2,5,6] v", "Attention(q, k, v)", 2 * 3 * 5 * (4 + 6)),
    ],
)
def test_flops(inputs, node, multiply_adds):
    assert onnxkit.inspect(parse(f"g ({inputs}) => (float[] y) {{ y = {node} }}", 23)).flops == 2 * multiply_adds


def test_flops_of_unknown_size_make_the_total_a_lower_bound():
    text = "g (float[4,2] x, bool[4] keep) => (float[n,2] y) <float[2,2] w = random> {"
    found = onnxkit.inspect(parse(text + "a = MatMul(x, w) b = Compress <axis = 0> (a, keep) y = MatMul(b, w) }"))
    assert (found.flops, found.uncounted_nodes) == (32, 1)
    assert "at least 32" in str(found)


def test_compare_gives_the_table_and_the_verdict(cli, write):
    write(), cli("slim model.onnx")
    run = cli("compare model.onnx model.slim.onnx --layers")
    assert run.code == 0
    assert {"model.onnx model.slim.onnx change", "Identity 1 0 -1"} <= set(run.rows)
    assert "verification: passed" in run.out
    assert "the 2 tensors that have the same name in both models agree" in run.out


def test_compare_finds_the_first_tensor_that_differs(cli, write, monkeypatch):
    monkeypatch.setattr("onnxkit.report.layers._TENSORS_PER_RUN", 2)
    write("a.onnx", CHAIN), write("b.onnx", CHAIN.replace("Neg", "Relu"))
    run = cli("compare a.onnx b.onnx --layers --report report.json")
    assert run.code == 1
    assert "the models part at 'c', after 2 tensors that agree" in run.out
    assert any(row.startswith("c Neg Relu error") for row in run.rows)
    assert json.loads(Path("report.json").read_text())["layers"]["first_difference"] == "c"
    assert cli("compare a.onnx b.onnx --atol 1000").code == 0


def test_compare_of_models_that_do_not_fit_or_do_not_run(cli, write):
    write("a.onnx", CHAIN), write("b.onnx", CHAIN.replace("(x)", "(z)").replace("] x", "] z")), write("c.onnx", CUSTOM)
    assert cli("compare a.onnx b.onnx --layers").code == 1
    assert [cli(f"compare c.onnx c.onnx --layers {flag}").code for flag in ("", "--strict")] == [0, 1]


def test_bench_has_a_row_for_each_model_batch_size_and_provider(cli, write):
    write(), write("chain.onnx", CHAIN)
    run = cli("bench model.onnx chain.onnx --batch 1,4 --provider cpu,onnx.reference --runs 2 --json")
    rows = json.loads(run.out)["measurements"]
    assert [(row["model"], row["provider"], row["inputs"]["x"]) for row in rows[4:]] == [
        ("model.onnx", "CPUExecutionProvider", [4, 32]),
        ("model.onnx", "onnx.reference", [4, 32]),
        ("chain.onnx", "CPUExecutionProvider", [4, 3]),
        ("chain.onnx", "onnx.reference", [4, 3]),
    ]
    assert all(0 < row["min_ms"] <= row["median_ms"] and row["runs"] == 2 for row in rows)
    assert cli("bench model.onnx --runs 1").rows[0] == "model provider inputs median ms spread ms min ms speed-up"


def test_bench_names_the_model_that_does_not_run(cli, write):
    write(), write("custom.onnx", CUSTOM)
    run = cli("bench model.onnx custom.onnx")
    assert run.code == 2
    assert "custom.onnx does not run" in run.err
