"""Finds the numbers in arithmetic that an exporter may have computed from a size, such as the divisor of a mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.graph import traits
from onnxkit.passes.edit.dynamic.evidence import constant_behind
from onnxkit.passes.edit.dynamic.formulas import scale_fits
from onnxkit.passes.edit.dynamic.reader import SizeReader, tolerance_of
from onnxkit.shapes.polynomial import Dim, product

_ARITHMETIC = traits.BROADCAST_OPS | {"Clip", "Cast", "CastLike", "Sqrt", "Reciprocal", "Log", "Concat", "Expand"}
_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "CumSum", "MatMul", "Gemm", "Einsum")
_PASSES_ON = traits.VIEW_OPS | {"Identity", "Cast", "Sqrt", "Abs", "Neg", "Pow", "Add", "Sub", "Mul", "Clip", "Concat"}
_PASSES_ON |= {"Relu", "LeakyRelu", "Max", "Min", "Div", "Log", "Reciprocal", "Slice", "Gather", "MatMul", "Gemm"}
_COMMONPLACE = (0, 0.5, 1, 2, 3, 6, 1 / 6, 2**0.5, 2**-0.5, 127.5, 255, 1 / 255)
"""The constants of activations and of pixels, which say nothing by being equal to a size."""
_MOST_ELEMENTS = 4
_LEAST_WIDTH = 4


@dataclass(frozen=True)
class _Reduced:
    count: Dim
    """How many elements went into each one."""
    is_sum: bool
    """Whether it grows with that count."""


class Scales:
    """Follows sums over a free axis, and doubts or mends the numbers that may scale them."""

    def __init__(self, reader: SizeReader) -> None:
        self._reader, self._b, self._evidence = reader, reader.b, reader.evidence
        self._reduced: dict[ir.Value | None, _Reduced] = {}
        self._widths: set[Dim] = set()
        """The last axis of each tensor so far."""

    def near(self, node: ir.Node) -> list[Dim]:
        """The free sizes that a number in this node is likeliest to follow from."""
        sizes = [self._reduced[value].count for value in node.inputs if value in self._reduced]
        for shape in (self._b.shape(value) or () for value in node.inputs if value is not None):
            free = [size for size in shape if self._evidence.is_free(size)]
            sizes += [*free, product(free)] if free else []
        return sizes

    def doubt(self, node: ir.Node, position: int) -> None:
        """Doubt a constant operand that is the same in all exports, if it may follow from a size."""
        reader, evidence, operand = self._reader, self._evidence, node.inputs[position]
        tensor = constant_behind(operand)
        if node.op_type not in _ARITHMETIC or tensor is None or not 0 < tensor.size <= _MOST_ELEMENTS:
            return
        if not (tensor.dtype.is_floating_point() or tensor.dtype.is_integer()) or (node.op_type, position) == (
            "Pow",
            1,
        ):
            return
        count = len(evidence.arrays(node, position))
        near = self.near(node)
        numbers = [float(number) for number in tensor.numpy().ravel()]
        reduced = next((self._reduced[value] for value in node.inputs if value in self._reduced), None)
        is_mean = reduced is not None and reduced.is_sum and node.op_type in ("Mul", "Div") and len(set(numbers)) == 1
        if reduced is not None and is_mean and tensor.dtype.is_floating_point() and abs(numbers[0]) not in (0, 1):
            if not evidence.varies([reduced.count], count):
                self._mend_mean(node, position, numbers[0], reduced.count, tensor)
            return
        sizes = evidence.samples([*near, *evidence.input_sizes()], count)
        for number in numbers:
            fits = scale_fits([abs(number)] * count, sizes, tolerance_of(tensor.dtype)) if math.isfinite(number) else []
            if fits and not self._has_other_cause(node, abs(number), tolerance_of(tensor.dtype)):
                text = f"has the number {number:.6g}, which is kept, but may be {reader.doubts.spelled(fits[0])}"
                reader.doubts.add(node, text)
                return

    def _mend_mean(self, node: ir.Node, position: int, number: float, count: Dim, tensor: ir.TensorProtocol) -> None:
        """Whatever scales a sum over a free axis may hold that axis' size."""
        reader = self._reader
        fits = scale_fits([number], self._evidence.samples([count], 1), tolerance_of(tensor.dtype))
        if not fits:
            reader.doubts.add(node, f"scales a sum by {number:.6g}, which is kept, but may follow from the size")
            return
        reader.doubts.add(node, f"scales a sum by {number:.6g}, which is taken to be {reader.doubts.spelled(fits[0])}")
        value = reader.reshaped(reader.real(fits[0], tensor.dtype), [1] * len(tensor.shape))
        for axis, size in enumerate(tensor.shape.numpy()):
            value = reader.expanded(value, axis, size)
        reader.set_input(node, position, value)

    def _has_other_cause(self, node: ir.Node, number: float, tolerance: float) -> bool:
        """Whether it is a common number, or the root of a width, as attention and embeddings are scaled by."""
        is_summed = any(reader.op_type == "ReduceSum" for reader in self._b.all_readers(node.outputs[0]))
        if is_summed and node.op_type in ("Mul", "Div") and number != 1:
            return False
        if any(math.isclose(number, common, rel_tol=10 * tolerance) for common in _COMMONPLACE):
            return True
        if not any(value in self._reader.data for value in node.inputs):  # the root may be still to be taken
            return not self._widths.isdisjoint(_whole_powers(number, (1, 2, -2), tolerance))
        if node.op_type not in ("Mul", "Div"):
            return False
        # Queries may be scaled before they are split into heads.
        nearby = [size for size in self._nearby_widths(node) if isinstance(size, int)]
        widths = _whole_powers(number, (2, -2, 4, -4), tolerance)
        return any(
            size == width or (width >= _LEAST_WIDTH and size % width == 0) for width in widths for size in nearby
        )

    def _nearby_widths(self, node: ir.Node) -> set[Dim]:
        """The last two axes of the node's data, and of the operands of a product that made it."""
        data = [value for value in inputs(node) if value in self._reader.data]
        factors = []
        for value in data:
            while (source := self._b.producer(value, *traits.VIEW_OPS, "Add", "Cast")) is not None:
                value = first(source)
            if (source := self._b.producer(value, "MatMul", "Einsum", "Gemm")) is not None:
                factors += inputs(source)
        return {size for value in (*data, *factors) for size in (self._b.shape(value) or ())[-2:]}

    def note(self, node: ir.Node, operands: tuple[ir.Value | None, ...], result: ir.Value) -> None:
        """Follow what was reduced over a free axis, as far as only constants are mixed into it."""
        self._widths.update((self._b.shape(result) or ())[-1:])
        data = [value for value in operands if value in self._reader.data]
        if not data or node.graph is None:
            return
        count = product(filter(self._evidence.is_free, self._reduced_sizes(node)))
        if count != 1:
            is_weighted = any(map(self._is_softmax, data))
            earlier = self._reduced.get(operands[0], _Reduced(1, False))
            self._reduced[result] = _Reduced(count * earlier.count, node.op_type in _SUMS and not is_weighted)
        elif node.op_type in (*_PASSES_ON, *traits.REDUCE_OPS) and all(value in self._reduced for value in data):
            self._reduced[result] = self._reduced[data[0]]

    def _is_softmax(self, value: ir.Value | None) -> bool:
        """Whether the value comes from a Softmax, whose weights add up to 1 however many they are."""
        while (source := self._b.producer(value, *traits.VIEW_OPS, "Identity", "Cast", "Dropout", "Where")) is not None:
            value = source.inputs[-1 if source.op_type == "Where" else 0]
        return self._b.producer(value, "Softmax") is not None

    def _reduced_sizes(self, node: ir.Node) -> list[Dim]:
        b, op = self._b, node.op_type
        shape = (b.shape(first(node)) or ()) if op in (*_SUMS, *traits.REDUCE_OPS, "GlobalAveragePool") else ()
        if not shape:
            return []
        if op in traits.REDUCE_OPS:
            return [shape[axis] for axis in b.axes(node, len(shape)) or range(len(shape))]
        if op == "CumSum":
            return [shape[axis_of(b, node, len(shape)) or 0]]
        if op == "GlobalAveragePool":
            return list(shape[2:])
        if op == "Einsum":
            terms, _, kept = b.attribute(node, "equation").replace(" ", "").partition("->")
            labels = terms.split(",")[0].rpartition("...")[2]
            return [size for label, size in zip(labels[::-1], shape[::-1], strict=False) if label not in kept]
        return [shape[0 if b.attribute(node, "transA") else -1]]


def _whole_powers(number: float, exponents: Sequence[int], tolerance: float) -> list[int]:
    powers = (number**exponent for exponent in exponents)
    return [
        round(power) for power in powers if power > 1.5 and math.isclose(power, round(power), rel_tol=20 * tolerance)
    ]
