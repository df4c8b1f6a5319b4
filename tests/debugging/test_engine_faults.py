import json
import math
import os
import shlex
import sys

import numpy as np
import onnx
import pytest
from models import parse, run
from quantizable import build
from stand_ins import Picky, all_nodes

import onnxkit
from onnxkit.cli import main
from onnxkit.engines.isolated import IsolatedEngine


def chain(count, odd="HardSwish", place=17):
    """Each step is a product and an activation."""
    steps = "".join(
        f"m{i} = MatMul(t{i}, secret{i})  t{i + 1} = {odd if i == place else 'Tanh'}(m{i})  " for i in range(count)
    )
    weights = ", ".join(f"float[24,24] secret{i}" for i in range(count))
    return build(f"g (float[batch,24] t0) => (float[batch,24] y) <{weights}> {{ {steps} y = Neg(t{count}) }}", 18)


def names(diagnosis):
    return [node.name for node in diagnosis.nodes]


def test_an_engine_that_is_right_has_no_fault():
    found = onnxkit.debug(chain(3), engine=Picky())
    assert (found.found, found.engine_runs) == (False, 1)


@pytest.mark.parametrize("count", [20, 160])
def test_a_refusal_is_found_in_few_runs(count):
    found = onnxkit.debug(chain(count), engine=Picky(lambda op, _: op == "HardSwish"))
    assert (found.trouble, names(found), found.words) == ("refusal", ["t18"], "not supported")
    assert found.engine_runs <= math.log2(2 * count) + 4
    assert found.remedy == "onnxkit slim MODEL --lower HardSwish"


def test_a_wrong_node_is_told_from_those_that_pass_its_error_on():
    found = onnxkit.debug(chain(30), engine=Picky(mistakes=["HardSwish"]), layers=True)
    assert (found.trouble, names(found)) == ("wrong numbers", ["t18"])
    assert found.layers.data["first_difference"] == "t18"
    assert found.remedy == "onnxkit slim MODEL --lower HardSwish"


class Edited(onnxkit.Engine):
    """onnxruntime, after a function has changed the graph."""

    def __init__(self, edit):
        self.edit = edit

    def load(self, model, feed):
        proto = onnx.load(model)
        self.edit(proto.graph)
        return onnxkit.Loaded(lambda feed: run(proto, feed))


def test_a_small_error_is_told_from_the_nodes_that_magnify_it():
    def coarse_slope(graph):
        for node in graph.node:
            if node.op_type == "LeakyRelu":
                node.attribute[0].f *= 1.0005

    text = """g (float[4,8] x) => (float[4,8] y) <float half = {0.5}> {
        a = Tanh(x)  leaky = LeakyRelu<alpha = 0.5>(a)  h = Mul(a, half)  r = Max(a, h)
        d = Sub(leaky, r)  y = Neg(d) }"""
    found = onnxkit.debug(parse(text), engine=Edited(coarse_slope))
    assert (names(found), list(found.magnifiers)) == (["leaky"], ["d"])


def test_a_wrong_fusion_that_goes_when_its_tensor_is_watched_is_found():
    def fuse_wrongly(graph):
        products = {node.output[0] for node in graph.node if node.op_type == "MatMul"}
        unwatched = products - {port.name for port in graph.output}
        for node in graph.node:
            if node.op_type == "HardSwish" and node.input[0] in unwatched:
                node.op_type = "Relu"

    assert names(onnxkit.debug(chain(30), engine=Edited(fuse_wrongly))) == ["m17", "t18"]


def test_nodes_that_fail_by_sharing_a_weight_are_found():
    def refuse_shared(graph):
        weights = [node.input[1] for node in graph.node if node.op_type == "MatMul"]
        if len(set(weights)) < len(weights):
            raise onnxkit.RefusedError("no")

    model = chain(30)
    model.graph.node[50].input[1] = "secret3"
    assert names(onnxkit.debug(model, engine=Edited(refuse_shared))) == ["m3", "m25"]


def test_a_node_in_a_loop_in_a_branch_is_found():
    text = """g (float[3,8] x, bool c) => (float[3,8] y) <int64 count = {3}> { t = Tanh(x)
        y = If<then_branch = a () => (float[3,8] p) { p = Neg(t) },
               else_branch = b () => (float[3,8] q) {
            q = Loop<body = l (int64 i, bool go, float[3,8] v) => (bool on, float[3,8] w) {
                on = Identity(go)  s = Add(v, t)  m = Mish(s)  w = Abs(m) }>(count, , x) }>(c) }"""
    found = onnxkit.debug(parse(text, 18), engine=Picky(lambda op, _: op == "Mish"))
    assert (names(found), list(found.within)) == (["m"], ["the else_branch of If 'y'", "iteration 0 of Loop 'q'"])


