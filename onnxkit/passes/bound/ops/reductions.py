"""Ops that combine all the elements along an axis: reductions, Softmax, and products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import onnx_ir as ir

from onnxkit.analysis.lanes import Lane
from onnxkit.passes.bound.layouts import AxisLayout, Junk, Padded, UnpaddableError, true_size
from onnxkit.passes.bound.padding import HIGHEST, LOWEST
from onnxkit.passes.bound.site import UNKNOWN, Results, Site, pads
from onnxkit.passes.bound.sizes import Frame
from onnxkit.shapes import dims

NEUTRAL = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceMean"), 0),
    **dict.fromkeys(("GlobalAveragePool", "GlobalLpPool"), 0),
    **dict.fromkeys(("ReduceMax", "ReduceLogSumExp", "GlobalMaxPool"), LOWEST),
    "ReduceMin": HIGHEST,
    "ReduceProd": 1,
}
"""What each op needs in the padding."""


@pads(*NEUTRAL)
def reduction(site: Site) -> Padded:
    data, node = site.operand(), site.node
    rank = len(data.layouts)
    if node.op_type.startswith("Global"):
        axes, channels = list(range(2, rank)), [Lane({0: 1}, 1)]
    else:
        axes, channels = site.known(site.b.axes(node, rank, ()), "axes"), []
        if not axes and site.b.attribute(node, "noop_with_empty_axes"):
            return site.copied(more_lanes=[Lane({0: axis}, axis) for axis in range(rank)])[0]
        axes = axes or list(range(rank))
    padded = site.paddings.padded_axes(data, axes)
    (result,) = site.copied({0: site.paddings.filled(data, padded, NEUTRAL[node.op_type])}, {0: padded}, channels)
    if padded and node.op_type in ("ReduceMean", "GlobalAveragePool"):
        result = _by_true_count(site, result, data, padded)
    return replace(result, junk=max(data.junk, Junk.FINITE)) if NEUTRAL[node.op_type] == LOWEST else result


def _by_true_count(site: Site, mean: Padded, data: Padded, axes: Sequence[int]) -> Padded:
    """The op has divided by the padded count. Unlike a sum, that cannot overflow in half precision."""
    emit, dtype = site.emit, site.emit.dtype(mean.value)
    if dtype is None or not dtype.is_floating_point():
        raise UnpaddableError("it takes a mean of integers")
    frame, value = Frame(site.sizes, mean.layouts), mean.value

    def padded_over_true(layout: AxisLayout) -> ir.Value:
        divisor = dims.maximum(true_size(layout), 1)  # the mean of nothing is 0
        counts = (frame.size(site.sizes.length(layout)), frame.size(divisor))
        return emit.Div(*(emit.Cast(count, to=ir.DataType.FLOAT) for count in counts))

    ratio = emit.Cast(reduce(emit.Mul, (padded_over_true(data.layouts[axis]) for axis in axes)), to=dtype)
    scaled = emit.Mul(value, ratio if mean.layouts else emit.Squeeze(ratio, axes=[0]))
    return replace(mean, value=scaled)


@pads("Softmax", "LogSoftmax", "Hardmax")
def softmax(site: Site) -> Padded:
    data = site.operand()
    axis = site.axis(len(data.layouts))
    if not site.paddings.is_padded(data.layouts[axis]):
        return site.copied()[0]
    (result,) = site.copied({0: site.paddings.filled(data, [axis], LOWEST)}, more_lanes=[Lane({0: axis}, axis)])
    if data.junk is Junk.ANYTHING or site.node.op_type == "LogSoftmax":
        return result
    if not dims.at_least(true_size(data.layouts[axis]), 1):  # a row of nothing but padding gives NaN
        return replace(result, junk=Junk.ANYTHING)
    return replace(result, junk=Junk.FINITE, zeros=frozenset({axis}))


@pads("ArgMax", "ArgMin", "TopK")
def ranking(site: Site) -> Results:
    data, node = site.operand(), site.node
    axis = site.axis(len(data.layouts))
    is_largest = node.op_type == "ArgMax" or site.b.attribute(node, "largest")
    data = site.paddings.filled(site.paddings.compact(data, axis), [axis], LOWEST if is_largest else HIGHEST)
    if node.op_type != "TopK":
        return site.copied({0: data}, {0: [axis]})
    count = site.sizes.shape([site.limits.padded(site.shape()[axis])])
    return site.copied({0: data, 1: Padded(count, ((),))}, {0: [axis]})


@pads("CumSum")
def running_sum(site: Site) -> Results:
    data = site.operand()
    axis = int(site.known(site.b.scalar(site.node.inputs[1]), "axis")) % len(data.layouts)
    if site.b.attribute(site.node, "reverse") or not site.paddings.is_prefix(data.layouts[axis]):
        data = site.paddings.filled(data, [axis])
    return site.copied({0: data}, more_lanes=[Lane({0: axis}, axis)])


@pads("DynamicQuantizeLinear")
def quantize_by_range(site: Site) -> Results:
    """Its range holds 0 in any case."""
    data = site.operand()
    if site.sizes.by_row:
        raise UnpaddableError("it takes one range for all rows")
    every = range(len(data.layouts))
    return site.copied({0: site.paddings.filled(data, every)}, more_lanes=[Lane({0: axis}, axis) for axis in every])


@pads("MatMul", "Gemm")
def matrix_product(site: Site) -> Results:
    left, right = site.operand(0), site.operand(1)
    if site.node.op_type == "Gemm":
        axes = 1 - site.b.attribute(site.node, "transA"), site.b.attribute(site.node, "transB")
    else:
        axes = len(left.layouts) - 1, max(len(right.layouts) - 2, 0)
    columns = [Lane({1: axis}, axis - (axis > axes[1])) for axis in range(len(right.layouts)) if axis != axes[1]]
    more_lanes = columns if len(left.layouts) == 1 else []
    if not site.paddings.is_padded(left.layouts[axes[0]] + right.layouts[axes[1]]):
        return site.copied(more_lanes=more_lanes)
    left, right = _contracted(site, [left, right], axes)
    return site.copied({0: left, 1: right}, {0: [axes[0]], 1: [axes[1]]}, more_lanes)


@pads("Einsum")
def einsum(site: Site) -> Results:
    given, arrow, result = site.b.attribute(site.node, "equation").replace(" ", "").partition("->")
    terms = given.split(",")
    operands = dict(enumerate(site.operand(position) for position in range(len(terms))))
    mixed: dict[int, list[int]] = {position: [] for position in operands}
    for label in sorted(set(given) - set(result) - set(",.")):
        if not arrow or any(term.count(label) > 1 for term in terms):
            raise UnpaddableError(UNKNOWN)
        axes = {at: _axis_of(label, term, len(operands[at].layouts)) for at, term in enumerate(terms) if label in term}
        if any(site.paddings.is_padded(operands[at].layouts[axis]) for at, axis in axes.items()):
            operands.update(
                zip(axes, _contracted(site, [operands[at] for at in axes], list(axes.values())), strict=True)
            )
            for position, axis in axes.items():
                mixed[position].append(axis)
    return site.copied(operands, mixed)


def _axis_of(label: str, term: str, rank: int) -> int:
    place = term.index(label)
    return rank - (len(term) - place) if "..." in term[:place] else place


def _contracted(site: Site, operands: Sequence[Padded], axes: Sequence[int]) -> list[Padded]:
    """One factor of each product in the padding must be 0, and the others finite."""
    layout = site.common_layout([operand.layouts[axis] for operand, axis in zip(operands, axes, strict=True)])
    ready = [
        site.paddings.finite(site.paddings.laid_out(operand, axis, layout), [axis])
        for operand, axis in zip(operands, axes, strict=True)
    ]
    if not any(axis in operand.zeros for operand, axis in zip(ready, axes, strict=True)):
        smallest = min(range(len(ready)), key=lambda index: _count(site, ready[index]))
        ready[smallest] = site.paddings.filled(ready[smallest], [axes[smallest]])
    return ready


def _count(site: Site, tensor: Padded) -> int:
    return math.prod(size for size in site.paddings.shape(tensor.layouts) if isinstance(size, int))
