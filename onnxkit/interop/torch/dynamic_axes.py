"""Named dynamic axes, and inputs at other sizes than the example's."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Outputs
from onnxkit.errors import ModelError, OptionError, unknown_name
from onnxkit.graph.tensors import Array

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[str | None]]
Arrays: TypeAlias = dict[str, Array]
Bounds: TypeAlias = dict[str, tuple[float, float]]
"""The least and greatest size of each axis."""

_ANY = (0, math.inf)
_FARTHEST_BOUND, _MOST_ELEMENTS = 1024, 1 << 22


@dataclass(frozen=True)
class Axes:
    """An example's inputs, and the names of their dynamic axes."""

    example: Arrays
    names: dict[str, dict[int, str]]
    """The name of each dynamic axis, by input and axis."""
    sizes: dict[str, int]
    """The size that each name has in the example."""

    @classmethod
    def of(cls, example: Arrays, given: DynamicAxes, outputs: Collection[str]) -> Axes:
        """The axes of outputs follow from those of the inputs, so entries for them are passed over."""
        names: dict[str, dict[int, str]] = {name: {} for name in example}
        sizes: dict[str, int] = {}
        for name, axes in given.items():
            if name not in example and name not in outputs:
                raise unknown_name("input", name, example)
            for axis, label in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
                if label is None or name not in example:
                    continue
                shape = example[name].shape
                if not isinstance(label, str) or not label.isidentifier():
                    raise OptionError(f"a dynamic axis needs a name such as 'batch', not {label!r}")
                if not -len(shape) <= axis < len(shape):
                    raise OptionError(f"input {name!r} has the shape {list(shape)}, and so no axis {axis}")
                if sizes.setdefault(label, shape[axis]) != shape[axis]:
                    raise OptionError(f"axis {label!r} is {shape[axis]} in input {name!r}, but {sizes[label]} before")
                names[name][axis % len(shape)] = label
        return cls(example, names, sizes)

    def at(self, sizes: Mapping[str, int]) -> Arrays:
        """The example, cut or repeated. Floats are jittered, because equal rows would hide a mix-up of rows."""
        rng = np.random.default_rng(0)
        feed = {}
        for name, array in self.example.items():
            for axis, label in self.names[name].items():
                if label in sizes:
                    array = _resized(array, axis, sizes[label])
            if array.dtype.kind == "f" and array.shape != self.example[name].shape:
                array = (array * rng.uniform(0.8, 1, array.shape)).astype(array.dtype)
            feed[name] = array
        return feed

    def for_tracing(self) -> Arrays:
        """The example with each dynamic axis at 2 or more, since torch takes a size of 0 or 1 for a constant."""
        return self.at({label: 2 for label, size in self.sizes.items() if size < 2})

    def name_in(self, model: ir.Model, by_symbol: Bounds) -> Bounds:
        """Put the names in place of torch's symbols, also in an output's `2*s7`, and return the bounds by name."""
        labels: dict[str, str] = {}
        bounds = Bounds()
        for value in model.graph.inputs:
            value.shape = shape = ir.Shape(value.shape or ())
            for axis, label in self.names.get(name := value.name or "", {}).items():
                size = shape[axis]
                low, high = bounds[label] = (size, size) if isinstance(size, int) else by_symbol.get(str(size), _ANY)
                if low == high:
                    raise ModelError(
                        f"axis {label!r} of input {name!r} cannot be dynamic: the model fixes it at {low:.0f}"
                    )
                labels.setdefault(str(size), label)
                shape[axis] = label
        for value in model.graph.outputs:
            value.shape = value.shape and ir.Shape(
                size if isinstance(size, int) else re.sub(r"\w+", lambda word: labels.get(word[0], word[0]), str(size))
                for size in value.shape
            )
        return bounds

    def including(self, saved: Mapping[str, Mapping[int, str]]) -> Axes:
        """A program's dynamic axes stay so. A name that is given to one goes to all that equal it."""
        pairs = ((label, self.names[name].get(axis)) for name in saved for axis, label in saved[name].items())
        renamed = {label: given for label, given in pairs if given}
        merged = {
            name: {axis: renamed.get(label, label) for axis, label in saved.get(name, {}).items()} | given
            for name, given in self.names.items()
        }
        return Axes.of(self.example, merged, ())

    def others(
        self, run: Callable[[Arrays], Outputs | None], bounds: Bounds
    ) -> tuple[list[tuple[Arrays, Outputs]], list[str]]:
        """Runs with each axis larger and smaller, where `run` accepts that, and the axes for which it never does."""
        runs: list[tuple[Arrays, Outputs]] = []
        unvaried = []
        for label, size in self.sizes.items():
            larger, smaller = (size + 3, 2 * size, size + 1), (1, size // 2, size - 1)
            attempts = [larger, smaller, *([past] for past in self._past_bounds(label, bounds))]
            found = [accepted for sizes in attempts if (accepted := self._first_accepted(run, label, sizes))]
            runs += found
            if not found:
                unvaried.append(label)
        return runs, unvaried

    def _first_accepted(
        self, run: Callable[[Arrays], Outputs | None], label: str, sizes: Sequence[int]
    ) -> tuple[Arrays, Outputs] | None:
        for size in dict.fromkeys(sizes):
            if size > 0 and size != self.sizes[label]:
                feed = self.at({label: size})
                if (outputs := run(feed)) is not None:
                    return feed, outputs
        return None

    def _past_bounds(self, label: str, bounds: Bounds) -> list[int]:
        """The sizes at which the code takes another path than the traced one, where they are cheap to run."""
        low, high = bounds.get(label, _ANY)
        elements_per_size = sum(array.size for array in self.example.values()) / max(self.sizes[label], 1)
        near = [size for size in (low - 1, high + 1) if 1 < size <= _FARTHEST_BOUND + 1]
        return [int(size) for size in near if size * elements_per_size <= _MOST_ELEMENTS]


def _resized(array: Array, axis: int, size: int) -> Array:
    """The array cut or repeated along the axis. An empty one is filled with zeros."""
    if array.size:
        return array.take(range(size), axis, mode="wrap")
    return np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