def test_an_opset_that_the_engine_lacks_is_no_nodes_fault():
    found = onnxkit.debug(chain(5), engine=Picky(newest_opset=17))
    assert (found.trouble, names(found)) == ("refusal", [])
    assert "--engine" in found.remedy


class Crashing(onnxkit.Engine):
    def load(self, model, feed):
        if any(node.op_type == "HardSwish" for node in all_nodes(onnx.load(model).graph)):
            os._exit(9)
        return onnxkit.Loaded()


def test_a_crash_is_found():
    found = onnxkit.debug(chain(2, place=1), engine=IsolatedEngine(Crashing()))
    assert (found.trouble, names(found)) == ("crash", ["t2"])


def test_the_small_model_still_fails_and_gives_nothing_away(tmp_path):
    model, engine = chain(30), Picky(lambda op, source: (op, source) == ("HardSwish", "MatMul"))
    found = onnxkit.debug(model, tmp_path / "small.onnx", engine=engine)
    small, feed = onnx.load(tmp_path / "small.onnx"), dict(np.load(tmp_path / "small.npz"))
    assert [node.op_type for node in small.graph.node] == ["MatMul", "HardSwish"]
    with pytest.raises(onnxkit.RefusedError):
        engine.load(tmp_path / "small.onnx", feed)
    assert next(iter(run(small, feed).values())).size <= 16
    (weight,) = map(onnx.numpy_helper.to_array, small.graph.initializer)
    assert not np.isin(weight, onnx.numpy_helper.to_array(model.graph.initializer[17])).any()
    assert not any(word in (tmp_path / "small.onnx").read_bytes() for word in (b"secret", b"batch", b"m17"))
    assert found.small.remains == "its ops and their attributes"


def test_what_the_fault_needs_stays_and_is_listed(tmp_path):
    needle = onnx.numpy_helper.to_array(chain(3).graph.initializer[1])[5, 7]

    def refuse_number(graph):
        if any((onnx.numpy_helper.to_array(tensor) == needle).any() for tensor in graph.initializer):
            raise onnxkit.RefusedError("no")

    found = onnxkit.debug(chain(3), tmp_path / "small.onnx", engine=Edited(refuse_number))
    (weight,) = onnx.load(tmp_path / "small.onnx").graph.initializer
    assert needle in onnx.numpy_helper.to_array(weight) and found.small.real_weights == [weight.name]


@pytest.mark.parametrize(
    ("body", "culprit", "remedy"),
    [
        ("a = Tanh(x)  b = Reshape(a, shape)  y = Neg(b)", "b", None),
        ("a = Tanh(x)  b = vendor.Op(a)  y = Neg(b)", "b", None),
        ("a = Tanh(x)  b = ReduceSum<axes = [1]>(a)  y = Neg(b)", "b", "onnxkit slim MODEL"),
        ("a = Cast<to = 11>(x)  b = Atan(a)  y = Cast<to = 1>(b)", "b", "onnxkit slim MODEL --fp32"),
    ],
)
def test_a_model_that_onnxruntime_does_not_run(body, culprit, remedy):
    text = f"g (float[n,4] x) => (float[?,?] y) <int64[2] shape = {{7,5}}> {{ {body} }}"
    found = onnxkit.debug(parse(text, domains={"vendor": 1}))
    assert (found.trouble, names(found), found.remedy) == ("refusal", [culprit], remedy)


def test_the_command_writes_its_reports_with_names_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[4] x) => (float[4] y) { a = Neg(x)  b = Abs(a)  n = Neg(b)  y = Log(n) }")
    model.graph.node[3].name = "<script>\x1b[2J"
    onnx.save(model, "model.onnx")
    assert main(["debug", "model.onnx", "--report", "report.json"]) == 1
    assert "\x1b" not in capsys.readouterr().out
    assert json.loads((tmp_path / "report.json").read_text())["nodes"][0]["op"] == "Log"
    assert main(["debug", "model.onnx", "--report", "report.html"]) == 1
    assert "<script>" not in (tmp_path / "report.html").read_text()
    onnx.save(chain(2), "model.onnx")
    assert main(["debug", "model.onnx", "--engine", shlex.join([sys.executable, "-S", "-c", "", "{}"])]) == 0
    assert main(["debug", "model.onnx", "-o", "model.onnx"]) == 2


