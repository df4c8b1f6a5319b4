"""Frees sizes that are no batch, such as a picture's height.

Inference carries their symbols through most nodes. What is left is each number that an exporter may have computed from
a size. Further exports show what it is. Without them it is read in the likeliest way, which is a guess unless the graph
allows no other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnxkit.analysis.lanes import lanes
from onnxkit.graph import edges, traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.dynamic import generators, positions, windows
from onnxkit.passes.edit.dynamic.baked import Unbaker
from onnxkit.passes.edit.dynamic.doubts import holds
from onnxkit.passes.edit.dynamic.evidence import constant_behind
from onnxkit.passes.edit.dynamic.reader import SizeReader
from onnxkit.passes.edit.dynamic.reshapes import Reshapes
from onnxkit.passes.edit.dynamic.scales import Scales
from onnxkit.passes.edit.dynamic.tables import PositionTable, doubt_kept_table, follow_the_exports
from onnxkit.passes.edit.dynamic.twins import Twins
from onnxkit.passes.edit.dynamic.walker import built, padded
from onnxkit.rewrite import Rewriter
from onnxkit.shapes.annotate import spell
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Dim, symbols

_MENDERS: dict[str, tuple[Callable[[SizeReader, ir.Node], object], Sequence[int]]] = {
    "Slice": (positions.mend_slice, (1, 2)),
    "Split": (positions.mend_split, (1,)),
    "TopK": (positions.mend_top_k, (1,)),
    **dict.fromkeys(
        ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"), (positions.mend_gather, (1,))
    ),
    **dict.fromkeys(windows.POOLS, (windows.mend_pool, ())),
    "Conv": (windows.mend_same_padding, ()),
    "Pad": (windows.mend_pad, (1,)),
    **dict.fromkeys(("Expand", "Tile", "AffineGrid", "Col2Im", "CenterCropPad"), (generators.mend_target, (1,))),
    "MaxUnpool": (generators.mend_target, (2,)),
    "ConstantOfShape": (generators.mend_target, (0,)),
    "OneHot": (generators.mend_depth, ()),
    "Trilu": (positions.mend_diagonal, ()),
    "Range": (generators.mend_range, ()),
    **dict.fromkeys(("Resize", "Upsample"), (generators.mend_resize, (1, 2, 3))),
}
"""By op, the function that mends it, and the positions of the operands that are left to that function."""


class FreeLengths(SizeReader):
    """Frees the sizes that are no batch, node by node."""

    def __init__(
        self,
        rewriter: Rewriter,
        old: Facts,
        old_sizes: Mapping[str, int],
        wanted: Mapping[str, int],
        others: Sequence[Twins],
    ) -> None:
        super().__init__(rewriter, old, old_sizes, wanted, others)
        self._reshapes, self._scales = Reshapes(self), Scales(self)

    def mend(self, node: ir.Node) -> None:
        outputs = tuple(node.outputs)
        operands = tuple(node.inputs)
        demands = len(self.facts.demands)
        is_touched = any(self._has_free_axis(value) for value in operands)
        passed = self.doubts.settle_at(node)
        if node.op_type in traits.CONTROL_FLOW_OPS:
            self._mend_bodies(node)
        self.results = list(outputs)
        self.guessed_axes = []
        if is_touched:
            self._doubt_single_position(node)
        if not self._computes_sizes(node):
            self._mend_operands(node, is_touched)
        for index, (old, new) in enumerate(zip(outputs, self.results, strict=True)):
            if old in self.data:
                self.data.add(new)
            if new.name and new.graph is not None and (is_touched or self.evidence.others):
                self.evidence.note_result(node, index, old, new)
        if self.results and (result := self.results[0]).graph is not None:
            self._scales.note(node, operands, result)
            self.doubts.carry(node, result, passed)
            for doubt, axis in self.guessed_axes:
                self.doubts.attach(doubt, result, axis)
            if is_touched:
                self._doubt_lost_sizes(node, result)
        for demand in filter(self._pins, self.facts.demands[demands:]):
            needs = f"{spell(self.facts, demand.left)} {demand.relation} {spell(self.facts, demand.right)}"
            self.refuse(node, f"needs that {needs}, so a weight or a setting depends on the size{self._advice()}")

    def mend_outputs(self) -> None:
        """An output that is a constant, as a detector's anchors are, has no node at which it could be mended."""
        for value in self.rewriter.model.graph.outputs:
            tensor = constant_behind(value)
            sizes = [] if tensor is None else [size for size in tensor.shape.numpy() if size > 2]
            if any(self.evidence.seen_as(size) for size in sizes) and not self.evidence.others:
                self.doubts.add_text(f"the output {value.name!r} is a constant, which may follow from the size")

    def _mend_bodies(self, node: ir.Node) -> None:
        if node.op_type == "Loop":
            generators.mend_trip_count(self, node)
        for body in self.live_bodies(node):
            self.enter_loop(node, body)
            self.visit(body)
        self.rewriter.at(node)

    def _computes_sizes(self, node: ir.Node) -> bool:
        """Whether the node is arithmetic on a list of sizes. That is mended where the list is used."""
        if not node.outputs or node.outputs[0] in self.data or node.op_type == "Range":
            return False
        results = [self.old[node.outputs[0]], *(facts[twin.outputs[0]] for facts, twin in self.evidence.twins(node))]
        is_list = all(fact.contents is not None and fact.shape == results[0].shape for fact in results)
        return is_list and (node.op_type not in generators.TARGETS or generators.makes_sizes(self, node))

    def _mend_operands(self, node: ir.Node, is_touched: bool) -> None:
        op = walk.op_name(node)
        operands = tuple(node.inputs)
        mender, own = _MENDERS.get(op, (None, (1,) if op in traits.RESHAPE_OPS else ()))
        rest = [
            index
            for index, value in enumerate(node.inputs)
            if value is not None and index not in own and value not in self.data
        ]
        if op not in ("Loop", "Constant") and self.evidence.others:
            near = self._scales.near(node)
            rest = [
                index
                for index in rest
                if not (follow_the_exports(self, node, index) or self.mend_numbers(node, index, near))
            ]
        if is_touched:
            self._unbake_operands(node)
        for position in rest:
            self._scales.doubt(node, position)
            if node.inputs[position] is operands[position]:
                doubt_kept_table(self, node, position)
        has_rank = not node.inputs or (node.inputs[0] is not None and self.b.shape(node.inputs[0]) is not None)
        if op in traits.RESHAPE_OPS and has_rank:
            self._reshapes.mend(node)
        elif mender is not None and has_rank and self.b.schema(node) is not None:
            mender(self, node)

    def _has_free_axis(self, value: ir.Value | None) -> bool:
        return value is not None and any(map(self.evidence.is_free, self.b.shape(value) or ()))

    def _doubt_single_position(self, node: ir.Node) -> None:
        """Along an axis of size 1, the first is the last, a table is a bias, and a transpose moves nothing."""
        evidence = self.evidence
        shapes = [self.b.shape(value) or () for value in node.inputs if value is not None]
        lone = [
            (axis, size)
            for shape in shapes
            for axis, size in enumerate(shape, -len(shape))
            if evidence.is_free(size) and evidence.was(size) == 1
        ]
        if not lone or self.is_shown(node, [size for _, size in lone]):
            return
        ranks = [self.b.rank(value) or 0 for value in node.inputs if value is not None and value not in self.data]
        may_be_table = node.op_type in traits.BROADCAST_OPS and max(ranks, default=0) >= -lone[-1][0]
        if may_be_table or node.op_type in ("Reshape", "Squeeze", "Gather", "Slice", "Expand", "Split"):
            self.doubts.add(node, "reads an axis whose size was 1, which shows nothing of what it does along it")

    def _doubt_lost_sizes(self, node: ir.Node, result: ir.Value) -> None:
        is_lost = self.b.shape(result) is None and edges.use_count(result) > 0 and result in self.data
        if is_lost and not self.is_shown(node):
            self.doubts.add(node, "has a result of unknown shape, so the numbers after it are kept unread")

    def _pins(self, demand: Demand) -> bool:
        """Whether the demand keeps a freed size from what it is wanted at, or from growing."""
        involved = symbols(demand.left) | symbols(demand.right)
        wanted = self.doubts.wanted
        if not involved or not involved <= self.evidence.named.keys():
            return False
        if involved <= wanted.keys():
            return not holds(demand, wanted)
        has_number = isinstance(demand.left, int) or isinstance(demand.right, int)
        larger = {symbol: 4 * self.evidence.was(symbol.as_dim()) + 64 for symbol in involved}
        return has_number and demand.relation in ("equals", "broadcasts with") and not holds(demand, larger)

    def _advice(self) -> str:
        return "" if self.evidence.others else "; if the module takes other sizes, give an export at one with --like"

    def _unbake_operands(self, node: ir.Node) -> None:
        """An operand that has the old number where another has a free size gets that size too."""
        for position, (sizes, broadcasts) in self._baked_axes(node).items():
            value = built(node.inputs[position])
            if (tensor := constant_behind(value)) is not None:
                counted = {axis % len(tensor.shape): size for axis, size in sizes.items()}
                new = PositionTable(self, node, [tensor.numpy()], counted).rebuilt(may_broadcast=broadcasts)
            else:
                new = self._unbaked(node, value, sizes, broadcasts)
            if new is None and value in self.data:
                reason = "which keeps the old size; if an input gives it that, free that axis too"
                self.refuse(node, f"reads {value.name!r}, {reason}{self._advice()}")
            if new is None:
                reason = "whose values depend on the size, as those of a weight do"
                self.refuse(node, f"reads {value.name!r}, {reason}{self._advice()}")
            self.set_input(node, position, new)

    def _unbaked(self, node: ir.Node, value: ir.Value, sizes: Mapping[int, Dim], broadcasts: bool) -> ir.Value | None:
        def rebuilt(array: Array, own: Mapping[int, Dim]) -> ir.Value | None:
            new = PositionTable(self, node, [array], own).rebuilt(may_broadcast=True)
            size = next(iter(own.values()))
            if new is None and [*sizes.values()] == [size, size] and array.shape[-2:] == (self.evidence.was(size),) * 2:
                square = dict.fromkeys((array.ndim - 2, array.ndim - 1), size)  # a mask changes along both at once
                return PositionTable(self, node, [array], square).rebuilt(may_broadcast=True)
            return new

        for axis, size in sizes.items():
            if (new := Unbaker(self, size, rebuilt)(value, axis)) is None:
                return None
            value = new if broadcasts else self.expanded(new, axis, size)
        return value

    def _baked_axes(self, node: ir.Node) -> dict[int, tuple[dict[int, Dim], bool]]:
        """By operand, the free size for each axis that has its old number, and whether the operand may broadcast."""
        groups = [(lane.axes, lane.broadcasting) for lane in lanes(self.b, node, self.b.shape)]
        if node.op_type in traits.LAST_AXES_NORM_OPS:
            rank = len(self.shape(built(node.inputs[0])))
            groups = [(dict.fromkeys(range(len(node.inputs)), axis), ()) for axis in range(-rank, 0)]
        found: dict[int, tuple[dict[int, Dim], bool]] = {}
        for axes, broadcasting in groups:
            sizes = self._sizes_along(node, axes)
            free_size = next(filter(self.evidence.is_free, sizes.values()), None)
            if free_size is None:
                continue
            for position, size in sizes.items():
                may_broadcast = position in broadcasting
                if size == self.evidence.was(free_size) and not (size == 1 and may_broadcast):
                    baked, _ = found.setdefault(position, ({}, may_broadcast))
                    baked[axes[position]] = free_size
        return found

    def _sizes_along(self, node: ir.Node, axes: Mapping[int, int]) -> dict[int, Dim]:
        """The size of each operand that has a known shape, along the axis given for its position."""
        sizes = {}
        for position, value in enumerate(node.inputs):
            if value is not None and position in axes and (shape := self.b.shape(value)) is not None:
                sizes[position] = padded(shape, axes[position])[axes[position]]
        return sizes
