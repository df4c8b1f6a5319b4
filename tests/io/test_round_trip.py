import numpy as np
import onnx
import pytest
from model_files import dense, slim
from models import parse
from onnx import TensorProto, helper, numpy_helper

import onnxkit
from onnxkit.graph.tensors import FileTensor

BULK = numpy_helper.from_array(np.arange(600, dtype=np.float32), "bulk")
SPARSE = helper.make_sparse_tensor(
    numpy_helper.from_array(np.float32([1, 2]), "sparse"), numpy_helper.from_array(np.int64([0, 3])), [2, 2]
)
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, ["n", None, 3])
TYPES = {
    "sequence": helper.make_sequence_type_proto(FLOATS),
    "optional": helper.make_optional_type_proto(helper.make_sequence_type_proto(FLOATS)),
    "maps": helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, FLOATS)),
    "sparse": helper.make_sparse_tensor_type_proto(TensorProto.FLOAT, [2, "n"]),
    "opaque": onnx.TypeProto(opaque_type={"domain": "example", "name": "Handle"}),
    "scalar": helper.make_tensor_type_proto(TensorProto.INT4, []),
    "unranked": helper.make_tensor_type_proto(TensorProto.STRING, None),
    "future": helper.make_tensor_type_proto(99, [1]),
    "denoted": onnx.TypeProto(
        denotation="IMAGE", tensor_type={"elem_type": 1, "shape": {"dim": [{"dim_value": 0, "denotation": "BATCH"}]}}
    ),
}


def plain(message):
    """A message as dicts and lists, where an empty string equals an absent one."""
    fields = {}
    for field, value in message.ListFields():
        items = list(value) if field.is_repeated else [value]
        if items != [""]:
            fields[field.name] = [plain(item) if field.message_type else item for item in items]
    return fields


def custom(**attributes):
    model = parse("g (float[2] x) => (float[2] y) { y = example.Warp(x) }", domains={"example": 3}, ir_version=11)
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    return model


def branch(name="inner"):
    output = helper.make_tensor_value_info(name, TensorProto.FLOAT, [600])
    return helper.make_graph([helper.make_node("Add", ["x", "bulk"], [name])], name, [], [output], [BULK])


def with_attributes():
    return custom(
        **{"f": 0.5, "i": -(2**63), "s": b"\xff\0blob", "t": BULK, "g": branch(), "sparse": SPARSE},
        **{"fs": [1.5, -0.0], "ints": [1, 2], "ss": [b"a", b"\xfe"], "ts": [BULK, BULK], "sparses": [SPARSE]},
        **{"gs": [branch("a"), branch("b")], "type": TYPES["maps"], "types": list(TYPES.values())},
    )


def with_types():
    model = custom()
    model.graph.input.extend(helper.make_value_info(*item) for item in TYPES.items())
    return model


def with_labels():
    model = custom(alpha=1.0)
    graph, node = model.graph, model.graph.node[0]
    graph.initializer.extend([BULK, numpy_helper.from_array(np.int64([1]), "small")])
    graph.value_info.append(helper.make_tensor_value_info("bulk", TensorProto.FLOAT, [600]))
    node.input.extend(["", "bulk", "small"])
    node.output.append("")
    node.name = node.attribute[0].doc_string = model.domain = model.producer_name = model.producer_version = "é\n"
    model.model_version = 7
    for part in (model, graph, node, *graph.initializer, *graph.input, *graph.output, *graph.value_info):
        part.doc_string = "about it"
        part.metadata_props.add(key="z", value="1")
        part.metadata_props.add(key="a", value="")
    return model


def with_functions():
    model = parse(
        """g (float[2] x) => (float[2] y) { y = local.Leak:v2 <slope = 0.5> (x) }
        <domain: "local", overload: "v2", opset_import: ["": 17], doc_string: "leaks">
        Leak <slope, other: int = 2> (a) => (b) <float[2] inner> {
            inner = LeakyRelu <alpha: float = @slope> (a)  b = Neg(inner)
        }""",
        domains={"local": 1},
        ir_version=10,
    )
    model.functions[0].node.append(helper.make_node("Constant", [], ["held"], value=BULK))
    model.functions[0].metadata_props.add(key="k", value="v")
    return model


def with_rare_fields():
    model = custom()
    model.graph.sparse_initializer.append(SPARSE)
    model.graph.initializer.append(BULK)
    model.graph.node[0].input.append("sparse")
    model.graph.quantization_annotation.add(tensor_name="y").quant_parameter_tensor_names.add(key="SCALE", value="bulk")
    model.training_info.add(algorithm=branch()).update_binding.add(key="bulk", value="inner")
    model.configuration.add(name="pair", num_devices=2)
    model.graph.node[0].device_configurations.add(configuration_id="pair").sharding_spec.add(tensor_name="x")
    return model


