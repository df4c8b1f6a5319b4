"""What lowerings of arithmetic share: Casts that cancel, and the question whether a plainer form would help."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxkit.analysis.integer_ranges import IntegerRange, IntegerRanges
from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.builder import Op
from onnxkit.rules.cleanup.casts import holds_all
from onnxkit.rules.lowering.sizes import known_type
from onnxkit.targets.target import HALF_ARITHMETIC

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def cast(b: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """The value in another type. It is read from before any Casts that changed no number, so that those can go."""
    found = value
    while b.dtype(found) != dtype and (earlier := b.producer(found, "Cast")) is not None:
        source = first(earlier)
        if not keeps_numbers(b, source, known_type(b, found)):
            break
        found = source
    if b.dtype(found) == dtype:
        return found
    return b.Cast(value, to=dtype.value)


def keeps_numbers(b: Builder, value: ir.Value, dtype: ir.DataType) -> bool:
    """Whether a Cast of the value to this type changes no number."""
    if (source := b.dtype(value)) is not None and holds_all(dtype, source):
        return True
    found = IntegerRanges(b).of(value)
    return found is not None and found.fits(dtype)


def counts_exactly(b: Builder, dtype: ir.DataType, numbers: IntegerRange | None) -> bool:
    """Whether the target's arithmetic in this type is exact on these whole numbers."""
    is_halved = dtype.is_floating_point() and b.wants(HALF_ARITHMETIC)
    return numbers is not None and numbers.fits(ir.DataType.FLOAT16 if is_halved else dtype)


def float_type(b: Builder, value: ir.Value) -> ir.DataType:
    """The value's type. If that is no float, the lowering declines."""
    if not (dtype := known_type(b, value)).is_floating_point():
        raise UnbuildableError("its lowering needs floats")
    return dtype


def widened(b: Builder, value: ir.Value) -> ir.Value:
    """Floats of 16 bits as float32, in which kernels keep their sums."""
    return cast(b, value, ir.DataType.FLOAT) if b.dtype(value) in HALF_TYPES else value


def is_blamed(b: Builder, node: ir.Node, *words: str) -> bool:
    """Whether the node is illegal for a trait with one of these words. If not, no change to that trait helps.

    A node without a limit is lowered because onnxruntime has no kernel for its type.
    """
    if (limit := b.limit_on(node)) is None:
        dtypes = (b.dtype(value) for value in node.inputs if value is not None)
        return any(dtype is not None and dtype.name.lower() in words for dtype in dtypes)
    return any(word in trait.split() for trait in limit.traits for word in words)


def counterpart(b: Builder, node: ir.Node, *pair: str) -> Op:
    """Builds the other op of the pair. If the target lacks that too, the lowering declines, and does not come round."""
    other = pair[1 - pair.index(node.op_type)]
    if not b.runs(other, b.dtype(first(node))):
        raise UnbuildableError(f"it would need {other}, which the target lacks too")
    build: Op = getattr(b, other)
    return build


def rebuilt(b: Builder, node: ir.Node, operands: Sequence[Any], **changes: Any) -> tuple[ir.Value, ...]:
    """All the outputs of a node like this standard one, with other operands and changed attributes."""
    build = getattr(b, node.op_type)
    results: tuple[ir.Value, ...] = build(*operands, outputs=len(node.outputs), **(b.attributes(node) | changes))
    return results
