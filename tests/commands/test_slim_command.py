import json
import pkgutil
import sys
from pathlib import Path

import onnx
import pytest

from onnxkit.cli import commands

CUSTOM = "g (float[2] x) => (float[2] y) { copy = Identity(x) y = com.example.Warp(copy) }"


@pytest.mark.parametrize("name", ["", *(found.name for found in pkgutil.iter_modules(commands.__path__))])
def test_help_shows_examples(cli, name):
    run = cli(f"{name} --help")
    assert run.code == 0
    assert f"  onnxkit {name}" in run.out.partition("examples:")[2]


def test_the_table_shows_what_changed(cli, write):
    write()
    run = cli("slim model.onnx")
    assert (run.code, run.err) == (0, "")
    assert {
        "model.onnx -> model.slim.onnx",
        "input x float32[n, 32] float32[n, 32]",
        "output y float32[n, 32] float32[n, 32]",
        "Identity 1 0 -1",
        "MatMul 1 1",
        "nodes 3 2 -33.3%",
        "checker: passed",
    } <= set(run.rows)
    for start in ("size 4.", "rule applied", "verification: passed, largest error 0", "time: "):
        assert any(row.startswith(start) for row in run.rows), start


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_is_for_terminals(cli, write, monkeypatch, terminal, no_color, coloured):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    assert ("\x1b[" in cli("slim", write()).out) == coloured


def test_names_cannot_drive_the_terminal(cli, write):
    path = write(text='g (float[2] "\x1b[2Jx") => (float[2] y) { y = Relu("\x1b[2Jx") }')
    for run in (cli("slim", path), cli("inspect", path), cli("inspect --csv", path), cli("slim --inputs z", path)):
        assert "\x1b" not in run.out + run.err
        assert r"\x1b[2Jx" in run.out + run.err


def test_the_json_report(cli, write):
    path = write()
    cli("slim model.onnx --report report.json")
    report = json.loads(Path("report.json").read_text())
    assert report["before"] == {
        "nodes": 3,
        "op_counts": {"Identity": 1, "MatMul": 1, "Tanh": 1},
        "opsets": {"": 17},
        "ir_version": 8,
        "nonstandard_domains": [],
        "size_bytes": path.stat().st_size,
        "inputs": [{"name": "x", "type": "float32", "shape": ["n", 32]}],
        "outputs": [{"name": "y", "type": "float32", "shape": ["n", 32]}],
        "weight_bytes": {"float32": 4096},
    }
    assert report["after"]["size_bytes"] == Path("model.slim.onnx").stat().st_size
    assert (report["format_version"], report["checker_passed"], report["warnings"]) == (1, True, [])
    assert sum(report["rules"].values()) == 1
    assert (report["verification"]["status"], report["verification"]["outputs"]["y"]["max_abs_error"]) == ("passed", 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("shrink model.onnx", "invalid choice"),
        ("slim", "required: MODEL"),
        ("slim missing.onnx", "missing.onnx: No such file"),
        ("slim model.onnx out.onnx", "use -o out.onnx"),
        ("slim model.onnx other.onnx -o out.onnx", "-o names one file"),
        ("slim model.onnx --in-place --check", "--in-place cannot go with --check"),
        ("slim model.onnx -o nowhere/out.onnx", "cannot write nowhere"),
        ("slim model.onnx --report report.txt", ".json or .html"),
        ("slim model.onnx --report nowhere/report.json", "cannot write nowhere"),
        ("slim model.onnx --strict --no-verify", "cannot go with"),
        ("slim model.onnx --skip fold_constant", "did you mean 'fold_constants'"),
        ("slim model.onnx --outputs prodcut", "did you mean 'product'"),
        ("slim model.onnx --dim n", "expected NAME=SIZE"),
        ("slim model.onnx --target onxx", "did you mean 'onnx'"),
        ("slim model.onnx --rtol -1", "0 or more"),
        ("slim model.onnx --config missing.toml", "cannot read missing.toml"),
        ("rules fold_constant", "did you mean 'fold_constants'"),
        ("rules --explain model.onnx", "needs the name of a rule"),
        ("inspect missing.onnx", "No such file"),
        ("compare model.onnx missing.onnx", "No such file"),
        ("compare model.onnx model.onnx --rtol nan", "0 or more"),
        ("bench model.onnx --batch many", "expected whole numbers, such as 1,8"),
    ],
)
def test_bad_usage_is_exit_2_and_writes_nothing(cli, write, line, message):
    write()
    run = cli(line)
    assert (run.code, run.out) == (2, "")
    assert message in run.err
    assert sorted(path.name for path in Path().iterdir()) == [".git", "model.onnx"]


def test_one_bad_file_does_not_stop_the_others(cli, write):
    write("a.onnx"), write("c.onnx"), Path("b.onnx").touch()
    run = cli("slim a.onnx b.onnx --report report.json c.onnx")
    assert (run.code, run.err) == (2, "error: cannot load b.onnx: it is empty\n")
    assert [report["model"] for report in json.loads(Path("report.json").read_text())] == ["a.onnx", "c.onnx"]
    assert Path("c.slim.onnx").exists()


def test_a_default_output_never_overwrites_an_input(cli, write):
    write()
    before = write("model.slim.onnx").read_bytes()
    run = cli("slim model.onnx model.slim.onnx")
    assert run.code == 2
    assert "which is an input too" in run.err
    assert Path("model.slim.onnx").read_bytes() == before


def test_strict_fails_where_verification_is_skipped(cli, write):
    write(text="g (float[2] x) => (float[2] y) { y = com.example.Warp(x) }")
    assert cli("slim model.onnx --strict").code == 1
    assert not Path("model.slim.onnx").exists()
    run = cli("slim model.onnx")
    assert run.code == 0
    assert "verification: skipped; the original does not run" in run.out
    assert len(onnx.load("model.slim.onnx").graph.node) == 1


def test_rules_prints_docstrings(cli):
    run = cli("rules remove_dead_nodes")
    assert run.rows[0] == "remove_dead_nodes"
    assert "no output depends on" in run.rows[1]


@pytest.mark.parametrize("flag", ["-o", "--feed", "--calibration", "--plan", "--config"])
def test_an_empty_path_is_not_the_working_directory(cli, write, flag):
    """A shell gives one for a variable that is not set."""
    run = cli("quantize", write(), flag, "")
    assert run.code == 2
    assert "empty path" in run.err or "expected a path" in run.err
