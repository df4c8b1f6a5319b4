import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from models import ops, parse
from onnx import helper

import onnxkit
from onnxkit.graph.data_file import DataFile
from onnxkit.testing import assert_declines, assert_rewrites

PLAIN = """g (float[n,32] x) => (float[n,32] y) <float[32,32] w = random> {
    m = MatMul(x, w) l = LeakyRelu <alpha = 0.0> (m) y = Tanh(l) }"""


@onnxkit.graphsurgeon_pass
def leaky_to_relu(graph):
    """LeakyRelu without a slope is Relu."""
    for body in [graph, *graph.subgraphs(recursive=True)]:
        for node in body.nodes:
            if node.op == "LeakyRelu" and node.attrs["alpha"] == 0:
                node.op, node.attrs = "Relu", {}
    graph.cleanup().toposort()


def test_a_pass_runs_inside_the_fixed_point_loop():
    twins = parse("g (float[3] x) => (float[3] y) { a = Relu(x) b = LeakyRelu <alpha = 0.0> (x) y = Div(a, b) }")
    result = onnxkit.slim(twins, rules=onnxkit.DEFAULT_RULES + leaky_to_relu)
    assert ops(result) == {"Relu": 1, "Div": 1}
    assert result.report.rules["leaky_to_relu"] == 1
    assert leaky_to_relu.doc == "LeakyRelu without a slope is Relu."


def test_a_pass_that_only_looks_changes_nothing():
    seen = []

    def look(graph):
        seen.append((graph.tensors()["m"].shape, graph.tensors()["w"].values.shape))
        graph.nodes.reverse()
        return graph.copy()

    assert not assert_declines(onnxkit.graphsurgeon_pass(look), parse(PLAIN)).changed
    assert seen == [(["n", 32], (32, 32))]


def test_weights_stay_on_disk_unless_the_pass_reads_them(tmp_path, monkeypatch):
    onnx.save(parse(PLAIN), path := tmp_path / "model.onnx")
    model = onnxkit.load(path)
    monkeypatch.setattr(DataFile, "read", lambda *_: pytest.fail("a weight was read"))
    assert onnxkit.apply_rules(model, leaky_to_relu) == {"leaky_to_relu": 1}


def test_a_pass_may_edit_weights_in_place(tmp_path):
    @onnxkit.graphsurgeon_pass
    def absorb_negation(graph):
        for node in [node for node in graph.nodes if node.op == "Neg"]:
            node.i().inputs[1].values[...] *= -1
            node.i().outputs = [node.outputs.pop()]

    onnx.save(parse(PLAIN.replace("LeakyRelu <alpha = 0.0>", "Neg")), path := tmp_path / "model.onnx")
    assert ops(assert_rewrites(absorb_negation, path)) == {"MatMul": 1, "Tanh": 1}


def test_what_graphsurgeon_drops_is_restored():
    model = parse(
        """g (float[2,2] x, float[2] bias, bool c) => (float[2,2] y, seq(map(int64, float)) z)
        <float[2] bias = {1, 2}, float[2] k = {3, 4}> {
            l = LeakyRelu <alpha = 0.0> (x)  f = local.Twice(l)  a = Add(f, bias)  m = Mul(a, k)
            y = If (c) <then_branch = t () => (float[2,2] p) { p = Sub(m, k) },
                        else_branch = e () => (float[2,2] q) { q = LeakyRelu <alpha = 0.0> (m) }>
            z = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2]> (y)
        }
        <domain: "local", opset_import: ["": 17]> Twice (v) => (o) { o = Add(v, v) }""",
        domains={"local": 1, "ai.onnx.ml": 1},
        ir_version=10,
    )
    graph = model.graph
    branch = graph.node[4].attribute[0].g
    for index, part in enumerate(
        (model, graph, graph.node[2], graph.input[0], graph.output[1], branch, branch.node[0], model.functions[0])
    ):
        part.doc_string = f"doc {index}"
        part.metadata_props.add(key="key", value=str(index))
    model.model_version, graph.input[0].type.denotation = 7, "IMAGE"
    graph.node[5].attribute.append(helper.make_attribute("classlabels_strings", [], attr_type=8))
    actual = assert_rewrites(leaky_to_relu, model).to_proto()
    for node in (graph.node[0], graph.node[4].attribute[1].g.node[0]):
        node.op_type = "Relu"
        del node.attribute[:]
    expected = onnxkit.slim(model, rules=[], verify=False).to_proto()
    for proto in (actual, expected):
        proto.graph.initializer.sort(key=lambda tensor: tensor.name)
    assert actual == expected


def test_a_wrong_pass_is_named():
    def tanh_to_sigmoid(graph):
        graph.nodes[-1].op = "Sigmoid"

    def rename_output(graph):
        graph.outputs[0].name = "other"

    def lose_a_node(graph):
        del graph.nodes[0]

    def raises(graph):
        raise KeyError("oops")

    def grows(graph):
        graph.nodes[0].name += "x"

    for function in (tanh_to_sigmoid, rename_output, lose_a_node, raises, grows):
        with pytest.raises((onnxkit.VerificationError, onnxkit.RuleError), match=function.__name__):
            onnxkit.slim(parse(PLAIN), rules=onnxkit.graphsurgeon_pass(function))


def test_slim_takes_a_graph_and_leaves_it_as_it_was():
    x, y = (gs.Variable(name, np.float32, [3]) for name in "xy")
    middle, one = gs.Variable("middle"), gs.Constant("one", np.ones(3, np.float32))
    nodes = [gs.Node("Add", inputs=[middle, one], outputs=[y]), gs.Node("Identity", inputs=[x], outputs=[middle])]
    graph = gs.Graph(nodes, [x], [y], opset=17)
    result = onnxkit.slim(graph, strict=True)
    assert ops(result) == {"Add": 1}
    assert ([node.op for node in graph.nodes], graph.import_domains) == (["Add", "Identity"], None)
    assert len(onnxkit.load(graph).graph) == 2
