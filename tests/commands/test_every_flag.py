"""Gives each command each of its flags, on tiny models. A new flag needs a place in one of the lines below."""

import json
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from generative import write_folder
from models import parse, signature

import onnxkit
from onnxkit.cli import commands
from onnxkit.options import table

MODEL = """g (float[{batch},3,4,4] images, float[1] gain) => (float[{batch},8] logits, float[{batch},3,4,4] sigmoid)
<float[48,32] up = random, float[32,8] down = random, float[8] shift = random> {{
    view = Flatten(images) matmul = MatMul(view, up) ["node_leaky_relu"] leaky_relu = LeakyRelu(matmul)
    matmul_1 = MatMul(leaky_relu, down) add = Add(matmul_1, shift) ["node_tanh"] tanh = Tanh(add)
    logits = Mul(tanh, gain) sigmoid = Sigmoid(images) }}"""
HEAD = "g (float[n,8] scores) => (float[n,8] probabilities) { probabilities = Softmax(scores) }"
NET = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up = torch.nn.Parameter(torch.rand(48, 32) - 0.5)
        self.down = torch.nn.Parameter(torch.rand(32, 8) - 0.5)
        self.shift = torch.nn.Parameter(torch.rand(8) - 0.5)
    def forward(self, images, gain):
        hidden = torch.nn.functional.leaky_relu(images.flatten(1) @ self.up)
        return {"logits": torch.tanh(hidden @ self.down + self.shift) * gain, "sigmoid": images.sigmoid()}
    def scaled(self, images, gain):
        return images * gain
"""
"""torch gives its tensors and nodes the names that they have in MODEL."""
PLUGIN = """import onnxkit
@onnxkit.rule("Sigmoid")
def sigmoid_by_tanh(b, node):
    return b.Add(b.Mul(b.Tanh(b.Mul(node.inputs[0], 0.5)), 0.5), 0.5)
