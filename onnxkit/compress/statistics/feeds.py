"""Turns the user's data into the feeds that a pass learns from, which must be complete and free of NaN."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec, NamedFeed, bind
from onnxkit.data.reader import Data
from onnxkit.data.samples import has_real_data
from onnxkit.engines.session import Feed, RunError
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.verify.feeds.maker import FeedMaker


def calibration_feeds(data: Data, model: ir.Model, maker: FeedMaker) -> list[NamedFeed]:
    """The data's feeds for this model. Beside real data, an input is made up only if the user gave its sizes."""
    specs = bind(data.feeds(), model)
    if data.samples.files or (not specs and has_real_data(data.samples, model)):
        specs += data.samples.feeds_for(model)
    feeds = []
    for index, spec in enumerate(specs):
        if index > 0 and data and spec is specs[index - 1]:  # a copy must not be held out against its original
            continue
        name = spec.name if isinstance(spec, NamedFeed) else f"calibration feed {index}"
        try:
            if data:
                _require_every_input(spec, model)
            feeds.append(NamedFeed(name, _completed(_with_lists(spec, data, model), index, maker)))
        except (OptionError, RunError) as error:
            raise OptionError(f"{name}: {error}") from None
    return feeds


def data_warnings(data: Data) -> list[str]:
    made_up = [name for name, given in data.named.items() if isinstance(given, tuple)]
    return [*data.warnings, *(f"the calibration data of input {name!r} is made up" for name in made_up)]


def _require_every_input(spec: FeedSpec, model: ir.Model) -> None:
    for value in walk.required_inputs(model):
        if value.name not in spec and not isinstance(value.type, ir.OptionalType):
            held = ", ".join(map(repr, spec)) or "nothing"
            raise OptionError(f"input {value.name!r} is missing; it holds {held}")


def _with_lists(spec: FeedSpec, data: Data, model: ir.Model) -> dict[str, Any]:
    """The feed with each tuple of values as a list. A tuple of integers gives sizes, unless it may be a vector."""
    tensors = (value for value in model.graph.inputs if isinstance(value.type, ir.TensorType))
    with_several_axes = {value.name for value in tensors if len(value.shape or ()) > 1}
    feed = dict(spec)
    for name, given in spec.items():
        if isinstance(given, tuple) and name not in data.named:
            gives_sizes = name in with_several_axes and all(isinstance(size, int) for size in given)
            feed[name] = given if gives_sizes else list(given)
    return feed


def _completed(spec: FeedSpec, index: int, maker: FeedMaker) -> Feed:
    feed = maker.checked(spec)
    for name, given in feed.items():
        if isinstance(given, np.ndarray) and given.dtype.kind == "f" and np.isnan(given).any():
            raise OptionError(f"input {name!r} holds NaN")
    if any(isinstance(given, tuple) for given in feed.values()):
        return next(maker.candidates(index, feed))
    return feed
