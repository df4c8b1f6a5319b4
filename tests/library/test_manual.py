"""Runs the manual's snippets, and holds its tables against the product."""

import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import option_list
import pytest
import rule_list
import signature_list
from generative import WORDS, write_folder
from models import parse
from report_keys import keys

import onnxkit
from onnxkit.cli import commands, main
from onnxkit.options import table

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [path.relative_to(DOCS).with_suffix("").as_posix() for path in DOCS.rglob("*.md")]
MODEL = """g (float[batch,16] x) => (float[batch,16] logits)
<float[16,16] u = random, float[16,16] v = random, float one = {1}> {
    p = MatMul(x, u) ["/head/MatMul"] q = MatMul(x, v) e = Exp(p) sum = Add(e, one) hidden = Log(sum)
    copy = Identity(q) logits = Mul(hidden, copy) }"""
FEED = {"x": np.random.default_rng(0).standard_normal((8, 16), np.float32)}
NET = """import torch
class Doubler(torch.nn.Module):
    def forward(self, x): return 2 * x
class build(torch.nn.Embedding):
    def __init__(self): super().__init__(9, 4)
    def forward(self, ids): return super().forward(ids)
    def encode_text(self, ids): return self(ids).mean(1)
"""
EDITED = {
    "classifier": """g (float[1,3,32,32] images) => (float[1,10] logits)
        <float[32,3,3,3] w = random, float[32,10] v = random, int64[2] t = {1,32}> {
        c = Conv<strides=[8,8]>(images, w) ["act"] features = LeakyRelu(c) pooled = GlobalAveragePool(features)
        flat = Reshape(pooled, t) logits = MatMul(flat, v) }""",
    "detector": """g (float[1,3,32,32] images) => (float[1,16,7] boxes)
        <float[7,3,1,1] w = random, int64[3] t = {1,7,16}> {
        c = Conv<strides=[8,8]>(images, w) s = Sigmoid(c) flat = Reshape(s, t)
        boxes = Transpose<perm=[0,2,1]>(flat) }""",
    "encoder": """g (int64[batch,length] input_ids, int64[batch,length] attention_mask,
        int64[batch,length] token_type_ids) => (float[batch,length,8] hidden)
        <float[20,8] w = random, float[2,8] v = random> {
        a = Gather(w, input_ids) b = Gather(v, token_type_ids) hidden = Add(a, b) }""",
}
POOLER = """g (float[1,{length},4] x) => (float[1,4] y) <int64[1] axes = {{1}}, float count = {{{length}}}> {{
    sum = ReduceSum<keepdims=0>(x, axes) y = Div(sum, count) }}"""
SPEECH = """g (float[1,4,frames] x) => (float[1,6,?] scores) <float[6,4,3] w = random, float[6] b = random> {
    c = Conv<strides=[2], pads=[1,1]>(x, w, b) scores = InstanceNormalization(c, b, b) }"""
PRUNED = """g (float[batch,16] x) => (float[batch,16] logits) <float[16,32] u = random, float[32,16] v = random> {
    a = MatMul(x, u) r = Relu(a) logits = MatMul(r, v) }"""
MINILM = """g (int64[batch,length] input_ids, int64[batch,length] attention_mask, int64[batch,length] token_type_ids)
    => (float[batch,length,16] last_hidden_state)
    <float[{tokens},16] words = random, float[2,16] types = random, float[16,16] w = random> {{
    a = Gather(words, input_ids) b = Gather(types, token_type_ids) sum = Add(a, b)
    last_hidden_state = MatMul(sum, w) }}"""
"""It stands in for the tutorial's model, and has the same inputs and output."""
ONLY_SHOWN = {"benchmarks"}
"""Its commands take an hour."""


def text_of(page):
    return (DOCS / f"{page}.md").read_text(encoding="utf-8")


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "pytest":
        tests = [test for name, test in runpy.run_path(arguments[0]).items() if name.startswith("test_")]
        assert [test() for test in tests]
    elif program == "python":  # the examples have tests of their own
        assert (ROOT / arguments[0]).exists()
    else:
        exit_code = 1 if line.endswith("# exits with 1") else 0
        assert (program, main(arguments)) == ("onnxkit", exit_code), line


def write_torch_files():
    torch = pytest.importorskip("torch")
    Path("net.py").write_text(NET)
    np.savez("inputs.npz", ids=np.zeros((2, 3), np.int64))
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(runpy.run_path("net.py")["Doubler"](), (torch.ones(2, 4),), dynamic_shapes=sizes)
    torch.export.save(program, "program.pt2")


def write_files_for(page):
    """Write the models and the data that the page's snippets name."""
    for name in ("model.onnx", "model.slim.onnx"):
        onnx.save(parse(PRUNED if page == "guides/pruning" else MODEL), name)
    Path("samples").mkdir()
    for name in ("real.npz", "samples/0.npz"):
        np.savez(name, **FEED)
    if page in ("guides/editing", "guides/sizes"):
        for name, text in EDITED.items():
            onnx.save(parse(text), f"{name}.onnx")
        for name, length in {"pooler": 16, "pooler_29": 29}.items():
            onnx.save(parse(POOLER.format(length=length)), f"{name}.onnx")
    if page == "guides/fixed-shapes":
        onnx.save(parse(SPEECH), "speech.onnx")
    if page in ("guides/folders", "guides/fixed-shapes", "tutorial"):
        write_folder(Path("chat"))
        for name in ("prompts.txt", "sentences.txt"):
            Path(name).write_text("the cat sat on the mat\nand the dog did not\n")
    if page == "tutorial":
        shutil.copy("chat/tokenizer.json", ".")
        onnx.save(parse(MINILM.format(tokens=len(WORDS))), "model.onnx")
    if page == "guides/export":
        write_torch_files()


