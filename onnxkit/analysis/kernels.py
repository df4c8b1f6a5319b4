"""Ops on numpy arrays, with ONNX's arithmetic, for constant folding.

A kernel gets the node's attributes and the shape that inference proved for the result. It raises
ValueError where the result is undefined or runtimes differ, and the node is then left alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from onnxkit.graph.tensors import Array


@dataclass(frozen=True)
class KernelArgs:
    attributes: dict[str, Any]
    """The node's attributes with their defaults, and inputs such as `axes` that were attributes once."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _is_integer(array: Array) -> bool:
    return array.dtype.kind in "iu"


def _divide(left: Array, right: Array) -> Any:
    if not _is_integer(left):
        return np.divide(left, right)
    return (left - np.fmod(left, _nonzero(right))) // right


def _nonzero(divisor: Array) -> Array:
    if _is_integer(divisor) and not divisor.all():
        raise ValueError("integer division by zero")
    return divisor


def _modulo(args: KernelArgs, left: Array, right: Array) -> Any:
    if _is_integer(left) and not args.attributes["fmod"]:
        return np.mod(left, _nonzero(right))
    if not args.attributes["fmod"]:
        raise ValueError("runtimes differ on floored remainders of floats")
    return np.fmod(*map(_exact_in_double, (left, _nonzero(right))))


def _exact_in_double(array: Array) -> Array:
    """Runtimes do some integer arithmetic in floating point."""
    if _is_integer(array) and array.size and np.abs(array.astype(np.float64)).max() >= 2**53:
        raise ValueError("too large to be exact")
    return array


def _power(args: KernelArgs, base: Array, exponent: Array) -> Array:
    result = np.power(base.astype(np.float64), exponent.astype(np.float64))
    return _cast(args, result) if _is_integer(base) else result


def _cast(args: KernelArgs, array: Array, *like: Array) -> Array:
    if args.dtype.kind in "iu" and array.dtype.kind not in "iub":
        limits = np.iinfo(args.dtype)
        wide = array.astype(np.float64)
        if not ((wide > max(limits.min - 1, -(2**53))) & (wide < min(limits.max + 1, 2**53))).all():
            raise ValueError("out of range, so the result is undefined")
    return array.astype(args.dtype)


def _slice(args: KernelArgs, array: Array, *bounds: Array) -> Array:
    starts = args.attributes["starts"]
    index = [slice(None)] * array.ndim
    axes = args.attributes.get("axes", range(len(starts)))
    steps = args.attributes.get("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, args.attributes["ends"], steps, strict=True):
        index[axis] = slice(start, end, step)
    return array[tuple(index)]


def _clip(args: KernelArgs, array: Array, *bounds: Array) -> Array:
    low, high = args.attributes.get("min"), args.attributes.get("max")
    if any(bound != bound for bound in (low, high)):
        raise ValueError("runtimes differ on a bound that is NaN")
    if np.isinf(array.astype(np.float64)).any() and None in (low, high):
        raise ValueError("runtimes differ on whether a missing bound is finite")
    array = array if low is None else np.maximum(array, np.asarray(low, array.dtype))
    return array if high is None else np.minimum(array, np.asarray(high, array.dtype))


def _pad(args: KernelArgs, array: Array, *rest: Array) -> Array:
    pads = args.attributes["pads"]
    widths = [(0, 0)] * array.ndim
    for index, axis in enumerate(args.attributes.get("axes", range(array.ndim))):
        widths[axis] = pads[index], pads[index + len(pads) // 2]
    if args.attributes["mode"] != "constant":
        return np.pad(array, widths, args.attributes["mode"])
    return np.pad(array, widths, constant_values=args.attributes.get("constant_value", args.attributes.get("value", 0)))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(args: KernelArgs, array: Array, *axes: Array) -> Any:
        if not array.size or args.attributes.get("noop_with_empty_axes") or np.isnan(array).any():
            raise ValueError("runtimes differ")
        wide = array if array.dtype == bool else _exact_in_double(array).astype(np.float64)
        return _cast(args, np.asarray(function(wide, tuple(args.attributes.get("axes", ())) or None)))

    return kernel


def _cumulative_sum(args: KernelArgs, array: Array, axis: Array) -> Array:
    if args.attributes["exclusive"] or args.attributes["reverse"]:
        raise ValueError("only the plain sum is folded")
    return np.cumsum(array, axis.item(), array.dtype)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda args, *arrays: function(*arrays)


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda args, array: function(array.astype(np.float64))


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda args, *arrays: reduce(function, arrays)


MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda args, array, *_: array.reshape(args.shape)),
    "Transpose": lambda args, array: array.transpose(args.attributes.get("perm")),
    "Expand": lambda args, array, shape: np.broadcast_to(array, args.shape),
    "Tile": lambda args, array, repeats: np.tile(array, repeats),
    "Concat": lambda args, *arrays: np.concatenate(arrays, args.attributes["axis"]),
    "Slice": _slice,
    "Gather": lambda args, array, indices: array.take(indices, args.attributes["axis"]),
    "Where": _plain(np.where),
}
"""Kernels that only move elements, and so work on every type."""

_AS_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative},
    **{"Abs": np.abs, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sqrt": np.sqrt, "Sign": np.sign},
    **{"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor},
    **{"Equal": np.equal, "Less": np.less, "Greater": np.greater, "IsNaN": np.isnan},
    **{"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal, "MatMul": np.matmul},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
}
_ROUNDED_ONCE: dict[str, Callable[..., Any]] = {
    **{"Exp": np.exp, "Log": np.log, "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Tanh": np.tanh},
    **{"Atan": np.arctan, "Reciprocal": np.reciprocal, "Erf": np.vectorize(math.erf, [np.float64])},
    **{"Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Softplus": lambda x: np.logaddexp(x, 0)},
}

ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _plain(function) for name, function in _AS_IN_NUMPY.items()},
    **{name: _in_double(function) for name, function in _ROUNDED_ONCE.items()},
    "Sum": _variadic(np.add),
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Relu": lambda args, array: np.maximum(array, np.zeros((), array.dtype)),
    "Mod": _modulo,
    "Pow": _power,
    "Cast": _cast,
    "Clip": _clip,
    "Pad": _pad,
    "CumSum": _cumulative_sum,
    "Trilu": lambda args, array, *k: (np.triu if args.attributes["upper"] else np.tril)(
        array, *(offset.item() for offset in k)
    ),
    "Range": lambda args, start, limit, delta: start.item() + np.arange(args.shape[0]) * delta.item(),
    "ConstantOfShape": lambda args, shape: np.full(
        args.shape, args.attributes["value"].numpy().reshape(()) if "value" in args.attributes else 0
    ),
    "ReduceSum": _reduction(np.sum),
    "ReduceProd": _reduction(np.prod),
    "ReduceMean": _reduction(np.mean),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceL2": _reduction(lambda array, axes: np.sqrt(np.sum(array * array, axes))),
}


INEXACT = frozenset({*_ROUNDED_ONCE, "Pow", "MatMul", "ReduceSum", "ReduceProd", "ReduceMean", "ReduceL2"})
"""On floats, the last digit of these depends on the kernel."""
