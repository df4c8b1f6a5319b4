"""The constants of rounded weights, in each layout that some op reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from onnxkit.compress.quantize.grids import packed
from onnxkit.compress.quantize.rounding import Rounded, has_many_scales
from onnxkit.compress.statistics.spool import Spool, Spooled
from onnxkit.graph import constants, tensors
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Rewriter

_Type = ir.DataType


class ArrangedArrays:
    """A cache that outlives a model, so that a search arranges each weight once."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._arrays: dict[Hashable, tuple[Spooled, tuple[int, ...]]] = {}

    def tensor(self, key: Hashable, arrange: Callable[[], Array], dtype: ir.DataType) -> tensors.Tensor:
        if key not in self._arrays:
            array = arrange()
            self._arrays[key] = self._spool.put(array), array.shape
        read, shape = self._arrays[key]
        return tensors.derived(read, [], dtype, shape)


class WeightStore:
    """The constants of one model. They stand in the main graph, where every branch can read them."""

    def __init__(self, rewriter: Rewriter, arranged: ArrangedArrays, halves_scales: bool) -> None:
        self._rewriter, self._arranged, self._halves_scales = rewriter, arranged, halves_scales
        self._values: dict[Hashable, ir.Value] = {}

    def columns(self, rounded: Rounded) -> ir.Value:
        """The integers, as [depth, channels]."""
        return self._integers(rounded, "columns", rounded.integers)

    def rows(self, rounded: Rounded, *shape: int) -> ir.Value:
        """The integers, as [channels, depth] and then reshaped."""
        return self._integers(rounded, f"rows{shape}", lambda: rounded.integers().T.reshape(shape))

    def packed_rows(self, rounded: Rounded) -> ir.Value:
        """The integers as MatMulNBits reads them: [channels, blocks, bytes]."""

        def arrange() -> Array:
            integers, form = rounded.integers(), rounded.form
            integers = np.pad(integers, ((0, -len(integers) % (form.block or 1)), (0, 0)))
            return packed(integers, form.bits).T.reshape(integers.shape[1], len(rounded.grid.scales), -1)

        return self._value(rounded, "quantized", "packed", arrange, _Type.UINT8)

    def scales(self, b: Builder, rounded: Rounded, *shape: int, dtype: ir.DataType = _Type.FLOAT) -> ir.Value:
        """The scales, as [channels, blocks] and then reshaped, or without a shape as [blocks, channels]."""
        grid = rounded.grid
        is_half = self._halves_scales and has_many_scales(rounded.weight, rounded.form.block)
        stored = _Type.FLOAT16 if is_half and grid.fits_half else dtype
        value = self._value(rounded, "scales", (shape, stored), lambda: _arranged(grid.scales, shape), stored)
        return value if stored == dtype else b.Cast(value, to=dtype)

    def zeros(self, rounded: Rounded, *shape: int) -> ir.Value | None:
        """The zero points, arranged like the scales."""
        if (zeros := rounded.grid.zeros) is None:
            return None
        return self._value(rounded, "zero_points", shape, lambda: _arranged(zeros + 8, shape), _Type.UINT4)

    def packed_zeros(self, rounded: Rounded) -> ir.Value | None:
        if (zeros := rounded.grid.zeros) is None:
            return None
        return self._value(rounded, "zero_points", "packed", lambda: packed(zeros[:, 0], 4).T, _Type.UINT8)

    def _integers(self, rounded: Rounded, layout: str, arrange: Callable[[], Array]) -> ir.Value:
        if rounded.form.has_zero_points:
            return self._value(rounded, "quantized", layout, lambda: arrange() + np.int8(8), _Type.UINT4)
        return self._value(rounded, "quantized", layout, arrange, _Type.INT8 if rounded.form.bits == 8 else _Type.INT4)

    def _value(
        self, rounded: Rounded, role: str, layout: Hashable, arrange: Callable[[], Array], dtype: ir.DataType
    ) -> ir.Value:
        if (key := (rounded, role, layout)) not in self._values:
            name = self._rewriter.names().fresh(f"{rounded.weight.lead.weight.name}/{role}")
            self._values[key] = constants.new_constant(self._arranged.tensor(key, arrange, dtype), name)
            self._rewriter.model.graph.register_initializer(self._values[key])
        return self._values[key]


def _arranged(per_block: Array, shape: tuple[int, ...]) -> Array:
    return per_block[:, 0].T.reshape(shape) if shape else per_block[:, 0]
