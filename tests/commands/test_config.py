from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxkit
from onnxkit.cli.config import Config
from onnxkit.cli.precedence import combined
from onnxkit.options import table


def batch(name):
    size = onnx.load(name).graph.input[0].type.tensor_type.shape.dim[0]
    return size.dim_value or size.dim_param


def options(text, model="model.onnx", **flags):
    Path("onnxkit.toml").write_text(text, encoding="utf-8")
    return combined([*Config.find(Path.cwd(), "slim").assignments_for(Path(model)), list(flags.items())], "slim")


def test_overrides_and_flags_win_in_that_order(cli, write):
    write("a.onnx"), write("edge/b.onnx")
    Path("pyproject.toml").write_text(
        '[tool.onnxkit]\ndims = { n = 2 }\n[[tool.onnxkit.overrides]]\nfiles = "edge/*.onnx"\ndims.n = 3\n'
    )
    for flags, sizes in (("", [2, 3]), ("--dim n=4", [4, 4]), ("--no-config", ["n", "n"])):
        assert cli(f"slim a.onnx edge/b.onnx {flags}").code == 0
        assert [batch("a.slim.onnx"), batch("edge/b.slim.onnx")] == sizes


def test_paths_are_relative_to_the_file(cli, write, monkeypatch):
    write("deep/model.onnx")
    np.save("x.npy", np.ones((5, 32)))
    Path("mine.py").write_text("import onnxkit\nprobe = onnxkit.rule('Tanh', name='probe')(lambda b, node: None)")
    Path("onnxkit.toml").write_text('plugins = "mine.py"\n[[overrides]]\nfiles = ["deep/"]\nfeeds = ["x:x.npy"]')
    Path("deep/pyproject.toml").write_text("[tool.other]")
    monkeypatch.chdir("deep")
    assert cli("slim model.onnx --skip probe --report report.json").code == 0
    assert '"x":[5,32]' in "".join(Path("report.json").read_text().split())


def test_the_search_ends_at_the_root_of_the_repository(cli, monkeypatch):
    Path("onnxkit.toml").write_text("opset = 21")
    Path("inner/.git").mkdir(parents=True)
    assert Config.find(Path("inner").absolute(), "slim").assignments_for(Path("m.onnx")) == []


@pytest.mark.parametrize(
    ("glob", "model", "matches"),
    [
        ("*.onnx", "a/b/m.onnx", True),
        ("a/*.onnx", "a/m.onnx", True),
        ("a/*.onnx", "a/b/m.onnx", False),
        ("./a/**/*.onnx", "a/m.onnx", True),
        ("a/**", "a/b/m.onnx", True),
        ("/m.onnx", "a/m.onnx", False),
        ("a/m.onnx", "b/../a/m.onnx", True),
    ],
)
def test_globs(cli, glob, model, matches):
    assert bool(options(f'[[overrides]]\nfiles = "{glob}"\nopset = 21', model)) == matches


def test_a_flag_displaces_a_setting_that_it_excludes(cli):
    assert options("strict = true", verify=False) == {"verify": False}
    assert options("fp16 = true", bf16=True) == {"bf16": True}


def test_every_switch_of_the_library_is_a_setting(cli):
    switches = {name: True for name in table.keywords_of("slim") if isinstance(table.KEYWORDS[name].default, bool)}
    del switches["tune"]  # settings give the same file on each run
    assert options("\n".join(f"{name.replace('_', '-')} = true" for name in switches)) == switches


def test_values_are_read_as_editors_save_them(cli):
    text = '\ufeffrtol = 1\r\ninput_shapes.x = [1, "n"]\r\nskip = "größe"\r\n'
    assert options(text) == {"rtol": 1, "input_shapes": {"x": [1, "n"]}, "skip": ["größe"]}
    assert options("[tool.onnxkit]\nopset = 21") == {"opset": 21}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("opsett = 21", "no setting is named 'opsett'; did you mean 'opset'"),
        ("no-verify = true", "did you mean 'verify'"),
        ('[[overrides]]\nfiles = "other.onnx"\nplugin = "x"', "did you mean 'plugins'"),
        ('opset = "21"', "opset must be a whole number, not '21'"),
        ("opset = true", "opset must be a whole number"),
        ('strict = "false"', "strict must be true or false"),
        ("skip = [1]", "a list in which each item is a string"),
        ('dims = "n=1"', "a table in which each value is a whole number"),
        ("[[overrides]]\nopset = 21", "an override needs `files`"),
        ('[[overrides]]\nfiles = ""', "an override needs `files`"),
        ('[overrides."*.onnx"]\nopset = 21', "double brackets"),
        ("external_data = true\nexternal-data = false", "set twice"),
        ("opset 21", "line 1"),
        ('feeds = ""', "feeds names an empty path"),
        ('tokenizer = ""', "tokenizer names an empty path"),
    ],
)
def test_a_wrong_setting_is_exit_2(cli, write, text, message):
    Path("onnxkit.toml").write_text(text)
    run = cli("slim", write())
    assert run.code == 2
    assert "onnxkit.toml" in run.err
    assert message in run.err


QUANTIZE = '[quantize]\nscheme = "int8/channel/float"\n'


