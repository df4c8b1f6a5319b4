"""What the layers read and write on the calibration data. The graph itself reduces each tensor, so none is kept."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.graph.tensors import Array
from onnxkit.passes.quantize.calibration import run_named
from onnxkit.passes.quantize.candidates import output_of
from onnxkit.rewrite import Builder
from onnxkit.runtime.session import Runtime
from onnxkit.terminal import progress
from onnxkit.verify.feeds.maker import NamedFeed
from onnxkit.verify.taps import Taps

Port: TypeAlias = tuple[str, int]
"""A value's name, and the axis of its channels."""

_SAMPLED_ROWS = 256
_PERCENTILE = 99.99


@dataclass(frozen=True)
class Observed:
    """A tensor seen as rows of channels, over all feeds."""

    low: Array
    high: Array
    energy: Array
    """The sum of squares in a feed, on average."""
    sample: Array
    """Some of the rows."""
    rows: float
    """How many a feed has, on average."""

    @property
    def is_usable(self) -> bool:
        return bool(self.rows and np.isfinite(self.energy).all())

    def times(self, factors: Array) -> Observed:
        low, high, sample = self.low * factors, self.high * factors, self.sample * factors
        return Observed(low, high, self.energy * factors**2, sample, self.rows)

    def range(self, by_percentile: bool) -> tuple[float, float]:
        if by_percentile:
            low, high = np.percentile(self.sample, [100 - _PERCENTILE, _PERCENTILE])
            return float(low), float(high)
        return float(self.low.min()), float(self.high.max())


def input_port(layer: Layer) -> Port:
    return layer.input.name or "", 1 if layer.kind == "conv" else -1


def output_port(layer: Layer) -> Port:
    return output_of(layer).name or "", 1


def observe(
    model: ir.Model, layers: Iterable[Layer], feeds: Sequence[NamedFeed], runtime: Runtime
) -> dict[Port, Observed]:
    """The input of each product, and the output of each convolution."""
    ports: dict[Port, tuple[int, int]] = {}
    for layer in layers:
        if layer.kind != "embedding":
            ports[input_port(layer)] = layer.input_channels, len(layer.shape)
        if layer.kind == "conv":
            ports[output_port(layer)] = layer.shape[0], len(layer.shape)
    watched = Taps(model)
    picks = watched.input(ir.DataType.INT64)
    taps = {
        port: watched.summarise(watched.values[port[0]], partial(_statistics, port[1], *ports[port], picks))
        for port in ports
    }
    rng, share = np.random.default_rng(0), -(-_SAMPLED_ROWS // len(feeds))
    seen: dict[Port, Observed] = {}
    with watched.executable().opened(runtime) as session, progress("calibrating", len(feeds), "feed") as bar:
        for feed in feeds:
            outputs = run_named(
                session, NamedFeed(feed.name, {**feed, picks.name or "": rng.integers(1 << 40, size=share)})
            )
            for port, names in taps.items():
                low, high, energy, sample, shape = (outputs[name] for name in names)
                found = Observed(low[0], high[0], energy[0] / len(feeds), sample, (shape[0] - 1) / len(feeds))
                seen[port] = _merged(seen[port], found) if port in seen else found
            bar.update()
    return seen


def _merged(old: Observed, new: Observed) -> Observed:
    sample = np.concatenate([old.sample, new.sample]) if len(old.sample) < _SAMPLED_ROWS else old.sample
    low, high = np.minimum(old.low, new.low), np.maximum(old.high, new.high)
    return Observed(low, high, old.energy + new.energy, sample, old.rows + new.rows)


def _statistics(axis: int, channels: int, rank: int, picks: ir.Value, b: Builder, value: ir.Value) -> list[ir.Value]:
    """Each channel's lowest, highest and sum of squares, some rows, and the shape of all rows."""
    data = b.Transpose(value, perm=[0, *range(2, rank), 1]) if axis == 1 else value
    # A row of zeros, which every grid holds anyway, keeps an empty tensor from failing the reductions.
    rows = b.Concat(b.Reshape(data, [-1, channels]), np.zeros((1, channels), np.float32), axis=0)
    shape = b.Shape(rows)
    sample = b.Gather(rows, b.Mod(picks, b.Gather(shape, [0])))
    return [*(reduce(rows, axes=[0]) for reduce in (b.ReduceMin, b.ReduceMax, b.ReduceSumSquare)), sample, shape]
