"""Ops on a type that an engine lacks, computed in another. The Casts between two such ops cancel."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.integer_ranges import IntegerRange, IntegerRanges
from onnxkit.analysis.operands import first, inputs
from onnxkit.graph import traits
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.cleanup.casts import holds_all
from onnxkit.rules.lowering.numbers import HALF_TYPES, cast, counts_exactly, is_blamed, keeps_numbers, rebuilt
from onnxkit.rules.lowering.sizes import known_type, size_of
from onnxkit.targets.kinds import data_input

_Type = ir.DataType
_MOVES = traits.VIEW_OPS | {
    *("Slice", "Split", "Concat", "Expand", "Tile", "Pad", "Trilu", "Where", "Compress", "ReverseSequence"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "DepthToSpace", "SpaceToDepth"),
}
_ORDERS = traits.COMPARISON_OPS | {"Max", "Min", "Clip", "Relu", "Sign", "TopK", "NonZero", "MaxPool"}
_ORDERS |= {"ArgMax", "ArgMin", "ReduceMax", "ReduceMin"}
_COUNTS = frozenset({"Add", "Sub", "Mul", "Neg", "Abs", "CumSum", "ReduceSum", "Range"})
_DIVIDES = frozenset({"Div", "Mod"})
_KEEPS_ITS_TYPES = traits.RANDOM_OPS | {"Cast", "CastLike", "BitCast", "Identity", "Dropout", "QuantizeLinear"}
_STEPS = frozenset({"Floor", "Ceil", "Round", "Sign", "Mod"})
_SUMS = frozenset({"Add", "Sub", "Sum", "Mean"})
_SMALL_OFFSET = 16
"""A constant up to this size can cancel only numbers whose rounding in float32 is below 1e-6."""
_LONGEST_DOUBLE_SEARCH = 64
_LONGEST_TABLE = 1 << 16


def _data(b: Builder, node: ir.Node) -> list[ir.Value]:
    """The operands that must have the type of the node's data."""
    schema, data = b.schema(node), data_input(node)
    if schema is None or data is None:
        return []
    variable = schema.type_variable(1 if node.op_type == "Where" else 0)
    return [value for index, value in enumerate(node.inputs) if value and schema.type_variable(index) == variable]


def _computed_in(b: Builder, node: ir.Node, dtype: ir.DataType, chosen: Collection[ir.Value]) -> Replacement:
    operands = [cast(b, value, dtype) if value is not None and value in chosen else value for value in node.inputs]
    results = rebuilt(b, node, operands)
    return [cast(b, new, known_type(b, old)) for new, old in zip(results, node.outputs, strict=True)]


def _integers_in(b: Builder, node: ir.Node, dtype: ir.DataType) -> Replacement:
    data = _data(b, node)
    own = known_type(b, data[0])
    is_whole = own.is_integer() or own == _Type.BOOL
    if not is_whole or own == dtype or not is_blamed(b, node, own.name.lower()):
        return None
    if not b.runs(node.op_type, dtype):
        return None
    ranges = IntegerRanges(b)
    needed = [ranges.of(value) for value in data]
    if node.op_type in _COUNTS | _DIVIDES or b.attribute(node, "reduction", "none") != "none":
        exact, result = ranges.before_wrapping(node.outputs[0]), ranges.of(node.outputs[0])
        may_wrap = exact is None or not exact.fits(own)
        if may_wrap and dtype.is_floating_point():
            return b.decline("its result may wrap round")
        # These ops give the same low bits at any width, so a result that fits is right whatever its operands are.
        is_modular = node.op_type in ("Add", "Sub", "Mul") and dtype.is_integer()
        needed = [result] if is_modular else [*needed, result]
    if not all(counts_exactly(b, dtype, numbers) for numbers in needed):
        return b.decline(f"nothing proves that its numbers fit in {dtype.name.lower()}")
    return _computed_in(b, node, dtype, data)


@lowering(*_MOVES, *_ORDERS, *_COUNTS, *_DIVIDES)
def compute_in_int32(b: Builder, node: ir.Node) -> Replacement:
    """An op on other integers, or on booleans, runs in int32 where its operands and its result provably fit."""
    return _integers_in(b, node, _Type.INT32)


@lowering(*_MOVES, *_ORDERS, *_COUNTS)
def count_in_float(b: Builder, node: ir.Node) -> Replacement:
    """An op on integers or booleans runs in float32 where all its numbers are provably small enough to stay exact."""
    return _integers_in(b, node, _Type.FLOAT)


