"""Works out how the layout ops around a block split its tensors into a batch and heads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs, keeps_shape, sides
from onnxkit.analysis.size_builder import size_list
from onnxkit.analysis.slices import part_of, split
from onnxkit.analysis.views import StridedRun, View, chain_above, shortest, view_of
from onnxkit.graph import traits
from onnxkit.rewrite import Builder
from onnxkit.rules.fusion.attention.scores import Block, NotAttentionError
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, exact_quotient, product

SWAP_HEADS = (0, 2, 1, 3)
_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class HeadLayout:
    """How the leading axes of the scores, however many there are, divide into a batch and heads."""

    batch: Dim
    heads: int
    is_plain: bool
    """Whether the scores are [batch, heads, queries, keys] throughout. Only then may an operand's batch differ."""

    @classmethod
    def of(cls, b: Builder, block: Block) -> HeadLayout:
        shapes = [*block.scores.shapes, b.shape(block.mixing.outputs[0]) or ()]
        leads = [shape[:-2] for shape in shapes]
        if all(len(lead) == 2 and lead[1] == leads[-1][1] for lead in leads) and isinstance(leads[-1][1], int):
            return cls(leads[-1][0], leads[-1][1], True)
        total = product(leads[0])
        if any(product(lead) != total for lead in leads) or total == 0:
            raise NotAttentionError("its scores are broadcast between the two products")
        for heads in _head_counts(b, block, leads):
            if isinstance(heads, int) and (batch := exact_quotient(total, heads)) is not None:
                return cls(batch, heads, False)
        return cls(total, 1, False)


def _head_counts(b: Builder, block: Block, leads: list[Shape]) -> Iterator[Dim | None]:
    """Any divisor of the leading axes is right. The likeliest to absorb the layout ops come first."""
    yield from (lead[1] for lead in leads if len(lead) == 2)
    query, keys = inputs(block.scores.product)
    if len(leads[0]) > 2:
        is_grouped = (b.shape(keys) or ())[-3:-2] == (1,)
        yield product(leads[0][-2:]) if is_grouped else leads[0][-1]
    if leads[0]:
        for source, _, _ in _sources(b, query):
            if (shape := b.shape(source)) and (heads := exact_quotient(shape[-1], (b.shape(query) or ())[-1])) != 1:
                yield heads


@dataclass(frozen=True)
class HeadOperand:
    """Queries, keys or values, as [batch, heads, length, width]: `scale` times any of the views."""

    views: list[tuple[ir.Value, View]]
    scale: float = 1.0

    @classmethod
    def of(
        cls,
        b: Builder,
        value: ir.Value,
        lead: Shape,
        layout: HeadLayout,
        *,
        transposed: bool = False,
        grouped: bool = False,
        scaled: bool = True,
    ) -> HeadOperand:
        """`lead` is the leading shape of the product that reads the value. `grouped` drops repeats of a head."""
        shape = b.shape(value) or ()
        own = (1,) * (len(lead) + 2 - len(shape)) + shape
        batch = own[0] if layout.is_plain else layout.batch
        full = (batch, layout.heads, *own[2:]) if layout.is_plain else (*lead, *own[-2:])
        found = []
        for source, view, scale in _sources(b, value):
            heads = view.expanded(full)
            heads = heads and heads.reshaped((batch, layout.heads, *own[-2:]))
            heads = heads and (heads.transposed((0, 1, 3, 2)) if transposed else heads)
            heads = heads and (_without_repeats(heads) if grouped else heads)
            if heads and all(run.stride != 0 for run in heads.runs) and (scaled or scale == 1):
                found.append((source, heads, scale))
        if not found:
            if own == full or value.graph is None:
                raise NotAttentionError(f"the shape of {value.name!r} does not divide into heads")
            return cls.of(b, repeated(b, value, full), lead, layout, transposed=transposed, scaled=scaled)
        _, best, scale = found[0]
        return cls(
            [(source, view) for source, view, factor in found if (view.shape, factor) == (best.shape, scale)], scale
        )

    @property
    def shape(self) -> Shape:
        return self.views[0][1].shape

    def by_head(self, b: Builder) -> ir.Value | None:
        """The operand as [batch, heads, length, width]."""
        return shortest(b, self.views)

    def flat(self, b: Builder) -> ir.Value | None:
        """The operand as [batch, length, heads * width]. A rotary embedding can work on that form too."""
        batch, heads, length, width = self.shape
        if (rotary := self._producer(b, "RotaryEmbedding")) is not None and b.use_count(rotary.outputs[0]) <= 2:
            layout = HeadLayout(batch, heads, True)  # type: ignore[arg-type]
            inner = HeadOperand.of(b, first(rotary), (batch, heads), layout, scaled=False).flat(b)
            if inner is not None:
                return b.like(rotary, inner, *rotary.inputs[1:], num_heads=heads)
        swapped = ((source, view.transposed(SWAP_HEADS)) for source, view in self.views)
        return shortest(
            b, [(source, view.reshaped((batch, length, heads * width))) for source, view in swapped if view]
        )

    def cache(self, b: Builder) -> tuple[ir.Node, HeadOperand] | None:
        """The Concat that appends new positions to past ones, if only this block and the caller read it."""
        concat = self._producer(b, "Concat")
        if concat is None or len(concat.inputs) != 2 or axis_of(b, concat, 4) != 2:
            return None
        present = concat.outputs[0]
        past, new = inputs(concat)
        shapes = [shape[:2] + shape[3:] for part in (past, new) if (shape := b.shape(part))]
        if not _serves_one_product(b, present) or shapes != [self.shape[:2] + self.shape[3:]] * 2:
            return None
        layout = HeadLayout(self.shape[0], self.shape[1], True)  # type: ignore[arg-type]
        return concat, replace(HeadOperand.of(b, new, self.shape[:2], layout, scaled=False), scale=self.scale)

    def _producer(self, b: Builder, op_type: str) -> ir.Node | None:
        """The node whose output is this operand as it stands."""
        same = (source for source, view in self.views if len(view.runs) <= 1 and b.shape(source) == view.shape)
        return next(filter(None, (b.producer(source, op_type) for source in same)), None)


