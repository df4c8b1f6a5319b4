"""Finds the integer formula of a size that a model computes in floats, such as `floor(n * 0.7)`.

Rounding makes such a formula wrong for some large sizes. So it is found only for a size with a bound, by trying all.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, traits
from onnxkit.graph.tensors import Array
from onnxkit.shapes import dims
from onnxkit.shapes.context import UnknownError, known, require
from onnxkit.shapes.polynomial import Dim, bounds

if TYPE_CHECKING:
    from onnxkit.shapes.facts import Facts

_MOST_TRIED = 1 << 20
_DENOMINATORS = (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 64, 100, 128, 160, 256, 320, 512)
_DEEPEST = 12
_IN_NUMPY: dict[str, Callable[..., Array]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Neg": np.negative},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Abs": np.abs, "Sign": np.sign, "Identity": np.asarray},
}

Function: TypeAlias = Callable[[Array], Array]


def is_small(size: Dim) -> bool:
    low, high = bounds(size)
    return low >= -_MOST_TRIED and high <= _MOST_TRIED


def fitted(size: Dim, function: Function) -> Dim:
    """`(a * size + b) // c`, if that equals the function at every value of the size. Raises UnknownError."""
    require(is_small(size))
    low, high = map(int, bounds(size))
    every = np.arange(low, high + 1)
    with np.errstate(all="ignore"):
        wanted = function(every).astype(np.int64)
    slope = Fraction(int(wanted[-1] - wanted[0]), max(high - low, 1))
    for denominator in _DENOMINATORS:
        numerator = round(slope * denominator)
        offset = int((wanted * denominator - every * numerator).max())
        if ((every * numerator + offset) // denominator == wanted).all():
            return dims.floor_divide(size * numerator + offset, denominator)
    raise UnknownError


def truncated(facts: Facts, value: ir.Value) -> Dim:
    """A lone float that is computed from one size and constants, as an integer. Raises UnknownError."""
    sources: set[Dim] = set()
    function = _as_function(facts, value, sources, _DEEPEST)
    require(len(sources) == 1)
    return fitted(sources.pop(), function)


def _as_function(facts: Facts, value: ir.Value, sources: set[Dim], depth: int) -> Function:
    """The value as a function of the size that it comes from, which is added to `sources`."""
    fact = facts[value]
    require(depth > 0 and dims.static(fact.shape) in ([], [1]))
    dtype = known(fact.dtype).numpy()
    if (tensor := constants.tensor_of(value)) is not None:
        return lambda _: tensor.numpy()
    if fact.elements is not None:
        require(is_small(fact.elements[0]))
        sources.add(fact.elements[0])
        return lambda sizes: sizes
    node = known(value.producer())
    is_copy = node.op_type == "Cast" or node.op_type in traits.VIEW_OPS
    require(not node.domain and dtype.kind == "f" and (is_copy or node.op_type in _IN_NUMPY))
    inputs = node.inputs[:1] if is_copy else node.inputs
    operands = [_as_function(facts, known(operand), sources, depth - 1) for operand in inputs]
    compute = _IN_NUMPY["Identity" if is_copy else node.op_type]
    return lambda sizes: compute(*(operand(sizes) for operand in operands)).astype(dtype)
