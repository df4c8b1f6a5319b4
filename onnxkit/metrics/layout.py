"""Where each output has its padding, its parts and its classes. Every metric sees an output through these views."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.detector_heads import DetectorHead
from onnxkit.engines.session import Feed, Outputs
from onnxkit.graph import walk
from onnxkit.graph.names import cache_key
from onnxkit.graph.tensors import Array
from onnxkit.io.copy import copy
from onnxkit.metrics import axes, parts
from onnxkit.metrics.padding import BoundedPadding, Padding
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.bounds import Bounds
from onnxkit.shapes.concrete import ConcreteShapes
from onnxkit.shapes.facts import Facts


@dataclass(frozen=True)
class OutputView:
    """The elements of one output that are judged together, without the padding."""

    name: str
    take: Callable[[int, Array], Array]
    """Picks the elements from the output on the feed of that index."""
    outputs: Sequence[Array]
    """The original's whole output on each feed."""
    part: int | None = None
    """The number of the part, if this is not the whole output."""

    @cached_property
    def expected(self) -> list[Array]:
        return [self.take(index, output) for index, output in enumerate(self.outputs)]

    def narrowed(self, pick: Callable[[int, Array], Array], part: int | None = None) -> OutputView:
        return OutputView(self.name, lambda index, array: pick(index, self.take(index, array)), self.outputs, part)


class Layouts:
    """The layouts of a model's tensors on some feeds. Without a model, each tensor has one part."""

    def __init__(self, model: ir.Model | None = None, feeds: Sequence[Feed] = ()) -> None:
        self.model, self.feeds = model, feeds
        self._numbers: dict[Hashable, Array | None] = {}

    def of(self, name: str, runs: Sequence[Outputs]) -> OutputLayout:
        return OutputLayout(self, name, runs)

    def part_numbers(self, name: str, outputs: Sequence[Array]) -> list[Array] | None:
        """On each feed, the part that each element belongs to. None if the tensor has one part."""
        value = _named(self.model, name)
        if self.model is None or value is None or not parts.may_be_joined(value, self.model):
            return None
        found = [self._part_numbers(name, feed, output.shape) for feed, output in zip(self.feeds, outputs, strict=True)]
        if all(numbers is None for numbers in found):
            return None
        pairs = zip(found, outputs, strict=True)
        return [np.zeros(output.shape, np.uint8) if numbers is None else numbers for numbers, output in pairs]

    def class_axis(self, name: str) -> int | None:
        value = _named(self._inlined, name)
        return None if value is None else axes.class_axis(value, self._shapes(self.feeds[0]), self._facts.opset)

    def ranked_axis(self, name: str) -> int | None:
        has_top_k = self.model is not None and "TopK" in walk.op_counts(self.model)
        value = _named(self._inlined, name) if has_top_k else None
        return None if value is None else axes.ranked_axis(value, self._shapes(self.feeds[0]))

    def detector_head(self, name: str) -> DetectorHead | None:
        value = _named(self._inlined, name)
        if value is None or len(self._facts[value].shape or ()) != 3:
            return None
        return DetectorHead(self._facts, value, guesses=[])

    def _part_numbers(self, name: str, feed: Feed, shape: parts.Shape) -> Array | None:
        key = name, shape, *(getattr(data, "shape", None) for data in feed.values())
        if key not in self._numbers and (value := _named(self._inlined, name)) is not None:
            self._numbers[key] = parts.part_numbers(value, shape, self._facts, self._shapes(feed))
        return self._numbers.get(key)

    def _shapes(self, feed: Feed) -> ConcreteShapes:
        return ConcreteShapes(self._facts, feed)

    @cached_property
    def _inlined(self) -> ir.Model | None:
        """The model without its functions, inside which no sizes are known."""
        if self.model is None or not self.model.functions:
            return self.model
        inlined = copy(self.model)
        inline_all(inlined)
        return inlined

    @cached_property
    def _facts(self) -> Facts:
        assert self._inlined is not None
        return Facts(self._inlined.graph)


