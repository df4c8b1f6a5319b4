"""What each precision of each group costs, and how far it moves the model's outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.passes.calibration.data import Calibration
from onnxkit.passes.calibration.frontier import Frontier, Option
from onnxkit.passes.calibration.knobs import Switch
from onnxkit.passes.calibration.probing import Knob, Probe, effects
from onnxkit.passes.npu.network import Group, Network
from onnxkit.passes.npu.ranges import Ranges
from onnxkit.passes.quantize.findings import Findings
from onnxkit.passes.quantize.plan import UNROUNDED, WIDE
from onnxkit.passes.quantize.sensitivity import WIDER_INPUTS
from onnxkit.runtime.session import Runtime
from onnxkit.verify.taps import Taps

_PER_ELEMENT = 16
"""Moving a number through memory, in multiply-adds."""
_FLOAT_COST = 1.0
"""As much as the whole model, since it is then no longer all on the accelerator."""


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
    probes = [
        Probe([it.site for it in group.sources], partial(_install, group, each[1:], ranges))
        for group, each in offered.items()
    ]
    measured, total = effects(model, probes, feeds, calibration.metrics, runtime), sum(work[it] for it in offered)

    def option(group: Group, precision: str, variance: float) -> Option[str]:
        cost = work[group] / total * (1 if precision in (WIDE, UNROUNDED) else 0.5)
        margin = 1 if calibration.held_out else WIDER_INPUTS
        return Option(precision, cost + _FLOAT_COST * (precision == UNROUNDED), variance * margin)

    return Frontier(
        {
            group: [option(group, *pair) for pair in zip(each, [0.0, *(found or [0.0] * len(each))], strict=False)]
            for (group, each), found in zip(offered.items(), measured, strict=True)
        }
    )


def _install(group: Group, precisions: Sequence[str], ranges: Ranges, taps: Taps) -> Knob:
    switches = [Switch.after(taps, source.name) for source in group.sources]
    grids = [ranges.levels(group, precision).operands for precision in precisions]
    off = {name: data for it in switches for name, data in it.off.items()}
    return Knob(
        off, lambda: ({name: data for it in switches for name, data in it.rounding(*grid).items()} for grid in grids)
    )
