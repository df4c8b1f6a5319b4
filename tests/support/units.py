"""Models with units to remove, and a judge of removals that needs no refitting."""

import numpy as np
import onnx
from models import run

import onnxkit
from onnxkit.analysis.units.structure import ChannelStructure
from onnxkit.analysis.weights import weights_of
from onnxkit.compress.layers import named_layers
from onnxkit.graph import tensors
from onnxkit.rewrite import VERBATIM, Rewriter


def structure_of(model):
    weights = weights_of(named_layers(model, lambda layer: layer.kind != "norm"))
    with Rewriter(model, VERBATIM) as rewriter:
        return ChannelStructure(rewriter, weights)


def masked_and_cut(source, seed=0):
    """Two copies without the same random units: one whose readers have zeros for them, and one that lacks them."""
    model, rng = onnxkit.load(source), np.random.default_rng(seed)
    structure = structure_of(model)
    counts = {group: rng.integers(1, group.size // 2 + 1) for group in structure.prunable}
    removed = {group: rng.choice(group.size, count, replace=False) for group, count in counts.items()}
    with Rewriter(cut := onnxkit.load(model), VERBATIM) as rewriter:
        structure.cut(rewriter, structure.gone(removed), {}, {})
    for group, places in removed.items():
        for weight, channels in group.readers.items():
            array = weight.lead.weight.const_value.numpy().copy()
            (array.T if weight.lead.transposed else array)[:, channels[places].ravel()] = 0
            weight.lead.weight.const_value = tensors.from_array(array)
    return onnxkit.to_proto(model), onnxkit.to_proto(cut), structure


def assert_alike(one, other, feed):
    onnx.checker.check_model(other)
    for want, got in zip(run(one, feed).values(), run(other, feed).values(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max(initial=0) + 1e-7)