@lowering(*_MOVES, *_ORDERS, *_COUNTS, *_DIVIDES)
def compute_in_int64(b: Builder, node: ir.Node) -> Replacement:
    """An op on narrower integers, or on booleans, runs in int64."""
    return _integers_in(b, node, _Type.INT64)


@lowering("Gather", "GatherElements", "ScatterElements")
def change_index_type(b: Builder, node: ir.Node) -> Replacement:
    """Indices may be int32 or int64, since one that does not fit in int32 is out of range."""
    data, indices, *others = inputs(node)
    dtype = known_type(b, indices)
    if not is_blamed(b, node, dtype.name.lower()):
        return None
    return b.like(node, data, cast(b, indices, _Type.INT32 if dtype == _Type.INT64 else _Type.INT64), *others)


def _operands_to_retype(b: Builder, node: ir.Node, dtypes: Collection[ir.DataType]) -> list[ir.Value]:
    """Those of these types, if one of the types is why the node is illegal, and the op means the same in another."""
    schema = b.schema(node)
    if schema is None or schema.has_subgraphs or node.op_type in _KEEPS_ITS_TYPES:
        return []
    if any(b.dtype(value) is None for value in node.outputs):
        return []
    chosen = [value for value in inputs(node) if b.dtype(value) in dtypes]
    return chosen if chosen and is_blamed(b, node, *(dtype.name.lower() for dtype in dtypes)) else []


@lowering()
def widen_half(b: Builder, node: ir.Node) -> Replacement:
    """An op on float16 or bfloat16 runs in float32, and its result is rounded."""
    chosen = _operands_to_retype(b, node, HALF_TYPES)
    return _computed_in(b, node, _Type.FLOAT, chosen) if chosen else None


@lowering()
def narrow_double(b: Builder, node: ir.Node) -> Replacement:
    """An op on double runs in float32, if its operands come from float32 or narrower and its result goes back to it.

    On the way back there must be no step, no periodic function, and no sum or difference but with a small constant.
    """
    if not (chosen := _operands_to_retype(b, node, [_Type.DOUBLE])):
        return None
    if not all(_comes_from_float(b, value) for value in chosen):
        return b.decline("float32 would not hold its operands")
    if node.op_type in _SUMS and any(_is_large_and_fine(b.array(value)) for value in chosen):
        return b.decline("float32 would not hold its constant; --fp32 converts it all the same")
    if not _goes_back_to_float(b, node):
        return b.decline("its result is used at the precision of double; --fp32 converts it all the same")
    return _computed_in(b, node, _Type.FLOAT, chosen)


def _comes_from_float(b: Builder, value: ir.Value) -> bool:
    if (array := b.array(value)) is not None:
        sizes = abs(array[(array != 0) & (abs(array) < float("inf"))])
        return bool(((sizes >= _Type.FLOAT.tiny) & (sizes <= _Type.FLOAT.max)).all())
    source = b.producer(value, "Cast")
    return source is not None and keeps_numbers(b, first(source), _Type.FLOAT)


def _goes_back_to_float(b: Builder, node: ir.Node) -> bool:
    """Whether each path from the node stays in double up to a Cast to a narrower float, and hides rounding."""
    reached = [node if node.graph is not None else b.node]
    for current in reached:
        for value in current.outputs:
            if current.op_type == "Cast" and b.dtype(value) in (_Type.FLOAT, *HALF_TYPES):
                continue
            shows_rounding = current is not reached[0] and _magnifies_rounding(b, current)
            if shows_rounding or b.dtype(value) != _Type.DOUBLE or b.is_returned(value):
                return False
            reached += [reader for reader in b.all_readers(value) if reader not in reached]
        if len(reached) > _LONGEST_DOUBLE_SEARCH:
            return False
    return True


def _magnifies_rounding(b: Builder, node: ir.Node) -> bool:
    if node.op_type in _SUMS:
        offsets = (b.array(value) for value in inputs(node))
        return not any(offset is not None and (abs(offset) <= _SMALL_OFFSET).all() for offset in offsets)
    return node.op_type in _STEPS or node.op_type in traits.PERIODIC_OPS


def _is_large_and_fine(array: Array | None) -> bool:
    return array is not None and bool(((abs(array) > _SMALL_OFFSET) & (array != array.astype(np.float32))).any())


