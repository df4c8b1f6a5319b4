"""Gives one model its bounded interface, and says which of each output is valid."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import onnx_ir as ir

from onnxkit.errors import ModelError, OptionError, unknown_name
from onnxkit.graph import marks, walk
from onnxkit.graph.names import Names
from onnxkit.passes.bound.layouts import Junk, Padded
from onnxkit.passes.bound.limits import SizeLimits, formula
from onnxkit.passes.bound.padder import Padder
from onnxkit.passes.bound.sizes import INDEX
from onnxkit.passes.bound.trials import least_settings, trial_settings
from onnxkit.passes.edit.input_shapes import dimension_names
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.shapes import dims
from onnxkit.shapes.annotate import describe, forget_shapes
from onnxkit.shapes.bounds import BoundedSize, Bounds
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, Dim, lone_atom, symbols
from onnxkit.verify.claims import Bounded

CONTEXT = "context"


@dataclass(frozen=True)
class BoundRequest:
    """One bound, as the user gives it."""

    name: str
    axis: int | None
    """None if the name is a dimension's, and not an input's."""
    most: int
    per_row: bool = False
    chunk: int | None = None
    """For the context of a decoder, how many tokens it takes at once."""

    def axes_in(self, model: ir.Model) -> list[tuple[ir.Value, int]]:
        inputs = {value.name or "": value for value in walk.required_inputs(model)}
        if self.axis is None:
            if self.name not in (labels := dimension_names(model)):
                if self.name == CONTEXT:
                    raise OptionError(f"--bound {CONTEXT}=N takes a folder whose models generate, and writes another")
                raise unknown_name("input dimension", self.name, labels)
            sizes = ((value, axis, size) for value in inputs.values() for axis, size in enumerate(value.shape or ()))
            return [(value, axis) for value, axis, size in sizes if str(size) == self.name]
        if (value := inputs.get(self.name)) is None:
            raise unknown_name("input", self.name, inputs)
        rank = len(value.shape or ())
        if type(value.type) is not ir.TensorType or not -rank <= self.axis < rank:
            raise OptionError(f"input {self.name!r} has the shape {value.shape}, so it has no axis {self.axis}")
        return [(value, self.axis % rank)]

    def is_among(self, bounds: Bounds, model: ir.Model) -> bool:
        """Whether an earlier run has made this bound."""
        alike = [size for size in bounds.sizes if size.most == self.most and size.per_row == self.per_row]
        if self.axis is None:
            return any(self.name == size.dimension for size in alike)
        ((_, axis),) = self.axes_in(model)
        return any(axis in size.axes.get(self.name, ()) for size in alike)


class Bounding:
    """It changes the model, and is used once: for `masked` or for `padded`."""

    def __init__(self, model: ir.Model, requests: Sequence[BoundRequest], distinct_dims: bool) -> None:
        self._model, self._inputs = model, walk.required_inputs(model)
        self._rewriter = Rewriter(model, replace(VERBATIM, distinct_dims=distinct_dims))
        self._facts = self._rewriter.facts()
        self._requests: dict[Atom, BoundRequest] = {}
        for request in requests:
            for symbol in (self._symbol_at(value, axis) for value, axis in request.axes_in(model)):
                first = self._requests.setdefault(symbol, request)
                if (first.most, first.per_row) != (request.most, request.per_row):
                    raise OptionError(f"{request.name!r} has a size that is given two different bounds")
        for symbol in self._requests:
            symbol.low = 1
        self._limits = SizeLimits({symbol: request.most for symbol, request in self._requests.items()})
        self._demands = self._limits.decided(self._facts.infer_all().demands)
        self._require_running_at_the_bound()

        names = Names.of(model.graph)
        dynamic = (symbol for value in self._inputs for size in self._shape(value) for symbol in symbols(size))
        self._names = {
            symbol: names.unused(self._name_for(symbol)) for symbol in dict.fromkeys([*self._requests, *dynamic])
        }

    def masked(self) -> Bounded | None:
        """Only fix the sizes. None unless each has a mask among the inputs, and each output's size is known."""
        masks = {symbol: self._mask_along(symbol) for symbol in self._requests}
        shapes = [self._facts[value].shape for value in self._model.graph.outputs]
        if None in masks.values() or None in shapes:
            return None
        if not all(symbols(size) <= self._names.keys() for shape in shapes for size in shape or ()):
            return None
        claim = self._claim(masks, self._strides())
        for value in self._inputs:
            value.shape = value.shape and ir.Shape(self._declared(value))
        self._describe_outputs()
        return claim

    def padded(self) -> Bounded:
        """Raises NodeNotPaddedError."""
        if any(marks.EXTRA_FIELDS in graph.meta for graph in walk.graphs(self._model.graph)):
            raise ModelError("a model with sparse weights or quantisation notes cannot be bounded")
        with self._rewriter:
            padder = self._padder(cleans_inputs=True)
            if not padder.paddings.is_looked_at:
                padder = self._padder(cleans_inputs=False)
            outputs = []
            for value in self._model.graph.outputs:
                outputs.append(result := padder.output(value.name or "", padder.compacted(value).value))
                result.type, result.shape, result.doc_string = value.type, value.shape, value.doc_string
            claim = self._claim({}, padder.strides)
        self._model.graph = padder.finish(outputs)
        self._describe_outputs()
        return claim

    def _padder(self, cleans_inputs: bool) -> Padder:
        """Padding that is cleaned once at the start lets later masks be cheap products."""
        padder = Padder(self._rewriter, self._limits)
        ports = {value: padder.add_input_like(value, self._declared(value)) for value in self._model.graph.inputs}
        for symbol, request in self._requests.items():
            source = self._facts.origins[symbol][0]
            rows = self._shape(source)[0] if request.per_row else 1
            if self._limits.is_bounded(rows):
                raise OptionError(f"per-row needs a batch without a bound on the first axis of {source.name!r}")
            declared = self._declared(source)[0] if request.per_row else 1
            padder.sizes.given[symbol] = padder.add_input(self._names[symbol], ir.TensorType(INDEX), [declared])
            if rows != 1:
                padder.sizes.by_row[symbol] = rows
        for value, port in ports.items():
            padded = Padded(port, padder.layouts_of(value), Junk.ANYTHING)
            axes = padder.paddings.padded_axes(padded)
            if cleans_inputs and axes and value.dtype != ir.DataType.STRING:
                padder.emit.stem = value.name or ""
                padded = padder.paddings.filled(padded, axes)
            padder.stand_in(value, padded if axes else replace(padded, junk=Junk.TAME))
        padder.paddings.is_looked_at = False
        padder.convert(self._model.graph)
        return padder

    def _claim(self, masks: Mapping[Atom, str | None], strides: Collection[tuple[Dim, int]]) -> Bounded:
        def named(settings: Sequence[Mapping[Atom, int]]) -> list[dict[str, int]]:
            return [{self._names[symbol]: size for symbol, size in setting.items()} for setting in settings]

        least, trials = (
            least_settings(self._demands, self._limits),
            trial_settings(self._demands, self._limits, strides),
        )
        sizes = [self._bounded_size(symbol, masks.get(symbol), least[0][symbol]) for symbol in self._requests]
        outputs = self._valid_sizes()
        inner = [] if masks else [formula(size, self._names) for size in self._limits.closed_sizes()]
        return Bounded(
            Bounds(sizes, outputs, self._row_axes(), self._dynamic(outputs), inner), named(least), named(trials)
        )

    def _bounded_size(self, symbol: Atom, mask: str | None, least: int) -> BoundedSize:
        request, label = self._requests[symbol], self._facts.labels.get(symbol)
        axes = {value.name or "": own for value in self._inputs if (own := self._axes_of(value, symbol.as_dim()))}
        return BoundedSize(self._names[symbol], request.most, axes, request.per_row, mask, label, least)

    def _valid_sizes(self) -> dict[str, list[str | None]]:
        def spelled(size: Dim) -> str | None:
            return formula(size, self._names) if self._limits.is_bounded(size) else None

        formulas = {value.name or "": [*map(spelled, self._shape(value))] for value in self._model.graph.outputs}
        return {name: own for name, own in formulas.items() if any(own)}

    def _row_axes(self) -> dict[str, int]:
        by_row = (symbol for symbol, request in self._requests.items() if request.per_row)
        counts = {self._shape(self._facts.origins[symbol][0])[0] for symbol in by_row} - {1}
        found = {}
        for value, count in product(self._model.graph.outputs, counts):
            if len(axes := self._axes_of(value, count)) != 1:
                raise ModelError(f"output {value.name!r} does not have one axis of rows, so per-row has no meaning")
            found[value.name or ""] = axes[0]
        return found

    def _dynamic(self, outputs: Collection[str]) -> dict[str, tuple[str, int]]:
        """Where the inputs have each size without a bound that the valid sizes of these outputs depend on."""
        used = {symbol for name in outputs for size in self._output(name) for symbol in symbols(size)}
        origins = {name: self._facts.origins[symbol] for symbol, name in self._names.items() if symbol in used}
        bounded = {self._names[symbol] for symbol in self._requests}
        return {name: (value.name or "", axis or 0) for name, (value, axis) in origins.items() if name not in bounded}

    def _strides(self) -> set[tuple[Dim, int]]:
        """Each size that a window steps through, with the step."""
        found = set()
        for node in self._model.graph:
            steps = node.attributes.get_ints("strides") or ()
            found |= set(zip(self._shape(walk.operands(node)[0])[2:], steps, strict=False)) if steps else set()
        return found

    def _output(self, name: str) -> list[Dim]:
        """The bounded sizes of an output."""
        value = next(value for value in self._model.graph.outputs if value.name == name)
        return list(filter(self._limits.is_bounded, self._shape(value)))

    def _shape(self, value: ir.Value) -> dims.Shape:
        return self._facts[value].shape or ()

    def _axes_of(self, value: ir.Value, size: Dim) -> list[int]:
        return [axis for axis, own in enumerate(self._shape(value)) if own == size]

    def _declared(self, value: ir.Value) -> list[int | str | None]:
        """An input's shape, with the bounds in it."""
        declared: list[int | str | None] = []
        for size, old in zip(self._shape(value), value.shape or (), strict=False):
            padded = self._limits.padded(size)
            declared.append(padded if isinstance(padded, int) else None if isinstance(old, int) else old.value)
        return declared

    def _symbol_at(self, value: ir.Value, axis: int) -> Atom:
        size = self._shape(value)[axis]
        if (symbol := lone_atom(size)) is None:
            raise OptionError(f"axis {axis} of input {value.name!r} is fixed at {size}; --dynamic frees it first")
        return symbol

    def _name_for(self, symbol: Atom) -> str:
        """Formulas use it, so it is a Python name."""
        source, axis = self._facts.origins[symbol]
        name = re.sub(
            r"\W+|^(?=\d)", "_", self._facts.labels.get(symbol) or f"{source.name}_size_{axis}", flags=re.ASCII
        )
        return f"{name}_" if keyword.iskeyword(name) or name in ("min", "max") else name

    def _mask_along(self, symbol: Atom) -> str | None:
        masks = (value for value in self._inputs if "mask" in (value.name or "").lower())
        return next((value.name for value in masks if self._axes_of(value, symbol.as_dim())), None)

    def _require_running_at_the_bound(self) -> None:
        for demand in self._demands:
            left, right = (dims.evaluate(side, self._limits.mosts) for side in (demand.left, demand.right))
            if not demand.holds(left, right):
                needs = f"{walk.describe(demand.node)} needs that {left} {demand.relation} {right}"
                raise OptionError(f"the model does not run at the bound: {needs}")

    def _describe_outputs(self) -> None:
        graph = self._model.graph
        forget_shapes(graph)
        computed = [value for value in graph.outputs if not value.is_graph_input()]
        for value in computed:
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
        describe(Facts(graph), computed)
