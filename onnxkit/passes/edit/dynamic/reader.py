"""Reads a number of the graph as a constant, or as a formula of the freed sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.dynamic.doubts import Doubt, Doubts, Reading
from onnxkit.passes.edit.dynamic.evidence import Evidence, constant_behind
from onnxkit.passes.edit.dynamic.exports import MOST_FORMULAS
from onnxkit.passes.edit.dynamic.formulas import Scale, SizeFit, linear_fits, scale_fits
from onnxkit.passes.edit.dynamic.twins import Twins
from onnxkit.passes.edit.dynamic.walker import Walker, built
from onnxkit.rewrite import Rewriter
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Dim, symbols


@dataclass(frozen=True)
class Number:
    """An integer that a node takes."""

    what: str
    """What messages call the number, such as `index`."""
    values: Sequence[int]
    """The number in each export."""
    near: Dim = 0
    """The size of the axis that it is about."""
    likeliest: Dim | None = None
    """What it stands for if only one export shows it. None is the number itself."""
    is_doubtful: bool = False
    """Whether one export leaves that open."""
    further: Sequence[SizeFit] = ()
    """Formulas that suit this kind of number, and fit."""
    result_axis: int | None = None
    """The axis of the node's result whose size it alone sets."""


class SizeReader(Walker):
    """A walker that keeps the evidence and the doubts, for the functions that mend each kind of node."""

    def __init__(
        self,
        rewriter: Rewriter,
        old: Facts,
        old_sizes: Mapping[str, int],
        wanted: Mapping[str, int],
        others: Sequence[Twins],
    ) -> None:
        super().__init__(rewriter, old, " and ".join(map(repr, old_sizes)))
        self.evidence = Evidence(self, old_sizes, others)
        self.doubts = Doubts(self, self.evidence, wanted)
        self.data = walk.data_values(rewriter.model)
        self.results: list[ir.Value] = []
        """The results of the node that is being mended, or what has replaced them."""
        self.guessed_axes: list[tuple[Doubt, int]] = []
        """The doubts about the sizes of its first result."""

    def read(self, node: ir.Node, number: Number) -> Dim:
        """The number as a constant or as a formula of the freed sizes. A reading that stays open becomes a doubt."""
        values = list(number.values)
        evidence = self.evidence
        is_constant = len(set(values)) == 1
        if is_constant and not evidence.varies([number.near], len(values)):
            return self._read_alone(node, number)
        if is_constant and not number.is_doubtful:
            return values[0]
        fits = self._fits(number)
        if is_constant:
            # So small a change may not have moved it, as with a count of whole blocks.
            shares = [fit.size for fit in fits if fit.cost <= 1 and values[0] > 1 and _is_proportional(fit.size)]
            return self._choose(node, number, [values[0], *(fit.size for fit in number.further), *shares])
        if not fits:
            self.refuse_numbers(node, number.what, values)
        readings = [fit.size for fit in fits if fit.cost <= max(fits[0].cost, 1)]
        if fits[0].cost >= len(values):
            self._doubt(node, number, f"which is taken to be {self.doubts.spelled(readings[0])}, as may be chance")
            return readings[0]
        return self._choose(node, number, readings)

    def read_real(self, node: ir.Node, values: Sequence[float], near: Iterable[Dim], tolerance: float) -> Scale:
        """The formula of a real number that differs between the exports. Sizes that are `near` go before all others."""
        evidence = self.evidence
        for sizes in (near, [*evidence.input_sizes(), *evidence.seen]):
            if fits := scale_fits(values, evidence.samples(sizes, len(values)), tolerance):
                break
        else:
            if all(float(value).is_integer() for value in values):
                return Scale(self.read(node, Number("number", [int(value) for value in values])))
            self.refuse_numbers(node, "number", values)
        if len(fits) > 1:
            first, second = map(self.doubts.spelled, fits[:2])
            self.doubts.add(node, f"has the number {_listed(values)}, which is taken to be {first}, not {second}", fits)
        return fits[0]

    def mend_numbers(self, node: ir.Node, position: int, near: Sequence[Dim] = ()) -> bool:
        """Rebuild an operand if it is a few numbers that differ between the exports. Returns whether it was."""
        operand = built(node.inputs[position])
        if (elements := self.b.elements(operand)) is not None and self.b.dtype(operand) != ir.DataType.BOOL:
            entries = {
                index: self.read(node, Number("number", values, next(iter(near), 0)))
                for index, values in enumerate(self.evidence.elements(node, position))
                if values != self.evidence.values(elements[index])[: len(values)]
            }
            if entries:
                self.set_entries(node, position, operand, entries)
            return bool(entries)
        tensor = constant_behind(operand)
        if tensor is None or tensor.size > MOST_FORMULAS:
            return False
        arrays = self.evidence.arrays(node, position)
        is_same = all(np.array_equal(array, arrays[0]) or array.tobytes() == arrays[0].tobytes() for array in arrays)
        if is_same or not tensor.dtype.is_floating_point():
            return False
        self.set_input(node, position, self.numbers_of(node, arrays, near, tensor.dtype, tolerance_of(tensor.dtype)))
        return True

    def numbers_of(
        self, node: ir.Node, arrays: Sequence[Array], near: Sequence[Dim], dtype: ir.DataType, tolerance: float
    ) -> ir.Value:
        """A tensor that is each of these arrays at the sizes of its export."""
        parts = []
        for values in zip(*(array.astype(np.float64).ravel().tolist() for array in arrays), strict=True):
            reading = values[0] if len(set(values)) == 1 else self.read_real(node, values, near, tolerance)
            parts.append(self.real(reading, dtype))
        return self.reshaped(parts[0] if len(parts) == 1 else self.b.Concat(*parts, axis=0), arrays[0].shape)

    def is_shown(self, node: ir.Node, sizes: Iterable[Dim] = ()) -> bool:
        """Whether further exports have the node where these sizes, or else the inputs' own, are others."""
        return self.evidence.varies(sizes, 1 + len(self.evidence.twins(node)))

    def follows_sizes(self, value: ir.Value) -> bool:
        """Whether the graph computes the value for the size at hand."""
        return any(map(self.evidence.is_free, (*(self.b.shape(value) or ()), *(self.b.elements(value) or ()))))

    def refuse_numbers(self, node: ir.Node, what: str, values: Sequence[float]) -> NoReturn:
        reason = "which no simple formula of the sizes gives, so --like may have other weights"
        self.refuse(node, f"has the {what} {_listed(values)}, {reason}")

    def _read_alone(self, node: ir.Node, number: Number) -> Dim:
        """The likeliest reading of a number that the exports show nothing about."""
        reading = number.values[0] if number.likeliest is None else number.likeliest
        if self.evidence.values(reading)[: len(number.values)] != list(number.values):
            reading = number.values[0]
        if number.is_doubtful:
            taken = f"taken to be {self.doubts.spelled(reading)}"
            if isinstance(reading, int):
                taken = "kept, but may follow from the size"
            self._doubt(node, number, f"which is {taken}")
        return reading

    def _choose(self, node: ir.Node, number: Number, readings: Sequence[Dim]) -> Dim:
        distinct = list(dict.fromkeys(readings))
        if len(distinct) > 1:
            first, second = map(self.doubts.spelled, distinct[:2])
            self._doubt(node, number, f"which is taken to be {first}, but {second} fits too", distinct)
        return distinct[0]

    def _doubt(self, node: ir.Node, number: Number, verdict: str, readings: Sequence[Reading] = ()) -> None:
        doubt = self.doubts.add(node, f"has the {number.what} {_listed(number.values)}, {verdict}", readings)
        if number.result_axis is not None:
            self.guessed_axes.append((doubt, number.result_axis))

    def _fits(self, number: Number) -> list[SizeFit]:
        """The formulas that fit, the simplest first. Those about the number's own axis rule out those about others."""
        evidence = self.evidence
        values = list(number.values)
        seen = evidence.samples([number.near, *evidence.seen], len(values))
        fits = [SizeFit(size, 0) for size, samples in seen.items() if samples == values]
        fits += [SizeFit(-size, 0) for size, samples in seen.items() if [-sample for sample in samples] == values]
        fits += number.further
        fits += linear_fits(values, evidence.samples([number.near, *evidence.input_sizes()], len(values)))
        own = [fit for fit in fits if symbols(fit.size) == symbols(number.near) and fit.cost <= 1]
        return sorted(own or fits, key=lambda fit: fit.cost)

    def substitute(self, node: ir.Node, new: ir.Value, shape: Sequence[Dim] | None = None) -> None:
        """Let the value stand for the node's first result."""
        old = self.results[0]
        new = new if new.graph is None else self.b.Identity(new)
        self.rewriter.replace(old, new)
        producer = old.producer()
        self.results[0] = old if producer is not None and producer.graph is not None and producer is not node else new
        if shape is not None:
            self.known(self.results[0], shape)

    def set_sizes(self, node: ir.Node, name: str, entries: Mapping[int, Dim]) -> None:
        """Change entries of a list that the node takes, as an input or as an attribute."""
        old = built(self.b.sizes(node, name))
        if not (changes := {index: size for index, size in entries.items() if size != old[index]}):
            return
        if (given := self.b.input(node, name)) is not None:
            self.set_entries(node, built(self.b.schema(node)).inputs.index(name), given, changes)
        elif (numbers := dims.static(changes.get(index, size) for index, size in enumerate(old))) is not None:
            self.rewriter.set_attributes(node, ir.AttrInt64s(name, numbers))
        else:
            raise UnbuildableError(f"its {name} cannot follow a size at opset {self.b.opset}; put --opset 13 first")

    def set_entries(self, node: ir.Node, position: int, given: ir.Value, entries: Mapping[int, Dim]) -> None:
        """Change entries of an operand of any shape and integer type."""
        b = self.b
        dtype = built(self.b.dtype(given))
        shape = built(dims.static(self.shape(given)))
        if len(shape) == 1 and dtype == ir.DataType.INT64:
            self.set_input(node, position, self.patched(given, dict(entries)))
            return
        elements = [entries.get(index, size) for index, size in enumerate(built(b.elements(given)))]
        if (numbers := dims.static(elements)) is not None:
            limits = np.iinfo(dtype.numpy())
            new = b.constant(np.clip(numbers, limits.min, limits.max).reshape(shape), dtype)
        else:
            new = self.cast(self.reshaped(self.sizes(elements), shape), dtype)
        self.set_input(node, position, new)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.b.dtype(value) == dtype else self.b.Cast(value, to=dtype.value)

    def real(self, reading: float | Scale, dtype: ir.DataType) -> ir.Value:
        """The number or the formula, as a vector of one element."""
        if not isinstance(reading, Scale):
            return self.b.constant([reading], dtype)
        size = self.sizes([reading.size])
        return self.cast(size if reading == Scale(reading.size) else reading.build(self.b, size), dtype)


def tolerance_of(dtype: ir.DataType) -> float:
    """How far a number may be from its formula, as a share of it."""
    return {ir.DataType.FLOAT16: 2e-3, ir.DataType.BFLOAT16: 2e-2}.get(dtype, 2e-6)


def _is_proportional(formula: Dim) -> bool:
    """Whether it is 0 where the sizes are. Some other line passes through any two numbers that are close."""
    return dims.evaluate(formula, dict.fromkeys(symbols(formula), 0)) == 0


def _listed(values: Sequence[float]) -> str:
    first, *others = (f"{value:.6g}" for value in values)
    return f"{first} (and {', '.join(others)} in --like)" if others else first
