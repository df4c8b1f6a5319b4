"""Reads and checks the calibration data, and holds some of it out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.load import PathLike, path_of
from onnxkit.runtime.session import Feed, Outputs, RunError, Session
from onnxkit.verify.difference import Tolerance, compare
from onnxkit.verify.feeds.files import data_files, read_arrays
from onnxkit.verify.feeds.maker import FeedMaker, NamedFeed

Data: TypeAlias = PathLike | Feed | Iterable[PathLike | Feed]

_HELD_OUT_EVERY = 4
_FEWEST_SAMPLES_TO_CUT = 8
_MOST_CHECKED = 16
"""Of the calibration feeds, and of those held out. Each trial runs them all, and their outputs stay in memory."""


@dataclass(frozen=True)
class Calibration:
    feeds: list[NamedFeed]
    held_out: list[NamedFeed]
    is_generated: bool
    is_batched: bool
    """Whether the first axis of every input counts samples that do not affect each other."""

    @classmethod
    def of(cls, given: list[NamedFeed] | None, session: Session, maker: FeedMaker) -> Calibration:
        """Without data, feeds are generated."""
        feeds, held_out = given or _generated(session, maker), []
        is_batched = _is_batch(session, first := feeds[0], run_named(session, first))
        if len(feeds) >= _HELD_OUT_EVERY:
            held_out = feeds[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
            feeds = [feed for number, feed in enumerate(feeds, 1) if number % _HELD_OUT_EVERY]
        elif given and is_batched and (count := batch_size(first)) >= _FEWEST_SAMPLES_TO_CUT:
            cut = count - count // _HELD_OUT_EVERY
            feeds = [NamedFeed(first.name, part(first, 0, cut)), *feeds[1:]]
            held_out = [NamedFeed(f"the end of {first.name}", part(first, cut, count))]
        return cls(feeds, held_out, given is None, is_batched)

    @property
    def checked(self) -> list[NamedFeed]:
        """The feeds on which a quantised model must meet the budget. Those held out come last."""
        return [*_spread(self.feeds), *_spread(self.held_out)]

    def held_out_of(self, errors: list[float]) -> list[float]:
        """From one error for each checked feed."""
        return errors[len(_spread(self.feeds)) :]


def read_calibration(data: Data, model: ir.Model, maker: FeedMaker) -> list[NamedFeed]:
    feeds = []
    for name, feed in _named_feeds(data):
        try:
            feeds.append(NamedFeed(name, _checked(feed, model, maker)))
        except OptionError as error:
            raise OptionError(f"{name}: {error}") from None
    if not feeds:
        raise OptionError("the calibration data holds no feed")
    return feeds


def calibration_files(data: object) -> list[Path]:
    paths = filter(None, map(path_of, data if isinstance(data, list) else [data]))
    return [file for path in paths for file in data_files(path)]


def run_named(session: Session, feed: NamedFeed) -> Outputs:
    try:
        return session.run(feed)
    except RunError as error:
        raise OptionError(f"the model does not run on {feed.name}: {error}") from error


def batch_size(feed: Feed) -> int:
    """The first size that all inputs have in common, or 0."""
    sizes = {len(data) if isinstance(data, np.ndarray) and data.ndim else 0 for data in feed.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def part(feed: Feed, start: int, stop: int) -> Feed:
    return {name: data[start:stop] for name, data in feed.items()}


def _spread(feeds: list[NamedFeed]) -> list[NamedFeed]:
    return feeds[:: max(1, -(-len(feeds) // _MOST_CHECKED))]


def _generated(session: Session, maker: FeedMaker) -> list[NamedFeed]:
    try:
        return [NamedFeed(f"generated feed {index}", feed) for index, (feed, _) in enumerate(maker.find(session))]
    except RunError as error:
        raise OptionError(f"the model runs on no generated feed, so it needs --calibration: {error}") from error


def _is_batch(session: Session, feed: Feed, outputs: Outputs) -> bool:
    if batch_size(feed) < 2:
        return False
    try:
        alone = session.run(part(feed, 0, 1))
    except RunError:
        return False
    return batch_size(outputs) == batch_size(feed) and all(
        compare(outputs[name][:1], alone[name], Tolerance(rtol=1e-3)).passed for name in outputs
    )


def _named_feeds(data: Data) -> Iterator[tuple[str, Any]]:
    is_one = isinstance(data, (str, os.PathLike, Mapping)) or not isinstance(data, Iterable)
    sources: Any = [data] if is_one else data
    for index, source in enumerate(sources):
        if isinstance(source, Mapping):
            yield f"calibration feed {index}", source
        elif isinstance(source, (str, os.PathLike)):
            yield from ((str(path), read_arrays(path)) for path in data_files(Path(source)))
        else:
            raise OptionError(f"a calibration feed maps input names to arrays, and is not a {type(source).__name__}")


def _checked(feed: Feed, model: ir.Model, maker: FeedMaker) -> Feed:
    for value in walk.required_inputs(model):
        if value.name not in feed and not isinstance(value.type, ir.OptionalType):
            raise OptionError(f"input {value.name!r} is missing; it holds {', '.join(map(repr, feed)) or 'nothing'}")
    checked = maker.checked({name: list(data) if isinstance(data, tuple) else data for name, data in feed.items()})
    for name, data in checked.items():
        if isinstance(data, np.ndarray) and data.dtype.kind == "f" and np.isnan(data).any():
            raise OptionError(f"input {name!r} holds NaN")
    return checked
