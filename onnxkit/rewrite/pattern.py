"""The language in which a rule describes the nodes that it looks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

Operand: TypeAlias = "Pattern | float | Sequence[float] | None"


class Pattern:
    """Stands for one value. Arithmetic builds Add, Sub, Mul, Div, Pow and Neg patterns, and `|` alternatives."""

    def __or__(self, other: Operand) -> Pattern:
        return Either((self, as_pattern(other)))

    def __add__(self, other: Operand) -> Pattern:
        return _operator("Add", self, other)

    def __radd__(self, other: Operand) -> Pattern:
        return _operator("Add", other, self)

    def __sub__(self, other: Operand) -> Pattern:
        return _operator("Sub", self, other)

    def __rsub__(self, other: Operand) -> Pattern:
        return _operator("Sub", other, self)

    def __mul__(self, other: Operand) -> Pattern:
        return _operator("Mul", self, other)

    def __rmul__(self, other: Operand) -> Pattern:
        return _operator("Mul", other, self)

    def __truediv__(self, other: Operand) -> Pattern:
        return _operator("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Pattern:
        return _operator("Div", other, self)

    def __pow__(self, other: Operand) -> Pattern:
        return _operator("Pow", self, other)

    def __neg__(self) -> Pattern:
        return _operator("Neg", self)


@dataclass(frozen=True, eq=False)
class Variable(Pattern):
    name: str


@dataclass(frozen=True, eq=False)
class Absent(Pattern):
    pass


@dataclass(frozen=True, eq=False)
class Number(Pattern):
    value: float | Sequence[float]
    rounded: bool = False


@dataclass(frozen=True, eq=False)
class Capture(Pattern):
    variable: Variable
    kind: Literal["array", "scalar", "many"]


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


@dataclass(frozen=True, eq=False)
class Call:
    """Stands for one node."""

    op: str
    inputs: tuple[Pattern, ...]
    arguments: Mapping[str, Any]
    other_attributes: Variable | None


@dataclass(frozen=True, eq=False)
class Output(Pattern):
    call: Call
    index: int


def as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return Absent() if operand is None else Number(operand)


def _operator(name: str, *operands: Operand) -> Pattern:
    return Output(Call(name, tuple(map(as_pattern, operands)), {}, None), 0)


def root_ops(pattern: Pattern) -> frozenset[str]:
    """The ops at which the pattern can match."""
    match pattern:
        case Output(call):
            return frozenset({call.op})
        case Either(options):
            return frozenset().union(*map(root_ops, options))
        case Named(_, inner) | Shared(inner):
            return root_ops(inner)
    raise TypeError("a pattern must end in an op, such as op.Relu(x)")


class Domain:
    """`domain.Name(*inputs, **attributes)` is the pattern for that op.

    An attribute is a value to match or a variable to capture, and those left out must have their defaults,
    unless `attributes=variable` collects them in a dict. `outputs=N` gives a tuple with a pattern per output.
    """

    def __init__(self, name: str) -> None:
        self._prefix = f"{name}::" if name else ""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return partial(_call, self._prefix + op_type)


def _call(
    name: str, /, *inputs: Operand, outputs: int = 0, attributes: Variable | None = None, **arguments: Any
) -> Any:
    call = Call(name, tuple(map(as_pattern, inputs)), arguments, attributes)
    return tuple(Output(call, index) for index in range(outputs)) if outputs else Output(call, 0)


class Ops(Domain):
    """The standard ops, in capitals, and the other parts of a pattern, in lower case."""

    def domain(self, name: str) -> Domain:
        """The ops of another domain: `op.domain("com.example").Warp(x)`."""
        return Domain(name)

    def constant(self, variable: Variable) -> Pattern:
        """A constant, which the rule gets as a numpy array."""
        return Capture(variable, "array")

    def scalar(self, variable: Variable) -> Pattern:
        """A constant with one element that adds no axis, which the rule gets as a Python number."""
        return Capture(variable, "scalar")

    def near(self, number: float) -> Pattern:
        """A mathematical constant, as the tensor's type rounds it. A bare number must match exactly."""
        return Number(number, rounded=True)

    def optional(self, pattern: Pattern) -> Pattern:
        """An input that may be left out. Its variables are then None."""
        return pattern | None

    def many(self, variable: Variable) -> Pattern:
        """All remaining inputs, as a list."""
        return Capture(variable, "many")

    def named(self, variable: Variable, pattern: Pattern) -> Pattern:
        """Match `pattern`, and also capture its value."""
        return Named(variable, pattern)

    def shared(self, pattern: Pattern) -> Pattern:
        """Let the nodes of `pattern` have readers outside the match. They then stay in the graph."""
        return Shared(pattern)


op = Ops("")
