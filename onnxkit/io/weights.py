"""Turns TensorProtos into tensors, and checks that their data is where they say."""

from __future__ import annotations

import math
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph.data_file import DataFile
from onnxkit.graph.tensors import FileTensor, InlineTensor, Tensor
from onnxkit.io import wire
from onnxkit.io.text import decode_metadata, text

MAX_TENSOR_BYTES = 2**48

_Type = ir.DataType
_FIELD_TYPES = {wire.FLOAT_DATA: (_Type.FLOAT, _Type.COMPLEX64), wire.DOUBLE_DATA: (_Type.DOUBLE, _Type.COMPLEX128)}


class WeightReader:
    """Reads the tensors of one model. `path` is its file, or None when it came from memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.own_file = DataFile.at(path) if path else None
        self.data_files: dict[str, DataFile] = {}

    def read(self, proto: onnx.TensorProto) -> Tensor:
        dtype, length = _declared(proto)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            file, offset = self._locate(proto, length)
        elif proto.HasField("raw_data") and (payload := wire.Payload.from_token(proto.raw_data)):
            assert self.own_file is not None
            file, offset = self.own_file, payload.offset
            fits = dtype != _Type.STRING and dtype in _FIELD_TYPES.get(payload.field, (dtype,))
            _require_length(proto, payload.length if fits else 0, length, "bytes")
        else:
            _check_inline_data(proto, dtype, length)
            return ir.serde.deserialize_tensor(proto) if dtype == _Type.STRING else InlineTensor(proto)
        tensor = FileTensor(file, offset, dtype, proto.dims)
        tensor.name = proto.name
        tensor.doc_string = text(proto.doc_string)
        tensor.metadata_props.update(decode_metadata(proto.metadata_props) or {})
        return tensor

    def embed(self, proto: onnx.TensorProto) -> None:
        """Bring external data into a tensor that is carried along as protobuf."""
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            proto.raw_data = self.read(proto).tobytes()
            proto.ClearField("data_location")
            proto.ClearField("external_data")

    def _locate(self, proto: onnx.TensorProto, length: int) -> tuple[DataFile, int]:
        where = {entry.key: text(entry.value) for entry in proto.external_data}
        location = where.get("location", "")
        if proto.data_type == _Type.STRING:
            raise ModelError(f"string tensor {proto.name!r} cannot be external data")
        if location not in self.data_files:
            self.data_files[location] = self._open(location, proto.name)
        file = self.data_files[location]
        numbers = [where.get("offset") or "0", where.get("length") or "0"]
        if not all(number.isdecimal() and len(number) < 20 for number in numbers):
            raise ModelError(f"tensor {proto.name!r} has a bad external offset or length: {numbers}")
        offset, declared = map(int, numbers)
        _require_length(proto, declared or length, length, "bytes")
        if offset + length > file.size:
            raise ModelError(
                f"data file {location!r} is too short: it has {file.size} bytes, "
                f"and tensor {proto.name!r} ends at byte {offset + length}"
            )
        return file, offset

    def _open(self, location: str, name: str) -> DataFile:
        if self._path is None:
            raise ModelError(f"tensor {name!r} is in the data file {location!r}; pass the model's path instead")
        spelled = PureWindowsPath(location)  # which knows both separators, and drives
        if not location or "\0" in location or spelled.anchor or _climbs_out(spelled.parts):
            raise ModelError(f"tensor {name!r} names external data outside the model's folder: {location!r}")
        folders = [self._path.parent.resolve(), self._path.resolve().parent]
        for candidate in (folder.joinpath(*spelled.parts) for folder in folders):
            if not candidate.is_file():
                continue
            if not any(candidate.resolve().is_relative_to(folder) for folder in folders):
                raise ModelError(f"data file {location!r} is a link that leads outside the model's folder")
            return DataFile.at(candidate)
        raise ModelError(f"data file {location!r}, which holds tensor {name!r}, is missing")


def _climbs_out(parts: tuple[str, ...]) -> bool:
    depth = 0
    return any((depth := depth + (-1 if part == ".." else 1)) < 0 for part in parts)


def _declared(proto: onnx.TensorProto) -> tuple[ir.DataType, int]:
    """The element type, and the length of the data in bytes (in strings, for a string tensor)."""
    if not proto.data_type or proto.data_type not in _Type._value2member_map_:
        raise ModelError(f"tensor {proto.name!r} has the unknown element type {proto.data_type}")
    dtype = _Type(proto.data_type)
    dims = list(proto.dims)
    if len(dims) > 64 or min(dims, default=0) < 0 or math.prod(filter(None, dims)) > MAX_TENSOR_BYTES:
        raise ModelError(f"tensor {proto.name!r} declares the impossible shape {dims[:8]}")
    count = math.prod(dims)
    return dtype, count if dtype == _Type.STRING else (count * dtype.bitwidth + 7) // 8


def _check_inline_data(proto: onnx.TensorProto, dtype: ir.DataType, length: int) -> None:
    if proto.HasField("raw_data") and dtype != _Type.STRING:
        _require_length(proto, len(proto.raw_data), length, "bytes")
        return
    count = math.prod(proto.dims)
    if dtype in (_Type.COMPLEX64, _Type.COMPLEX128):
        count *= 2
    elif dtype != _Type.STRING and dtype.bitwidth in (2, 4):
        count = length
    field = onnx.helper.tensor_dtype_to_field(dtype)
    _require_length(proto, len(getattr(proto, field)), count, "values")
    for other in ("float_data", "int32_data", "int64_data", "double_data", "uint64_data"):
        if other != field and getattr(proto, other):
            raise ModelError(f"tensor {proto.name!r} of type {dtype.name.lower()} holds {other}")


def _require_length(proto: onnx.TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise ModelError(
            f"tensor {proto.name!r} of shape {list(proto.dims)} needs {needed} {unit} of data, but has {found}"
        )
