"""What the second release wrote, and what was written for it, must keep working.

That release's own code made everything in `released/second/`, and none of it is edited.
"""

import inspect
import json
import re
import runpy
import shlex
import shutil
import sys
import typing
from pathlib import Path

import numpy as np
import onnx
import pytest
from generative import write_folder
from models import run
from report_keys import keys

import onnxkit
from onnxkit.cli import main

RELEASED = Path(__file__).parent / "released" / "second"
FEED = dict(np.load(RELEASED / "inputs" / "real.npz"))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("inputs", "stored"):
        shutil.copytree(RELEASED / folder, tmp_path, dirs_exist_ok=True)
    write_folder(Path("chat"))


def succeeds(line):
    assert main(shlex.split(line, comments=True)) == 0, line


@pytest.mark.parametrize(("command", "flags"), read_json(RELEASED / "flags.json").items())
def test_every_flag_is_still_there(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags.split()) <= set(re.findall(r"--?[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize(("function", "keywords"), read_json(RELEASED / "keywords.json").items())
def test_every_keyword_is_still_there(function, keywords):
    function = getattr(onnxkit, function)
    parameters = inspect.signature(function).parameters
    names = set(parameters)
    if "options" in parameters:
        record = eval(parameters["options"].annotation, vars(sys.modules[function.__module__]))
        if record is typing.Any:
            return
        names |= typing.get_args(record)[0].__optional_keys__
    assert set(keywords.split()) <= names


@pytest.mark.parametrize("line", read_json(RELEASED / "report_keys.json"))
def test_every_key_of_a_report_is_still_there(line, capsys):
    assert main(line.split()) == (1 if line.startswith("diff") else 0)
    report = json.loads(capsys.readouterr().out) if "--json" in line else read_json("report.json")
    present = keys(report)
    present |= {key.removesuffix(".") for key in present if key.endswith(".coverage.")}  # it may be null or an object
    assert set(read_json(RELEASED / "report_keys.json")[line].split()) - present == set()


@pytest.mark.parametrize(
    ("plan", "line"),
    [
        ("pruning.json", "prune mlp.onnx --calibration real.npz"),
        ("pruned_and_quantized.json", "quantize mlp.onnx --calibration real.npz"),
        ("npu.json", "quantize mlp.onnx --calibration real.npz --target npu --dim batch=8"),
        ("folder.json", "quantize chat --calibration prompts.txt"),
    ],
)
def test_a_plan_applies(plan, line):
    succeeds(f"{line} --plan {plan} --save-plan again.json")
    assert read_json("again.json") == read_json(plan)


def test_saved_spellings_apply():
    succeeds("slim mlp.onnx -o by_flag.onnx --spelling attention=unfused,linear=gemm")
    succeeds("slim mlp.onnx -o by_file.onnx --config tuned.toml")
    assert Path("by_file.onnx").read_bytes() == Path("by_flag.onnx").read_bytes()


@pytest.mark.parametrize(
    "arguments",
    [
        "half.onnx --fp16 --keep-io-types --max-error 0.01",
        "pixels.onnx --image-input images:mean=0.5,std=0.5,bgr",
        "channels_last.onnx --layout images=nhwc",
        "edited.onnx --rename x=features --set-weight one=2 --io-type logits=float16",
        "plugged.onnx --replace features:pooled=trt.plugins.Pool:mode=mean",
    ],
)
def test_a_model_whose_metadata_notes_a_change_counts_as_done(arguments):
    succeeds(f"slim --check {arguments}")


def test_the_parts_of_a_split_merge_into_the_whole():
    succeeds("merge part1.onnx part2.onnx -o whole.onnx --strict")
    feed = {"images": np.random.default_rng(0).random((1, 3, 32, 32), np.float32)}
    np.testing.assert_equal(run("whole.onnx", feed), run("classifier.onnx", feed))
    assert not onnx.load("whole.onnx").graph.metadata_props


def write_torch_program():
    torch = pytest.importorskip("torch")
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(runpy.run_path("net.py")["Doubler"](), (torch.ones(2, 4),), dynamic_shapes=sizes)
    torch.export.save(program, "program.pt2")


def run_line(line):
    program, _, arguments = line.partition(" ")
    if program == "pytest":
        for name, test in runpy.run_path(arguments).items():
            if name.startswith("test_"):
                test()
    elif program == "onnxkit":
        succeeds(arguments)


@pytest.mark.parametrize("page", sorted(path.stem for path in (RELEASED / "manual").iterdir()))
def test_the_snippets_of_the_manual_run(page, tmp_path, monkeypatch, capsys):
    """A block that starts with a file's name is saved as that file, and a text block is output."""
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("my_rules", "net"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    shutil.copy("model.onnx", "model.slim.onnx")
    Path("samples").mkdir()
    shutil.copy("real.npz", "samples/0.npz")
    if page == "pruning":
        shutil.copy("mlp.onnx", "model.onnx")
    if page == "export":
        write_torch_program()
    namespace = {"onnxkit": onnxkit, "feeds": [FEED]}
    text = (RELEASED / "manual" / f"{page}.md").read_text(encoding="utf-8")
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if named := re.match(r"# (\S+\.\w+)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.splitlines():
                run_line(line)
        elif language == "toml":
            succeeds("slim model.onnx")
        else:
            assert code in capsys.readouterr().out