def test_random_numbers_do_not_hide_a_wrong_node():
    text = "g (float[3,8] x) => (float[3,8] y) { n = RandomNormalLike(x)  s = Add(x, n)  h = HardSwish(s)  y = Neg(h) }"
    assert not onnxkit.debug(parse(text), engine=Picky()).found
    found = onnxkit.debug(parse(text), engine=Picky(mistakes=["HardSwish"]))
    assert (names(found), found.remedy) == (["h"], "onnxkit slim MODEL --lower HardSwish")


def test_a_run_that_fails_shows_the_real_inputs_of_the_one_node():
    text = """g (float[n] x, float[k] z) => (float[m] y) <float zero = {0}> {
        p = Greater(x, zero)  c = Compress(x, p)  d = Neg(c)  y = Add(d, z) }"""
    feed = {"x": np.float32([1, 2, 3, -1]), "z": np.ones(2, np.float32)}
    (node,) = onnxkit.debug(parse(text), feeds=[feed], remedy=False).nodes
    assert [(given.shape, given.low) for given in node.inputs] == [([3], -3), ([2], 1)]


def test_the_branch_that_runs_is_searched_first():
    text = """g (float[4] x, bool c) => (float[1] y) <int64[1] i = {7}> {
        y = If<then_branch = t () => (float[1] a) { a = Gather(x, i) },
               else_branch = e () => (float[1] b) { b = Gather(x, i) }>(c) }"""
    feed = {"x": np.ones(4, np.float32), "c": np.array(False)}
    assert names(onnxkit.debug(parse(text), feeds=[feed], remedy=False)) == ["b"]


def test_a_graph_that_is_malformed_is_a_fault():
    found = onnxkit.debug(onnx.parser.parse_model("g (float[2] x) => (float[2] y) { y = Add(x, missing) }"))
    assert found.found and "'missing'" in found.words


class RefusesAnywhere(onnxkit.Engine):
    def __init__(self, op):
        self.op = op

    def load(self, model, feed):
        proto = onnx.load(model)
        if any(node.op_type == self.op for body in (proto.graph, *proto.functions) for node in all_nodes(body)):
            raise onnxkit.RefusedError("not supported")
        return onnxkit.Loaded()


SECRET = ", ".join(str(1000.5 + number) for number in range(16))
WITH_FUNCTIONS = f"""<ir_version: 9, opset_import: ["": 18, "l": 1, "secret": 1]>
    g (float[2,4] x) => (float[2,4] y) {{ a = l.F(x)  y = l.G(a) }}
    <domain: "l", opset_import: ["": 18]>
    F (x) => (q) {{ w = Constant<value = float[4,4] {{{SECRET}}}>()  q = MatMul(x, w) }}
    <domain: "l", opset_import: ["": 18]> G (x) => (q) {{ q = Tanh(x) }}"""


@pytest.mark.parametrize("op", ["Tanh", "MatMul", "F"])
def test_a_function_gives_nothing_away(op, tmp_path):
    found = onnxkit.debug(onnx.parser.parse_model(WITH_FUNCTIONS), tmp_path / "s.onnx", engine=RefusesAnywhere(op))
    assert [node.op.removeprefix("l::") for node in found.nodes] == [op]
    written = (tmp_path / "s.onnx").read_bytes()
    assert np.float32(1007.5).tobytes() not in written and b"secret" not in written
    assert run(onnx.load(tmp_path / "s.onnx"), dict(np.load(tmp_path / "s.npz")))


def test_a_single_number_and_a_string_are_made_up_too(tmp_path):
    text = 'g (string[2] x) => (bool[2] y) <string[1] k = {"key"}> { y = Equal(x, k) }'
    onnxkit.debug(parse(text, 19), tmp_path / "s.onnx", engine=RefusesAnywhere("Equal"), remedy=False)
    assert [array.tolist() for array in np.load(tmp_path / "s.npz").values()] == [["text", "text"]]
    model, feed = parse("g (int64[1] x) => (int64[1] y) { y = Neg(x) }"), {"x": np.array([123456789])}
    small = onnxkit.debug(model, tmp_path / "n.onnx", engine=RefusesAnywhere("Neg"), feeds=[feed]).small
    assert [*small.feed.values()] != [123456789]
