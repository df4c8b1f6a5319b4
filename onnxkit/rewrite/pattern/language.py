"""The language in which a rule describes the nodes that it looks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn, Protocol, TypeAlias, overload

import numpy as np
import onnx

from onnxkit.errors import unknown_name
from onnxkit.graph import schemas
from onnxkit.graph.tensors import Array

Operand: TypeAlias = "Pattern | float | Sequence[float] | Array | None"


def _operator(name: str, reflected: bool = False) -> Callable[[Pattern, Operand], Pattern]:
    return lambda self, other: _call(name, *((other, self) if reflected else (self, other)))


class Pattern:
    """Stands for one value. Python's arithmetic builds the patterns of those ops, and `|` alternatives."""

    __array_ufunc__ = None  # so that `np.sqrt(2) * x` comes here

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __matmul__ = _operator("MatMul")

    def __neg__(self) -> Pattern:
        return Output(OpPattern("Neg", (self,), {}), 0)

    def __or__(self, other: Operand) -> Pattern:
        return Either((self, as_pattern(other)))

    def __ror__(self, other: Operand) -> Pattern:
        return Either((as_pattern(other), self))

    def __bool__(self) -> NoReturn:
        raise TypeError("a pattern is neither true nor false; write alternatives with `|`, and conditions in the rule")


@dataclass(frozen=True, eq=False)
class Variable(Pattern):
    name: str


@dataclass(frozen=True, eq=False)
class Absent(Pattern):
    pass


@dataclass(frozen=True, eq=False)
class Numbers(Pattern):
    """A constant with these values. Without an axis, it stands for any scalar that holds the number."""

    values: Array
    rounded: bool = False


@dataclass(frozen=True, eq=False)
class Capture(Pattern):
    variable: Variable
    kind: Literal["constant", "scalar", "many"]

    def __post_init__(self) -> None:
        _require_variable(self.variable, f"op.{self.kind}")


@dataclass(frozen=True, eq=False)
class Named(Pattern):
    variable: Variable
    inner: Pattern


@dataclass(frozen=True, eq=False)
class Shared(Pattern):
    inner: Pattern


@dataclass(frozen=True, eq=False)
class Either(Pattern):
    options: tuple[Pattern, ...]

    def __post_init__(self) -> None:
        if any(map(is_many, self.options)):
            raise TypeError("op.many stands directly among an op's inputs, and already matches none of them")


@dataclass(frozen=True, eq=False)
class OpPattern:
    """Stands for one node."""

    op: str
    inputs: tuple[Pattern, ...]
    arguments: Mapping[str, Any]
    other_attributes: Variable | None = None
    outputs: int = 0
    """How many the node has, or 0 for any number."""


@dataclass(frozen=True, eq=False)
class Output(Pattern):
    call: OpPattern
    index: int


def as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    if operand is None:
        return Absent()
    if (values := np.asarray(operand)).dtype.kind not in "biuf":
        hint = "; unpack the outputs of an op that has several" if isinstance(operand, tuple) else ""
        raise TypeError(f"an input in a pattern is a pattern, numbers or None, not {type(operand).__name__}{hint}")
    return Numbers(values)


def is_many(pattern: Pattern) -> bool:
    return isinstance(pattern, Capture) and pattern.kind == "many"


def children(pattern: Pattern) -> Sequence[Pattern]:
    match pattern:
        case Output(call):
            given = (*call.inputs, *call.arguments.values(), call.other_attributes)
            return [part for part in given if isinstance(part, Pattern)]
        case Either(options):
            return options
        case Named(variable, inner):
            return variable, inner
        case Shared(inner) | Capture(inner):
            return (inner,)
    return ()


def parts(patterns: Iterable[Pattern]) -> Iterator[Pattern]:
    """The patterns and everything inside them, once each."""
    pending, seen = list(patterns), set()
    while pending:
        if (pattern := pending.pop()) not in seen:
            seen.add(pattern)
            pending += children(pattern)
            yield pattern


