"""The tables of two providers that run on no machine here, from their op builders in onnxruntime's source."""

from __future__ import annotations

from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxkit.graph import schemas

_TYPES = ("float", "float16", "double", "bfloat16", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")


@dataclass(frozen=True)
class Provider:
    origin: str
    ops: str
    """The ops that have a builder."""
    types: str
    """The types that a builder takes, unless `further_types` has more for it."""
    further_types: dict[str, str]
    limits: dict[str, str]
    """For some ops, the traits that their builders turn down. A semicolon parts the alternatives."""


_NOT_2D = "on 3 axes; on 5 axes"
_VARIABLE_SLICE = "with variable starts; with variable ends; with variable axes; with variable steps"
_VARIABLE_GRID = "with variable x_scale; with variable x_zero_point; with variable y_scale; with variable y_zero_point"

COREML = Provider(
    origin="onnxruntime's CoreML provider with ML programs, read from its source and not run",
    ops="""Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos DepthToSpace Div
        Elu Erf Exp Flatten Gather GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample GroupNormalization
        HardSigmoid Identity InstanceNormalization LayerNormalization LeakyRelu MatMul Max MaxPool Mul Pad Pow PRelu
        Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round Shape Sigmoid Sin Slice
        Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze Where com.microsoft::QuickGelu""",
    types="float float16",
    further_types={"And": "bool", "Cast": "bool int32 int64", "Gather Shape": "int64"},
    limits={
        "*": "on 6 or more axes",
        "AveragePool MaxPool": f"{_NOT_2D}; with dilations; with the output Indices",
        "Cast": "to double; to int8; to uint8; to int16; to uint16",
        "Conv": "on 5 axes; with variable B",
        "ConvTranspose": "with variable W; with variable B; with auto_pad SAME_UPPER; with auto_pad SAME_LOWER; "
        "with output_shape; with output_padding",
        "GatherND": "with batch_dims 1; with batch_dims 2",
        "Gemm": "with variable B; with transA 1; with another alpha; with another beta",
        "GlobalAveragePool GlobalMaxPool": _NOT_2D,
        "GridSample": "on 5 axes; with mode nearest; with mode cubic; with mode bicubic; "
        "with align_corners 0, with padding_mode reflection",
        "Pad": "with variable pads; with negative pads; with mode edge; with mode wrap",
        "Pow": "on float16; with int32 Y; with int64 Y",
        "Resize": "on 5 axes; with mode cubic; with antialias 1; with variable scales; with variable sizes",
        "Slice": _VARIABLE_SLICE,
        "Split": "with variable split",
    },
)

NNAPI = Provider(
    origin="onnxruntime's NNAPI provider, read from its source and not run",
    ops="""Abs Add AveragePool BatchNormalization Cast Clip Concat Conv DepthToSpace DequantizeLinear Div Elu Exp
        Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Identity LeakyRelu Log LRN MatMul Max MaxPool Min Mul
        Neg Pad Pow PRelu QLinearConv QLinearMatMul QuantizeLinear ReduceMean Relu Reshape Resize Sigmoid Sin Slice
        Softmax Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze com.microsoft::QLinearAdd
        com.microsoft::QLinearAveragePool com.microsoft::QLinearSigmoid""",
    types="float",
    further_types={
        "Cast": "int32",
        "DequantizeLinear QLinearConv QLinearMatMul": "int8 uint8",
        "com.microsoft::QLinearAdd com.microsoft::QLinearAveragePool com.microsoft::QLinearSigmoid": "uint8",
    },
    limits={
        "*": "on 5 axes; on 6 or more axes",
        "AveragePool MaxPool": "on 3 axes; with dilations; with ceil_mode 1; with the output Indices",
        "Cast": "to bool; to double; to float16; to int8; to uint8; to int64",
        "Conv": "on 3 axes; with variable W; with variable B",
        "DepthToSpace": "with mode CRD",
        "DequantizeLinear QuantizeLinear": _VARIABLE_GRID,
        "Gather": "with int64 indices, with variable indices",
        "Gemm": "with transB 0, with variable B; with transA 1; with another alpha; with another beta",
        "GlobalAveragePool GlobalMaxPool": "on 3 axes",
        "Pad": "with variable pads; with variable constant_value; with negative pads; with mode edge; "
        "with mode reflect; with mode wrap",
        "Resize": "on 3 axes; with mode cubic; with antialias 1; with variable scales; with variable sizes",
        "Slice": _VARIABLE_SLICE,
        "Split": "with variable split",
        "Squeeze Unsqueeze": "with variable axes",
    },
)

SOURCES = {"coreml": COREML, "nnapi": NNAPI}


def table_from_source(name: str) -> dict:
    provider = SOURCES[name]
    further_types, limits = _by_op(provider.further_types), _by_op(provider.limits)
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - {"Constant"}
    rows = {op: [""] for op in standard} | {"*": limits["*"].split("; ")}
    for op in provider.ops.split():
        taken = f"{provider.types} {further_types.get(op, '')}".split()
        rows[op] = [f"on {dtype}" for dtype in _TYPES if dtype not in taken and _may_read(op, dtype)]
        if op == "Cast":  # onnxruntime folds the Cast of a weight before it asks the provider
            rows[op] = [f"{limit}, with variable input" for limit in rows[op]]
        rows[op] += filter(None, limits.get(op, "").split("; "))
    ops = {op: dict.fromkeys(sorted(row), "cpu") for op, row in sorted(rows.items())}
    return {"origin": provider.origin, "unlisted": "cpu", "ops": ops}


def _by_op(table: dict[str, str]) -> dict[str, str]:
    return {op: entry for ops, entry in table.items() for op in ops.split()}


def _may_read(op: str, dtype: str) -> bool:
    schema = schemas.schema(op, onnx.defs.onnx_opset_version())
    return schema is None or schema.accepts(1 if op == "Where" else 0, ir.DataType[dtype.upper()])
