"""Fourier transforms, as products with their matrices."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import grouped, known_axis, moved, padded, permuted, sliced, viewed
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, known_type, size_of, sizes_of

_LARGEST_MATRIX = 1 << 25
"""Holds a one-sided transform of 4,096 real samples."""


def _require_small(elements: int) -> None:
    if not 0 < elements <= _LARGEST_MATRIX:
        raise UnbuildableError("its matrix would be too large")


def _impulses(count: int, parts: int) -> Array:
    """A signal for each real or imaginary part of each sample, in which that part alone is 1."""
    return np.kron(np.eye(count), np.array([[1], [1j]])[:parts])


def _in_parts(spectra: Array) -> Array:
    return np.stack([spectra.real, spectra.imag], axis=-1)


def _constant_length(b: Builder, node: ir.Node, name: str) -> int | None:
    if (given := b.input(node, name)) is None:
        return None
    if (number := b.scalar(given)) is None:
        raise UnbuildableError(f"its {name} is not constant")
    return int(number)


@lowering("DFT")
def lower_dft(b: Builder, node: ir.Node) -> Replacement:
    """A DFT of a fixed length, up to a few thousand, is a MatMul."""
    x, is_inverse, is_onesided = first(node), b.attribute(node, "inverse"), b.attribute(node, "onesided")
    rank, parts = len(known_shape(b, x)), fixed_size(b, x, -1)
    axis = rank - 2 if b.opset >= 20 and b.input(node, "axis") is None else known_axis(b, node, rank)
    gives_reals = is_inverse and is_onesided
    if (length := _constant_length(b, node, "dft_length")) is None:
        length = 2 * (fixed_size(b, x, axis) - 1) if gives_reals else fixed_size(b, x, axis)
    count = length // 2 + 1 if gives_reals else length
    if isinstance(size := size_of(b, x, axis), int):
        count = min(count, size)
    else:
        x = padded(b, x, {axis: (0, count)})
    bins, result_parts = length // 2 + 1 if is_onesided and not is_inverse else length, 1 if gives_reals else 2
    _require_small(count * parts * bins * result_parts)

    def weights() -> Array:
        if gives_reals:
            return np.fft.irfft(_impulses(count, parts), length).T
        spectra = (np.fft.ifft if is_inverse else np.fft.fft)(_impulses(count, parts), length)
        return _in_parts(spectra[:, :bins]).reshape(count * parts, -1).T

    # The matrix is on the left, since QNN fails on some products with one on the right between two Reshapes.
    matrix = b.constant(tensors.derived(weights, [], known_type(b, x), (bins * result_parts, count * parts)))
    order = [axis, rank - 1, *(other for other in range(rank - 1) if other != axis)]
    signals = permuted(b, sliced(b, x, axis, 0, count), order)
    others = sizes_of(b, signals)[2:]
    spectra = viewed(b, b.MatMul(matrix, grouped(b, signals, [count, parts], others)), bins, result_parts, *others)
    return permuted(b, spectra, [order.index(place) for place in range(rank)])


@lowering("STFT")
def lower_stft(b: Builder, node: ir.Node) -> Replacement:
    """An STFT with a constant step and frame length is a strided Conv, whose kernels are the windowed waves."""
    x, window = first(node), b.input(node, "window")
    step, length = _constant_length(b, node, "frame_step"), _constant_length(b, node, "frame_length")
    if window is not None and length not in (None, fixed_size(b, window, 0)):
        return b.decline("its window and its frames differ in length")
    length = length or (fixed_size(b, x, 1) if window is None else fixed_size(b, window, 0))
    parts = 1 if b.rank(x) == 2 else fixed_size(b, x, 2)
    if parts == 2 and b.attribute(node, "onesided"):
        return b.decline("a complex signal has no one-sided spectrum")
    bins, stored = length // 2 + 1 if b.attribute(node, "onesided") else length, b.tensor(window)
    _require_small(2 * bins * parts * length)

    def kernels(*windows: Array) -> Array:
        waves = _in_parts(np.fft.fft(_impulses(length, parts))[:, :bins]).reshape(length, parts, 2 * bins).T
        return waves * windows[0] if windows else waves

    sources = [] if stored is None else [stored]
    weight = b.constant(tensors.derived(kernels, sources, known_type(b, x), (2 * bins, parts, length)))
    if window is not None and stored is None:
        weight = b.Mul(weight, window)
    batch = size_of(b, x, 0)
    lines = viewed(b, x, batch, 1, size_of(b, x, 1)) if parts == 1 else moved(b, x, 2, 1)
    frames = moved(b, b.Conv(lines, weight, kernel_shape=[length], strides=[step]), 1, 2)
    return viewed(b, frames, batch, size_of(b, frames, 1), bins, 2)
