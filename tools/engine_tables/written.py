# ruff: noqa: E501 (one probe is one line)
"""Probes in ONNX's text syntax: ops as real models have them, at each rank, and those that the standard lacks."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.parser

HELPER = "helper"
"""How the names of nodes begin that only lead up to the one that is probed."""
_SIZES = (2, 3, 4, 2, 3, 2)
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
_FIRST_OPSET_WITH_4_BITS = 21
_INTEGER_LIMITS = {"int8": 100, "uint8": 100, "int4": 8, "uint4": 8}
"""Integers of other types are indices."""
_DECLARATION = re.compile(r"(\w+)\[([\w,]*)\] (\w+)(?: = (\S+))?")

# A line gives the operands and the nodes. An operand with `= values`, `= random` or `= positive` is a constant.
_AS_IN_MODELS = """
float[1,4,8,8] x; float[6,4,3,3] w = random; float[6] b = random | y = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, w, b)
float[1,4,8,8] x; float[6,4,3,3] w = random | y = Conv(x, w)
float[1,4,8,8] x; float[4,1,3,3] w = random | y = Conv<kernel_shape=[3,3], group=4>(x, w)
float[1,4,8,8] x; float[6,4,3,3] w = random | y = Conv<kernel_shape=[3,3], dilations=[2,2]>(x, w)
float[1,4,8,8] x; float[6,4,3,3] w = random | y = Conv<kernel_shape=[3,3], auto_pad="SAME_UPPER">(x, w)
float[1,4,8] x; float[6,4,3] w = random | y = Conv<kernel_shape=[3]>(x, w)
float[1,4,4,4,4] x; float[6,4,3,3,3] w = random | y = Conv<kernel_shape=[3,3,3]>(x, w)
float[1,4,8,8] x; float[4,6,2,2] w = random; float[6] b = random | y = ConvTranspose<kernel_shape=[2,2], strides=[2,2]>(x, w, b)
float[1,4,8,8] x; float[4,6,3,3] w = random | y = ConvTranspose<kernel_shape=[3,3]>(x, w)
float[1,4,8] x; float[4,6,4] w = random | y = ConvTranspose<kernel_shape=[4], strides=[2], pads=[1,1]>(x, w)
float[1,4,8,8] x | y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
float[1,4,8,8] x | y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)
float[1,4,8] x | y = GlobalAveragePool(x)
float[1,4,8] x | y = GlobalMaxPool(x)
float[1,4,8,8] x | y = GlobalLpPool(x)
float[1,4,8] x; float[4] s = random; float[4] b = random | y = InstanceNormalization(x, s, b)
float[1,4,8,8] x; float[4] s = random; float[4] b = random | y = InstanceNormalization(x, s, b)
float[1,4,2,3,4] x; float[4] s = random; float[4] b = random | y = InstanceNormalization(x, s, b)
float[2,4,8] x; float[8] s = random; float[8] b = random | y = LayerNormalization(x, s, b)
float[2,4,8] x; float[8] s = random | y = LayerNormalization(x, s)
float[4,8] x; float[8] s = random; float[8] b = random | y = LayerNormalization(x, s, b)
float[2,3,4,8] x; float[8] s = random; float[8] b = random | y = LayerNormalization(x, s, b)
float[2,4,8] x; float[4,8] s = random; float[4,8] b = random | y = LayerNormalization<axis=1>(x, s, b)
float[2,3,2,4,8] x; float[8] s = random; float[8] b = random | y = LayerNormalization(x, s, b)
float[1,4,8,8] x; float[4,1,1] s = random | y = PRelu(x, s)
float[2,4,8] x; float[8,6] w = random | y = MatMul(x, w)
float[2,2,2,4,8] x; float[2,2,2,8,4] w | y = MatMul(x, w)
float[4,8] x; float[6,8] w = random; float[6] b = random | y = Gemm<transB=1>(x, w, b)
float[1,4,8,8] x; float[4] s = 1,1,2,2 | y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)
float[1,4,8,8] x; float[4] s = 1,1,2,2 | y = Resize<mode="linear">(x, , s)
float[1,4,8,8] x; float[4] s = 1,1,2,2 | y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, , s)
float[1,4,8] x; float[3] s = 1,1,2 | y = Resize<mode="linear">(x, , s)
float[1,2,4,4,4] x; float[5] s = 1,1,2,2,2 | y = Resize<mode="linear">(x, , s)
float[1,4,8,8] x; int64[8] p = 0,0,1,1,0,0,1,1 | y = Pad(x, p)
float[1,4,8,8] x; int64[8] p = 0,0,1,1,0,0,1,1 | y = Pad<mode="reflect">(x, p)
float[1,4,8,8] x; int64[8] p = 0,0,1,1,0,0,1,1 | y = Pad<mode="edge">(x, p)
float[1,4,8,8] x; int64[8] p = 0,0,1,1,0,0,1,1 | y = Pad<mode="wrap">(x, p)
float[1,4,8,8] x; int64[8] p = 0,0,1,0,0,0,2,1 | y = Pad(x, p)
float[1,4,8,8] x; int64[8] p = 0,0,-1,-1,0,0,-1,-1 | y = Pad(x, p)
float[2,4,8] x; int64[1] i = 1 | y = Gather<axis=1>(x, i)
float[2,4,8] x; int64[] i = 1 | y = Gather<axis=1>(x, i)
float[2,4,8] x; int64[] i = -1 | y = Gather<axis=1>(x, i)
float[6,8] t = random; int64[2,4] i | y = Gather(t, i)
float[6,8] t = random; int32[2,4] i | y = Gather(t, i)
float[2,4,8] x; float[] low = -1; float[] high = 1 | y = Clip(x, low, high)
float[2,4,8] x; float[] e = 2 | y = Pow(x, e)
float[2,4,8] x | y = Cast<to=10>(x)
bool[2,4,8] c; float[2,4,8] x; float[2,4,8] z | y = Where(c, x, z)
float[2,4,8] x; float[2,4,8] z | y = Einsum<equation="bij,bkj->bik">(x, z)
float[1,4,3,3] x; float[6,4] w = random | y = Einsum<equation="nchw,oc->nohw">(x, w)
float[2,4,8] x; int64[1] s = 1; int64[1] e = 7; int64[1] a = 2; int64[1] t = 2 | y = Slice(x, s, e, a, t)
float[2,4,8] x; int64[1] s = 5; int64[1] e = 1; int64[1] a = 2; int64[1] t = -1 | y = Slice(x, s, e, a, t)
float[1,4,8,8] x; float[] s = 0.02; uint8[] z = 128 | y = QuantizeLinear(x, s, z)
float[1,4,8,8] x; float[] s = 0.02; int8[] z = 0 | y = QuantizeLinear(x, s, z)
uint8[1,4,8,8] x; float[] s = 0.02; uint8[] z = 128 | y = DequantizeLinear(x, s, z)
int8[1,4,8,8] x; float[] s = 0.02; int8[] z = 0 | y = DequantizeLinear(x, s, z)
"""

_OF_ONNXRUNTIME = """
float[2,4,8] x | y = com.microsoft.Gelu(x)
float[2,4,8] x | y = com.microsoft.QuickGelu(x)
float[2,4,8] x; float[8] b = random | y = com.microsoft.FastGelu(x, b)
float[2,4,8] x; float[8] b = random | y = com.microsoft.BiasGelu(x, b)
float[2,4,8] x; float[8,6] w = random | y = com.microsoft.FusedMatMul<alpha=0.5>(x, w)
float[2,4,8] x; float[8] s = random | y = SimplifiedLayerNormalization(x, s)
float[2,4,8] x; float[2,4,8] r; float[8] s = random; float[8] b = random | y = com.microsoft.SkipLayerNormalization(x, r, s, b)
float[2,4,8] x; float[2,4,8] r; float[8] s = random | y = com.microsoft.SkipSimplifiedLayerNormalization(x, r, s)
float[2,4,32] q; float[2,4,32] k; float[2,4,32] v | y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v)
float[2,4,32] x; float[32,96] w = random; float[96] b = random | y = com.microsoft.Attention<num_heads=2>(x, w, b)
float[1,4,32] x; int64[1,4] p; float[8,8] c = random; float[8,8] s = random | y = com.microsoft.RotaryEmbedding(x, p, c, s)
float[1,4,32] q; float[1,4,16] k; float[1,4,16] v; int32[1] l = 3; int32[] t = 4 | y, pk, pv = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, v, , , l, t)
float[1,4,64] x; uint8[32,2,16] w = random; float[32,2] s = random | y = com.microsoft.MatMulNBits<K=64, N=32, bits=4, block_size=32>(x, w, s)
float[1,4,64] x; uint8[32,2,32] w = random; float[32,2] s = random | y = com.microsoft.MatMulNBits<K=64, N=32, bits=8, block_size=32>(x, w, s)
uint8[8,32] t = random; int64[2,4] i; float[8,2] s = random | y = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(t, i, s)
"""

# Only the last node is probed, as it stands in a model: with the dynamic size n, or a condition that is computed.
_IN_PLACE = """
float[2,4] x; float[] o = 0 | s = ReduceMax<keepdims=0>(x)  c = Greater(s, o)  y = If<then_branch = t () => (float[2,4] a) { a = Relu(x) }, else_branch = e () => (float[2,4] b) { b = Tanh(x) }>(c)
float[n,4] x | y = Shape(x)
float[n,4,3] x | y = Shape<start=1>(x)
float[n,4,3] x | y = Shape<end=1>(x)
float[n,4] x | y = Size(x)
float[n,4] x | s = Shape(x)  y = ConstantOfShape(s)
float[n,4] x; int64[] i = 0; int64[] d = 1 | s = Shape(x)  e = Gather(s, i)  y = Range(i, e, d)
"""

_SEQUENCES = """
float[2,4] x; int64[] i | s = SplitToSequence(x)  y = SequenceAt(s, i)
float[2,4] x; float[2,4] z | s = SequenceConstruct(x, z)  y = ConcatFromSequence<axis=0>(s)
float[2,4] x; int64[] i | e = SequenceEmpty()  s = SequenceInsert(e, x)  t = SequenceInsert(s, x)  y = SequenceAt(t, i)
float[2,4] x; int64[] i | s = SplitToSequence(x)  t = SequenceErase(s, i)  n = SequenceLength(t)  y = SequenceAt(t, i)
"""

_CONTROL_FLOW = """
bool[] c; float[2,4] x | y = If<then_branch = t () => (float[2,4] a) { a = Relu(x) }, else_branch = e () => (float[2,4] b) { b = Tanh(x) }>(c)
bool[] c; float[2,4] x | y, z = If<then_branch = t () => (float[2,4] a, float[2,4] p) { a = Relu(x)  p = Sigmoid(x) }, else_branch = e () => (float[2,4] b, float[2,4] q) { b = Tanh(x)  q = Abs(x) }>(c)
int64[] n = 3; float[2,4] x | y = Loop<body = b (int64 i, bool c, float[2,4] v) => (bool d, float[2,4] w) { d = Identity(c)  w = Tanh(v) }>(n, , x)
int64[] n = 3; bool[] go = 1; float[2,4] x | y = Loop<body = b (int64 i, bool c, float[2,4] v) => (bool d, float[2,4] w) { d = Identity(c)  w = Tanh(v) }>(n, go, x)
float[4] s; float[3,4] x | z, y = Scan<num_scan_inputs = 1, body = b (float[4] v, float[4] r) => (float[4] w, float[4] o) { w = Add(v, r)  o = Tanh(w) }>(s, x)
"""

# Only the first op is probed. These are the forms in which onnxkit and other quantisers store weights.
_QUANTIZED_WEIGHTS = """
float[2,64] x; int8[64,8] q = random | w = Cast<to=1>(q)  y = MatMul(x, w)
float[2,64] x; float16[64,8] q = random | w = Cast<to=1>(q)  y = MatMul(x, w)
float[2,64] x; int4[64,8] q = random | w = Cast<to=1>(q)  y = MatMul(x, w)
float[2,64] x; uint4[64,8] q = random | w = Cast<to=1>(q)  y = MatMul(x, w)
float[2,64] x; int8[64,8] q = random; float[] s = 0.03; int8[] z = 0 | w = DequantizeLinear(q, s, z)  y = MatMul(x, w)
float[2,64] x; int8[64,2] q = random; float[2] s = 0.02,0.03; int8[2] z = 0,0 | w = DequantizeLinear<axis=1>(q, s, z)  y = MatMul(x, w)
float[2,128] x; int8[128,8] q = random; float[2,8] s = positive | w = DequantizeLinear<axis=0, block_size=64>(q, s)  y = MatMul(x, w)
float[2,128] x; int4[128,8] q = random; float[2,8] s = positive | w = DequantizeLinear<axis=0, block_size=64>(q, s)  y = MatMul(x, w)
float[2,96] x; int8[96,8] q = random; float[2,8] s = positive | w = DequantizeLinear<axis=0, block_size=64>(q, s)  y = MatMul(x, w)
float[2,96] x; int4[96,8] q = random; float[2,8] s = positive | w = DequantizeLinear<axis=0, block_size=64>(q, s)  y = MatMul(x, w)
float[2,128] x; uint4[128,8] q = random; float[2,8] s = positive; uint4[2,8] z = random | w = DequantizeLinear<axis=0, block_size=64>(q, s, z)  y = MatMul(x, w)
"""


def _pairs() -> Iterator[str]:
    for integers, zero in (("uint8", 128), ("int8", 0), ("int8", 5), ("uint16", 32768), ("int16", 0)):
        yield (
            f"float[1,4,8,8] x; float[] s = 0.03; {integers}[] z = {zero} | q = QuantizeLinear(x, s, z)  "
            "d = DequantizeLinear(q, s, z)  a = Add(d, d)  r = QuantizeLinear(a, s, z)  y = DequantizeLinear(r, s, z)"
        )


def _causal_mask(comparison: str) -> str:
    return (
        "float[n,n] x; int64[] i = 0; int64[] d = 1; int64[2] u = -1,1; int64[2] v = 1,-1; float[] z = -5 | "
        f"s = Shape(x)  e = Gather(s, i)  r = Range(i, e, d)  p = Reshape(r, u)  q = Reshape(r, v)  c = {comparison}(q, p)  "
        "y = Where(c, x, z)"
    )


def _at_each_rank() -> Iterator[str]:
    for rank in (4, 1, 2, 3, 5, 6):
        shape, last = _SIZES[:rank], rank - 1
        x, indices = f"float[{_listed(shape)}] x", f"int64[{_listed(shape)}] i"
        yield f"{x} | y = Transpose<perm=[{_listed(range(rank)[::-1])}]>(x)"
        yield f"{x}; int64[1] s = -1 | y = Reshape(x, s)"
        yield f"{x} | y = Flatten(x)"
        yield f"{x}; {x.replace(' x', ' z')} | y = Concat<axis={last}>(x, z)"
        yield f"{x}; int64[2] s = 1,{shape[-1] - 1} | y, z = Split<axis={last}>(x, s)"
        yield f"{x}; int64[1] s = 0; int64[1] e = 1; int64[1] a = {last} | y = Slice(x, s, e, a)"
        yield f"{x}; int64[2] i = 1,0 | y = Gather<axis={last}>(x, i)"
        yield f"{x}; {indices} | y = GatherElements<axis={last}>(x, i)"
        yield f"{x}; int64[{rank}] r = {_listed([1] * last + [2])} | y = Tile(x, r)"
        yield f"{x}; int64[{2 * rank}] p = {_listed(([0] * last + [1]) * 2)} | y = Pad(x, p)"
        yield f"{x}; int64[] a = {last} | y = CumSum(x, a)"
        yield f"float[{_listed([*shape[:-1], 1])}] x; int64[{rank}] s = {_listed(shape)} | y = Expand(x, s)"
        yield f"float[{_listed([*shape[:-1], 1])}] x; int64[1] a = {last} | y = Squeeze(x, a)"
        yield f"float[{_listed(shape[:-1])}] x; int64[1] a = 0 | y = Unsqueeze(x, a)"
        for op in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin"):
            yield f"{x} | y = {op}<axis={last}>(x)"
        for reduction in _REDUCTIONS:
            yield f"{x}; int64[1] a = {last} | y = Reduce{reduction}(x, a)"


def _listed(numbers) -> str:
    return ",".join(map(str, numbers))


def written_models() -> Iterator[tuple[onnx.ModelProto, dict[str, np.ndarray], list[str]]]:
    """Each model, its feed, and the ops that it is a probe of."""
    for line in [*_lines(_AS_IN_MODELS), *_at_each_rank(), *_lines(_OF_ONNXRUNTIME + _SEQUENCES + _CONTROL_FLOW)]:
        model, feed = _parsed(line)
        ops = [f"{node.domain}::{node.op_type}".removeprefix("::") for node in model.graph.node]
        yield model, feed, list(dict.fromkeys(ops))
    for line in _pairs():
        yield *_parsed(line, _FIRST_OPSET_WITH_4_BITS), ["QuantizeLinear", "DequantizeLinear"]
    for line in _lines(_QUANTIZED_WEIGHTS):
        model, feed = _parsed(line, _FIRST_OPSET_WITH_4_BITS)
        yield model, feed, [model.graph.node[0].op_type]
    for line in _lines(_IN_PLACE):
        model, feed = _parsed(line)
        for number, node in enumerate(model.graph.node[:-1]):
            node.name = f"{HELPER}{number}"
        yield model, feed, [model.graph.node[-1].op_type]
    for comparison in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        model, feed = _parsed(_causal_mask(comparison))
        for number, node in enumerate(model.graph.node):
            node.name = f"{HELPER}{number}"  # so only a refusal or a wrong result counts
        yield model, feed, [comparison]


def _lines(text: str) -> list[str]:
    return list(filter(None, text.split("\n")))


def _parsed(line: str, opset: int = 20) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    operands, nodes = line.split(" | ")
    imports = f'"": {opset}, "com.microsoft": 1' if "com.microsoft" in nodes else f'"": {opset}'
    header = f"<ir_version: {9 if opset < _FIRST_OPSET_WITH_4_BITS else 10}, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{header} probe () => () {{ {nodes} }}")
    feed, rng = {}, np.random.default_rng(0)
    for type_name, sizes, name, values in _DECLARATION.findall(operands.replace(";", " ")):
        dtype = getattr(onnx.TensorProto, type_name.upper())
        declared = [size if size == "n" else int(size) for size in sizes.split(",") if size]
        shape = [2 if size == "n" else size for size in declared]
        if values == "positive":
            numbers = rng.uniform(0.01, 0.05, shape)
        elif values not in ("", "random"):
            numbers = np.reshape([float(number) for number in values.split(",")], shape)
        elif type_name == "float":
            numbers = rng.standard_normal(shape)
        else:
            numbers = rng.integers(0, _INTEGER_LIMITS.get(type_name, 2) if shape else 1, shape)
        array = np.asarray(numbers).astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
        if values:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, declared))
            feed[name] = array
    _declare_outputs(model, feed)
    return model, feed


def _declare_outputs(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> None:
    """onnx infers nothing of onnxruntime's own ops, so the types come from a run."""
    import onnxruntime

    read = {name for node in model.graph.node for name in node.input}
    names = [name for node in model.graph.node for name in node.output if name not in read]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    is_dynamic = any(dim.dim_param for port in model.graph.input for dim in port.type.tensor_type.shape.dim)
    for port, array in zip(model.graph.output, session.run(None, feed), strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        port.CopyFrom(onnx.helper.make_tensor_value_info(port.name, dtype, None if is_dynamic else array.shape))
