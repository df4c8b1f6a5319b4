"""The rewriter, its listeners and whole-model passes, as a user has them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from models import ops, parse, run, slimmed

import onnxkit
from onnxkit import Listener, Rewriter
from onnxkit.graph import walk

TEXT = "g (float[n] x) => (float[n] y, float[n] z) { [first] a = Neg(x) y = Exp(a) z = Abs(a) }"
LOOP = """g (float[2] x) => (float[2] y) <int64 n = {2}, bool go = {1}> {
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[2] p) => (bool d, float[2] q) { d = Identity(c) q = Neg(p) }>
}"""
X = np.array([-1, 2], np.float32)


def outputs(model, **feed):
    onnx.checker.check_model(proto := onnxkit.to_proto(model), full_check=True)
    return {name: array.tolist() for name, array in run(proto, {"x": X, **feed}).items()}


def test_a_rule_inserts_a_node_after_a_value():
    @onnxkit.rule("Exp")
    def guard(b, node):
        return None if b.readers(node.outputs[0], "Relu") else b.Relu(node.outputs[0])

    model = onnxkit.load(parse(TEXT))
    assert onnxkit.apply_rules(model, guard) == {"guard": 1}
    assert [node.op_type for node in model.graph] == ["Neg", "Exp", "Relu", "Abs"]
    assert [(value.name, value.producer().op_type) for value in model.graph.outputs] == [("y", "Relu"), ("z", "Abs")]


def test_wrap_reaches_every_reader_of_an_input_or_a_result():
    model = onnxkit.load(parse(TEXT))
    with Rewriter(model) as rewriter:
        rewriter.wrap(model.graph.node("first").outputs[0], lambda b, value: b.Relu(value))
        rewriter.wrap(model.graph.inputs[0], lambda b, value: b.Mul(value, 3))
    assert outputs(model)["z"] == [3, 0]


def test_wrap_takes_a_node_whose_body_reads_the_value():
    def negated(b, value):
        branches = {"then_branch": b.body([], lambda: [b.Neg(value)]), "else_branch": b.body([], lambda: [value])}
        return b.If(b.constant(True), **branches)

    model = onnxkit.load(parse("g (float[2] x) => (float[2] z) { [first] y = Abs(x)  z = Add(y, x) }"))
    with Rewriter(model) as rewriter:
        rewriter.wrap(model.graph.node("first").outputs[0], negated)
        rewriter.wrap(model.graph.inputs[0], negated)
    assert outputs(model)["z"] == (-np.abs(X) - X).tolist()


def test_an_edit_inside_a_loop_reads_a_new_input():
    model = onnxkit.load(parse(LOOP))
    node = next(node for node in model.graph.all_nodes() if node.op_type == "Neg")
    with Rewriter(model) as rewriter:
        step = rewriter.add_input("step", ir.DataType.FLOAT, [2])
        rewriter.replace(node.outputs[0], rewriter.at(node).Add(node.inputs[0], step))
    assert outputs(model, step=X) == {"y": [-3, 6]}


def test_a_new_output_gets_its_type_and_a_name():
    model = onnxkit.load(parse(TEXT))
    with Rewriter(model) as rewriter:
        rewriter.add_output(value := model.graph.node("first").outputs[0])
        rewriter.rename(value, "negated")
        with pytest.raises(onnxkit.OptionError, match="taken"):
            rewriter.rename(value, "y")
    assert outputs(model)["negated"] == [1, -2]


def test_a_listener_sees_both_sides_of_an_edit_and_may_stop_it():
    class Veto(Listener):
        def proposed(self, edit):
            raise LookupError([[node.op_type for node in side] for side in (edit.removed, edit.added)])

    model = onnxkit.load(parse(TEXT))
    before, node = onnxkit.to_proto(model), model.graph[1]
    with pytest.raises(LookupError) as raised, Rewriter(model, listeners=[Veto()]) as rewriter:
        rewriter.replace(node.outputs[0], rewriter.at(node).Tanh(node.inputs[0]))
    assert raised.value.args == ([["Exp"], ["Tanh"]],)
    assert onnxkit.to_proto(model) == before


def test_a_wrong_model_pass_is_named():
    @onnxkit.model_pass()
    def drop_abs(rewriter):
        for node in [node for node in rewriter.model.graph if node.op_type == "Abs"]:
            rewriter.replace(node.outputs[0], node.inputs[0])

    assert "Abs" not in ops(onnxkit.slim(parse(TEXT), rules=drop_abs, verify=False))
    with pytest.raises(onnxkit.VerificationError, match="rule drop_abs at Abs"):
        slimmed(TEXT, rules=onnxkit.DEFAULT_RULES + drop_abs)


def test_a_sharding_spec_follows_a_rewired_input():
    model = parse("g (float[4] x) => (float[4] y) { copy = Identity(x) y = Relu(copy) }", 21, ir_version=11)
    model.configuration.add(name="pair", num_devices=2)
    model.graph.node[1].device_configurations.add(configuration_id="pair").sharding_spec.add(tensor_name="copy")
    (node,) = onnxkit.slim(model, verify=False).to_proto().graph.node
    assert [spec.tensor_name for spec in node.device_configurations[0].sharding_spec] == list(node.input) == ["x"]


def test_attributes_and_weights_are_set_in_place_and_inferred_again():
    text = """g (float[2] x) => (float[2] y) <float[1] w = {1}> {
        c = Constant<value_float = 1.0>() s = Add(w, c) [leak] r = LeakyRelu<alpha = 0.1>(x) y = Mul(r, s) }"""
    model, committed = onnxkit.load(parse(text)), []
    listener = Listener()
    listener.committed = committed.append
    weight, constant = model.graph.initializers["w"], model.graph[0].outputs[0]
    with Rewriter(model, listeners=[listener]) as rewriter:
        assert rewriter.facts()[weight].shape == (1,)
        rewriter.set_attributes(model.graph.node("leak"), ir.AttrFloat32("alpha", 0.5))
        rewriter.set_weight(weight, ir.tensor(np.float32([2, 3])))
        rewriter.set_weight(constant, ir.tensor(np.float32(4)))
        assert rewriter.facts()[weight].shape == (2,)
    assert outputs(model) == {"y": [-3, 14]}
    assert len(committed) == 3


def test_ancestors_and_descendants_can_leave_out_sizes():
    text = "g (float[n] x) => (float[n] y) { a = Neg(x) s = Shape(a) ones = ConstantOfShape(s) y = Add(ones, x) }"
    graph = onnxkit.load(parse(text)).graph
    assert walk.ancestors(graph.outputs) == set(graph)
    assert walk.ancestors(graph.outputs, walk.data_operands) == set(graph[1:])
    assert walk.ancestors(graph.outputs, stops_at=lambda value: value.name == "s") == set(graph[2:])
    assert {value.name for value in walk.descendants(graph, graph.inputs, walk.data_operands)} == {"x", "a", "y"}
