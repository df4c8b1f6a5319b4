import sys
from pathlib import Path

import pytest

from onnxkit import DEFAULT_RULES

HEAD = "import onnxkit\nfrom onnxkit import DEFAULT_RULES, op\n"
RIGHT = "@onnxkit.rule(lambda x: op.Tanh(x))\ndef mine(b, x):\n    return b.Sub(b.Mul(b.Sigmoid(b.Add(x, x)), 2), 1)\n"


@pytest.fixture
def plugin(write):
    write()
    return lambda code, name="plugin.py": Path(name).write_text(HEAD + code)


def test_a_plugin_is_a_file_or_a_module(cli, plugin):
    plugin(RIGHT, "my_onnx_rules.py")
    Path("rules folder").mkdir()
    plugin(RIGHT, "rules folder/neighbour_of_a_plugin.py")
    plugin("from neighbour_of_a_plugin import mine\nBOTH = DEFAULT_RULES + mine", "rules folder/main.py")
    for flags in (["my_onnx_rules"], ["rules folder/main.py"], ["my_onnx_rules.py", "--plugin", "./my_onnx_rules.py"]):
        assert "mine 1" in cli("slim model.onnx --plugin", *flags).rows
    assert "mine 1" not in cli("slim model.onnx --plugin my_onnx_rules --skip mine").rows
    assert str(Path("rules folder").resolve()) not in sys.path


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ("return 1 / 0", 2, "rule mine raised ZeroDivisionError at Tanh -> 'y'"),
        ("return b.Tahn(x)", 2, "plugin.py, line 5)"),
        ("return 3", 2, "rule mine raised TypeError"),
        ("return b.Tanh(b.Add(x, 1))", 2, "keep firing: mine"),
        ("return b.Sigmoid(x)", 1, "by rule mine at Tanh -> 'y'; --skip mine"),
    ],
)
def test_a_faulty_rule_is_named(cli, plugin, body, code, message):
    plugin(f"@onnxkit.rule(lambda x: op.Tanh(x))\ndef mine(b, x):\n    {body}\n")
    run = cli("slim model.onnx --plugin plugin.py --skip", ",".join(rule.name for rule in DEFAULT_RULES))
    assert run.code == code
    assert message in run.err
    assert not Path("model.slim.onnx").exists()


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("missing.py", "", "no such file"),
        ("no_such_module", "", "No module named 'no_such_module'"),
        ("plugin.py", "", "defines no rule"),
        ("plugin.py", "def (", "SyntaxError"),
        ("plugin.py", RIGHT.replace("Tanh", "Tahn"), "plugin.py, line 3)"),
        ("plugin.py", RIGHT.replace("mine", "fold_constants"), "two rules are named 'fold_constants'"),
    ],
)
def test_a_plugin_that_cannot_be_used_is_exit_2(cli, plugin, name, code, message):
    plugin(code)
    run = cli("slim model.onnx --plugin", name)
    assert run.code == 2
    assert message in run.err


def test_rules_explains_a_plugin_on_the_slimmed_graph(cli, plugin):
    plugin("@onnxkit.rule(lambda x, w: op.Tanh(op.Relu(x) @ w))\ndef mine(b, x):\n    return x\n")
    assert cli("rules --plugin plugin.py --explain model.onnx").rows == [
        "mine fired 0 times",
        "not at Tanh -> 'y': 'x' is an input of the graph, and does not come from Relu",
    ]