def root_ops(pattern: object) -> frozenset[str]:
    """The ops at which the pattern can match."""
    match pattern:
        case Output(call):
            return frozenset({call.op})
        case Either(options):
            return frozenset().union(*map(root_ops, options))
        case Named(_, inner) | Shared(inner):
            return root_ops(inner)
    raise TypeError("a pattern must end in an op, such as op.Relu(x)")


def require_op(name: str, keywords: Iterable[str] = ()) -> None:
    """A misspelt op or attribute would never match, and nothing would say so."""
    if "::" in name or (name in schemas.RECENT_OPS and not onnx.defs.has(name)):
        return
    if not onnx.defs.has(name):
        raise TypeError(str(unknown_name("standard op", name, (schema.name for schema in onnx.defs.get_all_schemas()))))
    known: set[str] = set()
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        if known.issuperset(keywords):
            return
        if schema := schemas.schema(name, opset):
            known.update(schema.attribute_types, schema.inputs)
    for keyword in sorted(set(keywords) - known):
        raise TypeError(str(unknown_name(f"attribute or input of {name}", keyword, sorted(known))))


def _require_variable(given: object, taker: str) -> None:
    if not isinstance(given, Variable):
        raise TypeError(f"{taker} takes one of the pattern's variables, not {type(given).__name__}")


def _call(
    name: str, /, *inputs: Operand, outputs: int = 0, attributes: Variable | None = None, **arguments: Any
) -> Any:
    require_op(name, arguments)
    if attributes is not None:
        _require_variable(attributes, "attributes=")
    call = OpPattern(name, tuple(map(as_pattern, inputs)), arguments, attributes, outputs)
    return tuple(Output(call, index) for index in range(outputs)) if outputs else Output(call, 0)


class OpFactory(Protocol):
    """What `op.Name` is."""

    @overload
    def __call__(self, *inputs: Operand, outputs: int, **attributes: Any) -> tuple[Pattern, ...]: ...
    @overload
    def __call__(self, *inputs: Operand, **attributes: Any) -> Pattern: ...
    def __call__(self, *inputs: Operand, **attributes: Any) -> Any: ...


class Domain:
    """`domain.Name(*inputs, **attributes)` is the pattern for that op.

    An attribute is a value to match or a variable to capture, and those left out must have their defaults,
    unless `attributes=variable` collects them in a dict. `outputs=N` gives a tuple with a pattern per output.
    """

    def __init__(self, name: str) -> None:
        self._prefix = "" if name in ("", "ai.onnx") else f"{name}::"

    def __getattr__(self, op_type: str) -> OpFactory:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return partial(_call, self._prefix + op_type)


class Ops(Domain):
    """The standard ops, in capitals, and the other parts of a pattern, in lower case."""

    def domain(self, name: str) -> Domain:
        """The ops of another domain: `op.domain("com.example").Warp(x)`."""
        return Domain(name)

    def constant(self, variable: Variable) -> Pattern:
        """A constant, which the rule gets as a numpy array."""
        return Capture(variable, "constant")

    def scalar(self, variable: Variable) -> Pattern:
        """A constant with one element that adds no axis, which the rule gets as a Python number."""
        return Capture(variable, "scalar")

    def near(self, number: float) -> Pattern:
        """A mathematical constant, as the tensor's type rounds it. A bare number must match exactly."""
        return Numbers(np.asarray(number), rounded=True)

    def optional(self, pattern: Operand) -> Pattern:
        """An input that may be left out. Its variables are then None."""
        return as_pattern(pattern) | None

    def many(self, variable: Variable) -> Pattern:
        """Any number of inputs, as a list."""
        return Capture(variable, "many")

    def named(self, variable: Variable, pattern: Operand) -> Pattern:
        """Match `pattern`, and also capture its value."""
        _require_variable(variable, "op.named")
        return Named(variable, as_pattern(pattern))

    def shared(self, pattern: Pattern) -> Pattern:
        """Let the nodes of `pattern` have readers outside the match. They then stay in the graph."""
        return Shared(pattern)


op = Ops("")
