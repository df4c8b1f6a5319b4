"""Streams a model's bytes into open files."""

from __future__ import annotations

import io
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph.tensors import Chunk, FileTensor, Tensor, chunks, digest
from onnxkit.io import wire
from onnxkit.io.encode import Skeleton, encode, make_external
from onnxkit.terminal import progress

_PAGE_BYTES = 4096
_SMALL_ALIGNMENT = 64
_MOST_BYTES_AHEAD = 16 << 20
_PAGE_ALIGNED_FROM = 1 << 20


class SingleFile:
    """A model laid out as one protobuf message."""

    def __init__(self, model: ir.Model) -> None:
        skeleton = encode(model)
        for index, (proto, _) in enumerate(skeleton.hollow):
            proto.raw_data = index.to_bytes(wire.BULK_BYTES, "little")
        self._skeleton = data = skeleton.proto.SerializeToString()

        def tensor_for(payload: wire.Payload) -> Tensor:
            return skeleton.hollow[int.from_bytes(data[payload.offset : payload.offset + 8], "little")][1]

        self._pieces: list[wire.Piece] = [data]
        if skeleton.hollow:
            self._pieces = wire.replace_payloads(io.BytesIO(data), len(data), tensor_for)
        self.size = wire.total_bytes(self._pieces)

    def write(self, file: BinaryIO) -> None:
        _write(file, self._chunks(), self.size)

    def _chunks(self) -> Iterator[Chunk | FileTensor]:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield piece
            elif isinstance(piece, wire.Span):
                yield self._skeleton[piece.start : piece.start + piece.nbytes]
            else:
                yield from _streamed(piece)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Chunking:
    """How weights are shared out among data files."""

    count: int = 1
    """There are fewer only for want of tensors, and more only to stay within `most_bytes`."""
    most_bytes: float = math.inf


class WithDataFiles:
    """A model laid out as a small protobuf message and files of aligned weights."""

    def __init__(self, model: ir.Model) -> None:
        self._skeleton: Skeleton = encode(model)
        self._tensors = self._skeleton.take_all_but_index_lists()
        self._files: list[list[_Placed]] = []
        self.divide(Chunking())

    @property
    def file_count(self) -> int:
        return len(self._files)

    def divide(self, chunking: Chunking) -> None:
        """Share the tensors out in order, and about evenly."""
        share = sum(tensor.nbytes for _, tensor in self._tensors) / chunking.count
        self._files = []
        end = 0
        for index, (proto, tensor) in enumerate(self._tensors):
            offset = _aligned(end, tensor)
            files_to_come = chunking.count - len(self._files)
            is_next_due = files_to_come > 0 and (end >= share or len(self._tensors) - index <= files_to_come)
            if not self._files or is_next_due or offset + tensor.nbytes > chunking.most_bytes:
                self._files.append([])
                offset = 0
            self._files[-1].append(_Placed(proto, tensor, offset))
            end = offset + tensor.nbytes

    def message(self, locations: Sequence[str]) -> bytes:
        """The model file, given the names that its data files will have."""
        for location, placed in zip(locations, self._files, strict=True):
            for proto, tensor, offset in placed:
                make_external(proto, location=location, offset=offset, length=tensor.nbytes)
        if self._skeleton.proto.ByteSize() > wire.MAX_MESSAGE_BYTES:
            raise ModelError("the model holds more than 2 GB besides its weights, which protobuf cannot store")
        return self._skeleton.proto.SerializeToString()

    def write_data(self, index: int, file: BinaryIO) -> None:
        last = self._files[index][-1]
        _write(file, _with_gaps(self._files[index]), last.offset + last.tensor.nbytes)


class WithSharedData:
    """Several models laid out as small messages, and one data file that holds each of their weights once."""

    def __init__(self, models: Sequence[ir.Model], location: str) -> None:
        self._skeletons = list(map(encode, models))
        self._placed: dict[bytes, _Placed] = {}
        self.added_bytes = []
        """For each model, by how much it makes the data file longer."""
        end = 0
        for skeleton in self._skeletons:
            start = end
            for proto, tensor in skeleton.take_all_but_index_lists():
                if (key := digest(tensor)) not in self._placed:
                    self._placed[key] = _Placed(proto, tensor, _aligned(end, tensor))
                    end = self._placed[key].offset + tensor.nbytes
                make_external(proto, location=location, offset=self._placed[key].offset, length=tensor.nbytes)
            self.added_bytes.append(end - start)

    def messages(self) -> list[bytes]:
        return [skeleton.proto.SerializeToString() for skeleton in self._skeletons]

    def write_data(self, file: BinaryIO) -> None:
        _write(file, _with_gaps(self._placed.values()), sum(self.added_bytes))


