"""Runs the calibration data through the model, and gathers statistics of chosen tensors, in any subgraph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.statistics.moments import Moments, Observed, Observer, ReceptiveField
from onnxkit.compress.statistics.spool import Spool
from onnxkit.compress.workers import workers
from onnxkit.data.feeds import NamedFeed
from onnxkit.engines.providers import for_instrumented_models
from onnxkit.engines.session import Outputs, RunError, Runtime
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.padding import masks_in
from onnxkit.passes.opset import at_opset
from onnxkit.shapes.bounds import Bounds
from onnxkit.verify.stages import in_stages
from onnxkit.verify.taps import Taps

Port: TypeAlias = tuple[str, int | None]
"""A value's name, and the axis of its channels. With None, all its elements are one channel."""

TAP_OPSET = 11


@dataclass
class Watch:
    """What is wanted of one port."""

    channels: int = 1
    rank: int | None = None
    """The tensor's rank, which is needed unless the channels come last."""
    fields: set[ReceptiveField] = field(default_factory=set)
    """The receptive fields whose moments are wanted."""
    widest_gram: int = 0
    """A deeper field gets a Gram matrix for each panel of about this width. With 0 it gets none."""
    wants_padding: bool = False
    """Whether the padding of a bounded model counts, as it does where it holds a mask."""


def input_port(layer: Layer) -> Port:
    name = layer.input.name or ""
    if layer.kind == "matmul":
        return name, -2 if layer.setting("transA", 0) else -1
    return name, 1 if layer.kind == "conv" else None


def watching_inputs(layers: Sequence[Layer], widest_gram: int) -> dict[Port, Watch]:
    """A watch on each layer's input, with the moments of what products and convolutions read."""
    watches: dict[Port, Watch] = {}
    for layer in layers:
        port = input_port(layer)
        if port[1] is None:
            watches[port] = Watch()
            continue
        rank = len(layer.shape) if layer.kind == "conv" else layer.input_rank or 2
        watch = watches.setdefault(port, Watch(layer.input_channels, rank, widest_gram=widest_gram))
        watch.fields.add(ReceptiveField.of(layer))
    return watches


def moments_of(weight: Weight, observed: Mapping[Port, Observed]) -> Moments | None:
    """The moments of what the weight's products and convolutions read."""
    parts = []
    for layer in weight.layers:
        seen = observed.get(input_port(layer))
        if layer.kind in ("matmul", "conv") and seen is not None and seen.is_usable:
            parts.append(seen.moments[ReceptiveField.of(layer)])
    return Moments.pooled(parts) if parts else None


def observe_padded_too(
    model: ir.Model,
    watches: Mapping[Port, Watch],
    feeds: Sequence[NamedFeed],
    runtime: Runtime,
    returned: Sequence[Outputs] = (),
) -> dict[Port, Observed]:
    """Like `observe`, with a padded feed if there is none: some models compute NaN in padded rows."""
    padded = _shortened_feed(model, feeds) or _padded_feed(feeds)
    if padded is not None:
        with suppress(OptionError):  # the model may take no padding
            found = observe(model, watches, [*feeds, padded], runtime, returned)
            return {port: replace(seen, rows=seen.rows[:-1]) for port, seen in found.items()}
    return observe(model, watches, feeds, runtime, returned)


def observe(
    model: ir.Model,
    watches: Mapping[Port, Watch],
    feeds: Sequence[NamedFeed],
    runtime: Runtime,
    returned: Sequence[Outputs] = (),
) -> dict[Port, Observed]:
    """The model runs a stage at a time, so that memory holds only that stage's Gram matrices.

    The dicts of `returned` are filled with the model's outputs on the first feeds.
    """
    taps = Taps(at_opset(model, TAP_OPSET), in_place=True)
    tapped = {port: _tap(taps, taps.values[port[0]]) for port in watches}
    tapped_model = taps.executable().model
    values = {value.name: value for value in (*taps.values.values(), *tapped_model.graph.outputs)}
    outputs = [value.name or "" for value in model.graph.outputs] if returned else []
    wanted = {values[name] for names in (outputs, *tapped.values()) for name in names}
    observers = {
        port: Observer(watch.channels, watch.fields, len(feeds), watch.widest_gram) for port, watch in watches.items()
    }
    masks = [masks_in(feed) for feed in feeds]
    bounds = Bounds.of(model)
    lengths = [{} if bounds is None else bounds.valid_lengths(feed) for feed in feeds]
    spool = Spool()
    finished: dict[Port, Observed] = {}

    def note(index: int, seen: Outputs, port: Port) -> None:
        data, *shapes = (seen[name] for name in tapped[port])
        if not shapes and not watches[port].wants_padding:
            data = _unpadded(data, port, lengths[index])
        for array in _arrays(port, watches[port], data, *shapes):
            observers[port].see(index, array, _real_rows(array, masks[index]) if port[1] == -1 else None)
        if index == len(feeds) - 1:
            finished[port] = observers.pop(port).result(spool)

    runs = in_stages(
        taps.facts, tapped_model, feeds, for_instrumented_models(runtime), wanted, "calibrating", optimize=True
    )
    try:
        with workers(runtime.threads) as pool:
            for index, seen in runs:
                if index < len(returned):
                    returned[index].update({name: seen[name] for name in outputs if name in seen})
                ports = [port for port in observers if tapped[port] and tapped[port][0] in seen]
                list(pool.map(partial(note, index, seen), ports))
    except RunError as error:
        place = f" on {feeds[error.feed].name}" if error.is_loaded else ""
        raise OptionError(f"the model does not run{place}: {error}") from error
    return {port: finished.get(port) or observers[port].result(spool) for port in watches}


