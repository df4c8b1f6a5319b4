"""Runs one step over the first axis of some tensors, by writing each step out or as a Scan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.rewrite import Builder
from onnxkit.rules.lowering.sizes import Size, known_shape, known_type, reshaped, size_of, size_vector
from onnxkit.shapes import dims

_LONGEST_UNROLLED = 128
_MOST_STORED_ZEROS = 1 << 16


class StepResult(NamedTuple):
    states: list[ir.Value]
    outputs: list[ir.Value]
    """Of one step, or of all steps stacked along a new first axis."""


StepFunction: TypeAlias = Callable[[list[ir.Value], list[ir.Value]], StepResult]
"""Takes the states, and one slice of each sequence."""


def zeros(b: Builder, dtype: ir.DataType, *sizes: Size) -> ir.Value:
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) == len(sizes) and math.prod(numbers) <= _MOST_STORED_ZEROS:
        return b.constant(np.zeros(numbers, dtype.numpy()))
    return b.Expand(b.constant(0, dtype), size_vector(b, *sizes))


def stacked(b: Builder, values: Sequence[ir.Value], axis: int = 0) -> ir.Value:
    parts = [b.Unsqueeze(value, axes=[axis]) for value in values]
    return b.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


def flipped(b: Builder, x: ir.Value, axis: int = 0) -> ir.Value:
    if isinstance(size := known_shape(b, x)[axis], int):
        return x if size == 1 else b.Gather(x, np.arange(size)[::-1].copy(), axis=axis)
    return b.Slice(x, starts=[-1], ends=[-dims.LARGEST_SIZE], axes=[axis], steps=[-1])


def unrolled(
    b: Builder, step: StepFunction, states: list[ir.Value], sequences: list[ir.Value], length: int
) -> StepResult:
    outputs = []
    for index in range(length):
        states, results = step(states, [b.Gather(sequence, index) for sequence in sequences])
        outputs.append(results)
    return StepResult(states, [stacked(b, column) for column in zip(*outputs, strict=True)])


def scanned(b: Builder, step: StepFunction, states: list[ir.Value], sequences: list[ir.Value]) -> StepResult:
    """Unrolled if the length is fixed and short. The states keep their shapes, and so do the step's outputs."""
    length = size_of(b, sequences[0], 0)
    if isinstance(length, int) and 0 < length <= _LONGEST_UNROLLED:
        return unrolled(b, step, states, sequences, length)
    count = len(states)

    def build(*inputs: ir.Value) -> list[ir.Value]:
        after, outputs = step(list(inputs[:count]), list(inputs[count:]))
        return [*after, *outputs]

    inputs = [(known_type(b, state), known_shape(b, state)) for state in states]
    inputs += [(known_type(b, sequence), known_shape(b, sequence)[1:]) for sequence in sequences]
    body = b.body(inputs, build)
    shapes = [known_shape(b, value) for value in body.outputs[count:]]
    results = b.Scan(*states, *sequences, body=body, num_scan_inputs=len(sequences), outputs=len(body.outputs))
    # No sizes are inferred for what a Scan stacks, and later lowerings need them.
    measured = {size: (state, axis) for state in states for axis, size in enumerate(known_shape(b, state))}
    outputs = [
        reshaped(b, result, length, *(size if isinstance(size, int) else size_of(b, *measured[size]) for size in shape))
        for result, shape in zip(results[count:], shapes, strict=True)
    ]
    return StepResult(list(results[:count]), outputs)
