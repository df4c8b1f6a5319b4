import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse, run, signature

import onnxkit
from onnxkit.cli import main
from onnxkit.edits import AddOutputs
from onnxkit.passes import compose

X = np.random.default_rng(0).standard_normal((3, 32), np.float32)
LAYER = "g (float[n,32] x) => (float[n,32] y) <float[32,32] w = random> { p = MatMul(x, w) y = %s(p) }"
CALL = """g (float[n,32] x) => (float[n,32] y) { y = custom.F(x) }
    <domain: "custom", opset_import: ["": 17]> F (u) => (v) { v = %s(u) }"""
DEEP = """g (float[n,32] x, float[n,32] late, float[2] unread) => (float[n,32] y, float[n,32] a)
    <float[32,32] u = random, float[32,32] v = random, float[32,32] w = random, float k = {2}> {
    p = MatMul(x, u) a = Tanh(p) l = Relu(a) r = Sigmoid(a) s = Mul(l, r) q = MatMul(s, v) b = Mul(q, k)
    t = Transpose(w) m = MatMul(b, t) n = Mul(m, k) y = Add(n, late) }"""
DEEP_FEED = {"x": X, "late": X, "unread": X[0, :2]}


def in_turn(parts, feed):
    known = dict(feed)
    for part in parts:
        known |= run(part, {it.name: known[it.name] for it in part.graph.input})
    return known


def test_a_chain_reconciles_opsets_and_names_and_stores_equal_weights_once():
    first, second = parse(LAYER % "Softmax", 11), parse(LAYER % "Tanh", 18)
    result = onnxkit.merge([first, second], connect={"y": "x"}, strict=True)
    model = result.to_proto()
    assert np.allclose(run(model, {"x": X})["y"], run(second, {"x": run(first, {"x": X})["y"]})["y"])
    assert len(model.graph.initializer) == 1 and model.opset_import[0].version == 18
    assert (signature(model.graph.input), signature(model.graph.output)) == ({"x": ["n", 32]}, {"y": ["n", 32]})


def test_models_side_by_side_share_an_input_and_part_their_outputs():
    result = onnxkit.merge([parse(LAYER % "Relu"), parse(LAYER % "Neg")], strict=True)
    found = run(result.to_proto(), {"x": X})
    assert np.array_equal(found["y"], np.maximum(-found["model1_y"], 0)) and "'model1_y'" in result.report.warnings[0]


def test_dimensions_of_one_name_stay_apart_unless_they_are_joined():
    other = parse((LAYER % "Neg").replace(" x)", " a)").replace("(x,", "(a,").replace(" y", " b"))
    model = onnxkit.merge([parse(LAYER % "Relu"), other], strict=True).to_proto()
    assert signature(model.graph.output) == {"y": ["n", 32], "b": ["n_1", 32]}


@pytest.mark.parametrize(("op", "count"), [("Sin", 1), ("Cos", 2)])
def test_functions_of_one_name_stay_one_only_if_they_are_equal(op, count):
    parts = [parse(CALL % it, domains={"custom": 1}) for it in ("Sin", op)]
    model = onnxkit.merge(parts, connect=[("y", "x")], strict=True).to_proto()
    assert len(model.functions) == count
    assert run(model, {"x": X})["y"] == pytest.approx(getattr(np, op.lower())(np.sin(X)), abs=1e-6)


