"""The axes along which a node works on each slice alone, as a Conv does on each image."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, permutation
from onnxkit.graph import traits, walk
from onnxkit.rewrite import Builder
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.ops.indexing import Window, window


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
_ALONG_AN_AXIS = ("Softmax", "LogSoftmax", "Hardmax", "TopK", "Split", "LpNormalization", "CumSum")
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
"""With the positions of the operands that have a row for each sample."""
_BY_SAMPLES = {
    f"ai.onnx.ml::{name}"
    for name in "Imputer Scaler Normalizer FeatureVectorizer ZipMap LinearClassifier LinearRegressor SVMClassifier "  # noqa: SIM905
    "SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor".split()
} | {"TfIdfVectorizer"}
"""Each row of a matrix is a sample to these, and so is a whole vector."""


def lanes(b: Builder, node: ir.Node, shape_of: Callable[[ir.Value], Shape | None]) -> list[Lane]:
    """The axes along which the node treats each slice alone. Reshapes, unknown ops and unknown ranks give none."""
    op = walk.op_name(node)
    ranks = [None if operand is None else b.rank(operand) for operand in node.inputs]
    if op in _BATCH_FIRST:
        extra = {5: 0} if op.endswith("MultiHeadAttention") else {}
        return [Lane(dict.fromkeys(_BATCH_FIRST[op], 0) | extra, 0, extra)]
    if not ranks or (rank := ranks[0]) is None:
        return []
    if op in _BY_SAMPLES:
        return [Lane(dict.fromkeys(range(len(ranks)), 0), 0)] if rank > 1 else []
    if op in _ELEMENTWISE:
        every = range(len(ranks))
        return [
            Lane(dict.fromkeys(every, index), index, every) for index in range(-max(rank or 0 for rank in ranks), 0)
        ]
    if (taken := _taken_axes(b, node, op, rank, shape_of)) is not None:
        operands = range(len(ranks)) if op == "Concat" else (0, 1) if op in _SKIP_NORMS else (0,)
        keeps = op not in (*traits.REDUCE_OPS, "ArgMax", "ArgMin") or b.attribute(node, "keepdims")
        free = [axis for axis in range(rank) if axis not in taken]
        return [Lane(dict.fromkeys(operands, axis), axis if keeps else index) for index, axis in enumerate(free)]
    return list(_special_lanes(b, node, op, [rank or 0 for rank in ranks], shape_of))


def _taken_axes(
    b: Builder, node: ir.Node, op: str, rank: int, shape_of: Callable[[ir.Value], Shape | None]
) -> Collection[int] | None:
    """The axes that the op works along, if it is one that leaves the others as they are."""
    every = range(rank)
    axis = axis_of(b, node, rank)
    if op in _OF_THE_FIRST:
        return ()
    if op in _FROM_AN_AXIS_ON or (op in _ALONG_AN_AXIS[:3] and b.opset < 13):
        return range(rank - 1 if axis is None else axis, rank)
    if op in (*_ALONG_AN_AXIS, "Concat", "ArgMax", "ArgMin"):
        return every if axis is None else [axis]
    if op in traits.REDUCE_OPS:
        return b.axes(node, rank) or every
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return [axis or 0] if node.inputs[1] is not None and b.shape(node.inputs[1]) not in ((), (1,)) else ()
    if op in (*_BY_ROWS, *_SKIP_NORMS, "Trilu"):
        return range(rank - 1 - (op == "Trilu"), rank)
    if op == "Tile":
        return [index for index, count in enumerate(b.sizes(node, "repeats") or [0] * rank) if count != 1]
    if op == "Pad":
        axes = b.axes(node, rank, every)
        pads = b.sizes(node, "pads")
        return (
            [padded_axis for index, padded_axis in enumerate(axes) if any(pads[index :: len(axes)])]
            if axes and pads
            else every
        )
    if op in ("Resize", "Upsample"):
        return _resized_axes(b, node, shape_of(first(node)) or ())
    if op == "Slice":
        shape = shape_of(first(node)) or ()
        found = slice_windows(b, node, shape)
        return (
            every
            if found is None
            else [index for index, window in found.items() if window != Window(0, shape[index], 1)]
        )
    return None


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
    axis = axis_of(b, node, ranks[0]) or 0
    match op:
        case "Transpose":
            yield from (Lane({0: source}, index) for index, source in enumerate(permutation(b, node) or ()))
        case "Expand":
            shape, target = shape_of(first(node)) or (), b.sizes(node, "shape")
            for index in range(-ranks[0], 0) if target is not None else ():
                if shape[index] != 1 or [*[1] * ranks[0], *(target or ())][index] == 1:
                    yield Lane({0: index}, index)
        case "MatMul" | "MatMulInteger" | "QLinearMatMul":
            right = 3 if op == "QLinearMatMul" else 1
            if min(ranks[0], ranks[right]) >= 2:
                yield from (
                    Lane({0: index, right: index}, index, (0, right))
                    for index in range(-max(ranks[0], ranks[right]), -2)
                )
                yield from (Lane({0: -2}, -2), Lane({right: -1}, -1))
            elif ranks[right] == 1:
                yield from (Lane({0: index}, index) for index in range(ranks[0] - 1))
        case "Gemm":
            yield Lane({0: b.attribute(node, "transA"), 2: -2}, 0, [2])
            yield Lane({1: 1 - b.attribute(node, "transB"), 2: -1}, 1, [2])
        case "Gather" | "com.microsoft::GatherBlockQuantized":
            yield from (
                Lane({0: index}, index + (ranks[1] - 1) * (index > axis)) for index in range(ranks[0]) if index != axis
            )
            yield from (Lane({1: index}, axis + index) for index in range(ranks[1]))
        case "GatherND":
            shared = b.attribute(node, "batch_dims", 0)
            yield from (
                Lane({0: index, 1: index} if index < shared else {1: index}, index) for index in range(ranks[1] - 1)
            )
        case "GatherElements" | "ScatterElements":
            data, indices = (shape_of(operand) or () for operand in node.inputs[:2] if operand is not None)
            alike = (index for index, pair in enumerate(zip(data, indices, strict=False)) if pair[0] == pair[1])
            yield from (Lane(dict.fromkeys(range(len(ranks)), index), index) for index in alike if index != axis)
        case "OneHot":
            new = b.attribute(node, "axis") % (ranks[0] + 1)
            yield from (Lane({0: index}, index + (index >= new)) for index in range(ranks[0]))
        case "RNN" | "GRU" | "LSTM":
            index = 1 - b.attribute(node, "layout", 0)
            yield Lane({0: index, 4: 0, 5: index, 6: index}, (2 * index, index, index))
        case "Attention":
            yield Lane({0: 0, 1: 0, 2: 0, 3: -4, 4: 0, 5: 0, 6: 0}, 0, [3])
        case "RotaryEmbedding":
            yield Lane(dict.fromkeys((0, 3) if len(ranks) > 3 else (0, 1, 2), 0), 0)
        case "ai.onnx.ml::ArrayFeatureExtractor":
            yield from (Lane({0: index}, index) for index in range(ranks[0] - 1))
        case "Einsum":
            yield from _einsum_lanes(b.attribute(node, "equation"), ranks)


def _einsum_lanes(equation: str, ranks: list[int]) -> Iterator[Lane]:
    given, _, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    fillers = "".join(map(str, range(max(spare, default=0))))
    terms = [term.replace("...", fillers[len(fillers) - count :]) for term, count in zip(terms, spare, strict=False)]
    for index, label in enumerate(result.replace("...", fillers)):
        if all(term.count(label) <= 1 for term in terms):
            yield Lane({position: term.index(label) for position, term in enumerate(terms) if label in term}, index)
