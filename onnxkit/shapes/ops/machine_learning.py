"""The ai.onnx.ml ops, which converters from scikit-learn and the boosting libraries write.

Where the specification leaves a shape open, it is the one that onnxruntime gives.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxkit.shapes.context import InferenceContext, infers, known, require
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.ops.elementwise import like_first_input
from onnxkit.shapes.polynomial import Dim, product

ML = "ai.onnx.ml"
_Type = ir.DataType

infers("Binarizer", "Imputer", domain=ML)(like_first_input)


def _rows(context: InferenceContext, output: int = 0) -> Dim:
    """The number of samples in the first operand. A vector is one sample."""
    shape = context.input(0).shape
    if shape is None:
        return context.unknown(0, output)
    return shape[0] if len(shape) > 1 else 1


def _labels(context: InferenceContext) -> tuple[ir.DataType, int]:
    """The type and the number of a node's class labels."""
    if strings := context.attribute("classlabels_strings"):
        return _Type.STRING, len(strings)
    numbers = context.attribute("classlabels_ints") or context.attribute("classlabels_int64s")
    return _Type.INT64, len(known(numbers))


@infers("Scaler", "Normalizer", domain=ML)
def _rescaling(context: InferenceContext) -> Fact:
    return Fact(_Type.FLOAT, context.input(0).shape)


@infers("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", domain=ML)
def _classifier(context: InferenceContext) -> list[Fact]:
    label_type, classes = _labels(context)
    scores = classes
    if context.node.op_type == "LinearClassifier" and classes != 2:
        scores = len(context.attribute("intercepts", ())) or classes
    is_voting = any(context.attribute("vectors_per_class", ())) and not context.attribute("prob_a")
    if is_voting and classes > 2:
        scores = classes * (classes - 1) // 2  # one for each pair of classes
    rows = _rows(context)
    return [Fact(label_type, (rows,)), Fact(_Type.FLOAT, (rows, scores))]


@infers("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor", "TreeEnsemble", domain=ML)
def _regressor(context: InferenceContext) -> Fact:
    dtype = context.dtype if context.node.op_type == "TreeEnsemble" else _Type.FLOAT
    targets = context.attribute("targets") or context.attribute("n_targets") or 1
    return Fact(dtype, (_rows(context), targets))


@infers("OneHotEncoder", domain=ML)
def _one_hot_encoder(context: InferenceContext) -> Fact:
    categories = known(context.attribute("cats_int64s") or context.attribute("cats_strings"))
    shape = context.input(0).shape
    return Fact(_Type.FLOAT, None if shape is None else (*shape, len(categories)))


@infers("LabelEncoder", "CategoryMapper", domain=ML)
def _mapping(context: InferenceContext) -> Fact:
    shape = context.input(0).shape
    if (table := context.attribute("values_tensor")) is not None:
        return Fact(table.dtype, shape)
    for kind, dtype in (("strings", _Type.STRING), ("int64s", _Type.INT64), ("floats", _Type.FLOAT)):
        if f"values_{kind}" in context.node.attributes:
            return Fact(dtype, shape)
    return Fact(_Type.INT64 if known(context.dtype) == _Type.STRING else _Type.STRING, shape)


@infers("ArrayFeatureExtractor", domain=ML)
def _array_feature_extractor(context: InferenceContext) -> Fact:
    data = context.input(0).shape
    indices = context.input(1).shape
    if not data:
        return Fact(context.dtype)
    leading = data[:-1] or (1,)
    return Fact(context.dtype, (*leading, context.unknown(len(leading)) if indices is None else product(indices)))


@infers("FeatureVectorizer", domain=ML)
def _feature_vectorizer(context: InferenceContext) -> Fact:
    return Fact(_Type.FLOAT, (_rows(context), sum(context.ints("inputdimensions"))))


@infers("DictVectorizer", domain=ML)
def _dict_vectorizer(context: InferenceContext) -> Fact:
    vocabulary = known(context.attribute("string_vocabulary") or context.attribute("int64_vocabulary"))
    element_type = known(context.input(0).container).map_type.value_type.tensor_type.elem_type
    require(element_type)
    return Fact(_Type(element_type), (1, len(vocabulary)))


@infers("CastMap", domain=ML)
def _cast_map(context: InferenceContext) -> Fact:
    types = {"TO_FLOAT": _Type.FLOAT, "TO_STRING": _Type.STRING, "TO_INT64": _Type.INT64}
    is_padded = context.attribute("map_form") == "SPARSE"
    length = context.attribute("max_map", 1) if is_padded else context.unknown(1)
    return Fact(known(types.get(context.attribute("cast_to", "TO_FLOAT"))), (1, length))


@infers("ZipMap", domain=ML)
def _zip_map(context: InferenceContext) -> Fact:
    score = onnx.helper.make_tensor_type_proto(_Type.FLOAT, None)
    row = onnx.helper.make_map_type_proto(_labels(context)[0], score)
    return Fact(container=onnx.helper.make_sequence_type_proto(row))