"""
CALLS = {
    "slim": "slim model.onnx",
    "edit": "edit model.onnx --metadata made=here",
    "quantize": "quantize model.onnx --scheme int8/channel/float",
    "prune": "prune model.onnx --flops 0.9 --calibration data.npz",
    "export": "export net.py:Net --example data.npz --axis images:0=n",
    "merge": "merge model.onnx head.onnx --connect logits=scores",
    "split": "split model.onnx --at leaky_relu",
    "compare": "compare model.onnx model.onnx",
    "bench": "bench model.onnx --runs 2",
    "inspect": "inspect model.onnx",
    "debug": "debug model.onnx",
    "rules": "rules fold_constants --explain model.onnx",
}
"""The least that each command needs."""


@dataclass
class Run:
    """What a command has printed and written."""

    command: str
    out: str
    err: str

    @property
    def report(self):
        return json.loads(Path("report.json").read_text(encoding="utf-8"))

    @property
    def model(self):
        return onnx.load("out/part1.onnx" if self.command == "split" else "out.onnx")

    @property
    def ports(self):
        return {port.name: port.type.tensor_type for port in (*self.model.graph.input, *self.model.graph.output)}

    @property
    def shapes(self):
        return signature([*self.model.graph.input, *self.model.graph.output])

    @property
    def ops(self):
        return {node.op_type: node for node in self.model.graph.node}


def accepted(run):
    """The check for a flag that changes nothing on so plain a model."""
    return True


def largest_element(tensor):
    return onnx.numpy_helper.to_array(tensor).max()


def has_type(run, name, element_type):
    return run.ports[name].elem_type == getattr(onnx.TensorProto, element_type)


SHARED_LINES = {
    "verification": {
        "--feed data.npz": lambda run: (
            run.command in ("bench", "debug") or run.report["verification"]["feeds"][0]["images"][0] == 16
        ),
        "--provider cpu": lambda run: (
            run.command in ("bench", "debug") or "CPU" in run.report["verification"]["provider"]
        ),
        "--threads 1": accepted,
        "--timeout 60": accepted,
        "--rtol 0.001": accepted,
        "--atol 0.0001": accepted,
        "--distinct-dims": accepted,
        "--verify-edits": accepted,
        "--brief": lambda run: run.out.count("\n") == 1,
        "--verbose": accepted,
        "--jobs 2": accepted,
        "--skip-lfs-pointers": accepted,
        "--no-config": accepted,
    },
    "rewriting": {
        "--opset 21": lambda run: run.command == "rules" or run.report["after"]["opsets"][""] == 21,
        "--target onnxruntime": accepted,
        "--runtime-version 1.22": accepted,
        "--spelling linear=gemm": lambda run: run.command == "quantize" or "Gemm" in run.ops,
        "--skip merge_constants": accepted,
        "--plugin plugin.py": lambda run: run.command == "rules" or "Sigmoid" not in run.ops,
        "--external-data": lambda run: any(Path().rglob("*.onnx.data")),
        # Pruning has measured its result in any case.
        "--no-verify": lambda run: run.command == "prune" or run.report["verification"]["status"] == "skipped",
        "--config empty.toml": accepted,
    },
    "engine": {
        f"--engine '{Path(sys.executable).as_posix()} -S -c pass {{}}'": lambda run: (
            run.command == "debug" or "1 partition, says" in run.out
        ),
        "--engine-timeout 60": accepted,
        "--fp32": accepted,
        "--promote-types": accepted,
        "--lower LeakyRelu": lambda run: "LeakyRelu" not in run.ops,
    },
    "float16": {
        "--fp16": lambda run: has_type(run, "images", "FLOAT16"),
        "--keep-fp32 logits": lambda run: has_type(run, "logits", "FLOAT"),
        "--max-error 0.9": accepted,
        "--metric cosine": accepted,
        "--strict": lambda run: run.report["verification"]["status"] == "passed",
    },
    "bfloat16": {
        "--bf16": lambda run: "bfloat16" in run.report["after"]["weight_bytes"],
        "--keep-io-types": lambda run: has_type(run, "images", "FLOAT"),
    },
    "cutting": {
        "--outputs logits": lambda run: "sigmoid" not in run.ports,
        "--inputs view,gain --calibration view.npz": lambda run: "images" not in run.ports,
        "--freeze-initializers": accepted,
    },
    "sizes": {
        "--dim n=16": lambda run: "[16, 3" in run.out,
        "--input-shape gain:1": accepted,
    },
    "interface": {
        "--rename logits=scores": lambda run: "scores" in run.ports,
        "--rename-dim n=batch": lambda run: run.shapes["images"][0] == "batch",
        "--set-input gain=2 --calibration pixels.npz": lambda run: "gain" not in run.ports,
        "--add-outputs matmul_1": lambda run: "matmul_1" in run.ports,
        "--io-type matmul_1=float64": lambda run: has_type(run, "matmul_1", "DOUBLE"),
        "--layout sigmoid=nhwc": lambda run: run.shapes["sigmoid"][1:] == [4, 4, 3],
        "--image-input images:mean=0.5,std=0.5": lambda run: has_type(run, "images", "UINT8"),
        "--append scores:softmax": lambda run: "Softmax" in run.ops,
    },
    "nodes": {
        "--replace images:sigmoid=com.example.Squash": lambda run: "Squash" in run.ops,
        "--remove node_tanh": lambda run: "Tanh" not in run.ops,
        "--set-attribute node_leaky_relu:alpha=0.5": lambda run: run.ops["LeakyRelu"].attribute[0].f == 0.5,
        "--set-weight *shift=1000": lambda run: max(map(largest_element, run.model.graph.initializer)) > 900,
        "--metadata owner=us": lambda run: "us" in [entry.value for entry in run.model.metadata_props],
        "--strip": lambda run: not run.model.graph.value_info,
    },
    "fewer outputs": {"--drop-outputs sigmoid": lambda run: "sigmoid" not in run.ports},
}
"""Flags that go together, each with a check of its effect. A command gets those of a line's flags that it has."""