@pytest.mark.parametrize(
    ("text", "connect", "message"),
    [
        (LAYER, {"z": "x"}, "no output is named 'z'"),
        (LAYER.replace("32", "8"), {"y": "x"}, r"'y' is float32\[n, 32\], but 'x' takes float32\[n, 8\]"),
        (LAYER, {"model1:y": "x"}, "belongs to no model after"),
    ],
)
def test_a_wrong_connection_is_explained(text, connect, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        onnxkit.merge([parse(LAYER % "Relu"), parse(text % "Relu")], connect=connect)


def test_a_wrong_merge_is_caught(monkeypatch):
    monkeypatch.setattr(compose, "share_weights", lambda graph: setattr(graph[1], "op_type", "Abs"))
    with pytest.raises(onnxkit.VerificationError, match="differs from that of the parts"):
        onnxkit.merge([parse(LAYER % "Relu"), parse(LAYER % "Neg")], connect={"y": "x"})


@pytest.mark.parametrize(
    ("options", "results"),
    [
        ({"at": "l"}, [["a", "l"], ["y"]]),
        ({"at": "l,r"}, [["a", "l", "r"], ["y"]]),
        ({"at": ["b", "p"]}, [["p"], ["a", "b"], ["y"]]),
        ({"at": "p,b"}, [["p"], ["a", "b"], ["y"]]),
        ({"max_size": "6kB"}, [["a", "s"], ["b"], ["y"]]),
    ],
)
def test_the_parts_run_in_turn_and_merge_back(options, results):
    model = parse(DEEP)
    parts = [onnxkit.to_proto(it) for it in onnxkit.split(model, strict=True, **options).models]
    assert [list(signature(part.graph.output)) for part in parts] == results
    assert np.array_equal(in_turn(parts, DEEP_FEED)["y"], run(model, DEEP_FEED)["y"])
    assert not onnxkit.diff(model, onnxkit.merge(parts, strict=True).model).changed


def test_a_wrong_split_is_caught(monkeypatch):
    right = compose.split_at

    def wrong(model, cuts):
        (parts := right(model, cuts))[0].graph[1].op_type = "Sin"
        return parts

    monkeypatch.setattr(compose, "split_at", wrong)
    with pytest.raises(onnxkit.VerificationError):
        onnxkit.split(parse(DEEP), at="s")


def test_the_commands_write_a_folder_whole_and_spare_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(DEEP), "m.onnx")
    assert main(shlex.split("split m.onnx -o parts --max-size 6kB --strict")) == 0
    assert all(path.stat().st_size <= 6000 for path in Path("parts").iterdir())
    assert main(shlex.split("split m.onnx -o parts --at s --external-data")) == 0
    assert sorted(path.name for path in Path("parts").glob("*.onnx")) == ["part1.onnx", "part2.onnx"]
    assert main(shlex.split("merge parts/part1.onnx parts/part2.onnx -o whole.onnx --strict --report r.html")) == 0
    assert main(["diff", "m.onnx", "whole.onnx"]) == 0
    Path("parts/notes.txt").write_text("mine")
    for line, message in [
        ("-o parts --at s", "notes.txt, which would be lost"),
        ("-o . --at s", "which is an input"),
        ("-o new --max-size 2kB", "alone takes"),
        ("-o new --max-size lots", "such as 1.5GB"),
        ("-o new --at y", "nothing to split"),
    ]:
        assert main(["split", "m.onnx", *line.split()]) == 2 and message in capsys.readouterr().err
    assert not list(Path().glob(".onnxkit*")) and not Path("new").exists()


@pytest.mark.parametrize("connect", [{}, {"y": "x"}])
def test_a_size_that_a_later_model_has_fixed_is_fixed_for_all(connect):
    parts = [parse(LAYER % "Relu"), parse(LAYER.replace("[n,", "[1,") % "Neg")]
    assert signature(onnxkit.merge(parts, connect=connect, strict=True).to_proto().graph.input) == {"x": [1, 32]}


def test_two_parts_may_read_one_default():
    text = "g (float[n,3] x, float[3] d) => (float[n,3] y) <float[3] d = {1,2,3}> { a = Add(x, d) y = Mul(a, d) }"
    assert [len(part.graph.inputs) for part in onnxkit.split(parse(text), at="a", strict=True).models] == [2, 2]


def test_a_name_that_an_output_only_declares_ties_no_sizes():
    doubler = parse("g (float[n,4] x) => (float[n,4] y) { y = Concat<axis=0>(x, x) }")
    reader = parse("g (float[k,4] y, float[k,4] z) => (float[k,4] u) { s = Shape(z) u = Reshape(y, s) }")
    model = onnxkit.slim(onnxkit.merge([doubler, reader], strict=True).model).to_proto()
    found = run(model, {"x": X[:, :4], "z": np.zeros((6, 4), np.float32)})["u"]
    assert np.array_equal(found, np.tile(X[:, :4], (2, 1)))


def with_minus_ones(text):
    model = onnx.shape_inference.infer_shapes(parse(text))
    for info in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if (size := info.type.tensor_type.shape.dim[0]).dim_param:
            size.dim_value = -1
    return model


@pytest.mark.parametrize("sizes", [("n", "n"), ("3", "n"), ("n", "3")])
def test_sizes_that_are_stored_as_minus_one_are_free(sizes):
    first, second = (with_minus_ones(LAYER.replace("[n,", f"[{size},") % "Tanh") for size in sizes)
    model = onnxkit.merge([first, second], connect={"y": "x"}, strict=True).to_proto()
    assert np.allclose(run(model, {"x": X})["y"], run(second, {"x": run(first, {"x": X})["y"]})["y"])
    assert len(onnxkit.split(first, at="p", strict=True).models) == 2


