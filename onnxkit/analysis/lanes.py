"""The axes along which a node works on each slice alone, as a Conv does on each image."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, permutation
from onnxkit.graph import traits, walk
from onnxkit.rewrite import Builder
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.ops.indexing import Window, window
from onnxkit.shapes.polynomial import Dim


@dataclass(frozen=True)
class Lane:
    """Slice i of each result depends only on slice i of these operands, and on the whole of the others."""

    axes: Mapping[int, int]
    """The axis of each operand, by its position. A negative one counts from the end, and may lie before the first."""
    result: int | tuple[int, ...]
    """The axis in all results, or in each."""
    broadcasting: Collection[int] = ()
    """The operands that may have a single slice."""

    def result_axis(self, index: int) -> int:
        return self.result if isinstance(self.result, int) else self.result[index]


_ELEMENTWISE = traits.BROADCAST_OPS | {"PRelu"}
_OF_THE_FIRST = traits.UNARY_OPS | {"Identity", "Clip", "Dropout", "CastLike", "Bernoulli"}
_OF_THE_FIRST |= {"RandomNormalLike", "RandomUniformLike"}
_OF_THE_FIRST |= {f"com.microsoft::{name}" for name in ("Gelu", "FastGelu", "BiasGelu", "QuickGelu")}
_OF_THE_FIRST |= {f"ai.onnx.ml::{name}" for name in ("Binarizer", "LabelEncoder", "CategoryMapper", "OneHotEncoder")}
_ONCE_FLATTENING = traits.SOFTMAX_OPS | {"Hardmax"}
"""Before opset 13 these ops worked on all axes from theirs on."""
_ALONG_AN_AXIS = (*_ONCE_FLATTENING, "TopK", "Split", "LpNormalization", "CumSum")
_FROM_AN_AXIS_ON = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_BY_ROWS = ("com.microsoft::MatMulNBits", "com.microsoft::DynamicQuantizeMatMul")
_SKIP_NORMS = ("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization")
_BATCH_FIRST = {
    **dict.fromkeys(
        "Conv ConvTranspose ConvInteger QLinearConv MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool "  # noqa: SIM905
        "GlobalLpPool BatchNormalization InstanceNormalization GroupNormalization LRN DepthToSpace SpaceToDepth "
        "Col2Im STFT DFT com.microsoft::FusedConv".split(),
        (0,),
    ),
    "GridSample": (0, 1),
    "DeformConv": (0, 2, 4),
    "com.microsoft::Attention": (0, 3),
    "com.microsoft::RotaryEmbedding": (0, 1),
    "com.microsoft::MultiHeadAttention": (0, 1, 2, 4, 6, 7),
    "com.microsoft::GroupQueryAttention": (0, 1, 2, 3, 4, 5, 9),
    "com.microsoft::EmbedLayerNormalization": (0, 1, 7, 8),
}
"""By op, the positions of the operands that have a row for each sample."""
_BY_SAMPLES = {
    f"ai.onnx.ml::{name}"
    for name in "Imputer Scaler Normalizer FeatureVectorizer ZipMap LinearClassifier LinearRegressor SVMClassifier "  # noqa: SIM905
    "SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor".split()
} | {"TfIdfVectorizer"}
"""Each row of a matrix is a sample to these, and so is a whole vector."""


def lanes(b: Builder, node: ir.Node, shape_of: Callable[[ir.Value], Shape | None]) -> list[Lane]:
    """The axes along which the node treats each slice alone. Reshapes, unknown ops and unknown ranks give none."""
    op = walk.op_name(node)
    if op in _BATCH_FIRST:
        bias = {5: 0} if op.endswith("MultiHeadAttention") else {}
        return [Lane(dict.fromkeys(_BATCH_FIRST[op], 0) | bias, 0, bias)]
    rank = b.rank(node.inputs[0]) if node.inputs and node.inputs[0] is not None else None
    if rank is None:
        return []
    ranks = [0 if operand is None else b.rank(operand) or 0 for operand in node.inputs]
    every = range(len(ranks))
    if op in _BY_SAMPLES:
        return [Lane(dict.fromkeys(every, 0), 0)] if rank > 1 else []
    if op in _ELEMENTWISE:
        return [Lane(dict.fromkeys(every, axis), axis, every) for axis in range(-max(ranks), 0)]
    taken = _taken_axes(b, node, op, rank, shape_of)
    if taken is None:
        return list(_special_lanes(b, node, op, ranks, shape_of))
    data_operands = every if op == "Concat" else range(2 if op in _SKIP_NORMS else 1)
    keeps_axes = op not in (*traits.REDUCE_OPS, "ArgMax", "ArgMin") or b.attribute(node, "keepdims")
    free = [axis for axis in range(rank) if axis not in taken]
    result_axes = free if keeps_axes else range(len(free))
    return [Lane(dict.fromkeys(data_operands, axis), result) for axis, result in zip(free, result_axes, strict=True)]


def _taken_axes(
    b: Builder, node: ir.Node, op: str, rank: int, shape_of: Callable[[ir.Value], Shape | None]
) -> Collection[int] | None:
    """The axes that the op works along, if it is one that leaves the others as they are."""
    every = range(rank)
    own_axis = axis_of(b, node, rank)
    if op in _OF_THE_FIRST:
        return ()
    if op in _FROM_AN_AXIS_ON or (op in _ONCE_FLATTENING and b.opset < 13):
        return range(rank - 1 if own_axis is None else own_axis, rank)
    if op in (*_ALONG_AN_AXIS, "Concat", "ArgMax", "ArgMin"):
        return every if own_axis is None else [own_axis]
    if op in traits.REDUCE_OPS:
        return b.axes(node, rank) or every
    if op in traits.PAIR_OPS:
        is_per_axis = node.inputs[1] is not None and b.shape(node.inputs[1]) not in ((), (1,))
        return [own_axis or 0] if is_per_axis else ()
    if op in (*_BY_ROWS, *_SKIP_NORMS):
        return [rank - 1]
    if op == "Trilu":
        return [rank - 2, rank - 1]
    if op == "Tile":
        return [axis for axis, count in enumerate(b.sizes(node, "repeats") or [0] * rank) if count != 1]
    if op == "Pad":
        return _padded_axes(b, node, rank)
    if op in ("Resize", "Upsample"):
        return _resized_axes(b, node, shape_of(first(node)) or ())
    if op == "Slice":
        shape = shape_of(first(node)) or ()
        if (windows := slice_windows(b, node, shape)) is None:
            return every
        return [axis for axis, taken in windows.items() if taken != Window(0, shape[axis], 1)]
    return None


def _padded_axes(b: Builder, node: ir.Node, rank: int) -> Collection[int]:
    axes = b.axes(node, rank, range(rank))
    pads = b.sizes(node, "pads")
    if not axes or not pads:
        return range(rank)
    return [axis for index, axis in enumerate(axes) if any(pads[index :: len(axes)])]


def slice_windows(b: Builder, node: ir.Node, shape: Shape) -> dict[int, Window | None] | None:
    """What a Slice takes from an operand of this shape, by axis and in the order of its lists."""
    starts, ends = b.sizes(node, "starts"), b.sizes(node, "ends")
    if starts is None or ends is None:
        return None
    axes = b.axes(node, len(shape), range(len(starts)))
    steps = b.sizes(node, "steps", [1] * len(starts))
    if axes is None or steps is None:
        return None
    return {axis: window(shape[axis], *rest) for axis, *rest in zip(axes, starts, ends, steps, strict=False)}


def _resized_axes(b: Builder, node: ir.Node, shape: Shape) -> Collection[int]:
    axes = b.axes(node, len(shape), range(len(shape))) or []
    if sizes := b.sizes(node, "sizes"):
        return [axis for axis, size in zip(axes, sizes, strict=False) if size != shape[axis]]
    scales = b.attribute(node, "scales")
    return [axis for axis, scale in zip(axes, scales, strict=False) if scale != 1] if scales else range(1, len(shape))


def _special_lanes(
    b: Builder, node: ir.Node, op: str, ranks: list[int], shape_of: Callable[[ir.Value], Shape | None]
) -> Iterator[Lane]:
    """The lanes of the ops that move axes, or that read each operand in another way."""
    own_axis = axis_of(b, node, ranks[0]) or 0
    match op:
        case "Transpose":
            yield from (Lane({0: source}, axis) for axis, source in enumerate(permutation(b, node) or ()))
        case "Expand":
            yield from _expand_lanes(shape_of(first(node)) or (), b.sizes(node, "shape"), ranks[0])
        case "MatMul" | "MatMulInteger" | "QLinearMatMul":
            yield from _product_lanes(ranks, right=3 if op == "QLinearMatMul" else 1)
        case "Gemm":
            yield Lane({0: b.attribute(node, "transA"), 2: -2}, 0, [2])
            yield Lane({1: 1 - b.attribute(node, "transB"), 2: -1}, 1, [2])
        case "Gather" | "com.microsoft::GatherBlockQuantized":
            yield from (Lane({0: axis}, axis) for axis in range(min(own_axis, ranks[0])))
            yield from (Lane({0: axis}, axis + ranks[1] - 1) for axis in range(own_axis + 1, ranks[0]))
            yield from (Lane({1: axis}, own_axis + axis) for axis in range(ranks[1]))
        case "GatherND":
            shared = b.attribute(node, "batch_dims", 0)
            for axis in range(ranks[1] - 1):
                yield Lane({0: axis, 1: axis} if axis < shared else {1: axis}, axis)
        case "GatherElements" | "ScatterElements":
            data, indices = (shape_of(operand) or () for operand in node.inputs[:2] if operand is not None)
            for axis, (size, picked) in enumerate(zip(data, indices, strict=False)):
                if size == picked and axis != own_axis:
                    yield Lane(dict.fromkeys(range(len(ranks)), axis), axis)
        case "OneHot":
            new_axis = b.attribute(node, "axis") % (ranks[0] + 1)
            yield from (Lane({0: axis}, axis if axis < new_axis else axis + 1) for axis in range(ranks[0]))
        case "RNN" | "GRU" | "LSTM":
            batch = 1 - b.attribute(node, "layout", 0)
            yield Lane({0: batch, 4: 0, 5: batch, 6: batch}, (2 * batch, batch, batch))
        case "Attention":
            yield Lane({0: 0, 1: 0, 2: 0, 3: -4, 4: 0, 5: 0, 6: 0}, 0, [3])
        case "RotaryEmbedding":
            yield Lane(dict.fromkeys((0, 3) if len(ranks) > 3 else (0, 1, 2), 0), 0)
        case "ai.onnx.ml::ArrayFeatureExtractor":
            yield from (Lane({0: axis}, axis) for axis in range(ranks[0] - 1))
        case "Einsum":
            yield from _einsum_lanes(b.attribute(node, "equation"), ranks)


def _expand_lanes(shape: Shape, target: Sequence[Dim] | None, rank: int) -> Iterator[Lane]:
    """The axes that an Expand does not stretch."""
    if target is None:
        return
    padded_target = [*[1] * rank, *target]
    for axis in range(-rank, 0):
        if shape[axis] != 1 or padded_target[axis] == 1:
            yield Lane({0: axis}, axis)


def _product_lanes(ranks: list[int], right: int) -> Iterator[Lane]:
    """The batches, rows and columns of a product, whose second factor is the operand at `right`."""
    if min(ranks[0], ranks[right]) >= 2:
        for axis in range(-max(ranks[0], ranks[right]), -2):
            yield Lane({0: axis, right: axis}, axis, (0, right))
        yield Lane({0: -2}, -2)
        yield Lane({right: -1}, -1)
    elif ranks[right] == 1:
        yield from (Lane({0: axis}, axis) for axis in range(ranks[0] - 1))


def _einsum_lanes(equation: str, ranks: list[int]) -> Iterator[Lane]:
    given, _, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    fillers = "".join(map(str, range(max(spare, default=0))))
    terms = [term.replace("...", fillers[len(fillers) - count :]) for term, count in zip(terms, spare, strict=False)]
    for index, label in enumerate(result.replace("...", fillers)):
        if all(term.count(label) <= 1 for term in terms):
            yield Lane({position: term.index(label) for position, term in enumerate(terms) if label in term}, index)
