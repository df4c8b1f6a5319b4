"""Tensors that hold no memory until their values are needed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from onnxkit.graph.data_file import DataFile

Array: TypeAlias = npt.NDArray[Any]
Tensor: TypeAlias = ir.TensorProtocol
Chunk: TypeAlias = bytes | memoryview

CHUNK_BYTES = 4 << 20
_BLOCK = 1 << 20
_MAPPED_BYTES = 16 << 20
_SAMPLES = 16
_STRIP = 16
_LARGEST_EAGER = 4096
_MOST_LAZY_STEPS = 16


class _Deferred(ir.LazyTensor):
    def __init__(self, load: Callable[[], Tensor], dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(load, dtype, ir.Shape(shape, frozen=True))
        self._size = math.prod(shape_of(self))

    @property
    def size(self) -> int:
        return self._size


class FileTensor(_Deferred):
    """A range of a file, in the byte layout of `raw_data`."""

    def __init__(self, file: DataFile, offset: int, dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(self._load, dtype, shape)
        self.file, self.offset = file, offset

    def numpy(self) -> Array:
        if is_packed(self.dtype):
            return super().numpy()
        return self.file.read(self.offset, self.nbytes).view(self.dtype.numpy()).reshape(shape_of(self))

    def _load(self) -> Tensor:
        if not is_packed(self.dtype):
            return ir.Tensor(self.numpy(), self.dtype)
        data = self.file.read(self.offset, self.nbytes).tobytes()
        return ir.serde.deserialize_tensor(onnx.TensorProto(data_type=self.dtype, dims=shape_of(self), raw_data=data))


class InlineTensor(ir.TensorProtoTensor):
    """A small tensor that is held as protobuf. Rules ask about it often, so it is decoded once."""

    @cached_property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return super().shape

    @cached_property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return super().dtype

    @cached_property
    def size(self) -> int:
        return math.prod(self.raw.dims)

    @cached_property
    def _array(self) -> Array:
        return super().numpy()

    def numpy(self) -> Array:
        return self._array if self.size <= _LARGEST_EAGER else super().numpy()


class ComputedTensor(_Deferred):
    """A function of other tensors, evaluated each time it is read and never kept."""

    steps = 1
    """How many such functions one read evaluates."""
    from_sources: Callable[[Callable[[Tensor], Array]], Array] | None = None
    """Evaluates it, given a way to read its sources."""
    part: Callable[[Any], Array] | None = None
    """Evaluates only the elements at a numpy index."""

    def __init__(self, compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(lambda: ir.Tensor(compute(), dtype), dtype, shape)

    @cached_property
    def sample(self) -> bytes:
        return _middle(self).tobytes()


def is_packed(dtype: ir.DataType) -> bool:
    """Whether elements share bytes in a file, as int4 does."""
    return dtype != ir.DataType.STRING and dtype.bitwidth < 8


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape.dims  # type: ignore[return-value]


def from_array(array: npt.ArrayLike) -> Tensor:
    array = np.asarray(array)
    if array.dtype.kind not in "OSU":
        return ir.Tensor(array)
    encoded = [item if isinstance(item, bytes) else item.encode() for item in array.flat]
    return ir.StringTensor(encoded, shape=ir.Shape(array.shape))


def chunks(tensor: Tensor) -> Iterator[Chunk]:
    """The tensor's `raw_data`, a few megabytes at a time."""
    if isinstance(tensor, FileTensor):
        for start in range(0, tensor.nbytes, CHUNK_BYTES):
            yield tensor.file.read(tensor.offset + start, min(CHUNK_BYTES, tensor.nbytes - start)).data
    elif is_packed(tensor.dtype) or tensor.size <= _LARGEST_EAGER:
        yield tensor.tobytes()
    else:
        yield from (block.reshape(-1).view(np.uint8).data for block in _contiguous_blocks(tensor.numpy()))


def _contiguous_blocks(array: Array) -> Iterator[Array]:
    if array.flags.c_contiguous:
        yield array
        return
    rows = max(1, CHUNK_BYTES // array[0].nbytes)
    for start in range(0, len(array), rows):
        source = array[start : start + rows]
        block = np.empty(source.shape, source.dtype)
        # Narrow strips keep a transposed source in the cache.
        for column in range(0, source.shape[-1], _STRIP):
            block[..., column : column + _STRIP] = source[..., column : column + _STRIP]
        yield block


def row_blocks(tensor: Tensor) -> Iterator[tuple[int, Array]]:
    """Runs of rows along the first axis, each with the index of its first row."""
    count, *rest = shape_of(tensor)
    if not isinstance(tensor, FileTensor) or is_packed(tensor.dtype) or not tensor.size:
        yield 0, tensor.numpy()
        return
    row_bytes = tensor.nbytes // count
    rows = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, count, rows):
        shape = (min(rows, count - start), *rest)
        yield start, FileTensor(tensor.file, tensor.offset + start * row_bytes, tensor.dtype, shape).numpy()


def glimpse(tensor: Tensor) -> Array:
    """An array for a look at a few elements, never to be kept. Files are mapped, so a weight is not read whole."""
    if isinstance(tensor, ComputedTensor) and tensor.from_sources is not None:
        return tensor.from_sources(glimpse)
    if not isinstance(tensor, FileTensor) or is_packed(tensor.dtype) or tensor.nbytes < _BLOCK:
        return np.asarray(tensor.numpy())
    return tensor.file.mapped(tensor.offset, tensor.dtype, shape_of(tensor))


def _peek(tensor: Tensor, index: Any) -> Array:
    if isinstance(tensor, ComputedTensor) and tensor.part is not None:
        return tensor.part(index)
    return np.array(glimpse(tensor)[index])