@dataclass(frozen=True)
class OutputLayout:
    """The layout of one output, over all feeds."""

    layouts: Layouts
    name: str
    runs: Sequence[Outputs]
    """All of the original's outputs on each feed."""

    @cached_property
    def outputs(self) -> list[Array]:
        """This output on each feed."""
        return [run[self.name] for run in self.runs]

    @property
    def holds_floats(self) -> bool:
        return self.outputs[0].dtype.kind in "fc"

    @property
    def is_cache(self) -> bool:
        return cache_key(self.name) is not None and self.outputs[0].ndim > 2

    @cached_property
    def ranked_axis(self) -> int | None:
        """The axis along which the output holds TopK's results, if it does."""
        return self.layouts.ranked_axis(self.name)

    @property
    def has_padding(self) -> bool:
        return bool(self._padding)

    @cached_property
    def _padding(self) -> Padding | BoundedPadding:
        if self._valid is not None:
            return BoundedPadding(self._valid)
        return Padding.of(self.layouts.feeds, self.outputs, may_be_last=True)

    @cached_property
    def _valid(self) -> list[Array] | None:
        """On each feed, the elements that are no padding, if the model was bounded and this output has some."""
        bounds = Bounds.of(self.layouts.model)
        if bounds is None or self.name not in bounds.outputs or any(size.mask for size in bounds.sizes):
            return None
        pairs = zip(self.layouts.feeds, self.outputs, strict=True)
        found = [bounds.is_valid(self.name, output.shape, feed) for feed, output in pairs]
        return None if any(mask is None for mask in found) else [mask for mask in found if mask is not None]

    def elements(self) -> OutputView:
        return OutputView(self.name, self._padding.removed, self.outputs)

    def element_views(self) -> list[OutputView]:
        """The whole output, and then the elements of each part."""
        whole = self.elements()
        if self._part_numbers is None:
            return [whole]
        numbers = [whole.take(index, own) for index, own in enumerate(self._part_numbers)]

        def view_of(part: int) -> OutputView:
            return whole.narrowed(lambda index, array: array[numbers[index] == part], part)

        return [whole, *map(view_of, _parts_among(numbers))]

    def row_views(self, axis: int) -> list[OutputView]:
        """The whole output as rows along an axis, and then the columns of each part that every row has."""

        def axis_last(array: Array) -> Array:
            return np.moveaxis(array, axis, -1) if -array.ndim <= axis < array.ndim else array[..., None]

        padding: Padding | BoundedPadding
        if self._valid is None:
            padding = Padding.of(self.layouts.feeds, list(map(axis_last, self.outputs)), may_be_last=False)
        else:
            padding = BoundedPadding(list(map(axis_last, self._valid)), keeps_rows=True)

        def rows(index: int, array: Array) -> Array:
            real = padding.removed(index, axis_last(array))
            return real.reshape(-1, max(1, real.shape[-1]))

        whole = OutputView(self.name, rows, self.outputs)
        numbers = [rows(index, own) for index, own in enumerate(self._part_numbers or ())]
        if not numbers or not all(len(own) and (own == own[0]).all() for own in numbers):
            return [whole]
        columns = [own[0] for own in numbers]

        def view_of(part: int) -> OutputView:
            return whole.narrowed(lambda index, array: array[:, columns[index] == part], part)

        shared = [part for part in _parts_among(columns) if all(part in own for own in columns)]
        return [whole, *map(view_of, shared)]

    def class_axis(self) -> int:
        """The axis that counts classes. It equals the rank where each element is a score of its own."""
        ranks = {output.ndim for output in self.outputs}
        if self._has_lone_scores:
            return 1
        if len(ranks) > 1 or max(ranks) < 3:
            return -1
        axis = self.ranked_axis if self.ranked_axis is not None else self.layouts.class_axis(self.name)
        return axes.guessed_class_axis(self.outputs) if axis is None else axis

    @cached_property
    def _part_numbers(self) -> list[Array] | None:
        """A cache is joined too, but from the old and the new rows of one quantity."""
        return None if self.is_cache else self.layouts.part_numbers(self.name, self.outputs)

    @property
    def _has_lone_scores(self) -> bool:
        """Whether the output's one axis counts the samples of a batch, and not classes."""

        def is_batch(feed: Feed, output: Array) -> bool:
            return any(getattr(data, "ndim", 0) > 1 and len(data) == len(output) for data in feed.values())

        is_vector = all(output.ndim == 1 for output in self.outputs)
        return is_vector and bool(self.layouts.feeds) and all(map(is_batch, self.layouts.feeds, self.outputs))


def _named(model: ir.Model | None, name: str) -> ir.Value | None:
    if model is None:
        return None
    values = chain(model.graph.outputs, walk.own_values(model.graph))
    return next((value for value in values if value.name == name), None)


def _parts_among(numbers: Sequence[Array]) -> list[int]:
    return sorted({int(part) for own in numbers for part in np.flatnonzero(np.bincount(own.ravel()))})
