"""How far each scheme of each layer moves the model's output.

Running the whole model for every pair would take hours. So each layer runs alone, on its real input, under every
scheme; and for one scheme of each family, the error that it makes is added to the layer's output in the float
model, to see how much of it arrives. The rest of the family is scaled from that one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.graph.tensors import Array
from onnxkit.passes.quantize.candidates import narrowed, output_of
from onnxkit.passes.quantize.lowering import Findings, Lowering
from onnxkit.passes.quantize.schemes import FLOAT, Scheme, opset_for
from onnxkit.rewrite import VERBATIM, Builder, Rewriter
from onnxkit.runtime.session import Feed, Outputs, RunError, Runtime, Session
from onnxkit.terminal import progress
from onnxkit.verify.difference import Tolerance, compare_runs, error_of
from onnxkit.verify.executable import Executable
from onnxkit.verify.taps import Taps

Sensitivities: TypeAlias = dict[Layer, dict[Scheme, float]]

_MOST_CHANNELS = 128
_LEAST_GAIN = 1e-3
"""A layer that one feed shows to have no effect may have some on another."""
_WIDER_INPUTS = 1.5
_NOTHING, _EVERYTHING = np.array([0]), np.array([np.iinfo(np.int64).max])


def measure(
    model: ir.Model, schemes: Mapping[Layer, Sequence[Scheme]], feed: Feed, findings: Findings, runtime: Runtime
) -> Sensitivities:
    """The output error for each layer and scheme, with all other layers in float."""
    probe, layers, found = _Probe(model, list(schemes), feed), list(schemes), Sensitivities()
    with (
        probe.executable.opened(runtime, optimize=True) as session,
        progress("measuring sensitivity", len(layers), "layer") as bar,
    ):
        expected, data = probe.run(session, layers[-1])
        # From last to first: an error cannot reach the layer before, so the same run fetches that one's input.
        for index, layer in reversed(list(enumerate(layers))):
            bench, found[layer] = _Bench(layer, data, findings, runtime), {}
            for family in _families(schemes[layer]):
                error, sizes = bench.errors(family)
                try:
                    outputs, data = probe.run(session, layers[max(index - 1, 0)], (layer, error))
                    effect = error_of(compare_runs([expected], [outputs], Tolerance()))
                except RunError:  # the error changed a size or an index
                    effect, data = np.inf, probe.run(session, layers[max(index - 1, 0)])[1]
                gain = max(effect / sizes[0], _LEAST_GAIN) if sizes[0] else 1.0
                found[layer] |= {scheme: gain * size for scheme, size in zip(family, sizes, strict=True)}
            bar.update()
    return {layer: found[layer] for layer in layers}


def allowing_for_wider_inputs(found: Sensitivities) -> Sensitivities:
    """New data has a larger extreme than a few samples do, and that coarsens a grid that all rows share."""
    return {
        layer: {scheme: error * (_WIDER_INPUTS if scheme.has_one_range else 1) for scheme, error in errors.items()}
        for layer, errors in found.items()
    }


def _families(schemes: Sequence[Scheme]) -> list[list[Scheme]]:
    """An error that is spread evenly over the rows travels differently from one that grows with each row."""
    families = ([it for it in schemes if it.has_one_range == has_one] for has_one in (False, True))
    return [family for family in families if family]


class _Probe:
    """The float model, with inputs that add an error to a layer's output and that ask for a layer's input."""

    def __init__(self, model: ir.Model, layers: Sequence[Layer], feed: Feed) -> None:
        taps, self._feed = Taps(model), dict(feed)
        self._outputs = [value.name or "" for value in model.graph.outputs]
        self._errors: dict[Layer, str] = {}
        self._taps: dict[str, tuple[str, ...]] = {}
        for layer in layers:
            error, output = taps.input(ir.DataType.FLOAT), taps.values[output_of(layer).name or ""]
            taps.rewriter.replace(output, taps.rewriter.after(output).Add(output, error))
            self._errors[layer] = error.name or ""
            self._feed[error.name or ""] = np.zeros((), np.float32)
        for name in dict.fromkeys(layer.input.name or "" for layer in layers):
            count = taps.input(ir.DataType.INT64)
            self._taps[name] = count.name or "", *taps.summarise(taps.values[name], partial(_first_elements, count))
            self._feed[count.name or ""] = _NOTHING
        self.executable = taps.executable()

    def run(self, session: Session, tapped: Layer, error: tuple[Layer, Array] | None = None) -> tuple[Outputs, Array]:
        count, elements, shape = self._taps[tapped.input.name or ""]
        added = {} if error is None else {self._errors[error[0]]: error[1]}
        outputs = session.run({**self._feed, count: _EVERYTHING, **added})
        return {name: outputs[name] for name in self._outputs}, outputs[elements].reshape(outputs[shape])


def _first_elements(count: ir.Value, b: Builder, value: ir.Value) -> list[ir.Value]:
    return [b.Slice(b.Reshape(value, [-1]), [0], count), b.Shape(value)]


class _Bench:
    """One layer alone, in the runtime's own kernels."""

    def __init__(self, layer: Layer, data: Array, findings: Findings, runtime: Runtime) -> None:
        if layer.kind == "embedding":  # only the rows that are looked up matter
            used, positions = np.unique(np.append(data, 0), return_inverse=True)
            layer = replace(layer, tensor=ir.Tensor(layer.weights()[used]), transposed=False)
            data = positions[:-1].reshape(data.shape)
        self._whole = replace(layer, tensor=ir.Tensor(layer.tensor.numpy()))
        self._narrow = narrowed(self._whole, _MOST_CHANNELS)
        self._data, self._findings, self._runtime = data, findings, runtime
        self._exact = {layer: self._run(layer, FLOAT) for layer in {self._whole, self._narrow}}

    def errors(self, family: Sequence[Scheme]) -> tuple[Array, list[float]]:
        """The error of the first scheme, and the relative size of each scheme's."""
        exact = self._exact[self._narrow]
        scale = np.linalg.norm(exact) or 1.0
        sizes = [float(np.linalg.norm(self._run(self._narrow, scheme) - exact) / scale) for scheme in family]
        return self._run(self._whole, family[0]) - self._exact[self._whole], sizes

    def _run(self, layer: Layer, scheme: Scheme) -> Array:
        opset = max(opset_for(layer, scheme, self._findings.target), 13)
        alone = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="layer"), ir_version=10)
        lowering = Lowering(layer, scheme, self._findings)
        with Rewriter(alone, VERBATIM) as rewriter:
            data = rewriter.add_input("data", ir.DataType.from_numpy(self._data.dtype), self._data.shape)
            output = lowering.write(b := rewriter.after(data), data)
            output = output if output_of(layer) is layer.result else b.Relu(output)
            rewriter.add_output(lowering.rounded_output(b, output) if lowering.rounds_output else output)
        (result,) = Executable(alone).run([{"data": self._data}], self._runtime, optimize=True)[0].values()
        return np.asarray(result)