def test_metadata_that_differs_is_kept_under_another_key():
    parts = [parse(LAYER % "Relu"), parse(LAYER % "Neg")]
    for part, names in zip(parts, ("cat", "dog"), strict=True):
        part.metadata_props.add(key="names", value=names)
    assert onnxkit.merge(parts, connect={"y": "x"}).model.metadata_props == {"names": "cat", "model1_names": "dog"}


@pytest.mark.parametrize("size", range(2000, 3600, 400))
def test_an_op_stays_between_its_dequantize_and_its_quantize(size):
    block = """d{0} = DequantizeLinear(q{0}, s) f{0} = DequantizeLinear(w{0}, s) p{0} = MatMul(d{0}, f{0})
        m{0} = Relu(p{0}) qm{0} = QuantizeLinear(m{0}, s) e{0} = DequantizeLinear(qm{0}, s) a{0} = Add(e{0}, d0)
        r{0} = Relu(a{0}) q{1} = QuantizeLinear(r{0}, s) """
    layers = "".join(block.format(index, index + 1) for index in range(3))
    model = parse(f"""g (float[n,32] x) => (float[n,32] y) <float s = {{0.05}}> {{
        q0 = QuantizeLinear(x, s) {layers} y = DequantizeLinear(q3, s) }}""")
    for index in range(3):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, k=index, dtype=np.int8), f"w{index}"))
    parts = [onnxkit.to_proto(part) for part in onnxkit.split(model, max_size=size, strict=True).models]
    crossing = {value.name for part in parts[:-1] for value in part.graph.output}
    assert len(parts) > 1 and all(name.startswith("q") for name in crossing)
    assert np.array_equal(in_turn(parts, {"x": X})["y"], run(model, {"x": X})["y"])


def test_a_model_is_split_and_cut_at_the_result_of_a_function():
    model = parse(
        CALL.replace("y = custom.F(x)", "a = custom.F(x) b = Neg(a) y = Exp(b)") % "Sin", domains={"custom": 1}
    )
    first, second = map(onnxkit.to_proto, onnxkit.split(model, at="a", strict=True).models)
    assert signature(second.graph.input) == {"a": ["n", 32]} and (len(first.functions), len(second.functions)) == (1, 0)
    assert in_turn([first, second], {"x": X})["y"] == pytest.approx(np.exp(-np.sin(X)), 1e-5)
    probed = onnxkit.edit(model, [AddOutputs("b")], strict=True).to_proto()
    assert run(probed, {"x": X})["b"] == pytest.approx(-np.sin(X), abs=1e-6)


def test_the_working_folder_gets_the_parts_and_stays_what_it_is(tmp_path, monkeypatch):
    onnx.save(parse(DEEP), tmp_path / "m.onnx")
    (tmp_path / "parts").mkdir()
    monkeypatch.chdir(tmp_path / "parts")
    for cut, count in (("--max-size 6kB", 3), ("--at s", 2)):
        assert main(shlex.split(f"split ../m.onnx -o . {cut}")) == 0
        assert len(list(Path().iterdir())) == count
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "parts"]


def test_a_sparse_weight_goes_to_the_part_that_reads_it():
    model = parse("g (float[n,32] x) => (float[n,32] y) { a = Neg(x) y = Add(a, k) }")
    values, indices = onnx.numpy_helper.from_array(np.float32([5]), "k"), onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [32]))
    parts = [onnxkit.to_proto(part) for part in onnxkit.split(model, at="a", strict=True).models]
    assert [len(part.graph.sparse_initializer) for part in parts] == [0, 1]
    assert np.array_equal(in_turn(parts, {"x": X})["y"], run(model, {"x": X})["y"])


def test_a_stale_number_at_a_joint_is_not_stored():
    first = parse("g (float[n,32] x) => (float[1,32] y) { y = Neg(x) }")
    second = parse("g (float[m,32] y) => (int64[2] sizes) { sizes = Shape(y) }")
    model = onnxkit.merge([first, second]).to_proto()
    assert [info.type.tensor_type.shape.dim[0].dim_value for info in model.graph.value_info] == [0]
    assert run(model, {"x": X})["sizes"].tolist() == [3, 32]


def test_a_folder_of_parts_merges_into_the_whole(tmp_path):
    onnxkit.split(parse(DEEP), tmp_path / "parts", at="s")
    assert not onnxkit.diff(parse(DEEP), onnxkit.merge([tmp_path / "parts"], strict=True).model).changed
    assert main(["merge", str(tmp_path / "parts"), "-o", str(tmp_path / "whole.onnx")]) == 0
