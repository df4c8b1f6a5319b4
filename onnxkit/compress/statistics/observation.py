"""Runs the calibration data through the model, and gathers statistics of chosen tensors, in any subgraph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.statistics.moments import Moments, Observed, Observer, Window
from onnxkit.compress.statistics.spool import Spool
from onnxkit.data.feeds import NamedFeed
from onnxkit.engines.session import RunError, Runtime
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.padding import masks_in
from onnxkit.passes.opset import at_opset
from onnxkit.verify.stages import in_stages
from onnxkit.verify.taps import Taps

Port: TypeAlias = tuple[str, int | None]
"""A value's name, and the axis of its channels. With None, all its elements are one channel."""

TAP_OPSET = 11


@dataclass
class Watch:
    channels: int = 1
    rank: int | None = None
    """It is needed unless the channels come last."""
    windows: set[Window] = field(default_factory=set)
    """Those whose moments are wanted."""


def input_port(layer: Layer) -> Port:
    axis = {"conv": 1, "matmul": -2 if layer.setting("transA", 0) else -1}.get(layer.kind)
    return layer.input.name or "", axis


def watching_inputs(layers: Sequence[Layer]) -> dict[Port, Watch]:
    """With the moments of what products and convolutions read."""
    watches: dict[Port, Watch] = {}
    for layer in layers:
        if (port := input_port(layer))[1] is None:
            watches[port] = Watch()
        else:
            rank = len(layer.shape) if layer.kind == "conv" else layer.input_rank or 2
            watches.setdefault(port, Watch(layer.input_channels, rank)).windows.add(Window.of(layer))
    return watches


def moments_of(weight: Weight, observed: Mapping[Port, Observed]) -> Moments | None:
    """Of what its products and convolutions read."""
    inputs = ((observed.get(input_port(it)), it) for it in weight.layers if it.kind in ("matmul", "conv"))
    parts = [seen.moments[Window.of(layer)] for seen, layer in inputs if seen is not None and seen.is_usable]
    return Moments.pooled(parts) if parts else None


def observe_padded_too(
    model: ir.Model, watches: Mapping[Port, Watch], feeds: Sequence[NamedFeed], runtime: Runtime
) -> dict[Port, Observed]:
    """Some models compute NaN in padded rows, which feeds without any would not show."""
    if padded := _with_padding(feeds):
        with suppress(OptionError):  # it may take no padding
            found = observe(model, watches, [*feeds, *padded], runtime)
            return {port: replace(seen, rows=seen.rows[:-1]) for port, seen in found.items()}
    return observe(model, watches, feeds, runtime)


def observe(
    model: ir.Model, watches: Mapping[Port, Watch], feeds: Sequence[NamedFeed], runtime: Runtime
) -> dict[Port, Observed]:
    """A stage of the model at a time, so that memory holds only that stage's Gram matrices."""
    taps, spool = Taps(at_opset(model, TAP_OPSET), in_place=True), Spool()
    shown = {port: _shown(taps, taps.values[port[0]]) for port in watches}
    watched = taps.executable().model
    values = {it.name: it for it in (*taps.values.values(), *watched.graph.outputs)}
    wanted = {values[name] for names in shown.values() for name in names}
    observers = {port: Observer(it.channels, it.windows, len(feeds)) for port, it in watches.items()}
    masks, found = [*map(masks_in, feeds)], dict[Port, Observed]()
    try:
        for index, seen in in_stages(taps.facts, watched, feeds, runtime, wanted, "calibrating", optimize=True):
            for port in [port for port in observers if shown[port] and shown[port][0] in seen]:
                for array in _arrays(port, watches[port], *(seen[name] for name in shown[port])):
                    observers[port].see(index, array, _real_rows(array, masks[index]) if port[1] == -1 else None)
                if index == len(feeds) - 1:
                    found[port] = observers.pop(port).result(spool)
    except RunError as error:
        place = f" on {feeds[error.feed].name}" * error.is_loaded
        raise OptionError(f"the model does not run{place}: {error}") from error
    return found | {port: observer.result(spool) for port, observer in observers.items()}


def _shown(taps: Taps, value: ir.Value) -> list[str]:
    """A tensor of a body comes flattened, with the shapes that it had."""
    if value.graph is taps.model.graph:
        return [value.name or ""]
    return [taps.show(value), taps.show(taps.rewriter.after(value).Shape(value))] if taps.can_show(value) else []


def _arrays(port: Port, watch: Watch, data: Array, shapes: Array | None = None) -> Iterator[Array]:
    """As [batch, channels, ...], one for each time that the tensor was computed."""
    if (axis := port[1]) is None or axis == -1:
        yield data.reshape(-1, watch.channels)
        return
    each = [data.shape] if shapes is None else shapes.reshape(-1, watch.rank or 1).tolist()
    for shape, flat in zip(each, np.split(data.ravel(), np.cumsum([*map(math.prod, each)], dtype=int)), strict=False):
        yield flat.reshape(shape) if axis == 1 else flat.reshape(shape).swapaxes(-1, -2).reshape(-1, watch.channels)


def _real_rows(rows: Array, masks: Sequence[Array]) -> Array | None:
    return next((mask.ravel() for mask in masks if mask.size == len(rows) and not mask.all()), None)


def _with_padding(feeds: Sequence[NamedFeed]) -> list[NamedFeed]:
    """One such feed, if the model seems to take a mask and these hide nothing with it."""
    if any(not mask.all() for feed in feeds for mask in masks_in(feed)):
        return []
    first = feeds[0]
    shorter = {
        name: _with_last_hidden(data)
        for name, data in first.items()
        if all(_is_idle_mask(name, feed.get(name)) for feed in feeds)
    }
    return [NamedFeed(f"{first.name}, with padding", {**first, **shorter})] if shorter else []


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
