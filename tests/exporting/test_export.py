"""Tracing takes torch a second or two, so each export here checks several things."""

import json
import sys

import numpy as np
import onnx
import pytest
from models import parse

import onnxkit
from onnxkit.api.export import export
from onnxkit.api.runner import Runner
from onnxkit.cli import main

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm, self.dropout = torch.nn.Linear(8, 4), torch.nn.LayerNorm(4), torch.nn.Dropout()

    def forward(self, x, mask=None, doubled=False):
        y = self.dropout(self.norm(self.linear(x))) * (2 if doubled else 1)
        y = y if mask is None else y * mask[..., None]
        return {"logits": y, "pooled": y.mean(1)}

    def embed(self, parts):
        return self.linear(parts["left"] - parts["right"])


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def signature(path):
    graph = onnx.load(path).graph
    ports = (*graph.input, *graph.output)
    return {port.name: [it.dim_param or it.dim_value for it in port.type.tensor_type.shape.dim] for port in ports}


def test_a_module_is_exported_compared_at_other_sizes_and_called_like_itself(tmp_path):
    net, path = Net(), tmp_path / "net.onnx"
    net.norm.eval()
    example = {"doubled": True, "mask": torch.ones(1, 5), "x": torch.randn(1, 5, 8)}
    axes = {"x": {0: "batch", 1: "length"}, "mask": ["batch", "length"], "logits": {0: "batch"}}
    report = export(net, example, path, dynamic_axes=axes).report

    assert (net.training, net.dropout.training, net.norm.training) == (True, True, False)
    assert signature(path) == {
        "x": ["batch", "length", 8],
        "mask": ["batch", "length"],
        "logits": ["batch", "length", 4],
        "pooled": ["batch", 4],
    }
    assert report.verification.status == "passed"
    assert [feed["mask"] for feed in report.to_dict()["export"]["feeds"]] == [[1, 5], [4, 5], [1, 8], [1, 1]]
    assert report.after.size_bytes == path.stat().st_size
    assert b"test_export" not in path.read_bytes()

    x, mask = torch.randn(3, 2, 8), torch.rand(3, 2)
    outputs, expected = Runner(path)(x, mask=mask), net.eval()(x, mask, True)
    torch.testing.assert_close(tuple(outputs), tuple(expected.values()))
    assert outputs.pooled is outputs["pooled"] is outputs[1]


def test_a_method_with_nested_inputs_in_half_precision():
    net, parts = Net(), {"left": torch.randn(2, 8), "right": torch.randn(2, 8)}
    result = export(net.embed, (parts,), fp16=True)
    assert [(port.name, port.type) for port in result.report.after.inputs] == [
        ("parts_left", "float16"),
        ("parts_right", "float16"),
    ]
    for got in (Runner(result)(parts), Runner(result)(parts=parts)):
        torch.testing.assert_close(got.float(), net.embed(parts), atol=5e-3, rtol=0)


def test_a_branch_on_a_size_is_caught_and_nothing_is_written(tmp_path):
    branching = Function(lambda x: x + 1 if x.shape[0] < 40 else x - 1)
    with pytest.raises(onnxkit.VerificationError, match=r"differs from torch's at x \[40, 3\]"):
        export(branching, torch.randn(2, 3), tmp_path / "out.onnx", dynamic_axes={"x": {0: "batch"}})
    assert not list(tmp_path.iterdir())


def test_outputs_may_repeat_and_take_the_names_of_inner_values():
    aliasing = Function(lambda x: (y := x.relu().tanh(), y, x))
    report = export(aliasing, torch.randn(2, 3), output_names=["relu", "again", "same"]).report
    assert [port.name for port in (*report.after.inputs, *report.after.outputs)] == ["x", "relu", "again", "same"]
    assert report.verification.status == "passed"


def test_an_axis_that_the_model_fixes_is_refused():
    with pytest.raises(onnxkit.ModelError, match=r"axis 'width' of input 'x' cannot be dynamic.* 8"):
        export(Net(), torch.randn(2, 3, 8), dynamic_axes={"x": {-1: "width"}})


def test_a_saved_program_keeps_its_dynamic_axes(tmp_path, capsys):
    batch = {0: torch.export.Dim("batch", max=4)}
    program = torch.export.export(Net().eval(), (torch.randn(2, 5, 8), torch.ones(2, 5)), dynamic_shapes=(batch, batch))
    torch.export.save(program, tmp_path / "net.pt2")
    assert main(["export", str(tmp_path / "net.pt2"), "--axis", "x:0=rows", "--output-names", "a,b"]) == 0
    assert signature(tmp_path / "net.onnx") == {
        "x": ["rows", 5, 8],
        "mask": ["rows", 5],
        "a": ["rows", 5, 4],
        "b": ["rows", 4],
    }
    assert "x [4, 5, 8]" in capsys.readouterr().out


def test_the_command_builds_a_module_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(3, 2)\n")
    np.savez("example.npz", input=np.ones((2, 3), np.float32))
    assert (
        main(["export", "net.py:build", "--example", "example.npz", "--axis", "input:0=n", "--report", "r.json"]) == 0
    )
    assert signature("build.onnx") == {"input": ["n", 3], "output": ["n", 2]}
    assert json.loads((tmp_path / "r.json").read_text())["export"]["status"] == "passed"


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (None, {}, "needs example inputs"),
        ({"y": torch.ones(1)}, {}, r"does not fit the parameters \(x, mask, doubled\)"),
        (torch.ones(2, 3), {}, "does not run on the example: RuntimeError"),
        (torch.ones(2, 3, 8), {"method": "encode"}, "Net has no method 'encode'"),
        (torch.ones(2, 3, 8), {"dynamic_axes": {"xs": {0: "n"}}}, "no input is named 'xs'"),
        (torch.ones(2, 3, 8), {"dynamic_axes": {"x": {3: "n"}}}, "no axis 3"),
        (torch.ones(2, 3, 8), {"dynamic_axes": {"x": ["n", "n"]}}, "axis 'n' is 3 in input 'x', but 2 before"),
        (torch.ones(2, 3, 8), {"output_names": ["a"]}, "need 2 different names"),
    ],
)
def test_bad_arguments_are_named(example, options, message):
    with pytest.raises(onnxkit.OnnxkitError, match=message):
        export(Net(), example, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("junk.pt2", "cannot load junk.pt2"),
        ("weights.pth", "FILE.pt2, FILE.py:NAME"),
        ("json:nothing", "no object in json"),
    ],
)
def test_the_command_refuses_what_is_no_model(model, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "junk.pt2").write_text("junk")
    assert main(["export", model]) == 2
    assert message in capsys.readouterr().err


def test_bfloat16_crosses_between_torch_and_the_runtime():
    x = torch.randn(2, 3).bfloat16()
    runner = Runner(parse("g (bfloat16[2,3] x) => (bfloat16[3,2] y) { y = Transpose(x) }"))
    assert torch.equal(runner(x), x.T)
