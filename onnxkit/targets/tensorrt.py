"""What TensorRT 10.15's ONNX parser documents, in docs/operators.md of github.com/onnx/onnx-tensorrt.

An op that is not listed is rejected. So is double, which the parser can only narrow to float.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxkit.graph import constants, edges
from onnxkit.graph.tensors import chunks
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.targets.audit import RestrictedTarget
from onnxkit.targets.target import kernels

_SINGLE = "float float16"
_REAL = f"{_SINGLE} bfloat16"
_NUMBERS = f"{_REAL} int32 int64"
_DATA = f"{_NUMBERS} bool"
_QUANTIZED = "int8 int4 float8e4m3fn float4e2m1"

_KERNELS = {
    # The first input of these, where they have one, is not data.
    **kernels("BlackmanWindow HammingWindow HannWindow Constant ConstantOfShape If Loop RandomNormal RandomUniform"),
    **kernels("DeformConv GridSample Mish NonMaxSuppression NonZero RoiAlign", _SINGLE),
    **kernels(
        "Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose "
        "Cos Cosh CumSum Dropout Einsum Elu Erf Exp Floor Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool "
        "GroupNormalization GRU HardSigmoid HardSwish Hardmax ImageScaler InstanceNormalization IsInf "
        "LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool LRN LSTM MatMul MaxPool "
        "MeanVarianceNormalization ParametricSoftplus PRelu QuantizeLinear RandomNormalLike RandomUniformLike "
        "Reciprocal Resize RMSNormalization RNN RotaryEmbedding Round ScaledTanh Scan Selu Sigmoid Sin Sinh Softmax "
        "Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Upsample",
        _REAL,
    ),
    **kernels(
        "Abs Add ArgMax ArgMin DepthToSpace Div Equal Gelu Greater GreaterOrEqual IsNaN Less LessOrEqual Max Mean Min "
        "Mod Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin "
        "ReduceProd ReduceSum ReduceSumSquare Relu Scatter ScatterElements ScatterND Shrink Sign SpaceToDepth Sub Sum "
        "TopK",
        _NUMBERS,
    ),
    **kernels(
        "Concat Expand EyeLike Flatten Gather GatherElements GatherND Identity OneHot Reshape ReverseSequence Shape "
        "Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where",
        _DATA,
    ),
    **kernels("Cast CastLike", f"{_DATA} uint8"),
    **kernels("And Not Or Xor", "bool"),
    **kernels("DequantizeLinear", _QUANTIZED),
    **kernels("STFT", "float"),
    **kernels("TensorScatter", f"{_REAL} int32"),
}

_ALLOWED_VALUES: dict[str, dict[str, tuple[object, ...]]] = {
    "Attention": {"softcap": (0,), "qk_matmul_output_mode": (0,)},
    "LSTM": {"input_forget": (0,), "layout": (0,)},
    "Resize": {
        "mode": ("nearest", "linear"),
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": (
            *("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners"),
        ),
    },
    "ScatterND": {"reduction": ("none",)},
    "TopK": {"sorted": (1,)},
}
_CONSTANT_INPUTS = {
    **dict.fromkeys((*(op for op in _KERNELS if op.startswith("Reduce")), "Squeeze", "Unsqueeze"), ("axes",)),
    "CumSum": ("axis",),
    "Dropout": ("training_mode",),
    "OneHot": ("depth",),
    "STFT": ("frame_step", "window"),
}
_ZERO_INPUTS = {"DequantizeLinear": "x_zero_point", "QuantizeLinear": "y_zero_point", "Dropout": "training_mode"}
_RANKS = {"Attention": (4,), "AveragePool": (4, 5), "MaxPool": (4, 5), "GridSample": (4,), "TensorScatter": (4,)}
_ONE_OUTPUT = ("Attention", "LayerNormalization", "MaxPool")
_LARGEST_TOP_K = 3839


def _restrictions(facts: Facts, node: ir.Node) -> Iterator[str]:
    """The documented restrictions that a supported op is known to break."""
    if facts.schema(node) is None:
        return
    op, given = node.op_type, edges.attributes(node)
    for name, allowed in _ALLOWED_VALUES.get(op, {}).items():
        if name in given and given[name].value not in allowed:
            yield f"with {name} {given[name].value!r}"
    for name in _CONSTANT_INPUTS.get(op, ()):
        if (value := facts.input_named(node, name)) is not None and constants.tensor_of(value) is None:
            yield f"with a variable {name}"
    if op in _ZERO_INPUTS and (value := facts.input_named(node, _ZERO_INPUTS[op])) is not None:
        tensor = constants.tensor_of(value)
        if tensor is not None and any(any(chunk) for chunk in chunks(tensor)):
            yield f"with a {_ZERO_INPUTS[op]} that is not 0"
    shape = facts[node.inputs[0]].shape if op in _RANKS and node.inputs[0] is not None else None
    if shape is not None and len(shape) not in _RANKS[op]:
        yield f"on {len(shape)} axes"
    if op in _ONE_OUTPUT and any(value.name for value in node.outputs[1:]):
        yield "with more than one output"
    if op in ("AveragePool", "LpPool", "MaxPool") and set(facts.sizes_argument(node, "dilations") or ()) - {1}:
        yield "with dilations"
    if op == "Attention":
        yield "unless it has a fused kernel for the block"
    if op == "Attention" and any(node.inputs[4:]):
        yield "with a key/value cache"
    if op == "TopK" and max(dims.static(facts.sizes_argument(node, "K")) or [0]) > _LARGEST_TOP_K:
        yield f"with K above {_LARGEST_TOP_K}"
    dtype = facts[node.outputs[0]].dtype if op == "QuantizeLinear" else None
    if dtype is not None and dtype.name.lower() not in _QUANTIZED.split():
        yield f"to {dtype.name.lower()}"


TENSORRT = RestrictedTarget(
    "tensorrt",
    _KERNELS,
    runs_other_standard_ops=False,
    opsets=range(9, 25),
    features=frozenset({"symmetric_pairs"}),
    # The parser lets TensorRT decompose Attention only under an attribute that the checker and onnxruntime refuse,
    # so a block with no fused kernel would not build. Spelled out, it always builds, and is fused where it can be.
    avoided=frozenset({"Attention"}),
    restrictions=_restrictions,
)
