import numpy as np
import onnx
import pytest
from lowering import assert_lowers, assert_stays
from models import parse
from onnx import helper, numpy_helper

import onnxkit

ML = {"ai.onnx.ml": 3}
MISSING = np.array([[1, np.nan, 0], [np.nan, -1, 0.5], [0, 0, 0], [0.5, 0.25, np.nan]], np.float32)


def classical(call, outputs="float[n,m] y", weights=""):
    names = ", ".join(port.split()[-1] for port in outputs.split("; "))
    return parse(
        f"g (float[n,3] x) => ({outputs.replace(';', ',')}) {weights} {{ {names} = ai.onnx.ml.{call} }}", 17, ML
    )


@pytest.mark.parametrize(
    ("name", "call", "feed"),
    [
        ("lower_binarizer", "Binarizer<threshold=0.5>(x)", np.nan_to_num(MISSING)),
        ("lower_scaler", "Scaler<offset=[1.0,2.0,3.0], scale=[2.0,0.5,-1.0]>(x)", MISSING),
        ("lower_imputer", "Imputer<imputed_value_floats=[1.0,2.0,3.0]>(x)", MISSING),
        ("lower_imputer", "Imputer<imputed_value_floats=[7.0], replaced_value_float=nan>(x)", MISSING),
        *(
            ("lower_normalizer", f'Normalizer<norm="{norm}">(x)', np.nan_to_num(MISSING))
            for norm in ("MAX", "L1", "L2")
        ),
        ("lower_linear_regressor", "LinearRegressor<coefficients=[1.0,2.0,3.0,4.0,5.0,6.0], targets=2>(x)", MISSING),
    ],
)
def test_feature_ops(name, call, feed):
    model = classical(call)
    assert_lowers(name, model, f"ai.onnx.ml::{model.graph.node[0].op_type}", feed={"x": feed})


def test_feature_extractor():
    model = classical("ArrayFeatureExtractor(x, i)", weights="<int64[2,1] i = {2, 0}>")
    assert_lowers("lower_feature_extractor", model, "ai.onnx.ml::ArrayFeatureExtractor")


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "PROBIT"])
def test_linear_classifier(transform):
    settings = "coefficients=[1.0,2.0,3.0,-4.0,5.0,0.0], intercepts=[0.5,1.0], classlabels_ints=[7,3]"
    model = classical(f'LinearClassifier<{settings}, post_transform="{transform}">(x)', "int64[n] l; float[n,2] y")
    check = assert_stays if transform == "PROBIT" else assert_lowers
    check("lower_linear_classifier", model, "ai.onnx.ml::LinearClassifier")


def listed_trees(op, voter, width, **settings):
    """Six stumps with a deeper left side, one for each mode, and a tree that is only a leaf."""
    modes = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    nodes = [
        (tree, *node)
        for tree, mode in enumerate(modes)
        for node in [
            (0, mode, tree % 3, 0.0, 1, 2),
            (1, mode, 2, 0.5, 3, 4),
            *((n, "LEAF", 0, 0.0, 0, 0) for n in (2, 3, 4)),
        ]
    ]
    nodes.append((6, 0, "LEAF", 0, 0.0, 0, 0))
    names = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
    settings |= {f"nodes_{name}": [node[place] for node in nodes] for place, name in enumerate(names)}
    settings["nodes_missing_value_tracks_true"] = [row % 2 for row in range(len(nodes))]
    rng = np.random.default_rng(0)
    votes = [(*node[:2], target, rng.random()) for node in nodes if node[2] == "LEAF" for target in range(width)]
    for place, name in enumerate(("treeids", "nodeids", "ids", "weights")):
        settings[f"{voter}_{name}"] = [vote[place] for vote in votes]
    model = classical(f"{op}(x)", "int64[n] l; float[n,m] y" if voter == "class" else "float[n,m] y")
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in settings.items())
    return model


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MAX"])
def test_tree_regressor(aggregate):
    settings = {"n_targets": 2, "aggregate_function": aggregate, "base_values": [1.0, -2.0]}
    model, op = listed_trees("TreeEnsembleRegressor", "target", 2, **settings), "ai.onnx.ml::TreeEnsembleRegressor"
    if aggregate == "MAX":
        assert_stays("lower_tree_regressor", model, op)
    else:
        assert_lowers("lower_tree_regressor", model, op, feed={"x": MISSING})
        assert_lowers("lower_tree_regressor", model, op)


def test_tree_classifier():
    op = "ai.onnx.ml::TreeEnsembleClassifier"
    three = listed_trees("TreeEnsembleClassifier", "class", 3, classlabels_int64s=[4, 9, 1], post_transform="SOFTMAX")
    assert_lowers("lower_tree_classifier", three, op, feed={"x": MISSING})
    two = listed_trees("TreeEnsembleClassifier", "class", 1, classlabels_int64s=[0, 1])
    assert_stays("lower_tree_classifier", two, op)


def test_tree_ensemble_with_sets():
    def tensor(numbers, dtype=np.float32):
        return numpy_helper.from_array(np.array(numbers, dtype))

    settings = {
        "n_targets": 2,
        "tree_roots": [0],
        "nodes_modes": tensor([0, 6, 6], np.uint8),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": tensor([0.5, 0, 0]),
        "nodes_truenodeids": [1, 0, 2],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3],
        "nodes_falseleafs": [0, 1, 1],
        "membership_values": tensor([0.25, 3, np.nan, 0.5, np.nan]),
        "leaf_targetids": [0, 1, 0, 1],
        "leaf_weights": tensor([1, 10, 100, 1000]),
    }
    model = parse("g (float[n,3] x) => (float[n,2] y) { y = ai.onnx.ml.TreeEnsemble(x) }", 17, {"ai.onnx.ml": 5})
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in settings.items())
    assert_lowers("lower_tree_ensemble", model, "ai.onnx.ml::TreeEnsemble", feed={"x": MISSING})


def test_a_model_that_imports_no_standard_opset_gets_one():
    header = '<ir_version: 8, opset_import: ["ai.onnx.ml": 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[2,3] x) => (float[2,3] y) {{ y = ai.onnx.ml.Binarizer(x) }}")
    result = onnxkit.slim(model, target="openvino", strict=True).to_proto()
    assert [node.op_type for node in result.graph.node] == ["Greater", "Cast"]
    assert [opset.domain for opset in result.opset_import] == [""]