def test_the_top_level_is_for_slim_and_a_table_for_its_command(cli, write):
    write()
    Path("onnxkit.toml").write_text(f"dims.n = 2\n{QUANTIZE}[edit]\ndims.n = 5\n")
    assert [cli(f"{command} model.onnx").code for command in ("slim", "quantize", "edit")] == [0, 0, 0]
    assert [batch(f"model.{suffix}.onnx") for suffix in ("slim", "quant", "edit")] == [2, "n", 5]
    assert onnx.TensorProto.INT8 in [weight.data_type for weight in onnx.load("model.quant.onnx").graph.initializer]


def test_a_named_file_applies_whole(cli, write):
    write()
    Path("deploy.toml").write_text(f'dims.n = 2\nopset = 18\ntarget = "onnxruntime"\n{QUANTIZE}opset = 21\n')
    assert cli("quantize model.onnx --config deploy.toml").code == 0
    assert (batch("model.quant.onnx"), onnx.load("model.quant.onnx").opset_import[0].version) == (2, 21)
    run = cli("edit model.onnx --config deploy.toml")
    assert (batch("model.edit.onnx"), onnx.load("model.edit.onnx").opset_import[0].version) == (2, 18)
    assert "edit does not take target" in run.err


def test_a_table_has_overrides_of_its_own(cli, write):
    write("a.onnx"), write("b.onnx")
    Path("onnxkit.toml").write_text(f'{QUANTIZE}dims.n = 2\n[[quantize.overrides]]\nfiles = "b.onnx"\ndims.n = 3\n')
    assert cli("quantize a.onnx b.onnx").code == 0
    assert [batch("a.quant.onnx"), batch("b.quant.onnx")] == [2, 3]


def test_merge_and_split_read_their_tables(cli, write):
    write(), write("head.onnx", "g (float[n,32] z) => (float[n,32] out) { out = Neg(z) }")
    Path("onnxkit.toml").write_text('[split]\nat = "product"\n[merge]\nconnect = { y = "z" }\n')
    assert cli("split model.onnx -o parts").code == cli("merge model.onnx head.onnx -o whole.onnx").code == 0
    assert [value.name for value in onnx.load("parts/part2.onnx").graph.input] == ["product"]
    assert [value.name for value in onnx.load("whole.onnx").graph.input] == ["x"]


def test_a_flag_for_the_search_displaces_a_scheme_in_the_settings(cli, write):
    Path("onnxkit.toml").write_text(QUANTIZE)
    assert cli("quantize --weights 8", write()).code == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('scheme = "int8/channel/float"', "scheme is no setting of slim; it belongs under [quantize]"),
        ("[quantise]\nopset = 21", "did you mean 'quantize'"),
        ("[split]\nopset = 21", "opset is no setting of split"),
        ("quantize = 3", "quantize must be a table"),
        ("[compare]\nrtol = 1", "compare reads no settings"),
        ("[quantize]\nthreads = 0", "threads must be 1 or more"),
    ],
)
def test_a_wrong_table_is_noticed_by_any_command(cli, write, text, message):
    Path("onnxkit.toml").write_text(text)
    run = cli("slim", write())
    assert (run.code, message in run.err) == (2, True)


@pytest.mark.parametrize(
    ("command", "settings"),
    [("slim", ""), ("edit", ""), ("quantize", 'scheme = "int8/channel/float"'), ("prune", 'calibration = "x.npz"')],
)
def test_an_override_reaches_one_model_of_a_folder(cli, write, command, settings):
    write("models/a.onnx"), write("models/b.onnx")
    np.savez("x.npz", x=np.random.default_rng(0).random((4, 32), np.float32))
    override = f'[[{command}.overrides]]\nfiles = "b.onnx"\ndims.n = 4\n'
    Path("onnxkit.toml").write_text(f"[{command}]\n{settings}\n{override}")
    run = cli(f"{command} models -o out")
    assert run.code == 0, run.err
    assert [batch("out/a.onnx"), batch("out/b.onnx")] == ["n", 4]


def test_each_model_of_a_folder_may_have_its_own_scheme(cli, write):
    write("models/a.onnx"), write("models/b.onnx")
    Path("onnxkit.toml").write_text(f'{QUANTIZE}[[quantize.overrides]]\nfiles = "b.onnx"\nscheme = "int4/32/float"\n')
    assert cli("quantize models -o out").code == 0
    types = [{weight.data_type for weight in onnx.load(f"out/{name}.onnx").graph.initializer} for name in "ab"]
    assert [onnx.TensorProto.INT4 in each for each in types] == [False, True]


def test_the_calibration_data_is_for_the_whole_folder(cli, write):
    write("models/a.onnx")
    Path("onnxkit.toml").write_text('[[quantize.overrides]]\nfiles = "a.onnx"\ncalibration = "x:2,32"\n')
    run = cli("quantize models -o out")
    assert (run.code, "holds for the whole folder" in run.err) == (2, True)


@pytest.mark.parametrize(
    ("by_file", "message"),
    [({"c.onnx": {"opset": 21}}, "no model is named 'c.onnx'"), ({"a.onnx": {"opsett": 21}}, "did you mean 'opset'")],
)
def test_the_library_checks_the_keywords_for_single_models(write, by_file, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        onnxkit.slim(write("models/a.onnx").parent, by_file=by_file)
