"""The scale and zero point by which a stored tensor of integers is read.

Qualcomm's QNN keeps one such grid for each initializer's name. Equal integers on different grids are therefore
different constants: if they were stored once, all their readers would get the first reader's scale.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from onnxkit.graph import constants, edges, tensors

_NEVER_QUANTIZED = frozenset(
    {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}
    | {ir.DataType.INT64, ir.DataType.BOOL, ir.DataType.STRING}
)


def first_dequantizer(constant: ir.Value) -> ir.Node | None:
    """The first DequantizeLinear, of any domain, that reads the constant as its data."""
    if constant.const_value is None or constant.const_value.dtype in _NEVER_QUANTIZED:
        return None
    readers = edges.readers(constant)
    return next((node for node in readers if node.op_type == "DequantizeLinear" and node.inputs[0] is constant), None)


def grid_of(constant: ir.Value) -> Hashable:
    """The `grid_key` of the constant's first DequantizeLinear, or None without one."""
    node = first_dequantizer(constant)
    return None if node is None else grid_key(node)


def grid_key(dequantizer: ir.Node) -> Hashable:
    """A key that is equal for two DequantizeLinear nodes only if they map the same integers to the same floats."""
    settings = dequantizer.attributes.get_int("axis", 1), dequantizer.attributes.get_int("block_size", 0)
    return settings, *(_operand_key(value) for value in dequantizer.inputs[1:] if value is not None)


def _operand_key(value: ir.Value) -> Hashable:
    tensor = constants.tensor_of(value)
    return value if tensor is None else (tensor.dtype, tensors.shape_of(tensor), tensors.digest(tensor))
