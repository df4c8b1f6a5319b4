"""Every command and setting accepts the models that onnxkit wrote."""

import json
from pathlib import Path

import onnx
import pytest

CONV = """g (float[n,3,h,w] x) => (float[n,8,a,b] y, float[n,3,h,w] z) <float[8,3,3,3] k = random>
    { p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) [conv] c = Conv(p, k) y = Tanh(c) z = Neg(x) }"""


@pytest.mark.parametrize(
    "flags",
    [
        "--dim n=1",
        "--dim n=2,h=8 --dim w=8",
        "--input-shape x:1,3,?,None",
        "--outputs c --dim n=1",
        "--outputs y --inputs p --dim h=64 --dim w=64",
        "--outputs y --inputs p --input-shape p:1,3,8,8",
        "--opset 21 --freeze-initializers --external-data",
        "--target onnxruntime --fp16 --keep-fp32 conv --dim n=1",
        "--fp16 --keep-io-types --max-error 0.001 --outputs c",
    ],
)
def test_an_option_accepts_its_own_result(cli, write, flags):
    write(text=CONV)
    assert cli(f"slim model.onnx --in-place {flags}").code == 0
    again = cli(f"slim model.onnx --check {flags}")
    assert again.code == 0, again


def test_a_misspelt_dimension_is_still_refused(cli, write):
    write(text="g (float[batch,1] x) => (float[batch,1] y) { y = Relu(x) }")
    assert "did you mean 'batch'" in cli("slim model.onnx --dim bach=1").err
    assert "warning: model.onnx: no input dimension is named 'n'" in cli("slim model.onnx --dim n=1").err
    assert cli("slim model.onnx --dim n=2").code == 2


def test_a_dimension_reaches_an_input_that_a_cut_makes(cli, write):
    write(text=CONV)
    assert cli("slim model.onnx --outputs y --inputs p --dim", "n=1, h=64, w=64").code == 0
    assert [size.dim_value for size in onnx.load("model.slim.onnx").graph.input[0].type.tensor_type.shape.dim] == [
        1,
        3,
        32,
        32,
    ]


@pytest.mark.parametrize(
    "flags", ["--input-shape x:1,3,48,320", "--fp16", "--fp16 --keep-io-types", "--bf16 --opset 22"]
)
def test_compare_accepts_what_slim_verified(cli, write, flags):
    write(text=CONV)
    assert cli(f"slim model.onnx --strict {flags}").code == 0
    assert cli("compare model.onnx model.slim.onnx --strict").code == 0


def test_bench_gives_a_speed_up_only_between_equal_sizes(cli, write):
    write(text=CONV)
    (
        cli("slim model.onnx -o small.onnx --input-shape x:1,3,8,8"),
        cli("slim model.onnx -o large.onnx --dim n=1,h=40,w=40"),
    )
    assert cli("bench model.onnx large.onnx --runs 1").out.count("1x3x40x40") == 2
    run = cli("bench small.onnx large.onnx --runs 1 --json")
    assert [row["speedup"] for row in json.loads(run.out)["measurements"]] == [1, None]
    assert "warning: large.onnx" in run.err


def test_a_huge_batch_is_refused(cli, write):
    assert "more than 2 GiB" in cli("bench --batch 99999999999", write()).err


@pytest.mark.parametrize(
    "line", ["slim model.onnx", "slim model.onnx --dim batch_size=1", "inspect model.onnx model.onnx.copy"]
)
def test_tables_fit_80_columns(cli, write, line):
    shape = "[batch_size, decoder_sequence_length, encoder_sequence_length, 384]"
    path = write(text=f"g (float{shape} last_hidden_state) => (float{shape} y) {{ y = Relu(last_hidden_state) }}")
    Path("model.onnx.copy").write_bytes(path.read_bytes())
    out = cli(line).out
    assert max(map(len, out.splitlines())) <= 80
    assert "encoder_sequence_length" in out


def test_a_successful_quantize_prints_no_error_line(cli, write):
    run = cli("quantize", write())
    assert (run.code, [row for row in run.rows if row.startswith("error")]) == (0, [])


@pytest.mark.parametrize("names", ["seq,seq2", "seq_q,seq_k", "unk__12,unk__21", "length,past_length"])
def test_a_fixed_dimension_is_not_taken_for_a_slip_from_a_like_one(cli, write, names):
    write(text=f"g (float[{names}] x) => (float[{names}] y) {{ y = Relu(x) }}")
    flag = f"--dim {names.split(',')[0]}=3"
    assert (cli(f"slim model.onnx --in-place {flag}").code, cli(f"slim model.onnx --check {flag}").code) == (0, 0)
