"""Feeds as the user gives them, and their binding to the inputs of a model.

A picture, a bare array or a test case names no input, and its form depends on the input that it fills. Edits may still
change that input, so such data stays an `UnboundFeed` until `bind` is called with the model that is going to run.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.data.arrays import read_arrays, read_test_case
from onnxkit.data.pictures import read_picture
from onnxkit.data.roles import fixed_size
from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.shapes.bounds import Bounds

FeedSpec: TypeAlias = Mapping[str, Any]
"""By input name, an array to use as it is, or a tuple of sizes for one that is made up. Other inputs are made up."""


class NamedFeed(dict[str, Any]):
    """A feed with a name that messages can give."""

    def __init__(self, name: str, arrays: Feed) -> None:
        super().__init__(arrays)
        self.name = name


class UnboundFeed(NamedFeed):
    """Data that becomes one feed or several once the model is known. Its items are the inputs that the user named."""

    def bound_to(self, model: ir.Model) -> list[NamedFeed]:
        raise NotImplementedError


class FileFeed(UnboundFeed):
    """A picture, an .npy file or a `test_data_set_*` folder, which fills the inputs that the user did not name."""

    def __init__(self, path: Path, named: FeedSpec) -> None:
        super().__init__(str(path), named)
        self.path = path

    def bound_to(self, model: ir.Model) -> list[NamedFeed]:
        required = walk.required_inputs(model)
        if self.path.is_dir():
            arrays = read_test_case(self.path, [value.name or "" for value in required])
            return [NamedFeed(self.name, arrays | self)]
        open_inputs = [value for value in required if value.name not in self]
        if len(open_inputs) != 1:
            names = ", ".join(repr(value.name) for value in open_inputs) or "no further one"
            raise OptionError(f"{self.path} can fill only one input, and the model takes {names}; use .npz files")
        (value,) = open_inputs
        if self.path.suffix.lower() == ".npy":
            batches = _batches(read_arrays(self.path), value)
        else:
            batches = [read_picture(self.path, value)]
        return [NamedFeed(self.name, {value.name or "": batch, **self}) for batch in batches]


class StackedFeed(UnboundFeed):
    """The words `NAME:FILE.npy` on their own. Each array may hold several batches, which pair up in order."""

    def bound_to(self, model: ir.Model) -> list[NamedFeed]:
        stacks = {}
        for value in model.graph.inputs:
            given = self.get(value.name or "")
            if isinstance(given, np.ndarray):
                stacks[value.name or ""] = _batches(given, value)
        counts = {name: len(batches) for name, batches in stacks.items() if len(batches) > 1}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
            raise OptionError(f"the arrays hold different numbers of batches: {listed}")
        feeds = []
        for index in range(max(counts.values(), default=1)):
            arrays = {name: batches[index if name in counts else 0] for name, batches in stacks.items()}
            feeds.append(NamedFeed(self.name, self | arrays))
        is_complete = all(value.name in stacks for value in walk.required_inputs(model))
        if len(feeds) == 1 and not is_complete:
            return [feeds[0], feeds[0]]  # the other inputs are then made up in two ways
        return feeds


def bind(specs: Iterable[FeedSpec], model: ir.Model) -> list[FeedSpec]:
    """The feeds that these stand for with this model. Raises OptionError if a file cannot fill its inputs."""
    bound: list[FeedSpec] = []
    bounds = Bounds.of(model)
    for spec in specs:
        is_unpadded = bounds is not None and not any(size.name in spec for size in bounds.sizes)
        if not isinstance(spec, UnboundFeed):
            bound.append(spec)
        else:
            bound += spec.bound_to(bounds.unbounded(model) if bounds is not None and is_unpadded else model)
    return bound if bounds is None else [padded_to(bounds, spec) for spec in bound]


def padded_to(bounds: Bounds, spec: FeedSpec) -> FeedSpec:
    """A sample of any size, as the bounded model takes it. It keeps its name."""
    try:
        arrays = bounds.padded(spec)
    except OptionError as error:
        raise OptionError(f"{spec.name}: {error}" if isinstance(spec, NamedFeed) else str(error)) from None
    padded = copy.copy(spec) if isinstance(spec, NamedFeed) else {}
    padded.update(arrays)
    return padded


def holds_data(spec: FeedSpec) -> bool:
    """Whether the feed gives any values, and not only sizes."""
    return isinstance(spec, UnboundFeed) or any(not isinstance(given, tuple) for given in spec.values())


def _batches(array: Array, value: ir.Value) -> list[Array]:
    """The batches in an array: one sample, a batch, more samples than a fixed batch takes, or a stack of batches."""
    if not value.shape:
        return [array]
    extra_axes = array.ndim - len(value.shape)
    if extra_axes == -1:
        return [array[None]]
    if extra_axes == 1 and len(array) > 0:
        return list(array)
    batch_size = fixed_size(value, 0)
    if extra_axes == 0 and batch_size and len(array) > 0 and len(array) % batch_size == 0:
        return np.split(array, len(array) // batch_size)
    return [array]