REFUSED_LINES = {
    "--custom-op-library plugin.py": "plugin.py",
    "--tokenizer chat/tokenizer.json": "text and sound cannot fill the inputs",
    "--like head.onnx --input-shape images:2,3,5,5": "head.onnx",
}
"""Flags whose files do not fit the model, each with the error which shows that they were read."""

FREEING = "--dynamic images:0=batch -o out.onnx"
OWN_LINES = {
    "slim model.onnx --in-place": lambda run: Path("model.onnx").exists() and not Path("model.slim.onnx").exists(),
    "slim slim.onnx --check --cache cache": lambda run: any(Path("cache").iterdir()),
    "slim model.onnx --tune --save-spellings empty.toml": lambda run: "tuning" in run.out.lower(),
    f"slim fixed.onnx {FREEING}": lambda run: run.shapes["images"][0] == "batch",
    f"edit fixed.onnx {FREEING}": lambda run: run.shapes["images"][0] == "batch",
    f"quantize fixed.onnx --calibration data.npz {FREEING}": lambda run: run.shapes["images"][0] == "batch",
    f"prune fixed.onnx --calibration data.npz --flops 0.9 {FREEING}": lambda run: run.shapes["images"][0] == "batch",
    f"export net.py:Net --example data.npz {FREEING}": lambda run: run.shapes["images"][0] == "batch",
    **{
        f"{CALLS[command]} --bound images:0=20 -o out.onnx": lambda run: run.shapes["images"][0] == 20
        for command in ("slim", "edit", "quantize", "prune", "export")
    },
    "quantize model.onnx -o out.onnx --calibration data.npz --prefer size --weights 8 --activations float "
    "--block-sizes channel --exclude down --prune --save-plan plan.json": lambda run: Path("plan.json").exists(),
    "quantize model.onnx -o out.onnx --plan quantize.json --report report.json": lambda run: (
        "int8" in run.report["after"]["weight_bytes"]
    ),
    "prune model.onnx --calibration data.npz --exclude down --save-plan plan.json": lambda run: Path(
        "plan.json"
    ).exists(),
    "prune model.onnx --calibration data.npz --plan prune.json": lambda run: (
        onnxkit.inspect("model.pruned.onnx").flops < onnxkit.inspect("model.onnx").flops
    ),
    "export net.py:Net -o out.onnx --example data.npz --method scaled --input-names a,b --output-names c": lambda run: (
        list(run.ports) == ["a", "b", "c"]
    ),
    "split model.onnx -o out --max-size 7kB": lambda run: Path("out/part2.onnx").exists(),
    "debug model.onnx --layers --no-remedy -o small.onnx --report report.json": lambda run: (
        run.report["layers"]["agreeing"] == 8
    ),
    "compare model.onnx slim.onnx --layers": lambda run: "same name in both" in run.out,
    "bench model.onnx --runs 2 --warmup 1 --batch 2 --profile --json": lambda run: (
        json.loads(run.out)["profiles"][0]["batch_size"] == 2
    ),
    "bench chat --runs 1 --context 8 --json": lambda run: json.loads(run.out)["generation"][0]["context"] == 8,
    "inspect model.onnx --json": lambda run: json.loads(run.out)["nodes"] == 8,
    "inspect model.onnx --csv": lambda run: run.out.startswith("model,graph,"),
    "inspect model.onnx --text": lambda run: "tanh = Tanh(add)" in run.out,
    "diff model.onnx model.onnx --json": lambda run: json.loads(run.out),
    "view model.onnx -o graph.dot --around tanh --steps 1 --no-fold": lambda run: (
        "Sigmoid" not in Path("graph.dot").read_text(encoding="utf-8")
    ),
}
"""Whole command lines, each with a check of its effect."""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for name, text in {"model": MODEL.format(batch="n"), "fixed": MODEL.format(batch=16), "head": HEAD}.items():
        onnx.save(parse(text), folder / f"{name}.onnx")
    for name, text in {"net.py": NET, "plugin.py": PLUGIN, "empty.toml": ""}.items():
        (folder / name).write_text(text, encoding="utf-8")
    images, gain = np.random.default_rng(0).random((16, 3, 4, 4), np.float32), np.ones(1, np.float32)
    np.savez(folder / "data.npz", images=images, gain=gain)
    np.savez(folder / "view.npz", view=images.reshape(16, -1), gain=gain)
    np.savez(folder / "pixels.npz", images=(255 * images).astype(np.uint8).transpose(0, 2, 3, 1))
    write_folder(folder / "chat")
    model = folder / "model.onnx"
    onnxkit.slim(model, folder / "slim.onnx")
    onnxkit.quantize(model, scheme="int8/channel/float", save_plan=folder / "quantize.json")
    onnxkit.prune(model, calibration=folder / "data.npz", flops=0.8, save_plan=folder / "prune.json")
    return folder


