import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse

import onnxkit

HOSTILE = '<img src=x>&amp;"\\N'


def stack(layers=6, prefix="t", activation="Relu", alpha=0.1):
    weights = ", ".join(f"float[8,8] {prefix}w{at} = random" for at in range(layers))
    layer = "{p}m{i} = MatMul({x}, {p}w{i}) {p}a{i} = {op}({p}m{i}) {p}{i} = Add({p}a{i}, {x})"
    steps = (layer.format(p=prefix, i=at, x=f"{prefix}{at - 1}" if at else "x", op=activation) for at in range(layers))
    tail = f"y = LeakyRelu<alpha={alpha}>({prefix}{layers - 1})"
    return f"g (float[n,8] x) => (float[n,8] y) <{weights}> {{ {' '.join(steps)} {tail} }}"


def changes(old, new, **options):
    found = onnxkit.diff(parse(old), parse(new, **options) if isinstance(new, str) else new)
    return {name: [*map(str, entries)] for name, entries in vars(found).items() if entries}


def test_other_names_are_no_change(cli, write):
    write("a.onnx", stack()), write("b.onnx", stack(prefix="other"))
    assert (done := cli("diff a.onnx b.onnx")).code == 0 and done.out == "no change\n"


def test_each_kind_of_change_is_told_apart():
    assert changes(stack(), stack(prefix="u", alpha=0.5), opset=18) == {
        "opsets": ["ai.onnx: 17 -> 18"],
        "altered": ["LeakyRelu 'y': alpha: 0.1 -> 0.5"],
    }
    assert changes(stack(), stack(prefix="u").replace("ua2 = Relu(um2)", "e = Exp(um2) ua2 = Relu(e)")) == {
        "added": ["Exp 'e'"]
    }
    assert changes(stack(), stack(5, "u")) == {"removed": ["MatMul 'tm5'", "Relu 'ta5'", "Add 't5'"]}
    assert changes(stack(), stack().replace("Add(ta2, t1)", "Add(ta2, t0)")) == {
        "altered": ["Add 't2': input 1: Add -> 't1' -> Add -> 't0'"]
    }
    assert changes(stack(), stack().replace("float[n,8] x", "float[1,8] x")) == {
        "interface": ["input 'x': float32[n, 8] -> float32[1, 8]"]
    }


def test_a_weight_that_moved_is_measured(cli, write):
    model = onnx.load(write("a.onnx", stack()))
    doubled = 2 * onnx.numpy_helper.to_array(model.graph.initializer[3])
    model.graph.initializer[3].CopyFrom(onnx.numpy_helper.from_array(doubled, "tw3"))
    onnx.save(model, "b.onnx")
    done = cli("diff a.onnx b.onnx --json")
    (weight,), report = json.loads(done.out)["weights"], json.loads(done.out)
    assert (done.code, weight["name"], weight["relative_l2"], report["altered"]) == (1, "tw3", pytest.approx(1), [])
    assert weight["max_abs_change"] == pytest.approx(abs(doubled).max() / 2)


def test_a_change_in_a_branch_or_a_function_is_found():
    text = """g (float[2] x, bool c) => (float[2] y) { y = If(c) <then_branch = a () => (float[2] p) { p = %s(x) },
        else_branch = b () => (float[2] q) { q = custom.F(x) }> }
        <domain: "custom", opset_import: ["": 17]> F (u) => (v) { v = %s(u) }"""
    assert changes(text % ("Sin", "Cos"), text % ("Cos", "Sin")) == {
        "removed": ["Sin 'p'", "Cos 'v'"],
        "added": ["Cos 'p'", "Sin 'v'"],
    }


def test_the_listing_is_the_same_however_the_weights_are_stored(cli, write):
    onnxkit.save(onnxkit.load(write("a.onnx", stack().replace("8", "32"))), "b.onnx", external_data=True)
    listing = cli("inspect a.onnx --text").out
    assert listing == cli("inspect b.onnx --text").out and "y = LeakyRelu<alpha=0.1>(t5)\n" in listing
    assert len({line.partition("sha256:")[2] for line in listing.splitlines() if line.startswith("weight")}) == 6


def test_repeated_blocks_are_drawn_once(cli, write):
    write(text=stack(12))
    assert cli("view model.onnx -o a.dot").code == cli("view model.onnx -o b.dot --no-fold").code == 0
    folded, whole = Path("a.dot").read_text(encoding="utf-8"), Path("b.dot").read_text(encoding="utf-8")
    assert ('"12 times"' in folded, folded.count("MatMul"), whole.count("MatMul")) == (True, 1, 12)


def test_a_neighbourhood_is_drawn_alone(cli, write):
    write(text=stack(12))
    assert cli("view model.onnx -o a.dot --around ta5 --steps 1").code == 0
    assert [line.split("\\n")[1] for line in Path("a.dot").read_text("utf-8").splitlines() if "label" in line] == [
        "tm5",
        "ta5",
        "t5",
    ]
    assert "did you mean" in cli("view model.onnx -o a.dot --around ta55").err
    assert ".html, .svg or .dot" in cli("view model.onnx -o a.png").err


@pytest.mark.parametrize("name", ["graph.html", "graph.svg"])
def test_a_coloured_diff_in_a_browser(name, page, tmp_path):
    pytest.importorskip("pygraphviz")
    later = parse(stack(activation="Tanh", alpha=0.5))
    later.graph.node[-1].name = HOSTILE
    onnxkit.view(later, path := tmp_path / name, before=parse(stack()))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()] and page.locator("img").count() == 0
    assert page.locator(".cluster text").all_text_contents() == ["6 times"]
    lines = {kind: page.locator(f".node.{kind} text").all_text_contents() for kind in ("added", "removed", "altered")}
    assert (lines["added"][0], lines["removed"][0]) == ("Tanh", "Relu")
    assert lines["altered"] == ["LeakyRelu", HOSTILE, "→ float32[n, 8]"]
    assert page.locator(".node.altered").bounding_box()["y"] > page.locator(".node.added").bounding_box()["y"]


def test_inputs_with_equal_defaults_are_told_apart():
    text = "g (float[1] x, float[1] z) => (float[1] y) <float[1] x = {1}, float[1] z = {1}> { y = Sub(%s) }"
    assert list(changes(text % "x, z", text % "z, x")) == ["altered"]


@pytest.mark.parametrize("is_node", [False, True])
def test_sparse_weights_are_compared_by_their_numbers(is_node):
    def with_weight(number):
        model = parse("g (float[4] x) => (float[4] y) { y = Add(x, k) }")
        values = onnx.numpy_helper.from_array(np.float32([number]), "k")
        sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.int64([1])), [4])
        if is_node:
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], sparse_value=sparse))
        else:
            model.graph.sparse_initializer.append(sparse)
        return model

    assert not onnxkit.diff(with_weight(1), with_weight(1)).changed
    moved = onnxkit.diff(with_weight(1), with_weight(3))
    assert moved.changed and str(moved) and (is_node or moved.weights[0].max_abs_change == 2)
