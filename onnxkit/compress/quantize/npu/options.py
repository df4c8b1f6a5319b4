"""What each precision of each group costs, and how far it moves the model's outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.quantize.findings import Findings
from onnxkit.compress.quantize.npu.network import Group, Network
from onnxkit.compress.quantize.npu.ranges import Ranges
from onnxkit.compress.quantize.plan import UNROUNDED, WIDE
from onnxkit.compress.quantize.sensitivity import WIDER_INPUTS
from onnxkit.compress.search.frontier import Frontier, Option
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.probing import Knob, Probe, effects
from onnxkit.compress.statistics.switches import Switch
from onnxkit.engines.session import Feed, Runtime
from onnxkit.graph.tensors import Array
from onnxkit.verify.taps import Taps

_PER_ELEMENT = 16
"""Moving a number through memory, in multiply-adds."""
_FLOAT_COST = 1.0
"""As much as the whole model, since it is then no longer all on the accelerator."""
_MOST_PROBES = 256
"""Each runs much of the model, so past this count neighbouring groups are probed together, and share the error."""


def work_of(network: Network, ranges: Ranges, layers: Sequence[Layer], findings: Findings) -> dict[Group, float]:
    """The multiply-adds on all feeds that 16 bits in each group would make twice as dear."""
    products, found = {it.result.name: findings.work(it) for it in layers}, defaultdict[Group, float](float)
    for step in network.steps:
        for group in (groups := network.groups_at(step)):
            found[group] += products.get(step.site, 0) / len(groups) + _PER_ELEMENT * ranges.elements(group).sum()
    return found


def frontier_of(
    model: ir.Model,
    offered: Mapping[Group, Sequence[str]],
    ranges: Ranges,
    work: Mapping[Group, float],
    calibration: Calibration,
    runtime: Runtime,
) -> Frontier[Group, str]:
    """The first precision of each group is taken to be exact."""
    rows = np.array([ranges.elements(group) for group in offered])
    feeds = calibration.for_probes(rows > 0, [int(work[group] / rows.shape[1]) for group in offered], fewest_rows=2)
    variances, total = _variances(model, offered, ranges, feeds, calibration, runtime), sum(work[it] for it in offered)

    def option(group: Group, precision: str, variance: float) -> Option[str]:
        cost = work[group] / total * (1 if precision in (WIDE, UNROUNDED) else 0.5)
        margin = 1 if calibration.held_out else WIDER_INPUTS
        return Option(precision, cost + _FLOAT_COST * (precision == UNROUNDED), variance * margin)

    return Frontier(
        {
            group: [option(group, precision, variances[group].get(precision, 0.0)) for precision in precisions]
            for group, precisions in offered.items()
        }
    )


def _variances(
    model: ir.Model,
    offered: Mapping[Group, Sequence[str]],
    ranges: Ranges,
    feeds: Sequence[Feed],
    calibration: Calibration,
    runtime: Runtime,
) -> dict[Group, dict[str, float]]:
    """For each group, the variance that each precision but its first causes in the outputs."""
    groups = list(offered)
    count = min(len(groups), _MOST_PROBES)
    batches = [groups[len(groups) * index // count : len(groups) * (index + 1) // count] for index in range(count)]
    turns = [_turns(batch, offered) for batch in batches]
    probes = [
        Probe([source.site for group in batch for source in group.sources], partial(_install, batch, own, ranges))
        for batch, own in zip(batches, turns, strict=True)
    ]
    variances: dict[Group, dict[str, float]] = {group: {} for group in groups}
    for own, measured in zip(turns, effects(model, probes, feeds, calibration.metrics, runtime), strict=True):
        for (precision, rounded), variance in zip(own.items(), measured, strict=False):
            for group in rounded:
                variances[group][precision] = variance / len(rounded)
    return variances


def _turns(batch: Sequence[Group], offered: Mapping[Group, Sequence[str]]) -> dict[str, list[Group]]:
    """The groups that are tried at each precision."""
    turns = defaultdict[str, list[Group]](list)
    for group in batch:
        for precision in offered[group][1:]:
            turns[precision].append(group)
    return turns


def _install(batch: Sequence[Group], turns: Mapping[str, Sequence[Group]], ranges: Ranges, taps: Taps) -> Knob:
    switches = {group: [Switch.after(taps, source.name) for source in group.sources] for group in batch}

    def rounding(precision: str) -> Feed:
        setting: dict[str, Array] = {}
        for group in turns[precision]:
            for switch in switches[group]:
                setting.update(switch.rounding(*ranges.levels(group, precision).operands))
        return setting

    off = {name: data for own in switches.values() for switch in own for name, data in switch.off.items()}
    return Knob(off, lambda: map(rounding, turns))
