"""How the window of a pool or a convolution sweeps each spatial axis, with `auto_pad` and `ceil_mode` worked out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.rewrite import Builder
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import TO_THE_END, sliced
from onnxkit.rules.lowering.sizes import fixed_size, known_shape


@dataclass(frozen=True)
class Sweep:
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    overhang: int = 0
    """How far past the padding `ceil_mode` lets the last window reach. No average counts that part."""

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def widths(self) -> tuple[int, int]:
        """The padding after which all the windows fit."""
        return self.before, self.after + self.overhang

    def unpadded(self) -> Sweep:
        return Sweep(self.kernel, self.stride, self.dilation)

    def count(self, size: int) -> int:
        """How many windows an axis of this size has."""
        return (size + sum(self.widths) - self.extent) // self.stride + 1

    def trimmed(self, size: int) -> Sweep:
        """Without the far padding and the overhang that no window reaches."""
        beyond = max(0, (self.count(size) - 1) * self.stride + self.extent - size - self.before)
        return replace(self, after=min(self.after, beyond), overhang=max(0, beyond - self.after))


def stated_sweeps(b: Builder, node: ir.Node, kernel: Sequence[int]) -> list[Sweep]:
    """From the node's strides, dilations and pads alone."""
    count = len(kernel)
    strides, dilations = (b.attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    pads = b.attribute(node, "pads") or [0, 0] * count
    if not len(strides) == len(dilations) == count or len(pads) != 2 * count:
        raise UnbuildableError("its attributes do not fit its kernel")
    return [Sweep(*numbers) for numbers in zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True)]


def kernel_of(b: Builder, node: ir.Node) -> list[int]:
    if kernel := b.attribute(node, "kernel_shape"):
        return list(kernel)
    weight = inputs(node)[1]
    return [fixed_size(b, weight, axis) for axis in range(2, len(known_shape(b, weight)))]


def sweeps_of(b: Builder, node: ir.Node) -> list[Sweep]:
    """Of a Conv or a pool."""
    sweeps, x = [], first(node)
    auto_pad = b.attribute(node, "auto_pad", "NOTSET")
    for axis, sweep in enumerate(stated_sweeps(b, node, kernel_of(b, node)), start=2):
        size = known_shape(b, x)[axis]
        if auto_pad.startswith("SAME"):
            remainder = 0 if sweep.stride == 1 else fixed_size(b, x, axis) % sweep.stride
            total = sweep.extent - (remainder or sweep.stride)
            if node.op_type != "Conv" and (sweep.dilation > 1 or total < 0):
                raise UnbuildableError("runtimes disagree on what auto_pad means for this window")
            total = max(total, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            sweep = replace(sweep, before=before, after=total - before)
        elif b.attribute(node, "ceil_mode"):
            # No window may start in the far padding.
            sweep = replace(sweep, overhang=max(0, min(sweep.stride, sweep.extent - sweep.after) - 1))
            if isinstance(size, int):
                sweep = replace(sweep, overhang=sweep.trimmed(size).overhang)
        if isinstance(size, int) and sweep.count(size) < 1:
            raise UnbuildableError("its window is larger than its input")
        sweeps.append(sweep)
    return sweeps


def spelled(sweeps: Sequence[Sweep]) -> dict[str, Any]:
    """The attributes that state the sweeps, for `Builder.like`. The overhang becomes padding."""
    dilations = [sweep.dilation for sweep in sweeps]
    return {
        "kernel_shape": [sweep.kernel for sweep in sweeps],
        "strides": [sweep.stride for sweep in sweeps],
        "dilations": dilations if max(dilations) > 1 else None,
        "pads": [sweep.widths[side] for side in (0, 1) for sweep in sweeps],
        "auto_pad": None,
        "ceil_mode": None,
    }


def spatial_widths(sweeps: Sequence[Sweep]) -> dict[int, tuple[int, int]]:
    return {axis: sweep.widths for axis, sweep in enumerate(sweeps, start=2)}


def taps(b: Builder, value: ir.Value, axis: int, sweep: Sweep) -> list[ir.Value]:
    """For each element of the kernel, what it meets along an axis that is already padded."""
    starts = range(0, sweep.extent, sweep.dilation)
    return [sliced(b, value, axis, start, start + 1 - sweep.extent or TO_THE_END, sweep.stride) for start in starts]
