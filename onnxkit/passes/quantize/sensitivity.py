"""How far each scheme of each layer moves the model's output.

Running the whole model for every pair would take hours. So each layer runs alone, on its real input, under every
scheme; and for one scheme of each family, the error that it makes is added to the layer's output in the float
model, to see how much of it arrives. The rest of the family is scaled from that one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.graph.tensors import Array
from onnxkit.io.load import load
from onnxkit.passes.quantize.error import output_error
from onnxkit.passes.quantize.layers import Layer, values_by_name
from onnxkit.passes.quantize.lowering import Context, Lowering
from onnxkit.passes.quantize.schemes import FLOAT, Scheme, opset_for
from onnxkit.passes.quantize.sketch import Sketch
from onnxkit.runtime.session import Feed, Outputs, RunError, Session
from onnxkit.terminal import progress
from onnxkit.verify.executable import Executable

Sensitivities: TypeAlias = dict[Layer, dict[Scheme, float]]

_MOST_CHANNELS = 128
_LEAST_GAIN = 1e-3
"""A layer that one feed shows to have no effect may have some on another."""
_WIDER_INPUTS = 1.5
_NOTHING, _EVERYTHING = np.array([0]), np.array([np.iinfo(np.int64).max])


def measure(
    model: ir.Model, schemes: Mapping[Layer, Sequence[Scheme]], feed: Feed, context: Context, provider: str | None
) -> Sensitivities:
    """The output error for each layer and scheme, with all other layers in float."""
    probe, layers, found = _Probe(model, list(schemes), feed), list(schemes), Sensitivities()
    with (
        Executable(probe.model).opened(provider, optimize=True) as session,
        progress("measuring sensitivity", len(layers), "layer") as bar,
    ):
        expected, data = probe.run(session, layers[-1])
        # From last to first: an error cannot reach the layer before, so the same run fetches that one's input.
        for index, layer in reversed(list(enumerate(layers))):
            bench, found[layer] = _Bench(layer, data, context, provider), {}
            for family in _families(schemes[layer]):
                error, sizes = bench.errors(family)
                try:
                    outputs, data = probe.run(session, layers[max(index - 1, 0)], (layer, error))
                    effect = output_error(expected, outputs)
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
        self.model, self._feed = load(model), dict(feed)
        self._outputs = [value.name or "" for value in model.graph.outputs]
        sketch, values = Sketch(self.model.graph), values_by_name(self.model)
        self._errors: dict[Layer, str] = {}
        self._taps: dict[str, tuple[str, ...]] = {}
        for layer in layers:
            error, output = sketch.input(ir.DataType.FLOAT), values[layer.output]
            sketch.replace(output, sketch.op("Add", output, error))
            self._errors[layer] = error.name or ""
            self._feed[error.name or ""] = np.zeros((), np.float32)
        for name in dict.fromkeys(layer.input for layer in layers):
            count, data = sketch.input(ir.DataType.INT64), values[name]
            elements = sketch.op("Slice", sketch.op("Reshape", data, sketch.integers(-1)), sketch.integers(0), count)
            self._taps[name] = count.name or "", *sketch.tap(data, elements, sketch.op("Shape", data))
            self._feed[count.name or ""] = _NOTHING

    def run(self, session: Session, tapped: Layer, error: tuple[Layer, Array] | None = None) -> tuple[Outputs, Array]:
        count, elements, shape = self._taps[tapped.input]
        added = {} if error is None else {self._errors[error[0]]: error[1]}
        outputs = session.run({**self._feed, count: _EVERYTHING, **added})
        return {name: outputs[name] for name in self._outputs}, outputs[elements].reshape(outputs[shape])


class _Bench:
    """One layer alone, in the runtime's own kernels."""

    def __init__(self, layer: Layer, data: Array, context: Context, provider: str | None) -> None:
        if layer.kind == "embedding":  # only the rows that are looked up matter
            used, positions = np.unique(np.append(data, 0), return_inverse=True)
            layer = replace(layer, weight=ir.Tensor(layer.weights()[used]), transposed=False)
            data = positions[:-1].reshape(data.shape)
        self._whole = replace(layer, weight=ir.Tensor(layer.weight.numpy()))
        self._narrow = self._whole.narrowed(_MOST_CHANNELS)
        self._data, self._context, self._provider = data, context, provider
        self._exact = {layer: self._run(layer, FLOAT) for layer in {self._whole, self._narrow}}

    def errors(self, family: Sequence[Scheme]) -> tuple[Array, list[float]]:
        """The error of the first scheme, and the relative size of each scheme's."""
        exact = self._exact[self._narrow]
        scale = np.linalg.norm(exact) or 1.0
        sizes = [float(np.linalg.norm(self._run(self._narrow, scheme) - exact) / scale) for scheme in family]
        return self._run(self._whole, family[0]) - self._exact[self._whole], sizes

    def _run(self, layer: Layer, scheme: Scheme) -> Array:
        opset = max(opset_for(layer, scheme, self._context.target), 13)
        sketch = Sketch(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="layer"))
        data = sketch.input(ir.DataType.from_numpy(self._data.dtype))
        data.shape = ir.Shape(self._data.shape)
        (name,) = sketch.append(Lowering(layer, scheme, self._context).write(sketch, data))
        alone = Executable(ir.Model(sketch.graph, ir_version=10))
        result: Array = alone.run([{data.name or "": self._data}], self._provider, optimize=True)[0][name]
        return result