def blocks_of(text):
    """The language and the code of each fenced block that names a language."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)


@pytest.mark.parametrize("page", sorted(set(PAGES) - ONLY_SHOWN))
def test_snippets(page, tmp_path, monkeypatch, capsys):
    """A block that starts with a file's name is saved as that file, and a text block is output.

    Of a console block only onnxkit's commands run, and what it shows is the output for a real model.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_rules", raising=False)
    write_files_for(page)
    namespace = {"onnxkit": onnxkit, "feeds": [FEED]}
    for language, code in blocks_of(text_of(page)):
        if named := re.match(r"# (\S+\.\w+)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.splitlines():
                run_line(line)
        elif language == "console":
            for line in re.findall(r"^\$ (onnxkit .*)", code.replace("\\\n", ""), re.M):
                run_line(line)
        elif language == "toml":
            run_line("onnxkit slim model.onnx")
        elif language == "text":
            assert code in capsys.readouterr().out


def test_the_readme_shows_what_its_first_command_prints(tmp_path, monkeypatch, capsys):
    """In the sample, `...` stands for any text."""
    (_, command), (_, sample), *_ = blocks_of((ROOT / "README.md").read_text(encoding="utf-8"))
    monkeypatch.chdir(tmp_path)
    Path("fixtures").mkdir()
    shutil.copy(ROOT / "fixtures" / "encoder.onnx", "fixtures")
    run_line(command.rpartition(".venv/bin/")[2])
    pattern = ".*".join(map(re.escape, sample.split("...")))
    assert re.fullmatch(pattern, capsys.readouterr().out, re.S)


def prose_of(path):
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors_of(path):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(path):
    """The file and the anchor of each link within the repository."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(path))
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in links]


def test_every_link_resolves():
    broken = [
        f"{path.relative_to(ROOT)}: {target.name}#{anchor}"
        for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md"))
        for target, anchor in links_of(path)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert {path.resolve() for path in DOCS.rglob("*.md")} <= linked


def test_the_pages_that_the_source_names_exist():
    sources = [path for folder in ("onnxkit", "tools", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {page for path in sources for page in re.findall(r"docs/([\w/-]+)\.md", path.read_text(encoding="utf-8"))}
    assert named - set(PAGES) == set()


def test_the_changelog_starts_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert re.search(r"^## (.*)", prose_of(ROOT / "CHANGELOG.md"), re.M)[1] == version


def test_every_key_of_a_report_is_documented():
    model = parse(PRUNED)
    report = onnxkit.quantize(model, calibration=FEED, prune=True, fp16=True, max_error=0.8).report.to_dict()
    assert {"pruning", "quantization", "precision"} <= set(report)
    used = {word for path in keys(report) if ".plan." not in path for word in re.findall(r"\w+", path)}
    named_by_the_model = {"x", "logits", "4", "8"}
    assert used - named_by_the_model <= set(re.findall(r"`(\w+)`", text_of("reference/reports")))


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    return set(re.findall(r"--[\w-]+", capsys.readouterr().out.partition("\n\n")[0]))


@pytest.mark.parametrize("command", commands.names())
def test_every_flag_is_documented(command, capsys):
    rows = [line.split(" | ") for line in text_of("reference/options").splitlines() if line.startswith("| `")]
    flags = " ".join(cells[0] for cells in rows if command in cells[3].split(", "))
    assert flags_of(command, capsys) - {"--output"} == set(re.findall(r"--[\w-]+", flags)) - {"--output"}


def test_the_option_list_and_the_typed_keywords_are_current():
    assert text_of("reference/options") == option_list.page(), "run `python tools/option_list.py`"
    assert option_list.MODULE.read_text(encoding="utf-8") == option_list.module(), "run `python tools/option_list.py`"


def test_every_member_of_the_builder_is_documented():
    members = {name for name in dir(onnxkit.Builder) if not name.startswith("_")}
    assert members <= set(re.findall(r"\bb\.(\w+)", text_of("writing-rules")))


def test_every_option_and_public_name_is_documented():
    assert set(table.KEYWORDS) <= set(re.findall(r"`(\w+)", text_of("reference/options")))
    pages = (
        "reference/library",
        "reference/signatures",
        "reference/export",
        "reference/engines",
        "writing-rules",
        "writing-passes",
    )
    assert set(onnxkit.__all__) <= set(re.findall(r"[`.](\w+)", " ".join(map(text_of, pages))))


def test_every_edit_is_documented():
    assert set(onnxkit.edits.__all__) <= set(re.findall(r"`(\w+)`", text_of("reference/edits")))


def test_the_signatures_are_current():
    assert text_of("reference/signatures") == signature_list.page(), "run `python tools/signature_list.py`"


def test_the_rules_that_the_manual_names_exist():
    for word in re.findall(r"`--skip ([a-z_,]+)`", text_of("reference/migrating")):
        assert all(name in onnxkit.DEFAULT_RULES for name in word.split(","))


def test_the_rule_list_is_current():
    assert text_of("reference/rules") == rule_list.page(), "run `python tools/rule_list.py`"
    assert text_of("reference/lowerings") == rule_list.lowerings_page(), "run `python tools/rule_list.py`"