def from_the_future():
    model = custom()
    model.ir_version, model.opset_import[0].version = 99, 99
    for part in (model, model.graph, model.graph.node[0]):
        part.MergeFromString(b"\xf8\x07\x2a")  # field 127
    return model


def without_default_domain():
    model = custom()
    del model.opset_import[0]
    return model


def passing_through():
    return parse("g (float[2] x) => (float[2] x, float[1] w, float[2] y, float[2] y) <float[1] w = {1}> { y = Neg(x) }")


MODELS = [with_attributes, with_types, with_labels, with_functions, with_rare_fields]
MODELS += [from_the_future, without_default_domain, passing_through]


def saved(model, folder, **options):
    onnx.save(model, folder / "in.onnx")
    onnxkit.save(onnxkit.load(folder / "in.onnx"), folder / "out.onnx", **options)
    return folder / "out.onnx"


@pytest.mark.parametrize("build", MODELS)
def test_everything_survives(build, tmp_path):
    assert plain(onnx.load(saved(build(), tmp_path))) == plain(build())


@pytest.mark.parametrize("build", MODELS)
def test_everything_survives_a_data_file_and_a_copy(build, tmp_path):
    model = onnxkit.load(onnxkit.load(saved(build(), tmp_path, external_data=True)))
    assert plain(onnxkit.to_proto(model)) == plain(build())


@pytest.mark.parametrize("build", [with_attributes, with_rare_fields, from_the_future, without_default_domain])
def test_slim_leaves_alone_what_it_does_not_know(build, tmp_path):
    onnx.save(build(), tmp_path / "in.onnx")
    assert slim(tmp_path / "in.onnx") == 0
    before, after = build(), onnx.load(tmp_path / "in.slim.onnx")
    assert [item.name for item in after.graph.node[0].attribute] == [it.name for it in before.graph.node[0].attribute]
    assert (after.graph.sparse_initializer, after.training_info) == (
        before.graph.sparse_initializer,
        before.training_info,
    )


def test_unknown_fields_survive(tmp_path):
    assert saved(from_the_future(), tmp_path).read_bytes().count(b"\xf8\x07\x2a") == 3


@pytest.mark.parametrize("count", [0, 3, 5001])
@pytest.mark.parametrize("raw", [True, False])
def test_every_element_type_survives(count, raw, tmp_path):
    model, arrays = custom(), {}
    for dtype in helper.get_all_tensor_dtypes():
        name = TensorProto.DataType.Name(dtype)
        arrays[name] = (np.arange(count) % 2).astype(helper.tensor_dtype_to_np_dtype(dtype))
        if dtype == TensorProto.STRING:
            arrays[name] = np.array([f"é{number}" for number in arrays[name]], object)
        tensor = numpy_helper.from_array(arrays[name], name)
        model.graph.initializer.append(tensor if raw else helper.make_tensor(name, dtype, [count], arrays[name]))
    path = saved(model, tmp_path, external_data=raw)
    loaded = onnxkit.load(path).graph.initializers
    for tensor in onnx.load(path).graph.initializer:
        wanted = numpy_helper.to_array(next(it for it in model.graph.initializer if it.name == tensor.name))
        assert repr(numpy_helper.to_array(tensor).tolist()) == repr(wanted.tolist()), tensor.name
        if tensor.name != "STRING":
            assert loaded[tensor.name].const_value.numpy().tobytes() == wanted.tobytes(), tensor.name


@pytest.mark.parametrize("external_data", [False, True])
def test_weights_stay_on_disk_in_attributes_and_subgraphs(external_data, tmp_path):
    attributes = onnxkit.load(saved(with_attributes(), tmp_path, external_data=external_data)).graph[0].attributes
    held = [attributes["t"].value, *attributes["ts"].value, attributes["g"].value.initializers["bulk"].const_value]
    assert [type(tensor) for tensor in held] == [FileTensor] * 4


def test_an_unsorted_graph_is_sorted(tmp_path):
    model = dense()
    model.graph.node.reverse()
    assert plain(onnx.load(saved(model, tmp_path))) == plain(dense())


def test_a_branch_may_read_a_value_that_is_made_later(tmp_path):
    model = parse("""g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] a) { a = Abs(late) }, else_branch = e () => (float[2] late) {}>
        late = Neg(x)
    }""")
    onnx.checker.check_model(saved(model, tmp_path), full_check=True)


def test_ir_version_3_loads(tmp_path):
    model = parse("g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Add(x, w) }", 7, ir_version=3)
    assert plain(onnx.load(saved(model, tmp_path))) == plain(model)
