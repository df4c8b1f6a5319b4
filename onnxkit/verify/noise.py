"""Measures how far rounding alone moves an original, which tells an ill-conditioned one from a wrong result."""

from __future__ import annotations

from copy import copy as shallow_copy
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed
from onnxkit.graph import constants, edges, tensors, walk
from onnxkit.graph.tensors import Array
from onnxkit.io.copy import copy
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_runs, worst
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference
from onnxkit.verify.ties import with_ties_settled
from onnxkit.verify.workload import Workload

NOISE_MARGIN = 8
"""A rewrite rounds differently at many nodes, and the noise is measured on only two runs."""
_WEIGHT_READERS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "Mul", "Add", "LayerNormalization"})
_SMALLEST_WEIGHT = 16
"""Smaller constants are settings, such as an exponent, and a change to them is not noise."""


def measure_noise(reference: Reference, half: ir.DataType | None = None) -> dict[str, Difference]:
    """How far each output moves when the original's weights are off by one step of their own type, or of `half`.

    Raises RunError if the perturbed original does not run.
    """
    if half not in reference.noise:
        perturbed = reference.workload.changed(partial(_with_perturbed_weights, half=half))
        if half is None:
            reference.noise[half] = _noise_in_own_type(reference, perturbed)
        else:
            tolerance = replace(reference.tolerance, half=half.name.lower())
            reference.noise[half] = differences_without_ties(reference, perturbed, tolerance)
    return reference.noise[half]


def is_within_noise(difference: Difference, noise: Difference) -> bool:
    return difference.is_within(noise, NOISE_MARGIN)


def differences_without_ties(reference: Reference, result: Workload, tolerance: Tolerance) -> dict[str, Difference]:
    """How far each output is off when the result takes the original's side in every near tie."""
    ties = with_ties_settled(reference, result, tolerance)
    if ties is None:
        return compare_runs(reference.expected, reference.run(result), tolerance, reference.layouts)
    return {name: ties.differences[name] for name in reference.expected[0]}


def _noise_in_own_type(reference: Reference, perturbed: Workload) -> dict[str, Difference]:
    """The inputs are perturbed too, and the runtime's optimiser gives a second sample."""
    perturbed_feeds = [_perturbed_feed(feed) for feed in reference.feeds]
    samples = [
        perturbed.run(perturbed_feeds, reference.runtime),
        reference.workload.run(reference.feeds, reference.runtime, optimize=True),
    ]
    differences = [compare_runs(reference.expected, runs, Tolerance(), reference.layouts) for runs in samples]
    return {name: worst(sample[name] for sample in differences) for name in reference.expected[0]}


def _perturbed_feed(feed: Feed) -> Feed:
    perturbed = shallow_copy(feed) if isinstance(feed, dict) else dict(feed)  # a case may carry more than its arrays
    for name, data in feed.items():
        if isinstance(data, np.ndarray):
            perturbed[name] = _one_step_off(data)
    return perturbed


def _with_perturbed_weights(original: Executable, half: ir.DataType | None) -> Executable:
    change = _one_step_off if half is None else partial(_off_by, float(np.spacing(np.ones((), half.numpy()))))
    model = copy(original.model)
    constants.lift_constant_nodes(model.graph)
    for graph in walk.graphs(model.graph):
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is None or tensor.size < _SMALLEST_WEIGHT or not tensor.dtype.is_floating_point():
                continue
            if all(node.op_type in _WEIGHT_READERS for node in edges.readers(value)):
                value.const_value = tensors.derived(change, [tensor], tensor.dtype, tensors.shape_of(tensor))
    return Executable(model)


def _off_by(share: float, array: Array) -> Array:
    is_raised = np.random.default_rng(0).integers(0, 2, array.shape, "u1")
    factors = np.array([1 - share, 1 + share], array.dtype)[is_raised]
    return np.where(array == np.rint(array), array, array * factors)


def _one_step_off(array: Array) -> Array:
    """Whole numbers stay, since they may be counts or masks."""
    if array.dtype.kind != "f":
        return array
    is_raised = np.random.default_rng(0).integers(0, 2, array.shape, bool)
    direction = np.where(is_raised, array.dtype.type(np.inf), array.dtype.type(-np.inf))
    return np.where(array == np.rint(array), array, np.nextafter(array, direction))
