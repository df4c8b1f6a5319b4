"""The kind of a node: its op, and each trait by which an engine may take one such node and refuse another.

A trait is a phrase that can follow the op's name in a message, such as `on int64` or `with mode reflect`. The stored
tables hold these phrases, so they must be probed again if one changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas, traits, walk
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import symbols

_MOST_AXES_TOLD_APART = 6
_LONGEST_SIZE_SEARCH = 32
_LAYER_NORMALIZATION_SINCE = 17
"""Before this opset the op is onnxruntime's own, although its optimisers write it in the standard domain."""
_COUNTS = frozenset(
    {"axis", "batch_axis", "block_size", "blocksize", "hidden_size", "k", "num_groups", "num_outputs", "size"}
    | {"K", "N", "num_heads", "q_num_heads", "kv_num_heads", "output_height", "output_width"}
)
"""Integer attributes that hold a size or a place, where the others choose a behaviour."""
_IGNORED = frozenset(
    {
        "epsilon",
        "momentum",
        "seed",
        "kernel_shape",
        "perm",
        "start",
        "end",
        "ignore_index",
        "stash_type",
        "to",
        "value",
        "equation",
        "axes",
    }
)
_RANKED_INPUTS = {
    **dict.fromkeys(("Gather", "GatherND", "ScatterND", "MatMul", "PRelu", "LayerNormalization"), (0, 1)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RMSNormalization"), (1,)),
    "Attention": (3,),
}
"""The inputs whose own rank matters, beside the node's greatest."""


@dataclass(frozen=True)
class Kind:
    op: str
    """Written `domain::Op` outside the standard domain."""
    traits: frozenset[str] = frozenset()


def at_version(op: str, opset: int) -> str | None:
    schema = schemas.schema(op, opset)
    return None if schema is None else f"at version {schema.since}"


def on_type(dtype: ir.DataType) -> str:
    return f"on {dtype.name.lower()}"


def between_pairs(dtype: ir.DataType) -> str:
    """The trait of a quantised op. It takes the place of `on float`, since an engine has other kernels for it."""
    return f"between pairs of {dtype.name.lower()}"


def data_input(node: ir.Node) -> ir.Value | None:
    """The input whose type a table means: the first, except that Where chooses between the later ones."""
    inputs = node.inputs[1:] if node.op_type == "Where" else node.inputs
    return inputs[0] if inputs else None


def kind_of(facts: Facts, node: ir.Node) -> Kind:
    schema = facts.schema(node)
    found = {
        *_types(facts, node, schema),
        *_ranks(facts, node, schema),
        *_inputs(facts, node, schema),
        *_outputs(node, schema),
        *_attributes(facts, node, schema),
    }
    if schema is not None:
        found.add(f"at version {schema.since}")
        found.update(_contents(facts, node))
    is_early_norm = walk.op_name(node) == "LayerNormalization" and facts.opset < _LAYER_NORMALIZATION_SINCE
    return Kind("com.microsoft::LayerNormalization" if is_early_norm else walk.op_name(node), frozenset(found))


def _input_name(schema: schemas.Schema | None, index: int) -> str:
    return schema.inputs[index] if schema is not None and index < len(schema.inputs) else f"input {index}"


def _is_variadic(schema: schemas.Schema | None) -> bool:
    return schema is not None and schema.max_inputs > len(schema.inputs)


def _types(facts: Facts, node: ir.Node, schema: schemas.Schema | None) -> Iterator[str]:
    data = data_input(node)
    dtype = None if data is None else facts[data].dtype
    if (integers := _quantized_type(facts, node)) is not None:
        yield between_pairs(integers)
    elif dtype is not None:
        yield on_type(dtype)
    if node.outputs and (result := facts[node.outputs[0]].dtype) not in (None, dtype):
        yield f"to {result.name.lower()}"
    for index, value in enumerate(node.inputs):
        if value is None or value is data or _is_variadic(schema) or (other := facts[value].dtype) in (None, dtype):
            continue
        has_one_type = schema is not None and len(schema.allowed_types.get(schema.type_variable(index), ())) < 2
        if not has_one_type:
            yield f"with {other.name.lower()} {_input_name(schema, index)}"


def _quantized_type(facts: Facts, node: ir.Node) -> ir.DataType | None:
    """The integers that the node computes on, if its data is dequantised and its floats are quantised again."""
    data = data_input(node)
    source = None if data is None else data.producer()
    if source is None or source.op_type != "DequantizeLinear" or node.op_type in traits.PAIR_OPS:
        return None
    floats = (value for value in node.outputs if (facts[value].dtype or ir.DataType.FLOAT).is_floating_point())
    if not all(_is_read_only_by("QuantizeLinear", value) for value in floats):
        return None
    return facts[walk.operands(source)[0]].dtype


def _is_read_only_by(op: str, value: ir.Value) -> bool:
    return {reader.op_type for reader in edges.readers(value)} == {op}


def _axes(rank: int) -> str:
    if rank >= _MOST_AXES_TOLD_APART:
        return f"{_MOST_AXES_TOLD_APART} or more axes"
    return "1 axis" if rank == 1 else f"{rank} axes"


def _ranks(facts: Facts, node: ir.Node, schema: schemas.Schema | None) -> Iterator[str]:
    shapes = [facts[value].shape for value in (*node.inputs, *node.outputs) if value is not None]
    if ranks := [len(shape) for shape in shapes if shape is not None]:
        yield f"on {_axes(max(ranks))}"
    for index in _RANKED_INPUTS.get(walk.op_name(node), ()):
        value = node.inputs[index] if index < len(node.inputs) else None
        if value is not None and (shape := facts[value].shape) is not None:
            yield f"with {_input_name(schema, index)} of {_axes(len(shape))}"
    if node.op_type in traits.BROADCAST_OPS and len(set(filter(None, shapes))) > 1:
        yield "with broadcasting"  # of more than a scalar
    if any(shape is not None and 0 in shape for shape in shapes[:1]):
        yield "on an empty tensor"


def holds_sizes(facts: Facts, value: ir.Value) -> bool:
    """Whether the value is computed from the sizes of tensors alone. Engines work such values out apart from data."""
    if (elements := facts[value].elements) is None:
        return False
    origins = (facts.origins[symbol] for size in elements for symbol in symbols(size))
    return all(axis is not None or _follows_from_sizes(source) for source, axis in origins)


def _follows_from_sizes(value: ir.Value) -> bool:
    """Inference loses track of a size in a Cast to a narrower type or to a float, though it is still no data."""
    reached = [value]
    for current in reached:
        source = current.producer()
        if constants.tensor_of(current) is not None or (source and walk.op_name(source) in traits.SIZE_OPS):
            continue
        if source is None or schemas.draws_random_numbers(source) or len(reached) > _LONGEST_SIZE_SEARCH:
            return False
        reached += [operand for operand in walk.operands(source) if operand not in reached]
    return True


def _will_be_folded(value: ir.Value) -> bool:
    """Whether a rule is building the value from constants."""
    source = value.producer()
    if source is None or source.graph is not None or schemas.draws_random_numbers(source):
        return False
    is_pure = source.op_type not in traits.PAIR_OPS and not walk.subgraphs(source)
    return is_pure and all(constants.tensor_of(operand) is not None for operand in walk.operands(source))


def _inputs(facts: Facts, node: ir.Node, schema: schemas.Schema | None) -> Iterator[str]:
    if _is_variadic(schema):
        yield ("with one input", "with two inputs", "with several inputs")[min(len(node.inputs), 3) - 1]
        if node.op_type == "Loop" and None in node.inputs[1:2]:
            yield "without cond"
        return
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        if constants.tensor_of(value) is not None or _will_be_folded(value):
            yield f"with constant {_input_name(schema, index)}"
        elif holds_sizes(facts, value):
            yield f"with sizes as {_input_name(schema, index)}"
        else:
            yield f"with variable {_input_name(schema, index)}"
    for index in schema.optional_inputs if schema is not None else ():
        if index >= len(node.inputs) or node.inputs[index] is None:
            yield f"without {_input_name(schema, index)}"


def _outputs(node: ir.Node, schema: schemas.Schema | None) -> Iterator[str]:
    if schema is not None and schema.max_outputs > len(schema.raw.outputs):
        if node.op_type == "If" and len(node.outputs) > 1:
            yield "with several outputs"
        return
    for index, value in enumerate(node.outputs[1:], 1):
        if value.name or node.graph is None:  # a node that is being built has no names yet
            yield f"with the output {schema.raw.outputs[index].name if schema is not None else index}"


def _attributes(facts: Facts, node: ir.Node, schema: schemas.Schema | None) -> Iterator[str]:
    defaults: dict[str, Any] = schema.defaults if schema is not None else {}
    given = {name: attribute.value for name, attribute in edges.attributes(node).items()}
    for name, value in (defaults | given).items():
        if name == "axis":
            yield from _axis(facts, node, value)
        elif name in _IGNORED or name in _COUNTS:
            continue
        elif name == "group":
            yield "with one group" if value == 1 else "with groups"
        elif isinstance(value, (str, int)):
            yield f"with {name} {value}"
        elif isinstance(value, float) and value != defaults.get(name):
            yield f"with another {name}"
        elif isinstance(value, (list, tuple)) and name != "pads":
            neutral = 1 if name in ("strides", "dilations") else 0
            if any(item != neutral for item in value) and list(value) != list(defaults.get(name, ())):
                yield f"with {name}"
    if given.get("start") or "end" in given:
        yield "of some axes"
    if block := given.get("block_size"):
        yield "in blocks"
        if node.op_type in traits.PAIR_OPS and _has_partial_block(facts, node, given.get("axis", 1), block):
            yield "with a partial block"


def _has_partial_block(facts: Facts, node: ir.Node, axis: int, block: int) -> bool:
    shape = facts[walk.operands(node)[0]].shape or ()
    return -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int) and size % block != 0


