"""The ops of ai.onnx.ml can be cut at, and a batch passes through them."""

import numpy as np
import pytest
from models import parse, run, signature

import onnxkit
from onnxkit.edits import AddOutputs, Dynamic, Outputs

TREE = """nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[0,0,0], nodes_values=[0.0,0.0,0.0],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]"""
LINEAR = """LinearClassifier<classlabels_ints=[0,1,2], coefficients=[0.1,0.9,-0.4,0.5,0.7,-0.2],
    intercepts=[0.0,0.1,-0.1]>(x)"""
NODES = {
    "Scaler": "r = ai.onnx.ml.Scaler<offset=[1.0,2.0], scale=[0.5,2.0]>(x)",
    "Normalizer": 'r = ai.onnx.ml.Normalizer<norm="L2">(x)',
    "Binarizer": "r = ai.onnx.ml.Binarizer(x)",
    "Imputer": "r = ai.onnx.ml.Imputer<imputed_value_floats=[1.0,2.0]>(x)",
    "FeatureVectorizer": "r = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2,2]>(x, x)",
    "LinearClassifier": f"label, r = ai.onnx.ml.{LINEAR}",
    "LinearRegressor": "r = ai.onnx.ml.LinearRegressor<coefficients=[1.0,-2.0], intercepts=[0.5]>(x)",
    "SVMRegressor": "r = ai.onnx.ml.SVMRegressor<coefficients=[1.0,2.0], rho=[0.5], kernel_params=[0.0,0.0,0.0]>(x)",
    "SVMClassifier": """label, r = ai.onnx.ml.SVMClassifier<classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1],
        support_vectors=[1.0,0.0,0.0,1.0,-1.0,0.0,0.0,-1.0], rho=[0.0,0.1,0.2,0.3,0.4,0.5], kernel_params=[1.0,0.0,1.0],
        coefficients=[1.0,-1.0,1.0,-1.0,1.0,1.0,-1.0,-1.0,0.5,0.5,0.5,-1.0]>(x)""",
    "TreeEnsembleRegressor": f"""r = ai.onnx.ml.TreeEnsembleRegressor<{TREE}, n_targets=1, target_treeids=[0,0],
        target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0]>(x)""",
    "TreeEnsembleClassifier": f"""label, r = ai.onnx.ml.TreeEnsembleClassifier<{TREE}, class_treeids=[0,0],
        classlabels_strings=["a","b","c"], class_nodeids=[1,2], class_ids=[0,2], class_weights=[1.0,1.0]>(x)""",
    "OneHotEncoder": "i = Cast<to=7>(x) r = ai.onnx.ml.OneHotEncoder<cats_int64s=[-1,0,1]>(i)",
    "LabelEncoder": "i = Cast<to=7>(x) r = ai.onnx.ml.LabelEncoder<keys_int64s=[0,1], values_floats=[5.0,7.0]>(i)",
    "a column": "i = Constant<value=int64[1] {1}>() r = ai.onnx.ml.ArrayFeatureExtractor(x, i)",
    "a class for each row": """i = ArgMax<axis=1>(x) c = Constant<value=float[2] {5,7}>()
        t = Constant<value=int64[1] {-1}>() picked = ai.onnx.ml.ArrayFeatureExtractor(c, i) r = Reshape(picked, t)""",
}
X = 2 * np.random.default_rng(0).standard_normal((5, 2), np.float32)


def model_of(name, rows):
    model = parse(f"g (float[{rows},2] x) => (float y) {{ {NODES[name]} y = Neg(r) }}", 17, {"ai.onnx.ml": 3})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("name", NODES)
def test_each_result_has_its_type_and_shape(name):
    cut = onnxkit.edit(model := model_of(name, 5), [AddOutputs("r")], strict=True).to_proto()
    expected = -run(model, {"x": X})["y"]
    assert signature(cut.graph.output)["r"] == list(expected.shape)
    assert run(cut, {"x": X})["r"] == pytest.approx(expected)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", NODES)
def test_a_batch_passes_through(name, rows):
    freed = onnxkit.edit(model_of(name, rows), [Dynamic("x", 0, "batch")], strict=True).to_proto()
    assert run(freed, {"x": X})["y"] == pytest.approx(run(model_of(name, 5), {"x": X})["y"])


def classifier(rows):
    text = f"""g (float[{rows},2] x) => (int64[{rows}] label, seq(map(int64, float)) table) {{
        label, raw = ai.onnx.ml.{LINEAR} scores = ai.onnx.ml.Normalizer<norm="L2">(raw)
        table = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(scores) }}"""
    return parse(text, 17, {"ai.onnx.ml": 1})


def test_zipmap_is_cut_off():
    cut = onnxkit.edit(classifier("n"), [Outputs("label,scores")], strict=True).to_proto()
    assert signature(cut.graph.output) == {"label": ["n"], "scores": ["n", 3]}
    expected = [list(row.values()) for row in run(classifier("n"), {"x": X})["table"]]
    assert run(cut, {"x": X})["scores"] == pytest.approx(np.array(expected))


@pytest.mark.parametrize("rows", [1, 2])
def test_zipmap_gives_a_map_for_each_row(rows):
    freed = onnxkit.edit(classifier(rows), [Dynamic("x", 0, "batch")], strict=True).to_proto()
    assert run(freed, {"x": X})["table"] == [pytest.approx(row) for row in run(classifier(5), {"x": X})["table"]]


def test_slim_keeps_the_signs_after_a_normalizer():
    text = 'g (float[n,2] x) => (float[n,2] y) { a = Neg(x) r = ai.onnx.ml.Normalizer<norm="L2">(a) y = Neg(r) }'
    slim = onnxkit.slim(parse(text, 17, {"ai.onnx.ml": 1}), verify=False).to_proto()
    assert run(slim, {"x": X})["y"] == pytest.approx(X / np.linalg.norm(X, axis=1, keepdims=True), abs=1e-6)
