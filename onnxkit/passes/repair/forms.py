"""Repairs nodes that are written for another opset than their model's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, schemas, walk
from onnxkit.passes.opset import convert_opset
from onnxkit.rewrite import VERBATIM, Builder, Rewriter
from onnxkit.targets.releases import installed

_EARLY_IN_ONNXRUNTIME = frozenset({"LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu"})
"""It has these at opsets before the standard does."""
_REMOVED = frozenset({"Scatter", "Upsample"})


def fit_nodes_to_the_opset(model: ir.Model) -> Iterator[str]:
    """A node in another version's form is converted. For an op that the opset does not have yet, the model is."""
    if not schemas.OLDEST_OPSET <= model.opset_imports.get("", 0) <= schemas.NEWEST_OPSET:
        return
    misfits = _misfits(model)
    yield from _converted(model, {node: own for node, own in misfits.items() if not _is_too_new(node, model)})
    for needed in sorted({own for node, own in misfits.items() if node.graph is not None and _is_too_new(node, model)}):
        waiting = {node: own for node, own in _misfits(model).items() if own == needed and _is_too_new(node, model)}
        if waiting:
            yield from raised_for(model, next(iter(waiting)), needed) or _converted(model, waiting)


def raised_for(model: ir.Model, node: ir.Node, opset: int) -> list[str]:
    """Convert the model to the opset that this node needs. Returns what was done, or nothing if it cannot be."""
    old, subject = model.opset_imports[""], walk.describe(node)
    try:
        convert_opset(model, opset)
    except OptionError:
        return []
    return [f"converted the model from opset {old} to {opset}, which {subject} needs"]


def _is_too_new(node: ir.Node, model: ir.Model) -> bool:
    return not onnx.defs.has(node.op_type, model.opset_imports[""])


def _misfits(model: ir.Model) -> dict[ir.Node, int]:
    """The nodes that do not fit their op at the model's opset, each with the nearest opset at which it does."""
    opset, found = model.opset_imports[""], {}
    for node in walk.nodes(model.graph):
        if node.domain or _fits(node, opset) or _is_tolerated(node, opset) or _scales_groups(node):
            continue
        by_distance = sorted(range(1, installed().newest_opset + 1), key=lambda other: abs(other - opset))
        if (own := next((other for other in by_distance if _fits(node, other)), None)) is not None:
            found[node] = own
    return found


def _fits(node: ir.Node, opset: int) -> bool:
    schema = schemas.schema(node.op_type, opset)
    return schema is not None and schema.fits(node) and _has_form_of(node, opset)


def _has_form_of(node: ir.Node, opset: int) -> bool:
    """The differences between versions that a schema does not show."""
    match node.op_type:
        case "Split":
            return opset < 18 or len(walk.operands(node)) > 1 or "num_outputs" in node.attributes
        case "Resize":
            return opset < 11 or len(node.inputs) > 2
        case "GridSample":
            mode = node.attributes.get_string("mode") or "nearest"
            return mode == "nearest" or mode.startswith("bi") == (opset < 20)
    return True


def _scales_groups(node: ir.Node) -> bool:
    """Whether the node may be a GroupNormalization of opset 18, which the standard has withdrawn."""
    if node.op_type != "GroupNormalization" or len(node.inputs) < 2 or node.inputs[1] is None:
        return False
    scale = constants.tensor_of(node.inputs[1])
    return scale is None or scale.size == node.attributes.get_int("num_groups")


def _is_tolerated(node: ir.Node, opset: int) -> bool:
    """Whether onnxruntime runs the node although the op has no current schema at this opset."""
    if schemas.schema(node.op_type, opset) is not None:
        return False
    is_deprecated = onnx.defs.has(node.op_type, opset)
    return node.op_type not in _REMOVED if is_deprecated else node.op_type in _EARLY_IN_ONNXRUNTIME


def _converted(model: ir.Model, nodes: dict[ir.Node, int]) -> Iterator[str]:
    """A node that does not convert stays, and the checker then says what is wrong with it."""
    opset, counts = model.opset_imports[""], Counter[tuple[str, int]]()
    for node, own in nodes.items():
        if walk.subgraphs(node):
            continue
        with Rewriter(model, VERBATIM) as rewriter:  # each sees the facts that those before it have brought
            b = rewriter.at(node)
            alone, fed = _alone(b, node, own)
            try:
                convert_opset(alone, opset)
            except OptionError:
                continue
            results = [value for value in node.outputs if value.name]
            rewriter.replace(dict(zip(results, b.inline(alone.graph, *fed), strict=True)))
        counts[node.op_type, own] += 1
    for (op, own), count in counts.items():
        subject = f"{count} {op} nodes" if count > 1 else f"one {op} node"
        yield f"rewrote {subject} from the form of opset {own} to that of {opset}"


def _alone(b: Builder, node: ir.Node, opset: int) -> tuple[ir.Model, list[ir.Value]]:
    """A model of a copy of the node, and the values that its inputs stand for. Integer settings stay constants."""
    copies: dict[ir.Value, ir.Value] = {}
    for value in dict.fromkeys(walk.operands(node)):
        tensor, dtype, shape = b.tensor(value), b.dtype(value), b.shape(value)
        if tensor is not None and value is not node.inputs[0] and len(tensor.shape) < 2:
            copies[value] = constants.new_constant(ir.Tensor(tensor.numpy()), value.name)
        else:
            sizes = None if shape is None else ir.Shape([size if isinstance(size, int) else None for size in shape])
            copies[value] = ir.Value(name=value.name, type=ir.TensorType(dtype) if dtype else None, shape=sizes)
    fed = [value for value, copy in copies.items() if copy.const_value is None]
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    inputs = [None if value is None else copies[value] for value in node.inputs]
    graph = ir.Graph(
        [copies[value] for value in fed],
        [value for value in outputs if value.name],
        nodes=[ir.Node("", node.op_type, inputs, edges.attributes(node).values(), outputs=outputs, name=node.name)],
        initializers=[copy for copy in copies.values() if copy.const_value is not None],
        opset_imports={"": opset},
    )
    return ir.Model(graph, ir_version=10), fed
