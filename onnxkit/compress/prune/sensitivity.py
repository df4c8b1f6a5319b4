"""How far doing without some members of a prunable group moves the model's outputs.

The model runs with the group's readers refitted at a few widths. The other widths are scaled from the nearest of those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.analysis.units.structure import PrunableGroup
from onnxkit.analysis.weights import Weight
from onnxkit.compress.prune.refitting import Refit, Refitter
from onnxkit.compress.prune.saliency import Ranking
from onnxkit.compress.statistics.probing import ProbeParameters, SensitivityProbe
from onnxkit.compress.statistics.switches import feed_operand
from onnxkit.engines.session import Feed
from onnxkit.graph import constants
from onnxkit.graph.tensors import Array
from onnxkit.verify.taps import Taps

_WIDTHS = 32
_PROBED_SHARES = (0.4, 0.9)
_TINY = 1e-30


@dataclass(frozen=True)
class WidthStudy:
    """The probe of one prunable group, and what follows from its effects."""

    group: PrunableGroup
    refitters: Mapping[Weight, Refitter]
    ranking: Ranking

    @property
    def counts(self) -> list[int]:
        """The counts of members that may go, each of which leaves a width that kernels like."""
        size, step = self.group.size, self.group.step
        widths = {max(1, round(size * number / _WIDTHS / step)) * step for number in range(_WIDTHS)}
        return sorted(size - width for width in widths if width < size)

    @property
    def probe(self) -> SensitivityProbe:
        nodes = [layer.node for weight in self.group.readers for layer in weight.layers]
        nodes += [slot[0] for weight in self.group.readers if (slot := weight.bias_slot)]
        return SensitivityProbe([node.outputs[0].name or "" for node in nodes], self._install)

    def variances(self, effects: Sequence[float]) -> dict[int, float]:
        """The variance by the count of members that go. There are none if the readers lead to no output."""
        if not effects:
            return {}
        log_losses = np.log(np.maximum(self.ranking.losses, _TINY))
        probed_losses = log_losses[np.array(self._probed_counts) - 1]
        log_gains = np.log(np.clip(np.maximum.accumulate(effects), _TINY, 1 / _TINY)) - probed_losses

        def variance(log_loss: float) -> float:
            return math.exp(log_loss + np.interp(log_loss, probed_losses, log_gains))

        return {count: variance(log_losses[count - 1]) for count in self.counts}

    @property
    def _probed_counts(self) -> list[int]:
        def nearest(share: float) -> int:
            return min(self.counts, key=lambda count: abs(count - share * self.group.size))

        return sorted(set(map(nearest, _PROBED_SHARES)))

    def _install(self, taps: Taps) -> ProbeParameters:
        fed = {weight: _FedWeight(taps, weight) for weight in self.group.readers}

        def settings(_: Sequence[float]) -> Iterator[Feed]:
            for count in self._probed_counts:
                setting: dict[str, Array] = {}
                for weight, channels in self.group.readers.items():
                    gone = channels[self.ranking.order[:count]].ravel()
                    setting |= fed[weight].feed(self.refitters[weight].without(gone))
                yield setting

        neutral: dict[str, Array] = {}
        for weight, inputs in fed.items():
            neutral |= inputs.feed(Refit(weight.lead.matrix(), shift=None))
        return ProbeParameters(neutral, settings)


class _FedWeight:
    """New inputs that stand for a weight in each of its layers, and for their bias."""

    def __init__(self, taps: Taps, weight: Weight) -> None:
        lead = weight.lead
        self._layers = {
            feed_operand(taps, layer.result_name, layer.position, layer.operand(lead.matrix())): layer
            for layer in weight.layers
        }
        self._biases: dict[str, Array] = {}
        if weight.bias_slot is not None:
            node, position = weight.bias_slot
            operand = next(iter(node.inputs[position:]), None)
            tensor = None if operand is None else constants.tensor_of(operand)
            dtype = lead.dtype or lead.tensor.dtype
            bias = np.zeros(lead.shape[0], dtype.numpy()) if tensor is None else tensor.numpy()
            self._biases[feed_operand(taps, node.outputs[0].name or "", position, bias)] = bias

    def feed(self, refit: Refit) -> dict[str, Array]:
        feed = {name: layer.operand(refit.matrix) for name, layer in self._layers.items()}
        for name, bias in self._biases.items():
            feed[name] = bias if refit.shift is None else (bias + refit.shift).astype(bias.dtype)
        return feed
