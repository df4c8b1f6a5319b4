"""Finds feeds that a model accepts, with the model itself as the judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec, NamedFeed, UnboundFeed
from onnxkit.engines.session import Feed, Outputs, ResourceError, RunError, Session
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.shapes import dims
from onnxkit.shapes.bounds import Bounds
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.shapes.polynomial import Sizes, lone_atom
from onnxkit.verify.feeds.size_solver import MOST_ELEMENTS, SizeSolver
from onnxkit.verify.feeds.values import Style, ValueMaker


class RecordedFeed(NamedFeed):
    """A feed that a model got in use. An edit may have dropped some of its inputs since."""

    def __init__(self, name: str, arrays: Feed, is_padded: bool) -> None:
        super().__init__(name, arrays)
        self.is_padded = is_padded


class FeedMaker:
    def __init__(self, model: ir.Model, distinct_dims: bool = False) -> None:
        self.facts = Facts(model.graph, Assumptions(distinct_dims))
        self._inputs = {value.name or "": value for value in model.graph.inputs}
        self._required = walk.required_inputs(model)
        self._bounds = Bounds.of(model)
        self.sizes = SizeSolver(model, self.facts)
        self._values = {value: ValueMaker(self.facts, value) for value in self._inputs.values()}

    def find(self, session: Session, specs: Sequence[FeedSpec] = ()) -> list[tuple[Feed, Outputs]]:
        """Feeds on which the session runs, with its outputs. Raises RunError if none is found."""
        if specs:
            return [self._required_run(session, index, spec) for index, spec in enumerate(specs)]
        found = [self._first_that_runs(session, 0, {})]
        try:
            found.append(self._first_that_runs(session, 1, {}))
        except ResourceError:
            return found
        except RunError:  # it takes only the sizes that worked, so the data at least is new
            shapes = {name: data.shape for name, data in found[0][0].items() if isinstance(data, np.ndarray)}
            found += if_it_runs(session, self.candidates(1, shapes))
        # Sizes of 1 broadcast where others do not.
        if any(dims.static(self.facts[value].shape) is None for value in self._required):
            smallest = next(self.candidates(2, {}), found[0][0])
            found += if_it_runs(session, iter([smallest]))
        return found

    def given(self, session: Session, specs: Sequence[FeedSpec]) -> list[tuple[Feed, Outputs]]:
        """The user's feeds, completed. Raises RunError if the session does not run on one."""
        return [self._first_that_runs(session, index, self.checked(spec)) for index, spec in enumerate(specs)]

    def is_complete(self, spec: FeedSpec) -> bool:
        return all(not isinstance(spec.get(value.name or "", ()), tuple) for value in self._required)

    def _required_run(self, session: Session, index: int, spec: FeedSpec) -> tuple[Feed, Outputs]:
        try:
            return self._first_that_runs(session, index, self.checked(spec))
        except ResourceError:
            raise
        except RunError as error:
            name = spec.name if isinstance(spec, NamedFeed) else "the given feed"
            raise OptionError(f"the original model does not run on {name}: {error}") from error

    def checked(self, spec: FeedSpec) -> dict[str, Any]:
        """The spec with arrays of the inputs' own types. Raises OptionError if it does not fit the model."""
        assert not isinstance(spec, UnboundFeed), "`bind` must be called first"
        checked = {}
        for name, given in spec.items():
            if name not in self._inputs and isinstance(spec, RecordedFeed):
                continue
            if name not in self._inputs:
                raise unknown_name("input", name, self._inputs)
            fact = self.facts[self._inputs[name]]
            if fact.dtype is not None and not isinstance(given, tuple):
                given = converted(name, np.asarray(given), fact.dtype)
            shape = given if isinstance(given, tuple) else getattr(given, "shape", None)
            if shape is not None and fact.shape is not None and not _fits(shape, fact.shape):
                raise OptionError(f"input {name!r} has the shape {self._inputs[name].shape}, but is fed {list(shape)}")
            checked[name] = given
        return checked

    def at_sizes(self, index: int, fixed: Sizes, arrays: Feed | None = None) -> Iterator[Feed]:
        """Guesses at a feed with these sizes and arrays. The rest is made up to fit."""
        for sizes in self.sizes.candidates(index, fixed):
            yield self._feed(index, sizes, Style.VARIED, arrays or {})

    def _first_that_runs(self, session: Session, index: int, spec: FeedSpec) -> tuple[Feed, Outputs]:
        return _best_run(session, self.candidates(index, spec))

    def candidates(self, index: int, spec: FeedSpec) -> Iterator[Feed]:
        """Guesses at a feed that completes the spec, the likeliest first."""
        if self.is_complete(spec):
            yield spec
            return
        fixed: Sizes = {}
        for name, given in spec.items():
            shape = given if isinstance(given, tuple) else getattr(given, "shape", ())
            pairs = zip(self.facts[self._inputs[name]].shape or (), shape, strict=False)
            fixed.update({atom: size for dim, size in pairs if (atom := lone_atom(dim))})
        guesses = self.sizes.candidates(index, fixed)
        first = list(islice(guesses, 2))
        if not first:
            advice = "give them as arrays, in an .npz file" if spec else "pass --feed"
            raise RunError(f"its inputs would have over {MOST_ELEMENTS:,} elements, too many to make up; {advice}")
        for style in Style:
            yield from (self._feed(index, sizes, style, spec) for sizes in first)
        for sizes in guesses:
            yield from (self._feed(index, sizes, style, spec) for style in (Style.VARIED, Style.ONES))

    def _feed(self, index: int, sizes: Sizes, style: Style, spec: FeedSpec) -> Feed:
        rng = np.random.default_rng(index)
        shapes = {value: self._shape(value, sizes, style) for value in self._required}
        shapes.update({self._inputs[name]: given for name, given in spec.items() if isinstance(given, tuple)})
        length = min((shape[1] for shape in shapes.values() if len(shape) > 1), default=2)
        feed = {name: given for name, given in spec.items() if not isinstance(given, tuple)}
        for value, shape in shapes.items():
            kind = value.type
            if value.name in feed or (isinstance(kind, ir.OptionalType) and index % 2):
                continue
            if not value.dtype:
                raise RunError(f"no data can be made up for the type of input {value.name!r}; pass --feed")
            arrays = (self._values[value].make(value.dtype, shape, index, style, length, rng) for _ in range(2))
            is_list = isinstance(kind.elem_type if isinstance(kind, ir.OptionalType) else kind, ir.SequenceType)
            feed[value.name or ""] = list(arrays) if is_list else next(arrays)
        if self._bounds is None:
            return feed
        for size in self._bounds.sizes:
            if size.mask is None and isinstance(spec.get(size.name, ()), tuple):
                usual = [(size.least + size.most) // 2, size.most, size.least]
                feed[size.name] = np.resize(np.roll(usual, -index), feed[size.name].shape).astype(feed[size.name].dtype)
        return feed

    def _shape(self, value: ir.Value, sizes: Sizes, style: Style) -> tuple[int, ...]:
        if (shape := self.facts[value].shape) is not None:
            return tuple(dims.evaluate(size, sizes) for size in shape)
        if value.shape is None:
            return (2,) * style.value
        return tuple(size if isinstance(size, int) and size >= 0 else 2 for size in value.shape)


def narrowed(model: ir.Model, rivals: Sequence[ir.Model]) -> ir.Model:
    """The model with each dynamic size fixed that a rival has fixed, so that its feeds suit them all."""
    fixed = {
        (value.name, len(value.shape), axis): size
        for rival in reversed(rivals)
        for value in walk.required_inputs(rival)
        if value.shape is not None
        for axis, size in enumerate(value.shape)
        if isinstance(size, int) and size >= 0
    }
    if not fixed:
        return model
    facts = Facts((model := copy(model)).graph)
    shapes = {value: shape for value in walk.required_inputs(model) if (shape := facts[value].shape)}
    numbers = {
        size: fixed[key]
        for value, shape in shapes.items()
        for axis, size in enumerate(shape)
        if not isinstance(size, int) and (key := (value.name, len(shape), axis)) in fixed
    }
    for value, shape in shapes.items():
        pairs = zip(shape, value.shape or (), strict=True)
        value.shape = ir.Shape([old if isinstance(size, int) else numbers.get(size, old) for size, old in pairs])
    return model


def if_it_runs(session: Session, feeds: Iterator[Feed]) -> list[tuple[Feed, Outputs]]:
    try:
        return [_best_run(session, feeds)]
    except RunError:
        return []


def _best_run(session: Session, feeds: Iterator[Feed]) -> tuple[Feed, Outputs]:
    """The first feed that runs. NaN hides differences, so a few more are tried in the hope of avoiding it."""
    failure: RunError | None = None
    runs: list[tuple[Feed, Outputs]] = []
    for feed in feeds:
        try:
            runs.append((feed, session.run(feed)))
        except RunError as error:
            failure = failure or error
            if isinstance(error, ResourceError):  # the later feeds are larger, or would take as long
                failure = error
                break
            continue
        if not _nan_share(runs[-1][1]) or len(runs) == 3:
            break
    if not runs:
        raise failure or RunError("no feed was found")
    return min(runs, key=lambda run: _nan_share(run[1]))


def _nan_share(outputs: Outputs) -> float:
    floats = (output for output in outputs.values() if isinstance(output, np.ndarray) and output.dtype.kind == "f")
    return sum(float(np.isnan(array).mean()) for array in floats if array.size)


def _fits(shape: Sequence[int], declared: dims.Shape) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(
        size >= 0 and (size == dim or not isinstance(dim, int)) for size, dim in pairs
    )


def converted(name: str, array: Any, dtype: ir.DataType, kind: str = "input") -> Any:
    if dtype == ir.DataType.STRING:
        return array.astype(object)
    if array.dtype.kind not in "biuf" and array.dtype != dtype.numpy():
        raise OptionError(f"{kind} {name!r} takes {dtype.name.lower()}, but is fed {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy(), copy=False)
    if not dtype.is_floating_point() and not np.array_equal(converted, array):
        raise OptionError(f"{kind} {name!r} takes {dtype.name.lower()}, which cannot hold the values that it is fed")
    return converted