class _Placed(NamedTuple):
    proto: onnx.TensorProto
    tensor: Tensor
    offset: int


def _aligned(offset: int, tensor: Tensor) -> int:
    """Runtimes map large weights straight from the file. Padding small ones that far would bloat it."""
    alignment = _PAGE_BYTES if tensor.nbytes >= _PAGE_ALIGNED_FROM else _SMALL_ALIGNMENT
    return -(-offset // alignment) * alignment


def _with_gaps(placed: Iterable[_Placed]) -> Iterator[Chunk | FileTensor]:
    position = 0
    for _, tensor, offset in placed:
        yield bytes(offset - position)
        yield from _streamed(tensor)
        position = offset + tensor.nbytes


def lay_out(model: ir.Model, external_data: bool) -> SingleFile | WithDataFiles:
    """One file, unless a data file is wanted or the model would pass protobuf's 2 GB."""
    if not external_data and (single := SingleFile(model)).size <= wire.MAX_MESSAGE_BYTES:
        return single
    split = WithDataFiles(model)
    return split if split.file_count else SingleFile(model)


def _streamed(tensor: Tensor) -> Iterable[Chunk | FileTensor]:
    return [tensor] if isinstance(tensor, FileTensor) else chunks(tensor)


def _write(file: BinaryIO, pieces: Iterator[Chunk | FileTensor], size: int) -> None:
    """Write the pieces on another thread, while this one computes the weights that follow."""
    buffer = memoryview(bytearray(1 << 20))  # one that stays in the processor's cache is twice as fast as fresh ones

    def write(piece: Chunk | FileTensor) -> int:
        return _copy(piece, file, buffer) if isinstance(piece, FileTensor) else file.write(piece)

    queue = deque[tuple[Future[int], int]]()
    held = 0
    writer = ThreadPoolExecutor(1)
    try:
        with progress("writing", size, "B") as bar:
            for piece in pieces:
                queue.append(
                    (_submitted(writer, partial(write, piece)), 0 if isinstance(piece, FileTensor) else len(piece))
                )
                held += queue[-1][1]
                while queue and (held > _MOST_BYTES_AHEAD or queue[0][0].done()):
                    written, freed = queue.popleft()
                    bar.update(written.result())
                    held -= freed
            for written, _ in queue:
                bar.update(written.result())
    finally:
        writer.shutdown(cancel_futures=True)


def _submitted(writer: ThreadPoolExecutor, write: Callable[[], int]) -> Future[int]:
    try:
        return writer.submit(write)
    except RuntimeError:  # Python is exiting, as in an `atexit` handler, and hands no more work to threads
        writer.shutdown()
        (done := Future[int]()).set_result(write())
        return done


def _copy(tensor: FileTensor, file: BinaryIO, buffer: memoryview) -> int:
    tensor.file.require_unchanged()
    with tensor.file.path.open("rb") as source:
        done = _copy_in_kernel(source, tensor, file) if tensor.nbytes >= _PAGE_ALIGNED_FROM else 0
        source.seek(tensor.offset + done)
        for start in range(done, tensor.nbytes, len(buffer)):
            chunk = buffer[: tensor.nbytes - start]
            if source.readinto(chunk) != len(chunk):
                raise ModelError(f"{tensor.file.path} shrank while it was being read")
            file.write(chunk)
    tensor.file.require_unchanged()
    return tensor.nbytes


def _copy_in_kernel(source: BinaryIO, tensor: FileTensor, file: BinaryIO) -> int:
    """How many bytes it got through. Some file systems share the blocks, and some refuse."""
    done = 0
    if hasattr(os, "copy_file_range"):
        file.flush()
        start = file.tell()
        with suppress(OSError):
            while count := os.copy_file_range(
                source.fileno(), file.fileno(), tensor.nbytes - done, tensor.offset + done, start + done
            ):
                done += count
        file.seek(start + done)
    return done
