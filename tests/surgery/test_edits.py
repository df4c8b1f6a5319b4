"""Each flag of `onnxkit edit` against numpy, and what it refuses."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import ops, parse, run, signature

import onnxkit
from onnxkit import edits
from onnxkit.cli import main

RNG = np.random.default_rng(0)
MLP = """g (float[n,4] x, float[4] bias) => (float[n,6] y, float[n,6] h) <float[4,6] w = random> {
    ["shift"] s = Add(x, bias) ["layer"] p = MatMul(s, w) ["act"] h = LeakyRelu(p)
    copy = Identity(h) y = Tanh(copy) }"""
FEED = {"x": RNG.standard_normal((3, 4), np.float32), "bias": np.float32([1, 2, 3, 4])}
BRANCHES = """g (float[n,4] x, bool c) => (float[n,4] y) {
    y = If(c) <then_branch = a () => (float[n,4] p) <float k = {2}> { t = Mul(x, k) ["act"] p = Elu(t) },
        else_branch = b () => (float[n,4] q) { u = Neg(x) q = Exp(u) }> }"""
CNN = """g (float[n,3,8,12] x) => (float[n,7] y) <float[7,3,3,3] w = random, float[7] b = random> {
    c = Conv%s(x, w, b) r = Relu(c) m = GlobalAveragePool(r) y = Flatten(m) }"""
TOKENS = """g (int64[n,l] ids, int64[n,l] mask, int64[n,l] kinds) => (float[n,l,4] y)
    <float[9,4] words = random, float[2,4] types = random> {
    a = Gather(words, ids) b = Gather(types, kinds) y = Add(a, b) }"""
TOKEN_FEED = {"ids": RNG.integers(0, 9, (2, 5)), "mask": np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])}
TOKEN_FEED["kinds"] = np.ones((2, 5), np.int64)
PASSING = "g (float[n,3,%s] x) => (float[n,3,%s] y) { y = Identity(x) }"


def op_types(model):
    return [node.op_type for node in model.graph.node]


def test_names_may_be_swapped_and_nothing_else_changes(edit):
    model = edit(MLP, "--rename", "y=h", "--rename", "h=y,w=kernel", "--rename-dim", "n=batch").model
    assert signature(model.graph.output) == {"h": ["batch", 6], "y": ["batch", 6]}
    assert op_types(model) == op_types(parse(MLP)) and model.graph.initializer[0].name == "kernel"
    assert np.array_equal(run(model, FEED)["h"], run(parse(MLP), FEED)["y"])


def test_a_rename_reaches_into_subgraphs(edit):
    model = edit(BRANCHES, "--rename", "x=input,t=scaled").model
    assert list(model.graph.node[0].attribute[0].g.node[0].output) == ["scaled"]
    assert run(model, {"input": FEED["x"], "c": np.array(False)})["y"] == pytest.approx(np.exp(-FEED["x"]), 1e-6)


def test_edits_apply_in_the_order_given(edit):
    model = edit(MLP, "--rename", "p=z", "--outputs", "z", "--append", "z:sigmoid", "--opset", 18, "--dim", "n=3").model
    assert signature(model.graph.output) == {"z": [3, 6]} and op_types(model) == ["Add", "MatMul", "Sigmoid"]
    assert model.opset_import[0].version == 18


@pytest.mark.parametrize("value", ["1,2,3,4", "[1, 2, 3, 4]", "bias.npy"])
def test_an_input_becomes_a_constant(value, edit):
    np.save("bias.npy", np.arange(1.0, 5))
    model = edit(MLP, "--set-input", f"bias={value}").model
    assert np.array_equal(run(model, {"x": FEED["x"]})["y"], run(parse(MLP), FEED)["y"])


def test_a_number_follows_the_sizes_of_the_other_inputs(edit):
    model = edit(TOKENS, "--set-input", "kinds=1").model
    feed = {name: TOKEN_FEED[name] for name in ("ids", "mask")}
    assert np.array_equal(run(model, feed)["y"], run(parse(TOKENS), TOKEN_FEED)["y"])


def test_a_branch_that_an_input_decides_folds_under_slim(edit):
    assert op_types(edit(BRANCHES, "--set-input", "c=false", command="slim").model) == ["Neg", "Exp"]


def test_outputs_come_and_go(edit):
    model = edit(MLP, "--add-outputs", "[sp]", "--drop-outputs", "y").model
    assert signature(model.graph.output) == {"h": ["n", 6], "s": ["n", 4], "p": ["n", 6]}
    assert op_types(model) == ["Add", "MatMul", "LeakyRelu"]


def test_an_output_from_a_branch_is_empty_unless_it_runs(edit):
    model = edit(BRANCHES, "--add-outputs", "t").model
    taken, passed_by = (run(model, {"x": FEED["x"], "c": np.array(it)})["t"] for it in (True, False))
    assert np.array_equal(taken, 2 * FEED["x"]) and passed_by.shape == (0, 0)


def test_an_output_from_a_loop_has_a_row_for_each_iteration(edit):
    text = """g (float[2] x) => (float[2] y) <int64 n = {3}> {
        y = Loop(n, , x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
            d = Identity(c) twice = Add(s, s) t = Neg(twice) }> }"""
    found = run(edit(text, "--add-outputs", "twice").model, {"x": np.float32([1, 2])})
    assert found["twice"].tolist() == [[2, 4], [-4, -8], [8, 16]]


def test_types_change_and_the_cast_sinks_under_slim(edit):
    model = edit(TOKENS, "--io-type", "ids=int32", "--io-type", "y=float16", command="slim").model
    found = run(model, {**TOKEN_FEED, "ids": TOKEN_FEED["ids"].astype(np.int32)})["y"]
    assert np.array_equal(found, run(parse(TOKENS), TOKEN_FEED)["y"].astype(np.float16))
    assert op_types(model).count("Cast") == 1


def test_a_layout_changes_and_its_transpose_cancels_under_slim(edit):
    pixels, first = RNG.standard_normal((2, 3, 8, 12), np.float32), parse(CNN % "")
    last = edit(first, "--layout", "x=nhwc").model
    assert signature(last.graph.input) == {"x": ["n", 8, 12, 3]}
    assert np.array_equal(run(last, {"x": pixels.transpose(0, 2, 3, 1)})["y"], run(first, {"x": pixels})["y"])
    assert "Transpose" not in op_types(edit(last, "--layout", "x=nchw", command="slim").model)


@pytest.mark.parametrize(("padding", "left"), [("", []), ("<pads=[1,1,1,1]>", ["Sub"])])
def test_pixels_in_and_the_top_five_out(padding, left, edit):
    flags = "--image-input", "x:mean=0.485/0.456/0.406,std=0.229/0.224/0.225,bgr", "--append", "y:softmax,topk=5"
    model, pixels = edit(CNN % padding, *flags, command="slim").model, RNG.integers(0, 256, (2, 8, 12, 3), np.uint8)
    x = ((pixels[..., ::-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    powers = np.exp(run(parse(CNN % padding), {"x": x.astype(np.float32)})["y"])
    found = run(model, {"x": pixels})
    assert found["y_indices"].tolist() == np.argsort(-powers)[:, :5].tolist()
    assert found["y_values"] == pytest.approx(-np.sort(-powers / powers.sum(1, keepdims=True))[:, :5], 1e-4)
    assert sorted(op_types(model)[: op_types(model).index("Conv")]) == sorted(["Cast", "Transpose", *left])


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("crop", lambda x: x[:, 2:6, 6:10]),
        ("resize", lambda x: x.reshape(1, 4, 2, 4, 4, 3)[:, :, :, :, 1:3].mean((2, 4))),
        ("resize,crop", lambda x: x.reshape(1, 4, 2, 8, 2, 3).mean((2, 4))[:, :, 2:6]),
        ("resize=8,crop", lambda x: x[:, 2:6, 6:10]),
        (
            "letterbox,pad=7",
            lambda x: np.pad(
                x.reshape(1, 2, 4, 4, 4, 3)[:, :, 1:3, :, 1:3].mean((2, 4)),
                [(0, 0), (1, 1), (0, 0), (0, 0)],
                constant_values=7,
            ),
        ),
    ],
)
def test_a_picture_of_any_size_is_fitted(steps, expected, opset, edit):
    model = edit(PASSING % ("4,4", "4,4"), "--image-input", f"x:scale=1,{steps}", opset=opset).model
    pixels = RNG.integers(0, 256, (1, 8, 16, 3), np.uint8)
    assert run(model, {"x": pixels})["y"].transpose(0, 2, 3, 1) == pytest.approx(expected(pixels), abs=1e-3)


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("sigmoid", lambda y, mask: 1 / (1 + np.exp(-y))),
        ("argmax", lambda y, mask: y.argmax(-1)),
        ("l2norm", lambda y, mask: y / np.linalg.norm(y, axis=-1, keepdims=True)),
        ("mean-pool=mask", lambda y, mask: (y * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)),
        ("last-token", lambda y, mask: y[:, -1]),
        ("last-token=mask:argmax", lambda y, mask: y[[0, 1], [2, 4]].argmax(-1)),
    ],
)
def test_a_step_is_appended_under_the_same_name(step, expected, opset, edit):
    model = edit(TOKENS, "--append", f"y:{step}", opset=opset).model
    want = expected(run(parse(TOKENS), TOKEN_FEED)["y"], TOKEN_FEED["mask"])
    assert run(model, TOKEN_FEED)["y"] == pytest.approx(want, 1e-5)
    assert signature(model.graph.output)["y"][0] == "n"


@pytest.mark.parametrize("is_v8", [False, True])
def test_overlapping_boxes_of_one_class_are_suppressed(is_v8, edit):
    rows = np.zeros((1, 10, 7), np.float32)
    rows[0, :3] = [[10, 10, 4, 4, 1, 0.9, 0.5], [10, 11, 4, 4, 1, 0.8, 0], [10, 10, 4, 4, 1, 0, 0.7]]
    x = np.delete(rows, 4, 2).transpose(0, 2, 1) if is_v8 else rows
    shape = ",".join(map(str, x.shape))
    model = edit(
        f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Abs(x) }}", "--append", "y:nms:iou=0.5,classes=2"
    ).model
    assert run(model, {"x": x})["y"] == pytest.approx(np.array([[0, 8, 8, 12, 12, 0.9, 0], [0, 8, 8, 12, 12, 0.7, 1]]))


def test_a_region_becomes_one_node_that_still_runs_and_stays_under_slim(edit):
    model = edit(MLP, "--replace", "s:h=trt.plugins.Dense:units=6,alpha=0.5,mode=fast,tile=1,2").model
    (node,) = (node for node in model.graph.node if node.domain)
    given = {it.name: onnx.helper.get_attribute_value(it) for it in node.attribute}
    assert (node.domain, node.op_type) == ("trt.plugins", "Dense")
    assert given == {"units": 6, "alpha": 0.5, "mode": b"fast", "tile": [1, 2]} and not model.graph.initializer
    assert np.array_equal(run(model, FEED)["y"], run(parse(MLP), FEED)["y"])
    assert "Dense" in op_types(edit(model, command="slim").model)


def test_two_regions_of_one_op_keep_their_own_functions(edit):
    model = edit(MLP, "--replace", "x,bias:s=my.Op", "--replace", "p:h=my.Op").model
    assert len(model.functions) == 2 and np.array_equal(run(model, FEED)["y"], run(parse(MLP), FEED)["y"])


def test_a_region_in_a_branch_is_replaced(edit):
    body = edit(BRANCHES, "--replace", "x:p=my.Act").model.graph.node[0].attribute[0].g
    assert [node.op_type for node in body.node] == ["Act"]


def test_a_bare_op_is_not_verified_and_a_known_one_is(edit):
    assert "runtime lacks the new op" in edit(MLP, "--replace", "s,w:h=my.Dense:bare", code=1).err
    assert "differs" in edit(MLP, "--replace", "p:h=Relu", code=1).err
    assert "Identity" not in op_types(edit(MLP, "--replace", "h:y=Tanh").model)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--remove", "act"], lambda p: p),
        (["--set-attribute", "act:alpha=0.5"], lambda p: np.maximum(p, p / 2)),
        (["--set-weight", "w=0"], lambda p: 0 * p),
    ],
)
def test_a_deliberate_change_is_measured(flags, expected, edit):
    done = edit(MLP, *flags, "--report", "report.json")
    p = (FEED["x"] + FEED["bias"]) @ onnx.numpy_helper.to_array(parse(MLP).graph.initializer[0])
    assert run(done.model, FEED)["h"] == pytest.approx(expected(p), 1e-5) and "the outputs moved" in done.out
    moved = json.loads(Path("report.json").read_text())["moved"]["outputs"]
    assert [it["output"] for it in moved if it["max_abs_error"] > 0.01] == ["y", "h"]


@pytest.mark.parametrize("flags", [["--remove", "act"], ["--set-attribute", "act.alpha=2"], ["--set-weight", "k=3"]])
def test_a_deliberate_change_reaches_into_a_branch(flags, edit):
    feed = {"x": FEED["x"], "c": np.array(True)}
    assert not np.allclose(run(edit(BRANCHES, *flags).model, feed)["y"], run(parse(BRANCHES), feed)["y"])


def test_a_change_that_breaks_the_model_is_not_written(edit):
    np.save("w.npy", np.ones((5, 6)))
    assert "--set-weight" in edit(MLP, "--set-weight", "w=w.npy", code=1).err and not Path("out.onnx").exists()


def test_notes_are_set_and_stripped(edit):
    model = parse(MLP)
    model.doc_string = model.graph.node[0].doc_string = model.graph.initializer[0].doc_string = "/home/someone"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/home/someone/net.py")
    model.graph.metadata_props.add(key="pkg.torch.export.signature", value="/home/someone")
    model.metadata_props.add(key="names", value="cat,dog")
    model = edit(model, "--strip", "--metadata", "source=a=b").model
    assert b"someone" not in model.SerializeToString()
    assert {it.key: it.value for it in model.metadata_props} == {"names": "cat,dog", "source": "a=b"}


def test_edits_pass_beside_a_custom_op(edit):
    text = "g (float[n,4] x) => (float[n,4] y) { y = custom.Warp(x) }"
    model = edit(text, "--io-type", "x=float16", "--append", "y:softmax", "--rename", "y=z").model
    assert op_types(model) == ["Cast", "Warp", "Softmax"] and signature(model.graph.output) == {"z": ["n", 4]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rename", "bais=b"], "did you mean 'bias'"),
        (["--rename", "x=w"], "another tensor has that name"),
        (["--rename", "x=z,y=z"], "another tensor has that name"),
        (["--rename", "x"], "takes OLD=NEW"),
        (["--rename-dim", "m=k"], "no dimension is named 'm'"),
        (["--set-input", "bias=1,2"], "does not fit"),
        (["--set-input", "bias=many"], "takes NAME=VALUE"),
        (["--set-input", "bais=1"], "did you mean 'bias'"),
        (["--drop-outputs", "*"], "leave no output"),
        (["--drop-outputs", "nope"], "no output is named"),
        (["--io-type", "x=int23"], "did you mean"),
        (["--layout", "x=nhwc"], "nhwc has 4 axes"),
        (["--image-input", "x:mean=1"], "four axes"),
        (["--image-input", "x:std=0"], "no std of 0"),
        (["--append", "y:softmux"], "did you mean 'softmax'"),
        (["--append", "y:topk=7"], "from 1 to the length"),
        (["--append", "y:topk=2,softmax"], "none can follow"),
        (["--append", "y:mean-pool=x"], "3 or more axes"),
        (["--replace", "x:p=my.Op"], "also needs 'bias'"),
        (["--replace", "s:p=Dense"], "give yours a domain"),
        (["--replace", "s:p=my.Op:k="], "no value for the attribute"),
        (["--replace", "s:p=my.Op:k=1", "--replace", "s:p=my.Op:k=2"], "use --set-attribute"),
        (["--replace", "s:p=my.Op:bare", "--replace", "p:h=my.Op"], "or all be bare"),
        (["--remove", "akt"], "did you mean 'act'"),
        (["--set-attribute", "act:alpah=1"], "did you mean 'alpha'"),
        (["--set-attribute", "act:alpha=big"], "no value for the attribute"),
        (["--set-weight", "x=1"], "no weight is named"),
        ([], "no edit was given"),
    ],
    ids=lambda part: " ".join(part) if isinstance(part, list) else "",
)
def test_a_wrong_request_is_explained(flags, message, edit):
    assert message in edit(MLP, *flags, code=2).err


SETTINGS = """
dynamic = "x:0=batch"
set-weight = { b = 0.5 }
image-input = ["x:mean=0.5,std=0.25"]
io-type = { y = "float16" }
add-outputs = "c"
layout = { c = "nhwc" }
remove = "r"
drop-outputs = ["y"]
rename = { x = "pixels" }
rename-dim = { batch = "n" }
metadata = { task = "classify" }
strip = true
"""


def test_settings_pass_over_their_own_result(edit):
    Path("onnxkit.toml").write_text(SETTINGS)
    model = edit((CNN % "").replace("[n,", "[1,"), command="slim").model
    assert signature(model.graph.input) == {"pixels": ["n", 8, 12, 3]}
    assert main(["slim", "out.onnx", "--check"]) == 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--dynamic", "x:2=height"],
        ["--rename", "x=pixels"],
        ["--rename-dim", "n=batch"],
        ["--dim", "n=1"],
        ["--add-outputs", "r", "--drop-outputs", "y"],
        ["--io-type", "y=float16", "--layout", "x=nhwc"],
        ["--image-input", "x:resize"],
        ["--replace", "c:r=my.Act"],
        ["--remove", "r"],
        ["--set-attribute", "c:strides=2,2", "--set-weight", "b=1"],
        ["--strip", "--metadata", "a=b"],
    ],
    ids=lambda flags: flags[0],
)
def test_a_repeatable_edit_changes_nothing_a_second_time(flags, edit):
    once = edit(CNN % "", *flags).model
    assert edit(once, *flags).model == once


@pytest.mark.parametrize(("flag", "value"), [("append", "y:softmax"), ("rename", "y=h,h=y")])
def test_an_edit_that_stacks_is_no_setting(flag, value, edit, capsys):
    edit(MLP, f"--{flag}", value, command="slim")
    assert main(["slim", "m.onnx", "--check", f"--{flag}", value]) == 2 and "with --check" in capsys.readouterr().err
    Path("onnxkit.toml").write_text(f'{flag} = "{value}"')
    assert "in the settings" in edit(MLP, command="slim", code=2).err


def test_the_library_takes_the_same_edits():
    chosen = [edits.SetInput("bias", FEED["bias"]), edits.Outputs("h"), edits.Append("h", "softmax", "argmax")]
    result = onnxkit.edit(parse(MLP), chosen, strict=True)
    assert run(result.to_proto(), {"x": FEED["x"]})["h"].tolist() == run(parse(MLP), FEED)["h"].argmax(1).tolist()
    assert ops(onnxkit.slim(parse(MLP), edits=chosen, fp16=True, keep_io_types=True))["ArgMax"] == 1
    quantized = onnxkit.quantize(parse(CNN.replace("7", "16") % ""), edits=[edits.Rename({"x": "features"})])
    assert quantized.report.after.inputs[0].name == "features"
    with pytest.raises(onnxkit.OptionError, match="one of the classes"):
        onnxkit.edit(parse(MLP), ["--strip"])


MEAN = """g (float[%s] x, float[%s] m) => (float[?,1] y) <int64[1] k = {1}> {
    a = Mul(x, m) s = ReduceSum(a, k) c = ReduceSum(m, k) y = Div(s, c) }"""


def test_a_constant_input_never_guesses_a_size(edit):
    assert run(edit(MEAN % ("?,?", "?,?"), "--set-input", "m=1").model, {"x": np.float32([[1, 2, 3, 4]])})["y"] == 2.5
    assert "pass a list" in edit(MEAN % ("b,n", "b,t"), "--set-input", "m=1", code=2).err
    assert signature(edit(MEAN % ("b,n", "b,n"), "--set-input", "m=1,1,0").model.graph.input) == {"x": ["b", 3]}


def test_an_edit_after_which_the_model_does_not_run_does_not_pass(edit):
    text = "g (float[2,3] x, int64[1] k) => (float[1,3] y) { y = Gather(x, k) }"
    assert "the edited model does not run" in edit(text, "--set-input", "k=7", code=1).err


def test_the_stamp_holds_only_for_the_model_and_the_edits_that_it_was_made_for(edit):
    flags = "--add-outputs", "r", "--rename", "r=features", "--set-weight", "b=0.5", "--metadata"
    model = edit(edit(CNN % "", *flags, "v=1", command="slim").model, *flags, "v=2", command="slim").model
    assert model.metadata_props[0].value == "2"
    model = edit(MLP, "--rename", "y=out", command="slim").model
    model.graph.output[0].name = model.graph.node[-1].output[0] = "y"
    assert edit(model, "--rename", "y=out", command="slim").model.graph.output[0].name == "out"


@pytest.mark.parametrize(
    ("body", "removed"),
    [
        ("w = Neg(k) y = Add(w, x)", "y"),
        ("a = Transpose(x) y = Relu(a)", "a"),
        ("a = Relu(x) y = Cast<to=11>(a)", "y"),
    ],
)
def test_a_removed_node_leaves_the_data_and_what_is_declared_follows(body, removed, edit):
    result = "double[b,n]" if "Cast" in body else "float[n,b]" if "Transpose" in body else "float[b,n]"
    graph = edit(f"g (float[b,n] x) => ({result} y) <float k = {{1}}> {{ {body} }}", "--remove", removed).model.graph
    assert (graph.output[0].type.tensor_type.elem_type, signature(graph.output)["y"]) == (1, ["b", "n"])
    assert graph.node[0].input == ["x"]


def test_a_name_that_two_branches_use_is_removed_from_both(edit):
    bodies = edit(
        BRANCHES.replace(" u = Neg(x) q = Exp(u)", " t = Neg(x) q = Exp(t)"), "--remove", "t"
    ).model.graph.node[0]
    assert [[node.op_type for node in it.g.node] for it in bodies.attribute] == [["Elu"], ["Exp"]]


def test_an_output_from_a_scan(edit):
    text = """g (float[4,3] x, float[3] h) => (float[3] y) { y = Scan(h, x) <num_scan_inputs = 1,
        body = b (float[3] s, float[3] e) => (float[3] t) { a = Add(s, e) t = Identity(a) }> }"""
    feed = {"x": FEED["x"].T.copy(), "h": np.zeros(3, np.float32)}
    assert run(edit(text, "--add-outputs", "a").model, feed)["a"] == pytest.approx(feed["x"].cumsum(0))


def test_the_last_token_of_a_step_whose_mask_covers_a_cache(edit):
    text = "g (float[b,2,4] x, int64[b,6] m) => (float[b,2,4] y) { y = Identity(x) }"
    feed = {"x": np.arange(8, dtype=np.float32).reshape(1, 2, 4), "m": np.array([[1, 1, 1, 1, 1, 0]])}
    assert run(edit(text, "--append", "y:last-token=m").model, feed)["y"].tolist() == [[0, 1, 2, 3]]
