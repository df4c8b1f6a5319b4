"""The view of one node that an inference function gets, and the table of those functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import onnx_ir as ir

from onnxkit.graph.edges import attributes
from onnxkit.graph.schemas import Schema
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import Demand, Fact
from onnxkit.shapes.polynomial import Dim

if TYPE_CHECKING:
    from onnxkit.shapes.facts import Facts

T = TypeVar("T")
Inference: TypeAlias = Callable[["InferenceContext"], Fact | Sequence[Fact]]

INFERENCES: dict[tuple[str, str], Inference] = {}


def infers(*op_types: str, domain: str = "") -> Callable[[Inference], Inference]:
    def register(inference: Inference) -> Inference:
        INFERENCES.update({(domain, op_type): inference for op_type in op_types})
        return inference

    return register


class UnknownError(Exception):
    """An inference function needs something that is not known, or the node is malformed."""


def known(answer: T | None) -> T:
    if answer is None:
        raise UnknownError
    return answer


def require(condition: object) -> None:
    if not condition:
        raise UnknownError


def normalized(axis: int, rank: int) -> int:
    require(-rank <= axis < rank)
    return axis % rank


def normalized_axes(axes: Iterable[int], rank: int) -> list[int]:
    result = [normalized(axis, rank) for axis in axes]
    require(len(set(result)) == len(result))
    return result


class InferenceContext:
    """Asking for something unknown raises UnknownError, so that inference functions need no checks."""

    __slots__ = ("facts", "inputs", "node", "schema")

    def __init__(self, facts: Facts, node: ir.Node, schema: Schema | None) -> None:
        self.facts, self.node, self.schema = facts, node, schema
        self.inputs = [None if value is None else facts[value] for value in node.inputs]

    @property
    def since(self) -> int:
        """The opset in which the op last changed."""
        return known(self.schema).since

    @property
    def dtype(self) -> ir.DataType | None:
        return self.input(0).dtype

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int) -> Fact:
        return known(self.inputs[index] if index < len(self.inputs) else None)

    def shape(self, index: int = 0, min_rank: int = 0) -> Shape:
        shape = known(self.input(index).shape)
        require(len(shape) >= min_rank)
        return shape

    def attribute(self, name: str, default: Any = None) -> Any:
        if (given := attributes(self.node).get(name)) is not None:
            return known(given.value)
        return self.schema.defaults.get(name, default) if self.schema else default

    def sizes(self, name: str, default: Sequence[Dim] | None = None) -> Sequence[Dim]:
        """A list of integers, whether this opset passes it as an attribute or as an input."""
        return known(self.facts.sizes_argument(self.node, name, default))

    def ints(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        return known(dims.static(self.sizes(name, default)))

    def unknown(self, axis: int, output: int = 0) -> Dim:
        """A symbol of its own for one axis of an output."""
        return self.facts.size_of(self.node.outputs[output], axis)

    def unknown_shape(self, rank: int, output: int = 0) -> Shape:
        return tuple(self.unknown(axis, output) for axis in range(rank))

    def demand(self, left: Dim, relation: Any, right: Dim) -> None:
        """Note what the node needs in order to run at all."""
        if left != right:
            self.facts.note(Demand(self.node, left, relation, right))

    def same(self, left: Dim, right: Dim) -> Dim:
        """The simpler of two sizes that the node needs to be equal."""
        self.demand(left, "equals", right)
        return right if isinstance(right, int) else left

    def broadcast(self, *shapes: Shape) -> Shape:
        result = dims.broadcast_shapes(*shapes)
        for shape in shapes:
            if shape is not result:
                for size, full in zip(reversed(shape), reversed(result), strict=False):
                    if size != 1:
                        self.demand(size, "broadcasts with", full)
        return result