def _tap(taps: Taps, value: ir.Value) -> list[str]:
    """The names under which a run returns the value. A tensor of a body comes flattened, and then its shapes."""
    if value.graph is taps.model.graph:
        return [value.name or ""]
    if not taps.can_show(value):
        return []
    return [taps.show(value), taps.show(taps.rewriter.after(value).Shape(value))]


def _arrays(port: Port, watch: Watch, data: Array, shapes: Array | None = None) -> Iterator[Array]:
    """The tensor as [batch, channels, ...], once for each time that it was computed."""
    _, axis = port
    if axis is None or axis == -1:
        yield data.reshape(-1, watch.channels)
        return
    each_shape = [data.shape] if shapes is None else shapes.reshape(-1, watch.rank or 1).tolist()
    ends = np.cumsum([math.prod(shape) for shape in each_shape], dtype=int)
    for shape, flat in zip(each_shape, np.split(data.ravel(), ends), strict=False):
        array = flat.reshape(shape)
        yield array if axis == 1 else array.swapaxes(-1, -2).reshape(-1, watch.channels)


def _unpadded(data: Array, port: Port, lengths: Mapping[int, int]) -> Array:
    """An axis of a bounded model is known to be padded by its length. Where it might count channels, it stays whole."""
    cut = [axis for axis, length in enumerate(data.shape) if length in lengths]
    if port[1] is not None:
        cut = [axis for axis in cut if axis != port[1] % data.ndim]
    elif len(cut) > len({data.shape[axis] for axis in cut}) or 1 in cut:
        cut = []
    return data[tuple(slice(lengths[length] if axis in cut else None) for axis, length in enumerate(data.shape))]


def _real_rows(rows: Array, masks: Sequence[Array]) -> Array | None:
    return next((mask.ravel() for mask in masks if mask.size == len(rows) and not mask.all()), None)


def _shortened_feed(model: ir.Model, feeds: Sequence[NamedFeed]) -> NamedFeed | None:
    """The first feed at half the size, for each bound of the model that all these feeds nearly fill."""
    if not feeds or (bounds := Bounds.of(model)) is None:
        return None
    halved = {
        size.name: np.full_like(feeds[0][size.name], max(size.most // 2, size.least))
        for size in bounds.sizes
        if size.mask is None and all(2 * size.true_size(feed).min() > size.most for feed in feeds)
    }
    return NamedFeed(f"{feeds[0].name}, shortened", {**feeds[0], **halved}) if halved else None


def _padded_feed(feeds: Sequence[NamedFeed]) -> NamedFeed | None:
    """The first feed with its last position hidden, if the model seems to take a mask and these feeds hide nothing."""
    if any(not mask.all() for feed in feeds for mask in masks_in(feed)):
        return None
    first = feeds[0]
    masks = {
        name: _with_last_hidden(data)
        for name, data in first.items()
        if all(_is_idle_mask(name, feed.get(name)) for feed in feeds)
    }
    return NamedFeed(f"{first.name}, with padding", {**first, **masks}) if masks else None


def _is_idle_mask(name: str, data: object) -> bool:
    """Whether the input is all ones, or all false, along some length."""
    if not isinstance(data, np.ndarray) or data.dtype.kind not in "biuf" or max(data.shape[1:], default=0) < 2:
        return False
    if data.dtype == np.bool_:
        return bool(data.all() or not data.any())
    return bool((data == 1).all()) and (data.dtype.kind != "f" or "mask" in name.lower())


def _with_last_hidden(mask: Array) -> Array:
    axis = next(axis for axis in range(1, mask.ndim) if mask.shape[axis] > 1)
    padded = mask.copy()
    np.moveaxis(padded, axis, 0)[-1] = not mask.any()
    return padded