def _axis(facts: Facts, node: ir.Node, axis: object) -> Iterator[str]:
    shape = facts[node.inputs[0]].shape if node.inputs and node.inputs[0] is not None else None
    if not isinstance(axis, int) or not shape:
        return
    if axis < 0:
        yield "with a negative axis"
    place = axis + len(shape) if axis < 0 else axis
    yield f"along {'the last' if place >= len(shape) - 1 else 'the first' if place == 0 else 'an inner'} axis"


def _contents(facts: Facts, node: ir.Node) -> Iterator[str]:
    """The traits that lie in the numbers of a setting, be it an attribute or a constant input."""

    def numbers(name: str) -> list[int]:
        return dims.static(facts.sizes_argument(node, name)) or []

    if any(pads := numbers("pads")):
        yield "with pads"
        if min(pads) < 0:
            yield "with negative pads"
        if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
            yield "with uneven pads"
    if set(steps := numbers("steps")) - {1}:
        yield "with negative steps" if min(steps) < 0 else "with steps"
    if len(axes := numbers("axes")) > 1:
        yield "along several axes"
    if min(axes, default=0) < 0:
        yield "with a negative axis"
    if min(numbers("indices"), default=0) < 0:
        yield "with negative indices"
    if node.op_type == "If" and walk.operands(node)[0].producer() is not None:
        yield "with a computed condition"
    if node.op_type == "Einsum":
        yield from _equation(edges.attributes(node)["equation"].value)
    if node.op_type in traits.COMPARISON_OPS and all(map(_counts_positions, walk.operands(node))):
        yield "of positions"
    if node.op_type in traits.PAIR_OPS:
        yield "in a pair" if _is_paired(facts, node) else "outside a pair"
        if _has_offset(node):
            yield "with a zero point that is not 0"


