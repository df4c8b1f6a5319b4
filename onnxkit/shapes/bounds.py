"""What a bounded model says of itself in its metadata: which axes are padded, and how much of each output is valid."""

from __future__ import annotations

import ast
import json
import keyword
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.errors import ModelError, OptionError
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array

KEY = "onnxkit.bounds"
FORMAT_VERSION = 1
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
}
_FUNCTIONS = {"min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class BoundedSize:
    name: str
    """What formulas call the true size. It is also the input that holds it, unless there is a `mask`."""
    most: int
    axes: Mapping[str, Sequence[int]]
    """By input, the axes that are padded to `most`."""
    per_row: bool = False
    mask: str | None = None
    """The model's own input that marks the padding."""
    dimension: str | None = None
    """What the original called the size."""
    least: int = 1
    """The least true size at which the original may run."""

    def true_size(self, feed: Mapping[str, Any]) -> Array:
        """One number, or one for each row."""
        if self.mask is None:
            return np.asarray(feed[self.name], np.int64).ravel()
        is_marked = np.moveaxis(np.asarray(feed[self.mask]) != 0, self.axes[self.mask][0], 0)
        return np.array([1 + np.flatnonzero(is_marked.reshape(self.most, -1).any(1)).max(initial=-1)])


@dataclass(frozen=True)
class Bounds:
    sizes: Sequence[BoundedSize]
    outputs: Mapping[str, Sequence[str | None]]
    """For each padded output, the valid size of each axis as a formula, or None if all of the axis is valid."""
    row_axes: Mapping[str, int]
    """Under a size for each row, the axis of those outputs that counts the rows."""
    dynamic: Mapping[str, tuple[str, int]]
    """For each size in the formulas that is still dynamic, an input and the axis at which it has it."""
    inner: Sequence[str] = ()
    """The valid sizes of the padded axes of all tensors, so that calibration can leave their padding out."""

    @classmethod
    def of(cls, model: ir.Model | None) -> Bounds | None:
        """None for a model that is not bounded, or whose inputs a later edit has changed."""
        if model is None or KEY not in model.metadata_props:
            return None
        try:
            stored = json.loads(model.metadata_props[KEY])
            sizes = [BoundedSize(**size) for size in stored["sizes"]]
            bounds = cls(sizes, stored["outputs"], stored["row_axes"], stored["dynamic"], stored["inner"])
            return bounds if bounds.fits(model) else None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ModelError(f"the model's metadata {KEY} cannot be read: {error!r}") from None

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def store(self, model: ir.Model) -> None:
        model.metadata_props[KEY] = json.dumps(self.to_dict())

    def renamed(self, names: Mapping[str, str], outputs: Collection[str]) -> Bounds:
        """With these new names for inputs and outputs, and only for the outputs that are left."""

        def new(name: str) -> str:
            return names.get(name, name)

        def respelled(formula: str) -> str:
            return re.sub(r"[^\W\d]\w*", lambda word: new(word[0]) if word[0] in inputs else word[0], formula)

        inputs = {size.name for size in self.sizes if size.mask is None}
        if odd := [new(name) for name in inputs if not new(name).isidentifier() or keyword.iskeyword(new(name))]:
            raise OptionError(f"formulas use the name of a true size, so it must be a Python name, and not {odd[0]!r}")
        sizes = [
            replace(
                size,
                name=respelled(size.name),
                axes={new(name): axes for name, axes in size.axes.items()},
                mask=size.mask and new(size.mask),
            )
            for size in self.sizes
        ]
        formulas = {new(name): [each and respelled(each) for each in own] for name, own in self.outputs.items()}
        return Bounds(
            sizes,
            {name: own for name, own in formulas.items() if name in outputs},
            {new(name): axis for name, axis in self.row_axes.items() if new(name) in outputs},
            {label: (new(source), axis) for label, (source, axis) in self.dynamic.items()},
            list(map(respelled, self.inner)),
        )

    def padded(self, feed: Mapping[str, Any], padding: Callable[[str, Array], Array] | None = None) -> dict[str, Any]:
        """A feed of the unbounded model, at the fixed sizes and with its true ones. `padding` replaces the zeros."""
        found = dict(feed)
        for size in (size for size in self.sizes if size.name not in feed):
            lengths = set[int]()
            for name, axes in size.axes.items():
                if isinstance(given := found.get(name), tuple):
                    lengths.update(given[axis] for axis in axes if axis < len(given))
                    found[name] = tuple(size.most if axis in axes else count for axis, count in enumerate(given))
                elif given is not None and np.ndim(given) > max(axes):
                    lengths.update(np.shape(given)[axis] for axis in axes)
                    found[name] = _extended(name, np.asarray(given), axes, size.most, padding)
            if max(lengths, default=0) > size.most:
                raise OptionError(f"the feed has a size of {max(lengths)}, which is past the bound of {size.most}")
            if lengths and size.mask is None:
                first = found[next(name for name in size.axes if name in found)]
                rows = (first if isinstance(first, tuple) else first.shape)[0] if size.per_row else 1
                found[size.name] = np.full(rows, max(lengths), np.int32)
        return found

    def unpadded(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """The feed of the unbounded model, if this one has true sizes. All rows are cut to the shortest."""
        given = [size for size in self.sizes if size.mask is None and isinstance(feed.get(size.name), np.ndarray)]
        if not given:
            return feed
        found = dict(feed)
        for size in given:
            true = int(np.min(found.pop(size.name)))
            for name, axes in size.axes.items():
                if isinstance(data := found.get(name), np.ndarray):
                    found[name] = _start_of(data, axes, true)
        return found

    def without_masked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The feed without the padding that the model's own masks hide in all rows."""
        found = dict(feed)
        for size in (size for size in self.sizes if size.mask is not None):
            found |= {name: _start_of(found[name], axes, size.true_size(feed)[0]) for name, axes in size.axes.items()}
        return found

    def unbounded(self, model: ir.Model) -> ir.Model:
        """A model without nodes that has the inputs of the original, for which data is read."""
        added = {size.name for size in self.sizes if size.mask is None}
        labels = {(name, axis): size.name for size in self.sizes for name, axes in size.axes.items() for axis in axes}
        inputs = []
        for value in (value for value in walk.required_inputs(model) if value.name not in added):
            sizes = [labels.get((value.name or "", axis), size) for axis, size in enumerate(value.shape or ())]
            shape = None if value.shape is None else ir.Shape(sizes)
            inputs.append(ir.Value(name=value.name, type=value.type, shape=shape, metadata_props=value.metadata_props))
        return ir.Model(ir.Graph(inputs, [], nodes=[]), ir_version=model.ir_version)

    def shortened(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A feed of the unbounded model, without what lies past the bounds."""
        found = dict(feed)
        for size in self.sizes:
            for name in size.axes.keys() & found.keys():
                found[name] = _start_of(found[name], size.axes[name], size.most)
        return found

    def valid_lengths(self, feed: Mapping[str, Any]) -> dict[int, int]:
        """For each length that padded axes have, the most of it that is valid on this feed."""
        if not all((size.mask or size.name) in feed for size in self.sizes):
            return {}
        true = {size.name: size.true_size(feed).max() for size in self.sizes}
        mosts, found = {size.name: size.most for size in self.sizes}, dict[int, int]()
        for formula in self.inner:
            length = int(evaluate(formula, mosts))
            found[length] = max(int(evaluate(formula, true)), found.get(length, 1))
        return found

    def true_sizes(self, unpadded: Mapping[str, Any]) -> dict[str, int]:
        places = {size.name: next(iter(size.axes.items())) for size in self.sizes}
        return {name: np.shape(unpadded[source])[axes[0]] for name, (source, axes) in places.items()}

    def cropped(self, output: str, data: Any, sizes: Mapping[str, int], feed: Mapping[str, Any]) -> Any:
        """The valid part of an output, where all rows have these true sizes."""
        if output not in self.outputs:
            return data
        sizes = {**sizes, **{name: np.shape(feed[source])[axis] for name, (source, axis) in self.dynamic.items()}}
        return data[tuple(slice(formula and max(evaluate(formula, sizes), 0)) for formula in self.outputs[output])]

    def is_valid(self, output: str, shape: Sequence[int], feed: Mapping[str, Any]) -> Array | None:
        """Which elements of an output are no padding. None if it has none."""
        formulas = self.outputs.get(output, ())
        if len(formulas) != len(shape) or not all((size.mask or size.name) in feed for size in self.sizes):
            return None
        sizes, valid = {size.name: size.true_size(feed) for size in self.sizes}, np.ones(shape, bool)
        sizes |= {name: np.array([np.shape(feed[source])[axis]]) for name, (source, axis) in self.dynamic.items()}
        by_row = [-1 if axis == self.row_axes.get(output, 0) else 1 for axis in range(len(shape))]
        for formula, positions in zip(formulas, np.indices(shape, sparse=True), strict=True):
            if formula is not None:
                valid &= positions < np.reshape(evaluate(formula, sizes), by_row)
        return valid

    def fits(self, model: ir.Model) -> bool:
        shapes = {value.name: list(value.shape or ()) for value in model.graph.inputs}
        padded = ((name, axis, size.most) for size in self.sizes for name, axes in size.axes.items() for axis in axes)
        has_inputs = all((size.mask or size.name) in shapes for size in self.sizes)
        return has_inputs and all(shapes.get(name, [])[axis : axis + 1] == [most] for name, axis, most in padded)


def _start_of(array: Array, axes: Sequence[int], length: int) -> Array:
    return array[tuple(slice(length if axis in axes else None) for axis in range(array.ndim))]


def _extended(
    name: str, array: Array, axes: Sequence[int], most: int, padding: Callable[[str, Array], Array] | None
) -> Array:
    shape = [max(most, count) if axis in axes else count for axis, count in enumerate(array.shape)]
    extended = np.zeros(shape, array.dtype)
    if padding is not None:
        extended = padding(name, extended)
    extended[tuple(map(slice, array.shape))] = array
    return extended


def evaluate(formula: str, sizes: Mapping[str, Any]) -> Any:
    """A formula comes from a file, so it is parsed and never run."""

    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return np.int64(number)
            case ast.Name(id=name):
                return sizes[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value_of(operand)
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return np.int64(_OPERATORS[type(op)](value_of(left), value_of(right)))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return reduce(_FUNCTIONS[name], map(value_of, arguments))
        raise KeyError(type(node).__name__)

    try:
        return value_of(ast.parse(formula, mode="eval").body)
    except (SyntaxError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ModelError(f"the model's metadata {KEY} has a formula that cannot be read: {error!r}") from None