@lowering("Cast")
def skip_exact_cast(b: Builder, node: ir.Node) -> Replacement:
    """A Cast reads past an earlier one that provably changes no number."""
    earlier, dtype = b.producer(first(node), "Cast"), known_type(b, node.outputs[0])
    if earlier is None or not keeps_numbers(b, first(earlier), known_type(b, first(node))):
        return None
    source = first(earlier)
    is_defined = dtype.is_floating_point() or dtype == _Type.BOOL or keeps_numbers(b, source, dtype)
    return b.like(node, source) if is_defined else None


@lowering("Cast")
def cast_by_int32(b: Builder, node: ir.Node) -> Replacement:
    """A Cast goes by way of int32, where that holds every number of the operand or of an integer result."""
    x, dtype = first(node), known_type(b, node.outputs[0])
    if _Type.INT32 in (b.dtype(x), dtype) or IntegerRange.of_type(dtype) is None:
        return None
    if keeps_numbers(b, x, _Type.INT32) or (dtype.is_integer() and holds_all(_Type.INT32, dtype)):
        return b.like(node, b.Cast(x, to=_Type.INT32.value))
    return None


@lowering("Cast")
def cast_by_float(b: Builder, node: ir.Node) -> Replacement:
    """A Cast goes by way of float32, where that holds every number of the operand, or the result is a narrow float."""
    x, dtype = first(node), known_type(b, node.outputs[0])
    if _Type.FLOAT in (b.dtype(x), dtype) or IntegerRange.of_type(dtype) is None or b.dtype(x) == _Type.STRING:
        return None
    numbers = IntegerRanges(b).of(x)
    is_exact = counts_exactly(b, _Type.FLOAT, numbers) and (dtype.is_floating_point() or keeps_numbers(b, x, dtype))
    stays_nonzero = dtype == _Type.BOOL and numbers is not None
    if is_exact or stays_nonzero or b.dtype(x) in HALF_TYPES or dtype in HALF_TYPES:
        return b.like(node, b.Cast(x, to=_Type.FLOAT.value))
    return None


@lowering("Cast")
def cast_by_comparison(b: Builder, node: ir.Node) -> Replacement:
    """A Cast to bool is a comparison with 0, and a Cast from bool chooses between 1 and 0."""
    x, source, dtype = first(node), known_type(b, first(node)), known_type(b, node.outputs[0])
    if None in map(IntegerRange.of_type, (source, dtype)):
        return None
    if source == _Type.BOOL:
        return b.Where(x, b.constant(1, dtype), b.constant(0, dtype))
    if dtype != _Type.BOOL:
        return None
    numbers = IntegerRanges(b).of(x)
    return b.Greater(x, 0) if numbers is not None and numbers.low >= 0 else b.Not(b.Equal(x, 0))


@lowering("Cast")
def cast_by_lookup(b: Builder, node: ir.Node) -> Replacement:
    """A Cast of small integers, or of positions along an axis, gathers from a table of them in the new type."""
    x, dtype = first(node), known_type(b, node.outputs[0])
    if b.dtype(x) not in (_Type.INT32, _Type.INT64) or IntegerRange.of_type(dtype) is None:
        return None
    numbers = IntegerRanges(b).of(x)
    if numbers is not None and numbers.magnitude <= _LONGEST_TABLE:
        entries = [*range(numbers.high + 1), *range(numbers.low, 0)]  # negative indices count from the end
        return b.Gather(b.constant(np.array(entries).astype(dtype.numpy())), x)
    search = b.producer(x, "ArgMax", "ArgMin")
    if search is None or isinstance(size := size_of(b, first(search), b.attribute(search, "axis")), int):
        return None
    positions = b.Range(0, b.Cast(b.Squeeze(size, axes=[0]), to=_Type.INT32.value), 1)
    return b.Gather(cast(b, positions, dtype), x)


@lowering("BitCast")
def lower_bit_cast(b: Builder, node: ir.Node) -> Replacement:
    """Between integers of one width, and from bool, BitCast is Cast. The bits of a float cannot be computed."""
    source, dtype = known_type(b, first(node)), known_type(b, node.outputs[0])
    if source == dtype or (dtype.is_integer() and (source.is_integer() or source == _Type.BOOL)):
        return b.Cast(first(node), to=dtype.value)
    return b.decline("no other op reads the bits of a float")
