"""What is known about one value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.graph.tensors import Array, Tensor, shape_of
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim

MOST_CONTENTS = 64
"""The elements of longer tensors are not tracked."""
TRACKED_TYPES = frozenset({ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL})


@dataclass(slots=True, eq=False)
class Fact:
    """What is true of a value on every run that computes it. None stands for unknown."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    contents: Array | None = None
    """The elements of a small integer or boolean tensor, as an array of sizes."""
    container: onnx.TypeProto | None = None
    """The type of a sequence, map or optional, which has no `dtype`."""

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> Fact:
        shape = shape_of(tensor)
        if tensor.dtype in TRACKED_TYPES and tensor.size <= MOST_CONTENTS:
            return cls(tensor.dtype, shape, tensor.numpy().astype(np.int64).astype(object))
        return cls(tensor.dtype, shape)

    @classmethod
    def holding(cls, dtype: ir.DataType | None, contents: Array | Sequence[Dim] | Dim) -> Fact:
        array = np.asarray(contents, object)
        return cls(dtype, array.shape, array if array.size <= MOST_CONTENTS else None)

    @property
    def elements(self) -> list[Dim] | None:
        return None if self.contents is None else self.contents.ravel().tolist()


@dataclass(frozen=True)
class Demand:
    """A relation between sizes without which `node` fails."""

    node: ir.Node
    left: Dim
    relation: Literal["equals", "broadcasts with", "is at least", "is a multiple of"]
    right: Dim

    def holds(self, left: int, right: int) -> bool:
        match self.relation:
            case "equals":
                return left == right
            case "broadcasts with":
                return left == right or 1 in (left, right)
            case "is at least":
                return left >= right
            case "is a multiple of":
                return right != 0 and left % right == 0