def first_column(tensor: Tensor) -> Array:
    """The first element of each row. Of a file, only the pages that hold them are read."""
    count = shape_of(tensor)[0]
    if not isinstance(tensor, FileTensor) or is_packed(tensor.dtype):
        return _peek(tensor, (slice(None), *[0] * (len(tensor.shape) - 1)))
    row_bytes = tensor.nbytes // count
    found = []
    for start in range(0, count, rows := max(1, _MAPPED_BYTES // row_bytes)):
        shape = min(rows, count - start), tensor.size // count
        found.append(tensor.file.mapped(tensor.offset + start * row_bytes, tensor.dtype, shape)[:, 0].copy())
    return np.concatenate(found)


def first_row(tensor: Tensor) -> Array:
    if isinstance(tensor, FileTensor) and not is_packed(tensor.dtype):
        return FileTensor(tensor.file, tensor.offset, tensor.dtype, shape_of(tensor)[1:]).numpy()
    return _peek(tensor, 0)


def flat_blocks(tensor: Tensor) -> Iterator[Array]:
    """The elements, a million at a time."""
    starts = range(0, tensor.size, _BLOCK)
    if isinstance(tensor, FileTensor) and not is_packed(tensor.dtype):
        places = (
            (tensor.offset + index * int(tensor.dtype.itemsize), min(_BLOCK, tensor.size - index)) for index in starts
        )
        return (FileTensor(tensor.file, offset, tensor.dtype, [count]).numpy() for offset, count in places)
    whole = np.ascontiguousarray(tensor.numpy()).ravel()
    return (whole[start : start + _BLOCK] for start in starts)


def is_same(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, for two of one type and shape. It is several times as quick as their digests."""
    if one.dtype == ir.DataType.STRING:
        return digest(one) == digest(other)
    pairs = zip(flat_blocks(one), flat_blocks(other), strict=True)
    return all(np.array_equal(ours.view(np.uint8), theirs.view(np.uint8)) for ours, theirs in pairs)


def sample(tensor: Tensor) -> bytes:
    """A few elements from the middle, which tell most tensors of one type and shape apart."""
    if tensor.dtype == ir.DataType.STRING or is_packed(tensor.dtype):
        return b""
    return tensor.sample if isinstance(tensor, ComputedTensor) else _middle(tensor).tobytes()


def _middle(tensor: Tensor) -> Array:
    first = tensor.size // 2
    count = min(_SAMPLES, tensor.size - first)
    if isinstance(tensor, FileTensor):
        width = int(tensor.dtype.itemsize)
        return tensor.file.read(tensor.offset + first * width, count * width)
    if isinstance(tensor, ComputedTensor) and tensor.part is not None:
        return tensor.part(np.unravel_index(range(first, first + count), shape_of(tensor)))
    return np.asarray(glimpse(tensor).flat[first : first + count])


def head(tensor: Tensor) -> bytes:
    """The first element, which a tensor shares with its transpose."""
    if isinstance(tensor, FileTensor):
        return tensor.file.read(tensor.offset, math.ceil(tensor.dtype.itemsize)).tobytes()
    return np.asarray(glimpse(tensor).flat[:1]).tobytes()


def digest(tensor: Tensor) -> bytes:
    """A hash of the exact bytes, so that 0.0 and -0.0 differ."""
    if tensor.dtype == ir.DataType.STRING:
        return hashlib.sha256(repr(tensor.numpy().tolist()).encode()).digest()
    hasher = hashlib.sha256()
    for chunk in chunks(tensor):
        hasher.update(chunk)
    return hasher.digest()


def derived(
    compute: Callable[..., Array], sources: Sequence[Tensor], dtype: ir.DataType, shape: Sequence[int]
) -> Tensor:
    """`compute` of the sources' arrays: at once if that is small, and otherwise whenever it is read."""

    def result(read: Callable[[Tensor], Array] = lambda source: source.numpy()) -> Array:
        with np.errstate(all="ignore"):
            array = compute(*map(read, sources))
            return np.asarray(array).astype(dtype.numpy(), copy=False).reshape(shape)

    steps = 1 + sum(source.steps for source in sources if isinstance(source, ComputedTensor))
    if math.prod(shape) <= _LARGEST_EAGER or steps > _MOST_LAZY_STEPS:
        return ir.Tensor(np.array(result(), order="C"), dtype)
    tensor = ComputedTensor(result, dtype, shape)
    tensor.steps, tensor.from_sources = steps, result
    return tensor


def scaled(weight: Tensor, factors: Array) -> Tensor:
    """Computed only where it is read."""
    factors = factors.astype(weight.dtype.numpy())
    shape = np.broadcast_shapes(shape_of(weight), factors.shape)
    tensor = derived(lambda array: array * factors, [weight], weight.dtype, shape)

    def part(index: Any) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(_peek(weight, index) * np.broadcast_to(factors, shape)[index], factors.dtype)

    if isinstance(tensor, ComputedTensor) and shape == shape_of(weight):
        tensor.part = part
    return tensor


def alias(tensor: Tensor) -> Tensor:
    """The same data, under a name of its own: naming a value also names its tensor."""
    if isinstance(tensor, FileTensor):
        return FileTensor(tensor.file, tensor.offset, tensor.dtype, shape_of(tensor))
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(shape_of(tensor)))


def transposed(tensor: Tensor) -> Tensor:
    return derived(np.transpose, [tensor], tensor.dtype, shape_of(tensor)[::-1])


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if isinstance(tensor, FileTensor):
        return FileTensor(tensor.file, tensor.offset, tensor.dtype, shape)
    return derived(lambda array: array, [tensor], tensor.dtype, shape)
