"""Gives a model its batch back.

Each tensor that depends on the batch gets a place for it. A reshape takes the likeliest. Any other node needs the
batch of all its operands in one of its lanes, and an operand that has it elsewhere is rearranged. Sizes that the graph
computes keep their old values, so each node that takes sizes is rebuilt for the new ones.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.lanes import Lane, lanes, slice_windows
from onnxkit.analysis.operands import first
from onnxkit.graph import traits, walk
from onnxkit.passes.edit.dynamic.bodies import mend_bodies
from onnxkit.passes.edit.dynamic.indexing import INDEXING, index_each_row
from onnxkit.passes.edit.dynamic.rows import BatchPlace, Rows
from onnxkit.passes.edit.dynamic.walker import Walker, built, padded, with_size
from onnxkit.passes.edit.ports import return_instead
from onnxkit.rewrite import Rewriter
from onnxkit.shapes.annotate import spell
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Dim, exact_quotient, product

_COMBINING = traits.REDUCE_OPS | {"ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "CumSum", "TopK"}
_COMBINING |= traits.LAST_AXES_NORM_OPS | {"LpNormalization"}

_MIXES = "mixes the rows of the batch"


class FreeBatch(Walker):
    """Frees one batch, node by node."""

    def __init__(
        self, rewriter: Rewriter, old: Facts, label: str, old_size: int, is_called_batch: bool, is_shown: bool
    ) -> None:
        """The user may have called it a batch in so many words, and it `is_shown` by an export with another size."""
        super().__init__(rewriter, old, f"the batch {label!r}")
        self._is_called_batch, self._is_shown = is_called_batch, is_shown
        self._data = walk.data_values(rewriter.model)
        self.guesses: list[str] = []
        (symbol,) = (symbol for symbol, name in self.facts.labels.items() if name == label)
        symbol.low = 1
        self.rows = Rows(self, symbol.as_dim(), old_size)
        self.places = self.rows.places
        for value in rewriter.model.graph.inputs:
            for axis in (axis for axis, size in enumerate(self.b.shape(value) or ()) if size == self.rows.batch):
                self.places[value] = BatchPlace(axis, is_certain=True)

    def run(self) -> dict[str, int]:
        """Free the batch, and return its axis in each output that has one."""
        self.visit(graph := self.rewriter.model.graph)
        axes = {}
        stacked = self._stacked_outputs()
        for old in list(graph.outputs):
            if old in self.places:
                name, place = old.name or "", self.places[old]
                if (node := old.producer()) is not None and self.b.rank(old) is not None:
                    with self.mending(node):
                        self.b.node = graph[-1]
                        place = self._returned(old, old in stacked)
                axes[name] = place.axis
        return axes

    def _stacked_outputs(self) -> set[ir.Value]:
        """The outputs whose rows follow each other along the first axis, because no axis is the batch's own.

        A last axis of size 1 is taken for a width, as of one score for each box. An output that is as long as a stacked
        one is stacked too, so that their rows still belong together.
        """
        outputs = (value for value in self.rewriter.model.graph.outputs if value in self.places)
        rows = {value: self.rows.row_shape(value) for value in outputs if self.b.rank(value)}
        unsure = {value: row for value, row in rows.items() if not self.places[value].is_certain}
        lengths = {row[0] for row in rows.values() if 1 not in row}
        lengths |= {row[0] for row in unsure.values() if 1 not in row[:-1]}
        lengths |= {row[0] for value, row in unsure.items() if self.places[value].is_absorbed and row[0] != 1}
        return {value for value, row in rows.items() if row[0] in lengths and (value in unsure or 1 not in row)}

    def _returned(self, old: ir.Value, is_stacked: bool) -> BatchPlace:
        """Move the batch of an output to where callers expect it, and return that place."""
        row = self.rows.row_shape(old)
        place = self.places[old]
        if self.rows.old_size > 1 and (row[place.axis] == 1 or place.outer == 1):
            return place
        if row[place.axis] == 1 and not is_stacked:
            return place
        place = BatchPlace(0 if is_stacked or 1 not in row else row.index(1))
        if (new := self.rows.moved(old, place)) is not old:
            new = new if new.graph is None else self.b.Identity(new)
            return_instead(self.rewriter, old, {old.name or "": new})
            new.type, new.shape = old.type, old.shape
        return place

    def mend(self, node: ir.Node) -> None:
        op = walk.op_name(node)
        given = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        batched = {
            position: value for position, value in enumerate(given) if value is not None and value in self.places
        }
        if op in traits.CONTROL_FLOW_OPS and any(value in self.places for value in walk.operands(node)):
            mend_bodies(self, self.rows, node)
        elif not batched:
            return
        elif op in traits.SIZE_OPS:
            self._keep_old_sizes(node)
        elif op in traits.RESHAPE_OPS and set(batched) == {0}:
            self._reshape(node)
        elif options := self._suitable_lanes(node, batched):
            self._doubt_own_axis(node, batched, options)
            self._put_in_lane(node, min(options, key=lambda lane: self._cost(node, lane)))
        elif op == "ai.onnx.ml::ArrayFeatureExtractor" and set(batched) == {1}:  # which flattens its indices
            last = len(self.shape(node.outputs[0])) - 1
            self.places[node.outputs[0]] = BatchPlace(last, self.rows.elements_before(batched[1]))
        elif op == "Identity":  # of a sequence, such as ZipMap's
            self.places[node.outputs[0]] = self.places[first(node)]
        elif op in INDEXING:
            index_each_row(self, self.rows, node)
        elif node.domain and all(self.places[value] == BatchPlace(0) for value in batched.values()):
            self._follow_declared(node)
        else:
            self.refuse(node, f"{_MIXES}, or may do so")

    def _keep_old_sizes(self, node: ir.Node) -> None:
        """Have a Shape or a Size return what it did, since the nodes that take sizes are rebuilt for the new ones."""
        b = self.b
        shape = self.rows.old_shape(first(node))
        span = slice(b.attribute(node, "start", 0), b.attribute(node, "end"))
        if node.op_type == "Size":
            old = built(size_builder.size_scalar(b, product(shape)))
        elif shape[span] == self.shape(first(node))[span]:
            return
        else:
            axis = range(len(shape))[span].index(self.places[first(node)].axis)
            divisors = self.sizes(with_size([1] * len(shape[span]), axis, self.rows.batch))
            factors = with_size([1] * len(shape[span]), axis, self.rows.old_size)
            old = size_builder.size_list(b, shape[span]) or b.Mul(b.Div(b.like(node, first(node)), divisors), factors)
        if node.outputs[0] in self.rewriter.model.graph.outputs:
            self.refuse(node, "returns the size of the batch, which no row has alone")
        self.rewriter.replace(node.outputs[0], old)

    def _reshape(self, node: ir.Node) -> None:
        rows = self.rows
        source = first(node)
        wanted = self.requested(node, rows.old_shape(source))
        was = self.places[source]
        if not (options := list(rows.places_in(wanted, rows.elements_before(source)))):
            if rows.old_size > 1 or not wanted:
                self.refuse(node, "splits the batch" if wanted else "makes a scalar, which has no axis for the batch")
            source = rows.moved(source, BatchPlace(0))
            options = list(rows.places_in(wanted, 1))
        own = [place for place in options if wanted[place.axis] == rows.old_size]

        def shape_for(place: BatchPlace) -> Shape:
            return with_size(wanted, place.axis, built(exact_quotient(wanted[place.axis], rows.old_size)) * rows.batch)

        now = self.as_inferred(node) if source is first(node) else None
        place = next((option for option in own or options if shape_for(option) == now), options[0])
        result = node.outputs[0]
        shape = shape_for(place)
        is_certain = was.is_certain and (own == [place] or (place in own and was.axis == place.axis == 0))
        if place.axis == len(wanted) - 1 > 0 and was.axis < len(self.shape(first(node))) - 1:
            is_certain = False  # a last axis of size 1 may as well be a width
        is_absorbed = shape == now and place.axis == 0 and (self.b.sizes(node, "shape") or [0])[0] == -1
        if shape != now:
            new = size_builder.reshape(self.b, source, shape) or self._by_computed_target(node, source, place, shape)
            self.rewriter.replace(result, self.b.Identity(new) if new is source else new)
            result = result if result.producer() and built(result.producer()).graph else new
        self.places[self.known(result, shape)] = replace(place, is_certain=is_certain, is_absorbed=is_absorbed)

    def _by_computed_target(self, node: ir.Node, source: ir.Value, place: BatchPlace, shape: Shape) -> ir.Value:
        target = built(self.b.input(node, "shape"))
        if built(self.b.elements(target))[place.axis] == -1:
            return self.b.like(node, source, target)
        factors = self.sizes(with_size([1] * len(shape), place.axis, self.rows.batch))
        divisors = with_size([1] * len(shape), place.axis, self.rows.old_size)
        return self.b.like(node, source, self.b.Mul(self.b.Div(target, divisors), factors))

    def _suitable_lanes(self, node: ir.Node, batched: dict[int, ir.Value]) -> list[Lane]:
        """The lanes of the node that can hold the batch of all its batched operands."""
        every = lanes(self.b, node, lambda value: self.b.shape(value) and self.rows.old_shape(value))
        options = [lane for lane in every if batched.keys() <= lane.axes.keys()]
        in_place = [lane for lane in options if all(self._is_in(lane, *operand) for operand in batched.items())]
        leader = next(iter(batched.values()))
        if node.op_type in _COMBINING and self.places[leader].is_certain and not in_place:
            advice = "" if self._is_called_batch else "; if the axis is a length, call it `length` with --dynamic"
            self.refuse(node, _MIXES + advice)
        if self.rows.old_size > 1:
            return in_place
        if node.op_type in INDEXING:
            return in_place or [lane for lane in options if self._length(node, lane) == 1]
        return options

    def _is_in(self, lane: Lane, position: int, value: ir.Value) -> bool:
        """Whether the operand has its batch in the lane already."""
        axis = self.places[value].axis
        return lane.axes[position] in (axis, axis - (self.b.rank(value) or 0))

    def _operands(self, node: ir.Node, lane: Lane) -> dict[int, ir.Value]:
        return {
            position: value for position, value in enumerate(node.inputs) if value is not None and position in lane.axes
        }

    def _size(self, lane: Lane, position: int, value: ir.Value) -> Dim:
        return padded(self.rows.row_shape(value), lane.axes[position])[lane.axes[position]]

    def _length(self, node: ir.Node, lane: Lane) -> Dim:
        """The size of one row along the lane."""
        operands = self._operands(node, lane)
        sizes = (
            self._size(lane, position, value)
            for position, value in operands.items()
            if value in self.places or self.rows.old_size == 1
        )
        return next((size for size in sizes if size != 1), 1)

    def _cost(self, node: ir.Node, lane: Lane) -> tuple[int, bool]:
        """How much work the lane would make for the operands. An axis of the batch's own breaks a tie."""
        length = self._length(node, lane)
        moved = repeated = 0
        for position, value in self._operands(node, lane).items():
            is_whole = self._size(lane, position, value) == length
            if value in self.places:
                moved += not self._is_in(lane, position, value)
                repeated += not is_whole
            else:
                repeated += is_whole and length != 1
        return moved + 2 * repeated, length != 1

    def _put_in_lane(self, node: ir.Node, lane: Lane) -> None:
        """Bring the batch of each operand into the lane, and note where the results then have it."""
        rows = self.rows
        length = self._length(node, lane)
        leader = self._leading_place(node, lane, length)
        old_source = self.b.shape(first(node)) and rows.old_shape(first(node))
        for position, value in self._operands(node, lane).items():
            place = BatchPlace(lane.axes[position], leader.outer)
            self.set_input(node, position, rows.fitted(value, place, length, position in lane.broadcasting))
        self._resize_arguments(node, lane, length * rows.batch, old_source or ())
        for index, value in enumerate(node.outputs):
            if not value.name:
                continue
            axis = lane.result_axis(index)
            shape = self.b.shape(value)
            if shape is not None:
                self.known(value, with_size(shape, axis, length * rows.batch))
            elif axis < 0:
                self.refuse(node, "has a result whose rank is unknown")
            self.places[value] = replace(leader, axis=axis % len(shape) if shape else axis)

    def _leading_place(self, node: ir.Node, lane: Lane, length: Dim) -> BatchPlace:
        """The place within the lane that the other operands follow: one for which no element has to move, if any."""
        whole = {
            position: value
            for position, value in self._operands(node, lane).items()
            if value in self.places and self._size(lane, position, value) == length
        }
        for position, value in whole.items():
            if self._is_in(lane, position, value):
                return self.places[value]
        for position, value in whole.items():
            row = padded(self.rows.row_shape(value), lane.axes[position])
            for place in self.rows.places_in(row, self.rows.elements_before(value)):
                if place.axis == lane.axes[position] % len(row):
                    return place
        return BatchPlace(0)

    def _doubt_own_axis(self, node: ir.Node, batched: dict[int, ir.Value], options: list[Lane]) -> None:
        """An axis of size 1 may be no batch: it may be the one step of a sequence, or only broadcast."""
        certain = {position: value for position, value in batched.items() if self.places[value].is_certain}
        if self.rows.old_size > 1 or not certain:
            return
        steps_axis = self.b.attribute(node, "layout", 0) if node.op_type in traits.RECURRENT_OPS else None
        if 0 in certain and self.places[certain[0]].axis == steps_axis and not self._is_called_batch:
            advice = "--dynamic with the name `batch` or `length` says which it is"
            self.guesses.append(f"{walk.describe(node)} steps along the axis that is taken for a batch; {advice}")
        for lane in options:
            longer = [
                value
                for position, value in self._operands(node, lane).items()
                if self._size(lane, position, value) != 1
            ]
            is_own = any(self._is_in(lane, position, value) for position, value in certain.items())
            if is_own and longer and not any(value in self.places for value in longer):
                self._doubt_broadcast(node, longer[0], self._length(node, lane))

    def _doubt_broadcast(self, node: ir.Node, other: ir.Value, length: Dim) -> None:
        finding = f"broadcasts the axis against the {spell(self.facts, length)} rows of {other.name!r}"
        if other in self._data:
            self.refuse(node, f"{finding}, so it is no batch of its own; give those rows the same name with --dynamic")
        if not self._is_shown:
            advice = "--like OTHER.onnx, an export with another batch, would settle it"
            self.guesses.append(f"{walk.describe(node)} {finding}, and each row is taken to get them all; {advice}")

    def _resize_arguments(self, node: ir.Node, lane: Lane, size: Dim, old_source: Shape) -> None:
        """Lift the limit that a node's target or window puts on the axis of the batch."""
        b = self.b
        axis = lane.axes.get(0, 0)
        if node.op_type == "Expand" and [*[1] * -axis, *(b.sizes(node, "shape") or ())][axis] != 1:
            self.set_input(node, 1, self.patched(built(node.inputs[1]), {axis: 1}))
        elif node.op_type == "Slice" and axis in (windows := list(slice_windows(b, node, old_source) or ())):
            self.slice_to_the_end(node, [windows.index(axis)])
        elif node.op_type == "Resize" and b.sizes(node, "sizes"):
            axes = b.axes(node, len(old_source), range(len(old_source))) or []
            entries = {position: size for position, resized in enumerate(axes) if resized == axis}
            self.set_input(node, 3, self.patched(built(node.inputs[3]), entries))

    def _follow_declared(self, node: ir.Node) -> None:
        """An op that is not known is taken to keep the batch first, unless the model declares otherwise."""
        for value in node.outputs:
            self.places[value] = BatchPlace(0)
            declared = self.old[value].shape
            if declared is None:
                continue
            if declared[:1] != (self.rows.old_size,):
                self.refuse(node, "is not known, and its result does not begin with the batch")
            sizes = enumerate(declared[1:], 1)
            rest = [size if isinstance(size, int) else self.facts.size_of(value, axis) for axis, size in sizes]
            self.known(value, (self.rows.batch, *rest))