@pytest.fixture
def run(cli, samples, tmp_path):
    shutil.copytree(samples, tmp_path, dirs_exist_ok=True)

    def run_line(line, exit_code=0):
        command = line.split()[0]
        if command == "export":
            pytest.importorskip("torch")
        result = cli(command, *shlex.split(line)[1:])
        assert result.code == exit_code, result.err
        return Run(command, result.out, result.err)

    return run_line


def flags_of(command):
    return {flag for option in table.options_of(command) for flag in option.flags[:1]}


def line_for(command, texts):
    """The command's call with these flags. Calibration data is only for the commands that need it."""
    call = CALLS[command]
    for text in texts:
        flags, _, data = text.partition(" --calibration ")
        call = f"{call.replace('data.npz', data) if data and command == 'prune' else call} {flags}"
    if command in table.WRITING:
        call += " -o out" if command == "split" else " -o out.onnx"
    return f"{call} --report report.json" if command in table.COMPARING else call


def taken_by(command, line):
    return [text for text in line if text.split()[0] in flags_of(command)]


SHARED_CASES = [(command, name) for command in CALLS for name, line in SHARED_LINES.items() if taken_by(command, line)]
REFUSED_CASES = [(command, text) for command in CALLS for text in taken_by(command, REFUSED_LINES)]


@pytest.mark.parametrize(("command", "name"), SHARED_CASES)
def test_shared_flags_take_effect(run, command, name):
    texts = taken_by(command, SHARED_LINES[name])
    result = run(line_for(command, texts))
    assert [text for text in texts if not SHARED_LINES[name][text](result)] == []


@pytest.mark.parametrize(("command", "text"), REFUSED_CASES)
def test_the_file_of_a_flag_is_read(run, command, text):
    assert REFUSED_LINES[text] in run(line_for(command, [text]), exit_code=2).err


@pytest.mark.parametrize("line", OWN_LINES)
def test_own_flags_take_effect(run, line):
    assert OWN_LINES[line](run(line))


@pytest.mark.parametrize("command", commands.names())
def test_no_flag_is_left_out(command):
    lines = [line for line in OWN_LINES if line.split()[0] == command]
    if command in CALLS:
        lines += [line_for(command, taken_by(command, line)) for line in (*SHARED_LINES.values(), REFUSED_LINES)]
    tried_on_folders = {"--variants"}
    assert flags_of(command) - {word for line in lines for word in line.split()} <= tried_on_folders


@pytest.mark.parametrize("command", table.RUNNING)
def test_threads_reach_every_session(run, command, monkeypatch):
    """Sessions that check a few nodes alone always get one thread, and 0 would be the runtime's choice."""
    counts = []
    original = onnxruntime.InferenceSession.__init__

    def recording(session, model, options, *arguments, **keywords):
        counts.append(options.intra_op_num_threads)
        original(session, model, options, *arguments, **keywords)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", recording)
    run(line_for(command, ["--threads 3"]))
    assert set(counts) - {1} == {3}
