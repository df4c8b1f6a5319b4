"""One node of the original on its way into the padded graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from onnxkit.analysis.lanes import Lane, lanes
from onnxkit.graph import traits
from onnxkit.passes.bound.junk import junk_after, keeps_zeros
from onnxkit.passes.bound.layouts import AxisLayout, Junk, Padded, UnpaddableError, plain, true_size
from onnxkit.passes.bound.padding import Paddings
from onnxkit.passes.bound.sizes import Frame
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim

Results: TypeAlias = Padded | Sequence[Padded | None]
Handler: TypeAlias = Callable[["Site"], Results]
HANDLERS: dict[str, Handler] = {}
UNKNOWN = "onnxkit does not know what it needs in the padding"


def pads(*ops: str) -> Callable[[Handler], Handler]:
    """Say how these ops work on padded tensors. Without that, an op may have padding only on its independent axes."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


@dataclass
class Site:
    node: ir.Node
    b: Builder
    """It answers questions about the original."""
    paddings: Paddings
    padded_of: Callable[[ir.Value], Padded]
    strides: set[tuple[Dim, int]]
    """Each size that an op steps through, with the step. Verification tries each remainder."""

    def __post_init__(self) -> None:
        self.emit, self.sizes, self.limits = self.paddings.emit, self.paddings.sizes, self.paddings.limits

    def operand(self, position: int = 0) -> Padded:
        value = self.node.inputs[position]
        assert value is not None
        return self.padded_of(value)

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def shape(self, index: int = 0) -> dims.Shape:
        """The true shape of a result."""
        shape = self.b.shape(self.node.outputs[index])
        assert shape is not None
        return shape

    def axis(self, rank: int) -> int:
        return int(self.b.attribute(self.node, "axis")) % rank

    def known(self, setting: Any, name: str) -> Any:
        if setting is None:
            raise UnpaddableError(f"its {name} cannot be worked out from the sizes")
        return setting

    def copied(
        self,
        prepared: Mapping[int, Padded | None] | None = None,
        mixed: Mapping[int, Collection[int]] | None = None,
        more_lanes: Sequence[Lane] = (),
        **changes: Any,
    ) -> list[Padded]:
        """The results of the same op on the padded operands, some of which are `prepared`.

        `mixed` gives for each operand the axes that the op works along, and that the caller has seen to.
        """
        node, given = self.node, prepared or {}
        positions = range(max([len(node.inputs), *(position + 1 for position in given)]))
        operands = [given[at] if at in given else self.operand(at) if self.has(at) else None for at in positions]
        shapes = [self.b.shape(value) if value.name else None for value in node.outputs]
        layouts = [None if shape is None else list(map(plain, shape)) for shape in shapes]
        seen = {(position, axis) for position, axes in (mixed or {}).items() for axis in axes}
        zeros, joined = set(), set()
        for lane in [*lanes(self.b, node, self.b.shape), *more_lanes]:
            members = self._members(lane, operands)
            layout = self._agreed(operands, members, lane.broadcasting)
            seen.update(members.items())
            for index, own in enumerate(layouts):
                if own and layout is not None and -len(own) <= (axis := lane.result_axis(index)) < len(own):
                    joined.add((index, axis % len(own)))
                    own[axis] = self._in_result(layout, own[axis])
            if layouts[0] and self._is_zero(operands, members):
                zeros.add(lane.result_axis(0) % len(layouts[0]))

        for position, operand in enumerate(operands):
            if operand is not None and any((position, axis) not in seen for axis in self.paddings.padded_axes(operand)):
                raise UnpaddableError(UNKNOWN)
        made = (
            (index, axis)
            for index, own in enumerate(layouts)
            for axis, layout in enumerate(own or ())
            if self.paddings.is_padded(layout)
        )
        if mixed is None and not joined.issuperset(made):
            raise UnpaddableError(UNKNOWN)
        values = self.emit.like(node, [operand and self._plain(operand, layouts[0]) for operand in operands], **changes)
        junk = self._junk(operands, is_mixed=any((mixed or {}).values()))
        return [
            Padded(value, None if own is None else tuple(own), junk, frozenset(() if index else zeros))
            for index, (value, own) in enumerate(zip(values, layouts, strict=True))
        ]

    def _members(self, lane: Lane, operands: Sequence[Padded | None]) -> dict[int, int]:
        """By position, the lane's axis in each operand that has it."""
        members = {}
        for position, axis in lane.axes.items():
            operand = operands[position] if position < len(operands) else None
            if operand is not None and operand.axes and -len(operand.axes) <= axis < len(operand.axes):
                members[position] = axis % len(operand.axes)
        return members

    def _agreed(
        self, operands: list[Padded | None], members: Mapping[int, int], broadcasting: Collection[int]
    ) -> AxisLayout | None:
        """Give the operands one layout along a lane, and return it. A true size of 1 still broadcasts."""
        tensors = {position: operand for position in members if (operand := operands[position]) is not None}
        spanning = {position: tensor for position, tensor in tensors.items() if tensor.layouts[members[position]]}
        if not spanning:
            return None
        layout = self.common_layout([tensor.layouts[members[position]] for position, tensor in spanning.items()])
        if self.paddings.is_padded(layout):
            sizes = [true_size(tensor.layouts[members[position]]) for position, tensor in spanning.items()]
            for (position, tensor), size in zip(spanning.items(), sizes, strict=True):
                if position in broadcasting and (reach := self.limits.reach_of_one(size, sizes)) != 1:
                    tensor = self.paddings.stretched(tensor, members[position], reach)
                operands[position] = self.paddings.laid_out(tensor, members[position], layout)
        return layout

    def common_layout(self, layouts: Sequence[AxisLayout]) -> AxisLayout:
        """Slots and merged axes win, since those are the large tensors, and the others are mostly masks."""
        if len({self.paddings.is_padded(layout) for layout in layouts}) > 1:
            is_fixed = any(isinstance(true_size(layout), int) for layout in layouts)
            other = "a fixed size, so it works at that size alone" if is_fixed else "a dynamic one; bound that one too"
            raise UnpaddableError(f"it pairs the bounded size with {other}")
        return max(layouts, key=lambda layout: (any(factor.slots for factor in layout), len(layout)))

    def _in_result(self, layout: AxisLayout, inferred: AxisLayout) -> AxisLayout:
        """Inference may know the size under another formula, as after a broadcast."""
        is_alike = self.sizes.length(layout) == self.sizes.length(inferred) and self.paddings.is_prefix(layout)
        return inferred if is_alike and true_size(layout) != true_size(inferred) else layout

    def _is_zero(self, operands: Sequence[Padded | None], members: Mapping[int, int]) -> bool:
        zeros = [operand is not None and members.get(at) in operand.zeros for at, operand in enumerate(operands)]
        return any(zeros) and keeps_zeros(self.node, zeros, self._junk(operands, is_mixed=False) < Junk.ANYTHING)

    def _junk(self, operands: Sequence[Padded | None], is_mixed: bool) -> Junk:
        padded = [operand is not None and bool(self.paddings.padded_axes(operand)) for operand in operands]
        junk = Junk.FINITE if is_mixed else Junk.TAME
        for operand, has_padding in zip(operands, padded, strict=True):
            if operand is not None:
                junk = max(junk, operand.junk if has_padding else min(operand.junk, Junk.FINITE))
        return junk_after(self.b, self.node, junk, padded)

    def _plain(self, operand: Padded, result: Sequence[AxisLayout] | None) -> ir.Value:
        """A number for each row goes where the result has its rows."""
        if not operand.is_by_row:
            return operand.value
        if self.node.op_type not in traits.ELEMENTWISE_OPS or result is None:
            raise UnpaddableError("it takes a size as one number, and each row has its own")
        (rows,) = set(self.sizes.by_row.values())
        return Frame(self.sizes, result).by_row(operand.value, rows)
