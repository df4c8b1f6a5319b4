"""LSTM, GRU and RNN: first in their plainest form, and else as the arithmetic of their cells."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from onnxkit.analysis.slices import split
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.heads import as_index, places
from onnxkit.rules.lowering.numbers import is_blamed, rebuilt
from onnxkit.rules.lowering.quantization import IntegerGrid, legal_cast, rounded_dynamically
from onnxkit.rules.lowering.signatures import checked_inputs, padded_inputs, plus, require, used_results
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, known_type, reshaped, size_of
from onnxkit.rules.lowering.steps import StepResult, flipped, scanned, stacked, zeros

_Activation = Callable[[ir.Value], ir.Value]
_USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_USUAL_ACTIVATIONS["DynamicQuantizeLSTM"] = _USUAL_ACTIVATIONS["LSTM"]
_PARAMETERS: dict[str, dict[str, float | None]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    **{name: {"alpha": None, "beta": None} for name in ("Affine", "ScaledTanh")},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": None},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Elu": {"alpha": None},
}
"""The parameters of each activation, with the defaults on which the standard and onnxruntime agree."""
_LENGTHS, _STATES = 4, (5, 6)
_MOST_INPUTS = 12


@lowering(*traits.RECURRENT_OPS)
def lower_batch_first(b: Builder, node: ir.Node) -> Replacement:
    """A recurrent layer with the batch first is one with time first, between Transposes."""
    if not b.attribute(node, "layout"):
        return None
    inputs = [
        b.Transpose(value, perm=[1, 0, 2]) if value is not None and index in (0, *_STATES) else value
        for index, value in enumerate(node.inputs)
    ]
    sequence, *states = rebuilt(b, node, inputs, layout=None)
    last = (partial(b.Transpose, state, perm=[1, 0, 2]) for state in states)
    return used_results(b, node, partial(b.Transpose, sequence, perm=[2, 0, 1, 3]), *last)


@lowering(*traits.RECURRENT_OPS)
def lower_full_lengths(b: Builder, node: ir.Node) -> Replacement:
    """A recurrent layer needs no `sequence_lens` that give every sequence its full length."""
    inputs = padded_inputs(node, 8)
    lengths = None if inputs[_LENGTHS] is None else b.elements(inputs[_LENGTHS])
    if not lengths or set(lengths) != {known_shape(b, inputs[0])[b.attribute(node, "layout", 0)]}:
        return None
    inputs[_LENGTHS] = None
    return used_results(b, node, *rebuilt(b, node, inputs))


@lowering(*traits.RECURRENT_OPS)
def lower_directions(b: Builder, node: ir.Node) -> Replacement:
    """A reverse layer is a forward one on the flipped sequence, and a bidirectional one is one of each."""
    if (
        b.attribute(node, "direction") == "forward"
        or b.attribute(node, "layout")
        or not is_blamed(b, node, "direction")
    ):
        return None
    x, lengths = node.inputs[0], b.input(node, "sequence_lens")

    def reversed_in_time(sequence: Any) -> ir.Value:
        if lengths is None:
            return flipped(b, sequence)
        return b.ReverseSequence(sequence, b.Cast(lengths, to=ir.DataType.INT64.value), batch_axis=1, time_axis=0)

    results = []
    for one in _directions(b, node):
        inputs = [reversed_in_time(x) if one.is_reverse else x, *one.inputs[1:]]
        sequence, *states = rebuilt(b, node, inputs, direction=None, **one.activation_attributes())
        if one.is_reverse and b.is_used(node.outputs[0]):
            sequence = b.Unsqueeze(reversed_in_time(b.Squeeze(sequence, axes=[1])), axes=[1])
        results.append([sequence, *states])
    if len(results) == 1:
        return used_results(b, node, *results[0])
    columns = enumerate(zip(*results, strict=True))
    return used_results(b, node, *(partial(b.Concat, *pair, axis=0 if index else 1) for index, pair in columns))


@lowering(*traits.RECURRENT_OPS)
def lower_cells(b: Builder, node: ir.Node) -> Replacement:
    """A recurrent layer is its cell at each step: written out for a fixed length of up to 128, and else in a Scan."""
    if b.attribute(node, "layout"):
        return None
    return _spelled_out(b, node)


@lowering("com.microsoft::DynamicQuantizeLSTM")
def lower_quantized_lstm(b: Builder, node: ir.Node) -> Replacement:
    """DynamicQuantizeLSTM of one whole sequence is LSTM's cell, with each product's input rounded to 8 bits."""
    attributes = "activation_alpha activation_beta activations clip direction hidden_size input_forget"
    given = checked_inputs(node, _MOST_INPUTS, attributes, required=3)
    require(given[_LENGTHS] is None and None not in given[8:], "it has sequence_lens, or lacks a scale or a zero point")
    require(
        known_shape(b, given[0])[1:2] == (1,), "unless its batch is fixed at 1, its rounding depends on the threads"
    )
    return _spelled_out(b, node)


def _spelled_out(b: Builder, node: ir.Node) -> Replacement:
    runs = [_run(b, node, one) for one in _directions(b, node)]
    states = (partial(stacked, b, pair) for pair in zip(*(run.states for run in runs), strict=True))
    return used_results(b, node, lambda: stacked(b, [run.outputs[0] for run in runs], axis=1), *states)


@dataclass(frozen=True)
class _Direction:
    is_reverse: bool
    inputs: list[Any]
    """For this direction alone, with None for each that is left out."""
    activations: list[tuple[str, dict[str, float]]]
    are_usual: bool

    def activation_attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {"activations": None if self.are_usual else [name for name, _ in self.activations]}
        for key in ("alpha", "beta"):
            attributes[f"activation_{key}"] = [given[key] for _, given in self.activations if key in given] or None
        return attributes


def _directions(b: Builder, node: ir.Node) -> Iterator[_Direction]:
    direction, usual = b.attribute(node, "direction", "forward"), _USUAL_ACTIVATIONS[node.op_type]
    require(direction in ("forward", "reverse", "bidirectional"), f"its direction {direction} is unknown")
    count = 2 if direction == "bidirectional" else 1
    activations = _activations(b, node, count)
    shares = [
        [value] * count if count == 1 or value is None or index in (0, _LENGTHS) else split(b, value, 0, [1, 1])
        for index, value in enumerate(padded_inputs(node, _MOST_INPUTS))
    ]
    for index in range(count):
        own = activations[index * len(usual) : (index + 1) * len(usual)]
        is_reverse = direction == "reverse" or index == 1
        yield _Direction(is_reverse, [share[index] for share in shares], own, [name for name, _ in own] == usual)


def _activations(b: Builder, node: ir.Node, directions: int) -> list[tuple[str, dict[str, float]]]:
    """Each takes the next of the alphas and of the betas, if it has such a parameter."""
    usual = _USUAL_ACTIVATIONS[node.op_type] * directions
    names = b.attribute(node, "activations") or usual
    require(len(names) >= len(usual), "it names too few activations")
    spellings = {name.lower(): name for name in _PARAMETERS}
    unused = {key: iter(b.attribute(node, f"activation_{key}") or ()) for key in ("alpha", "beta")}
    found = []
    for name in names[: len(usual)]:
        require(name.lower() in spellings, f"its activation {name} is unknown")
        defaults = _PARAMETERS[spellings[name.lower()]]
        given: dict[str, Any] = {key: next(unused[key], default) for key, default in defaults.items()}
        require(None not in given.values(), f"it gives no parameters for {name}")
        found.append((spellings[name.lower()], given))
    if node.op_type == "RNN" and directions == 2:  # whose kernel gives each direction its own place in both lists
        forward, backward = (given.keys() for _, given in found)
        require(backward <= forward, "runtimes disagree on which parameters its second activation takes")
    return found


def _activated(b: Builder, name: str, given: dict[str, float], x: ir.Value) -> ir.Value:
    if name == "Affine":
        return b.Add(b.Mul(x, given["alpha"]), given["beta"])
    if name == "ScaledTanh":
        return b.Mul(b.Tanh(b.Mul(x, given["beta"])), given["alpha"])
    result: ir.Value = getattr(b, name)(x, **given)
    return result


def _run(b: Builder, node: ir.Node, one: _Direction) -> StepResult:
    """The last states and the sequence of one direction. A step past a sequence's length keeps the states."""
    x, _, _, _, lengths, *initial = one.inputs
    cell = _CELLS[node.op_type](b, node, one)
    states = [
        zeros(b, known_type(b, x), size_of(b, x, 1), cell.width) if state is None else b.Squeeze(state, axes=[0])
        for state in initial[: cell.states]
    ]
    sequences = [cell.projected(x)]
    if lengths is not None:
        lengths = reshaped(b, as_index(b, lengths), -1, 1)
        sequences.append(reshaped(b, places(b, size_of(b, x, 0)), -1, 1))
    keeps_sequence = b.is_used(node.outputs[0])

    def step(before: list[ir.Value], slices: list[ir.Value]) -> StepResult:
        after = cell.step(slices[0], *before)
        output = after[0]
        if lengths is not None:
            is_inside = b.Less(slices[1], lengths)
            output = b.Where(is_inside, output, 0.0)
            after = [b.Where(is_inside, new, old) for new, old in zip(after, before, strict=True)]
        return StepResult(after, [output] if keeps_sequence else [])

    states, outputs = scanned(b, step, states, [flipped(b, each) if one.is_reverse else each for each in sequences])
    if lengths is not None:  # as in onnxruntime, an empty sequence does not pass its first state on
        states = [b.Where(b.Greater(lengths, 0), state, 0.0) for state in states]
    return StepResult(states, [flipped(b, output) if one.is_reverse else output for output in outputs])


