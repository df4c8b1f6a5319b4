"""The ai.onnx.ml ops that compute on floats, which converters from scikit-learn and the boosting libraries write."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.numbers import cast, float_type
from onnxkit.rules.lowering.signatures import require
from onnxkit.rules.lowering.sizes import known_shape

_FLOAT = ir.DataType.FLOAT
_TRANSFORMS = {"LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def listed(b: Builder, node: ir.Node, name: str) -> Array:
    """An attribute's numbers or words, be it a list or a tensor. Empty if the node lacks it."""
    given = b.attributes(node)
    attribute = given.get(name) or given.get(f"{name}_as_tensor")
    if attribute is None:
        return np.zeros(0)
    return attribute.as_tensor().numpy() if attribute.type == ir.AttributeType.TENSOR else np.array(attribute.value)


def rows_of(b: Builder, node: ir.Node) -> ir.Value:
    """The features as a matrix. A vector is one row."""
    x = first(node)
    require(len(known_shape(b, x)) in (1, 2), "its input is no matrix")
    return b.Unsqueeze(x, axes=[0]) if b.rank(x) == 1 else x


def transformed(b: Builder, scores: ir.Value, transform: str) -> ir.Value:
    require(transform in ("NONE", *_TRANSFORMS), f"onnxkit cannot lower the transform {transform}")
    return scores if transform == "NONE" else getattr(b, _TRANSFORMS[transform])(scores)


@lowering("ai.onnx.ml::Binarizer")
def lower_binarizer(b: Builder, node: ir.Node) -> Replacement:
    """Binarizer is a comparison, as a number."""
    dtype = float_type(b, first(node))
    return cast(b, b.Greater(first(node), b.attribute(node, "threshold", 0.0)), dtype)


@lowering("ai.onnx.ml::ArrayFeatureExtractor")
def lower_feature_extractor(b: Builder, node: ir.Node) -> Replacement:
    """ArrayFeatureExtractor is a Gather along the last axis, of a vector as of one row."""
    x, indices = inputs(node)
    x = b.Unsqueeze(x, axes=[0]) if len(known_shape(b, x)) == 1 else x
    return b.Gather(x, b.Reshape(indices, [-1]), axis=len(known_shape(b, x)) - 1)


@lowering("ai.onnx.ml::Scaler")
def lower_scaler(b: Builder, node: ir.Node) -> Replacement:
    """Scaler on floats is a Sub and a Mul."""
    require(b.dtype(first(node)) == _FLOAT and b.rank(first(node)) in (1, 2), "its input is no matrix of float")
    offset, scale = (listed(b, node, name).astype(np.float32) for name in ("offset", "scale"))
    return b.Mul(b.Sub(first(node), offset), scale) if offset.size and scale.size else None


@lowering("ai.onnx.ml::Imputer")
def lower_imputer(b: Builder, node: ir.Node) -> Replacement:
    """Imputer on floats is a Where."""
    x, missing = first(node), b.attribute(node, "replaced_value_float", 0.0)
    require(b.dtype(x) == _FLOAT and b.rank(x) in (1, 2), "its input is no matrix of float")
    fill = listed(b, node, "imputed_value_floats").astype(np.float32)
    require(fill.size in (1, known_shape(b, x)[-1]), "it does not have a value for each feature")
    return b.Where(b.IsNaN(x) if np.isnan(missing) else b.Equal(x, missing), fill, x)


@lowering("ai.onnx.ml::Normalizer")
def lower_normalizer(b: Builder, node: ir.Node) -> Replacement:
    """Normalizer divides each row by its norm, unless that is 0."""
    x = first(node)
    require(b.dtype(x) == _FLOAT and b.rank(x) in (1, 2), "its input is no matrix of float")
    norm = getattr(b, "ReduceMax" if (kind := b.attribute(node, "norm", "MAX")) == "MAX" else f"Reduce{kind}")
    divisor = norm(x, axes=[len(known_shape(b, x)) - 1])
    return b.Div(x, b.Where(b.Equal(divisor, 0), 1, divisor))


def _linear_scores(b: Builder, node: ir.Node, count: int) -> ir.Value:
    weights, intercepts = (listed(b, node, name).astype(np.float32) for name in ("coefficients", "intercepts"))
    require(count and weights.size % count == 0 and intercepts.size in (0, count), "its weights do not fit together")
    scores = b.MatMul(cast(b, rows_of(b, node), _FLOAT), weights.reshape(count, -1).T)
    return b.Add(scores, intercepts) if intercepts.size else scores


@lowering("ai.onnx.ml::LinearRegressor")
def lower_linear_regressor(b: Builder, node: ir.Node) -> Replacement:
    """LinearRegressor without a transform is a MatMul and an Add."""
    require(b.attribute(node, "post_transform", "NONE") == "NONE", "onnxkit cannot lower its transform")
    return _linear_scores(b, node, b.attribute(node, "targets", 1))


@lowering("ai.onnx.ml::LinearClassifier")
def lower_linear_classifier(b: Builder, node: ir.Node) -> Replacement:
    """LinearClassifier with a score for each of its integer labels takes the label of the highest."""
    labels = listed(b, node, "classlabels_ints")
    require(1 < labels.size == listed(b, node, "intercepts").size, "it does not score each of its integer labels")
    scores = _linear_scores(b, node, labels.size)
    return best_labels(b, scores, labels), transformed(b, scores, b.attribute(node, "post_transform", "NONE"))


def best_labels(b: Builder, scores: ir.Value, labels: Array) -> ir.Value:
    best = b.ArgMax(scores, axis=1, keepdims=0)
    return best if list(labels) == list(range(labels.size)) else b.Gather(b.constant(labels.astype(np.int64)), best)
