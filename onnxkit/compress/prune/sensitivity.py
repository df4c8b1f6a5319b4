"""How far doing without some of a pool's units moves the model's outputs.

The model runs with each pool's readers refitted at a few widths. The other widths are scaled from the nearest of those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.analysis.units.structure import Pool
from onnxkit.analysis.weights import Weight
from onnxkit.compress.prune.refitting import Reader
from onnxkit.compress.prune.saliency import Ranking
from onnxkit.compress.statistics.probing import Knob, Probe
from onnxkit.compress.statistics.switches import feeding
from onnxkit.engines.session import Feed
from onnxkit.graph import constants
from onnxkit.graph.tensors import Array
from onnxkit.verify.taps import Taps

_WIDTHS = 32
_PROBED_SHARES = (0.4, 0.9)
_TINY = 1e-30


@dataclass(frozen=True)
class Study:
    pool: Pool
    readers: Mapping[Weight, Reader]
    ranking: Ranking

    @property
    def counts(self) -> list[int]:
        """Of units that may go, so that a width remains which kernels like."""
        size, step = len(self.pool.units), self.pool.step
        widths = {max(1, round(size * at / _WIDTHS / step)) * step for at in range(_WIDTHS)}
        return sorted(size - width for width in widths if width < size)

    @property
    def probe(self) -> Probe:
        slots = (slot[0] for weight in self.pool.readers if (slot := weight.bias_slot))
        nodes = [*(layer.node for weight in self.pool.readers for layer in weight.layers), *slots]
        return Probe([node.outputs[0].name or "" for node in nodes], self._install)

    def variances(self, effects: Sequence[float]) -> dict[int, float]:
        """By the count of units that go. There are none if the readers lead to no output."""
        if not effects:
            return {}
        losses = np.log(np.maximum(self.ranking.losses, _TINY))
        probed = losses[np.array(self._probed) - 1]
        gains = np.log(np.clip(np.maximum.accumulate(effects), _TINY, 1 / _TINY)) - probed
        return {it: math.exp(losses[it - 1] + np.interp(losses[it - 1], probed, gains)) for it in self.counts}

    @property
    def _probed(self) -> list[int]:
        size = len(self.pool.units)
        return sorted({min(self.counts, key=lambda it: abs(it - share * size)) for share in _PROBED_SHARES})

    def _install(self, taps: Taps) -> Knob:
        inputs = {weight: _Inputs.of(taps, weight) for weight in self.pool.readers}

        def turns() -> Iterator[Feed]:
            for count in self._probed:
                feed: dict[str, Array] = {}
                for weight, channels in self.pool.readers.items():
                    refit = self.readers[weight].without(channels[self.ranking.order[:count]].ravel())
                    feed |= inputs[weight].feed(refit.matrix, refit.shift)
                yield feed

        rest = (it.feed(weight.lead.matrix(), None) for weight, it in inputs.items())
        return Knob({name: data for feed in rest for name, data in feed.items()}, turns)


@dataclass(frozen=True)
class _Inputs:
    """Those that stand for a weight in each of its layers, and for the bias."""

    weight: Weight
    names: Sequence[str]
    bias: tuple[str, Array] | None

    @classmethod
    def of(cls, taps: Taps, weight: Weight) -> _Inputs:
        lead, bias = weight.lead, None
        names = [feeding(taps, it.result.name or "", it.position, it.operand(lead.matrix())) for it in weight.layers]
        if (slot := weight.bias_slot) is not None:
            node, position = slot
            tensor = next((constants.tensor_of(it) for it in node.inputs[position : position + 1] if it), None)
            old = (
                np.zeros(lead.shape[0], (lead.dtype or lead.tensor.dtype).numpy()) if tensor is None else tensor.numpy()
            )
            bias = feeding(taps, node.outputs[0].name or "", position, old), old
        return cls(weight, names, bias)

    def feed(self, matrix: Array, shift: Array | None) -> dict[str, Array]:
        found = {name: layer.operand(matrix) for name, layer in zip(self.names, self.weight.layers, strict=True)}
        if self.bias is not None:
            name, old = self.bias
            found[name] = old if shift is None else (old + shift).astype(old.dtype)
        return found