def _serves_one_product(b: Builder, value: ir.Value) -> bool:
    """Whether the value, and each view of it, has one reader on the way to a MatMul. It may also be returned."""
    readers = b.readers(value) if b.use_count(value) - b.is_returned(value) == 1 else []
    node = next(iter(readers), None)
    while node is not None and node.op_type != "MatMul":
        node = b.sole_reader(node.outputs[0])
    return node is not None


def repeated(b: Builder, value: ir.Value, shape: Shape) -> ir.Value:
    """The value expanded to a shape."""
    own = b.shape(value) or ()
    padded = (1,) * (len(shape) - len(own)) + own
    target = size_list(b, [1 if size == given else size for size, given in zip(shape, padded, strict=True)])
    if target is None:
        raise NotAttentionError(f"{value.name!r} is broadcast to a size that is not at hand")
    return b.Expand(value, target)


def _without_repeats(view: View) -> View:
    """Heads that come in groups of equal ones, with one head for each group."""
    axes = view.axes()
    if not axes or not axes[1] or axes[1][-1].stride != 0:
        return view
    axes[1].pop()
    heads = product(run.length for run in axes[1])
    return View.from_runs([run for runs in axes for run in runs], (view.shape[0], heads, *view.shape[2:]))


def _sources(b: Builder, value: ir.Value) -> list[tuple[ir.Value, View, float]]:
    """Each tensor above the value of which it is a view times a positive number, the furthest first."""
    path: list[tuple[ir.Value, ir.Node | None, float]] = [(value, None, 1.0)]
    while len(path) < _LONGEST_CHAIN:
        below, _, scale = path[0]
        if (node := b.producer(below, "Expand", "Tile", *traits.VIEW_OPS)) is not None:
            path.insert(0, (first(node), node, scale))
        elif (factor := _factor(b, below)) is not None:
            path.insert(0, (factor[0], None, scale * factor[1]))
        else:
            break
    chains = ([node for _, node, _ in path[start:] if node] for start in range(len(path)))
    found = [(source, view_of(b, source, chain), scale) for (source, _, scale), chain in zip(path, chains, strict=True)]
    if (packed := _packed_part(b, path[0][0])) is not None:
        view: View | None = packed[1]
        for node in (node for _, node, _ in path if node):
            view = view and view.then(b, node)
        found.insert(0, (packed[0], view, path[0][2]))
    return [(source, view, scale) for source, view, scale in found if view is not None]


def _factor(b: Builder, value: ir.Value) -> tuple[ir.Value, float] | None:
    node = b.producer(value, "Mul", "Div")
    if node:
        for source, constant in sides(node):
            number = b.scalar(constant)
            if node and number is not None and 2**-20 < number < 2**20 and keeps_shape(b, source, constant):
                return source, number if node.op_type == "Mul" else 1 / number
    return None


def _packed_part(b: Builder, value: ir.Value) -> tuple[ir.Value, View] | None:
    """A part of a view of a packed projection, as a view of a part of that projection."""
    part = part_of(b, value)
    chain = [] if part is None else chain_above(b, part.whole, traits.VIEW_OPS)
    whole = view_of(b, first(chain[0]), chain) if chain else None
    if part is None or whole is None or part.step != 1 or not part.length or part.start % part.length:
        return None
    count = exact_quotient(whole.shape[part.axis], part.length)
    axis = part.axis
    if not isinstance(count, int) or count < 2:
        return None
    axes = whole.reshaped((*whole.shape[:axis], count, part.length, *whole.shape[axis + 1 :])).axes()
    if axes is None or len(axes[axis]) != 1:
        return None
    span = axes.pop(axis)[0].stride * count
    packed = first(chain[0])
    shape = b.shape(packed) or ()
    for cut, size in enumerate(shape):
        if isinstance(size, int) and not size % count and product(shape[cut:]) == span:
            runs = [run for runs in axes for run in runs]
            closer = (
                StridedRun(
                    run.length,
                    run.stride if exact_quotient(run.stride, span) is None else exact_quotient(run.stride, count) or 0,
                )
                for run in runs
            )
            piece = split(b, packed, cut, [size // count] * count)[part.start // part.length]
            return piece, View.from_runs(list(closer), b.shape(value) or ())
    return None
