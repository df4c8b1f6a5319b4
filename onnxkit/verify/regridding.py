"""Shows how far a quantised model's outputs move when its activations are merely rounded another way."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.graph import edges, traits, walk
from onnxkit.io.copy import copy
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_runs
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.verify.executable import Executable

_COARSER = 1 + 1 / 32
_MARGIN = 3


def rounding_noise(
    model: ir.Model, feeds: Sequence[Feed], expected: Sequence[Outputs], runtime: Runtime
) -> dict[str, Difference]:
    """How far each output moves on other grids. It is empty for a model without Q/DQ pairs."""
    if "QuantizeLinear" not in walk.op_counts(model):
        return {}
    try:
        return compare_runs(expected, Executable(_on_other_grids(model)).run(feeds, runtime), Tolerance(), Layouts())
    except RunError:
        return {}


def is_rounding(differences: Mapping[str, Difference], noise: Mapping[str, Difference]) -> bool:
    """In a deep model, one step's difference in an early layer changes the rounding of all later ones."""
    return all(
        name in noise and own.mismatch is None and own.relative_l2 <= _MARGIN * noise[name].relative_l2 < math.inf
        for name, own in differences.items()
    )


def _on_other_grids(model: ir.Model) -> ir.Model:
    """A copy in which each Q/DQ pair has a slightly larger scale."""
    model = copy(model)
    with Rewriter(model, VERBATIM) as rewriter:
        for node in [node for node in walk.nodes(model.graph) if walk.op_name(node) == "QuantizeLinear"]:
            pair = [node, *edges.readers(node.outputs[0])]
            found = (rewriter.at(own).tensor(own.inputs[1]) for own in pair if own.op_type in traits.PAIR_OPS)
            scales = [scale for scale in found if scale is not None]
            if len(scales) < len(pair) or node.outputs[0].is_graph_output():
                continue
            for own, scale in zip(pair, scales, strict=True):
                larger = np.asarray(scale.numpy() * _COARSER, scale.dtype.numpy())
                rewriter.rewire(own, 1, rewriter.at(own).constant(larger))
    return model