class _Cell:
    """That of a plain RNN. The weights are prepared once, outside the steps."""

    gates, states = 1, 1

    def __init__(self, b: Builder, node: ir.Node, one: _Direction) -> None:
        self.b, self.node, self.one = b, node, one
        self.weight, self.recurrence, bias = self.matrix(1), self.matrix(2), one.inputs[3]
        self.width = fixed_size(b, self.recurrence, 0)
        self.biases = (None, None) if bias is None else self.pieces(b.Squeeze(bias, axes=[0]), self.gates, self.gates)
        self.activations: list[_Activation] = [partial(_activated, b, *each) for each in one.activations]

    def matrix(self, index: int) -> ir.Value:
        """The weight that is this input, as the right operand of a product."""
        return self.b.Transpose(self.b.Squeeze(self.one.inputs[index], axes=[0]))

    def product(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        return self.b.MatMul(x, weight)

    def pieces(self, x: ir.Value, *gates: int) -> tuple[ir.Value, ...]:
        """The last axis in parts of so many gates."""
        return split(self.b, x, len(known_shape(self.b, x)) - 1, [count * self.width for count in gates])

    def gate(self, index: int, x: ir.Value) -> ir.Value:
        bound = self.b.attribute(self.node, "clip")
        return self.activations[index](x if bound is None else self.b.Clip(x, min=-bound, max=bound))

    def projected(self, x: ir.Value) -> ir.Value:
        """What the input adds to the gates, at all steps."""
        bias = None if self.biases[0] is None else self.b.Add(*self.biases)
        return plus(self.b, self.product(x, self.weight), bias)

    def step(self, x: ir.Value, *states: ir.Value) -> list[ir.Value]:
        return [self.gate(0, self.b.Add(x, self.b.MatMul(states[0], self.recurrence)))]


class _LongShortTermCell(_Cell):
    gates, states = 4, 2

    def __init__(self, b: Builder, node: ir.Node, one: _Direction) -> None:
        super().__init__(b, node, one)
        self.peepholes = None if one.inputs[7] is None else self.pieces(one.inputs[7], 1, 1, 1)

    def step(self, x: ir.Value, *states: ir.Value) -> list[ir.Value]:
        b, (hidden, memory) = self.b, states
        *gates, candidate = self.pieces(b.Add(x, self.product(hidden, self.recurrence)), 1, 1, 1, 1)

        def opening(index: int, seen: ir.Value) -> ir.Value:
            return self.gate(0, plus(b, gates[index], b.Mul(seen, self.peepholes[index]) if self.peepholes else None))

        admitted = opening(0, memory)
        kept = b.Sub(1.0, admitted) if b.attribute(self.node, "input_forget") else opening(2, memory)
        memory = b.Add(b.Mul(kept, memory), b.Mul(admitted, self.gate(1, candidate)))
        return [b.Mul(opening(1, memory), self.activations[2](memory)), memory]


class _QuantizedCell(_LongShortTermCell):
    def matrix(self, index: int) -> ir.Value:
        b, inputs = self.b, self.one.inputs
        levels = legal_cast(b, b.Squeeze(inputs[index], axes=[0]), ir.DataType.FLOAT)
        return IntegerGrid(inputs[6 + 2 * index], inputs[7 + 2 * index]).dequantized(b, levels)

    def product(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        return self.b.MatMul(rounded_dynamically(self.b, x), weight)


class _GatedCell(_Cell):
    gates = 3

    def __init__(self, b: Builder, node: ir.Node, one: _Direction) -> None:
        super().__init__(b, node, one)
        self.resets_late = b.attribute(node, "linear_before_reset")
        self.recurrences = () if self.resets_late else self.pieces(self.recurrence, 2, 1)

    def projected(self, x: ir.Value) -> ir.Value:
        if self.resets_late:
            return plus(self.b, self.b.MatMul(x, self.weight), self.biases[0])
        return super().projected(x)

    def step(self, x: ir.Value, *states: ir.Value) -> list[ir.Value]:
        b, (hidden,) = self.b, states
        for_gates, for_candidate = self.pieces(x, 2, 1)
        if self.resets_late:
            to_gates, to_candidate = self.pieces(plus(b, b.MatMul(hidden, self.recurrence), self.biases[1]), 2, 1)
            update, reset = self.pieces(self.gate(0, b.Add(for_gates, to_gates)), 1, 1)
            recalled = b.Mul(reset, to_candidate)
        else:
            update, reset = self.pieces(self.gate(0, b.Add(for_gates, b.MatMul(hidden, self.recurrences[0]))), 1, 1)
            recalled = b.MatMul(b.Mul(reset, hidden), self.recurrences[1])
        candidate = self.gate(1, b.Add(for_candidate, recalled))
        return [b.Add(b.Mul(b.Sub(1.0, update), candidate), b.Mul(update, hidden))]


_CELLS: dict[str, type[_Cell]] = {
    "RNN": _Cell,
    "LSTM": _LongShortTermCell,
    "GRU": _GatedCell,
    "DynamicQuantizeLSTM": _QuantizedCell,
}
