"""Writes a model with each layer under its scheme."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.masked_rows import nan_prone_values
from onnxkit.analysis.weights import shift_bias, weights_of
from onnxkit.compress.quantize.candidates import output_port
from onnxkit.compress.quantize.lowering import Lowering
from onnxkit.compress.quantize.rounding import Rounded, Rounder
from onnxkit.compress.quantize.schemes import FLOAT, Assignment, format_of, is_symmetric, opset_for, rounds_output
from onnxkit.compress.quantize.storage import Layouts, Store
from onnxkit.graph import walk
from onnxkit.passes.opset import convert_opset
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.targets.target import Target
from onnxkit.terminal import progress


class Writer:
    def __init__(self, rounder: Rounder, target: Target) -> None:
        self._rounder, self._target, self._layouts = rounder, target, Layouts(rounder.spool)

    def write(self, model: ir.Model, assignment: Assignment) -> None:
        """Into the model that the layers are from, or a copy. The rewrite that follows merges what layers share."""
        target, findings, rounded = self._target, self._rounder.findings, dict(self._rounded(assignment))
        outputs = {layer: output_port(layer) for layer in rounded if rounds_output(layer, assignment[layer], target)}
        opset = max((opset_for(*pair, target) for pair in assignment.items()), default=1)
        results = {layer: layer.result.name for layer in assignment if layer in rounded}
        if model.opset_imports.get("", 0) < opset:
            convert_opset(model, opset)
        values = {value.name: value for node in walk.nodes(model.graph) for value in node.outputs}
        nan_prone = {value.name for value in nan_prone_values(model)}
        with Rewriter(model, VERBATIM) as rewriter:
            store = Store(rewriter, self._layouts, halves_scales=not is_symmetric(target))
            for layer, name in results.items():
                node, scheme = values[name].producer(), assignment[layer]
                assert node is not None
                if (shift := rounded[layer].shift) is not None:
                    shift_bias(rewriter, node, shift)
                lowering = Lowering(layer, scheme, rounded[layer], store, findings, target, name in nan_prone)
                b = rewriter.at(node)
                if layer.kind not in ("matmul", "embedding") and scheme.activations == "float":
                    rewriter.rewire(node, layer.position, lowering.operand(b))
                else:
                    rewriter.replace(values[name], lowering.result(b, node))
                if layer in outputs:
                    rewriter.wrap(values[outputs[layer][0]], partial(lowering.on_grid, port=outputs[layer]))
            rewriter.remove_dead_nodes()

    def _rounded(self, assignment: Assignment) -> Iterator[tuple[Layer, Rounded]]:
        """A plan may give the layers of one weight different formats, and each is then stored."""
        alike: dict[Hashable, list[Layer]] = {}
        for layer, scheme in assignment.items():
            alike.setdefault((scheme.bits, scheme.block, scheme.has_zero_points), []).append(layer)
        weights = [it for layers in alike.values() if assignment[layers[0]] != FLOAT for it in weights_of(layers)]
        with progress("rounding", len(weights), "weight") as bar:
            for weight in weights:
                form = format_of([assignment[it] for it in weight.layers], self._target)
                smoothing = self._rounder.findings.smoothing(weight.lead, assignment[weight.lead])
                yield from dict.fromkeys(weight.layers, self._rounder.rounded(weight, form, smoothing)).items()
                bar.update()
