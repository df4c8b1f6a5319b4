"""Writes a model with each layer under its scheme."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import partial

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.masked_rows import nan_prone_values
from onnxkit.analysis.weights import Weight, shift_bias, weights_of
from onnxkit.compress.quantize.candidates import output_port
from onnxkit.compress.quantize.lowering import QuantizedLayer
from onnxkit.compress.quantize.rounding import Rounded, Rounder
from onnxkit.compress.quantize.schemes import FLOAT, Assignment, format_of, is_symmetric, opset_for, rounds_output
from onnxkit.compress.quantize.storage import ArrangedArrays, WeightStore
from onnxkit.compress.workers import workers
from onnxkit.graph import walk
from onnxkit.passes.opset import convert_opset
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.targets.target import Target
from onnxkit.terminal import progress


class SchemeWriter:
    def __init__(self, rounder: Rounder, target: Target, threads: int | None) -> None:
        self.rounder, self._target, self._threads = rounder, target, threads
        self._arranged = ArrangedArrays(rounder.spool)

    def write(self, model: ir.Model, assignment: Assignment) -> None:
        """Edit the model that the layers are from, or a copy. The rewrite that follows merges what layers share."""
        target, statistics = self._target, self.rounder.statistics
        rounded = self._rounded_weights(assignment)
        # The names are taken first, since the edits below may rename the layers' own values.
        results = {layer: layer.result_name for layer in assignment if layer in rounded}
        outputs = {layer: output_port(layer) for layer in rounded if rounds_output(layer, assignment[layer], target)}
        opset = max((opset_for(layer, scheme, target) for layer, scheme in assignment.items()), default=1)
        if model.opset_imports.get("", 0) < opset:
            convert_opset(model, opset)

        values = {value.name: value for node in walk.nodes(model.graph) for value in node.outputs}
        nan_prone = {value.name for value in nan_prone_values(model)}
        with Rewriter(model, VERBATIM) as rewriter:
            store = WeightStore(rewriter, self._arranged, halves_scales=not is_symmetric(target))
            for layer, name in results.items():
                node, scheme = values[name].producer(), assignment[layer]
                assert node is not None
                if (shift := rounded[layer].shift) is not None:
                    shift_bias(rewriter, node, shift)
                quantized = QuantizedLayer(layer, scheme, rounded[layer], store, statistics, target, name in nan_prone)
                b = rewriter.at(node)
                if layer.kind not in ("matmul", "embedding") and scheme.activations == "float":
                    rewriter.rewire(node, layer.position, quantized.operand(b))
                else:
                    rewriter.replace(values[name], quantized.result(b, node))
                if (port := outputs.get(layer)) is not None:
                    rewriter.wrap(values[port[0]], partial(quantized.on_grid, port=port))
            rewriter.remove_dead_nodes()

    def _rounded_weights(self, assignment: Assignment) -> dict[Layer, Rounded]:
        """A plan may give the layers of one weight different formats, and each is then stored."""
        by_format = defaultdict[Hashable, list[Layer]](list)
        for layer, scheme in assignment.items():
            if scheme != FLOAT:
                by_format[scheme.bits, scheme.block, scheme.has_zero_points].append(layer)
        weights = [weight for layers in by_format.values() for weight in weights_of(layers)]

        def round_one(weight: Weight) -> Rounded:
            form = format_of([assignment[layer] for layer in weight.layers], self._target)
            smoothing = self.rounder.statistics.smoothing(weight.lead, assignment[weight.lead])
            return self.rounder.rounded(weight, form, smoothing)

        rounded: dict[Layer, Rounded] = {}
        with workers(self._threads) as pool, progress("rounding", len(weights), "weight") as bar:
            for result in pool.map(round_one, weights):
                rounded |= dict.fromkeys(result.weight.layers, result)
                bar.update()
        return rounded