def _counts_positions(value: ir.Value) -> bool:
    """Whether the value is a Range in some shape. tract reasons about masks that are made of those, and errs."""
    source = value.producer()
    while source is not None and walk.op_name(source) in {*traits.VIEW_OPS, "Cast", "Expand"}:
        source = walk.operands(source)[0].producer()
    return source is not None and walk.op_name(source) == "Range"


def _is_paired(facts: Facts, node: ir.Node) -> bool:
    """Whether a Q or a DQ only gives the type of a quantised op's tensor, which is all that accelerators take."""
    data, result = walk.operands(node)[0], node.outputs[0]
    if node.op_type == "QuantizeLinear":
        return _is_read_only_by("DequantizeLinear", result)
    if constants.tensor_of(data) is not None:
        return edges.is_read(result) and all(_quantized_type(facts, reader) for reader in edges.readers(result))
    return (source := data.producer()) is not None and source.op_type == "QuantizeLinear"


def _equation(equation: str) -> Iterator[str]:
    operands, arrow, _ = equation.replace(" ", "").partition("->")
    if "..." in equation:
        yield "with an ellipsis"
    if not arrow:
        yield "with an implicit result"
    terms = operands.replace("...", "").split(",")
    if any(len(set(term)) < len(term) for term in terms):
        yield "with a diagonal"
    if len({term[:-2] for term in terms}) > 1:
        yield "with unlike batch axes"


def _has_offset(node: ir.Node) -> bool:
    zero_point = node.inputs[2] if len(node.inputs) > 2 else None
    tensor = None if zero_point is None else constants.tensor_of(zero_point)
    return tensor is not None and any(tensor.tobytes())
