"""Measures how far rounding alone moves a model, which tells an ill-conditioned one from a wrong result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, Runtime
from onnxkit.graph import constants, edges, tensors, walk
from onnxkit.graph.tensors import Array
from onnxkit.io.copy import copy
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_runs, worst
from onnxkit.verify.executable import Executable

_WEIGHT_READERS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "Mul", "Add", "LayerNormalization"})
_SMALLEST_WEIGHT = 16
"""Smaller constants are settings, such as an exponent, and a change to them is not noise."""


def own_noise(
    original: Executable, feeds: Sequence[Feed], expected: Sequence[Outputs], runtime: Runtime
) -> dict[str, Difference]:
    """How far the original moves when its inputs and weights are off by one rounding, or the runtime optimises it."""
    shaken_feeds = [
        {name: _shaken(it) if isinstance(it, np.ndarray) else it for name, it in feed.items()} for feed in feeds
    ]
    runs = with_shaken_weights(original).run(shaken_feeds, runtime), original.run(feeds, runtime, optimize=True)
    layouts = Layouts(original.model, feeds)
    differences = [compare_runs(expected, run, Tolerance(), layouts) for run in runs]
    return {name: worst(each[name] for each in differences) for name in expected[0]}


def with_shaken_weights(original: Executable, half: ir.DataType | None = None) -> Executable:
    """A copy whose weights are off by one step of their own type, or of the half type."""
    change = _shaken if half is None else partial(_shaken_by, float(np.spacing(np.ones((), half.numpy()))))
    shaken = copy(original.model)
    constants.lift_constant_nodes(shaken.graph)
    for graph in walk.graphs(shaken.graph):
        for value in graph.initializers.values():
            tensor = value.const_value
            is_weight = all(node.op_type in _WEIGHT_READERS for node in edges.readers(value))
            if (
                tensor is not None
                and is_weight
                and tensor.size >= _SMALLEST_WEIGHT
                and tensor.dtype.is_floating_point()
            ):
                value.const_value = tensors.derived(change, [tensor], tensor.dtype, tensors.shape_of(tensor))
    return Executable(shaken)


def _shaken_by(share: float, array: Array) -> Array:
    factors = np.array([1 - share, 1 + share], array.dtype)[np.random.default_rng(0).integers(0, 2, array.shape, "u1")]
    return np.where(array == np.rint(array), array, array * factors)


def _shaken(array: Array) -> Array:
    """Whole numbers stay, since they may be counts or masks."""
    if array.dtype.kind != "f":
        return array
    direction = np.where(
        np.random.default_rng(0).integers(0, 2, array.shape, bool), array.dtype.type(np.inf), array.dtype.type(-np.inf)
    )
    return np.where(array == np.rint(array), array, np.nextafter(array, direction))
