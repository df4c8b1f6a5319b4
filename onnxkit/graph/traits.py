"""The one table of what kinds of op there are. Ops of other domains are spelled as `walk.op_name` gives them."""

from __future__ import annotations

# Layers

MATRIX_PRODUCT_OPS = frozenset({"MatMul", "Gemm", "Einsum"})
CONVOLUTION_OPS = frozenset({"Conv", "ConvTranspose"})
PRODUCT_OPS = MATRIX_PRODUCT_OPS | CONVOLUTION_OPS
"""Ops whose results are long sums of products of floats."""
WEIGHTED_OPS = PRODUCT_OPS - {"Einsum"}
"""The products that take their data first and their weight second."""
INTEGER_PRODUCT_OPS = frozenset({"MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv"})
RECURRENT_OPS = frozenset({"RNN", "GRU", "LSTM"})
LAYER_OPS = PRODUCT_OPS | RECURRENT_OPS
"""Ops that mix all the channels of their input, and do most of a network's work."""

LAST_AXES_NORM_OPS = frozenset({"LayerNormalization", "RMSNormalization"})
"""Norms over the axes from `axis` on."""
CHANNEL_NORM_OPS = frozenset({"BatchNormalization", "InstanceNormalization", "GroupNormalization"})
"""Norms that have their channels on axis 1."""
NORM_OPS = LAST_AXES_NORM_OPS | CHANNEL_NORM_OPS
SOFTMAX_OPS = frozenset({"Softmax", "LogSoftmax"})
WINDOW_POOL_OPS = frozenset({"MaxPool", "AveragePool", "LpPool"})
GLOBAL_POOL_OPS = frozenset({"GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"})
POOL_OPS = WINDOW_POOL_OPS | GLOBAL_POOL_OPS

# Arithmetic

UNARY_OPS = frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu "  # noqa: SIM905
    "HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid "
    "Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu".split()
)
"""Ops that map each element of their one input on its own."""
PERIODIC_OPS = frozenset({"Sin", "Cos", "Tan"})
COMMUTATIVE_OPS = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal", "BitwiseAnd", "BitwiseOr", "BitwiseXor"})
COMPARISON_OPS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
BROADCAST_OPS = (
    COMMUTATIVE_OPS | COMPARISON_OPS | {"Sub", "Div", "Mod", "Pow", "BitShift", "Max", "Min", "Sum", "Mean", "Where"}
)
"""Elementwise ops whose inputs all broadcast against each other."""
ELEMENTWISE_OPS = UNARY_OPS | BROADCAST_OPS | {"Clip", "PRelu"}
REDUCE_OPS = frozenset(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
PAIR_OPS = frozenset({"QuantizeLinear", "DequantizeLinear"})
"""The two halves of a Q/DQ pair."""
RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

# Structure

RESHAPE_OPS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
"""Ops that keep the elements in their order."""
VIEW_OPS = RESHAPE_OPS | {"Transpose"}
SIZE_OPS = frozenset({"Shape", "Size"})
"""Ops that return the sizes of their input, and read none of its elements."""
CONTROL_FLOW_OPS = frozenset({"If", "Loop", "Scan"})
