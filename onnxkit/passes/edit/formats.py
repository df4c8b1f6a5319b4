"""Gives inputs and outputs another element type, or another order of axes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import layouts
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph.select import select, split_names
from onnxkit.graph.tensors import Array
from onnxkit.pairs import pair
from onnxkit.passes.edit.batch import BatchableEdit
from onnxkit.passes.edit.capacity import Capacity
from onnxkit.passes.edit.ports import Sizes, require_plain, return_instead_of_each, wrap_input
from onnxkit.report.weights import type_name
from onnxkit.rewrite import Builder
from onnxkit.shapes.facts import Facts
from onnxkit.verify.claims import Adapter, Remapped

_TYPES = {
    type_name(dtype): dtype
    for dtype in ir.DataType
    if dtype.value <= ir.DataType.BFLOAT16 and dtype.name not in ("UNDEFINED", "STRING", "COMPLEX64", "COMPLEX128")
}
_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "fp16": "float16", "fp32": "float32"}
_OPPOSITES = {"nhwc": "nchw", "nwc": "ncw", "ndhwc": "ncdhw"}
_OPPOSITES |= {first: last for last, first in _OPPOSITES.items()}
_Edit = TypeVar("_Edit", bound="_Reformat")


@dataclass(frozen=True)
class _PortFormat:
    """A port as the user wants it, and one node that leads to or from the model's own."""

    dtype: ir.DataType
    shape: Sizes | None
    build: Callable[[Builder, ir.Value], ir.Value]
    compute: Callable[[Array], Array]
    is_elementwise: bool = False


@dataclass(frozen=True, eq=False)
class _Reformat(BatchableEdit):
    port: str
    """An input or an output. Globs work."""

    def names_without_glob(self, port: ir.Value) -> bool:
        return port.name in split_names(self.port, [port.name or ""])

    def obstacle(self, port: ir.Value) -> str | None:
        """Why the edit has no meaning for this port, if it has none."""
        return None if type(port.type) is ir.TensorType else f"{port.name!r} is not a tensor"

    @classmethod
    def _reformat(cls, model: ir.Model, formats: Mapping[ir.Value, _PortFormat], guesses: list[str]) -> Remapped | None:
        if not formats:
            return None
        given: dict[str, str] = {}
        adapters: list[Adapter] = []
        results: dict[ir.Value, dict[str, ir.Value]] = {}
        with cls.rewriting(model) as rewriter:
            for port, wanted in formats.items():
                name = port.name or ""
                if port.is_graph_input():
                    given[name] = wrap_input(rewriter, port, wanted.dtype, wanted.shape, wanted.build).name or ""
                    adapters.append(_adapter(name, given[name], wanted))
                    continue
                rewriter.insert(new := wanted.build(rewriter.after(port), port))
                rewriter.set_type(new, wanted.dtype)
                new.shape = None if wanted.shape is None else ir.Shape(wanted.shape)
                results[port] = {name: new}
            return_instead_of_each(rewriter, results)
        kept = {port.name or "": name for port, named in results.items() for name in named}
        adapters += [_adapter(port.name or "", kept[port.name or ""], formats[port]) for port in results]
        return Remapped(given, kept, adapters, guesses=guesses)


def _by_port(edits: Sequence[_Edit], model: ir.Model, warnings: list[str]) -> dict[ir.Value, _Edit]:
    """The last edit that names each port. A glob passes over the ports that its edit cannot apply to."""
    ports = {value.name or "": value for value in (*model.graph.inputs, *model.graph.outputs)}
    chosen = {ports[name]: edit for edit in edits for name in select("input or output", edit.port, ports)}
    obstacles = {port: obstacle for port, edit in chosen.items() if (obstacle := edit.obstacle(port))}
    for port, obstacle in obstacles.items():
        if chosen[port].names_without_glob(port) or len(obstacles) == len(chosen):
            raise OptionError(obstacle)
        warnings.append(f"{chosen[port].name}: {obstacle}, so it stays as it is")
    found = {port: edit for port, edit in chosen.items() if port not in obstacles}
    for port in found:
        require_plain(port)
    return found


def _adapter(source: str, result: str, wanted: _PortFormat) -> Adapter:
    return Adapter([source], [result], lambda array: [wanted.compute(array)], _in_any_range, wanted.is_elementwise)


def _in_any_range(rng: np.random.Generator, array: Array) -> list[Array]:
    """Numbers from 0 to 9, with some zeros. A Cast of a number that its result cannot hold is undefined."""
    if array.dtype == object:
        return [array]
    numbers = rng.random(array.shape) * 9
    is_kept = rng.random(array.shape) < 0.8
    return [np.where(is_kept, numbers, 0).astype(array.dtype)]


@dataclass(frozen=True, eq=False)
class IoType(_Reformat):
    """Gives a port another type. One that provably cannot hold its numbers is refused, or passed over by a glob."""

    dtype: str
    name, form = "--io-type", "NAME=TYPE, such as input_ids=int32"

    def __post_init__(self) -> None:
        spelled = (self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name).lower()
        object.__setattr__(self, "dtype", _TYPE_ALIASES.get(spelled, spelled))
        if self.dtype not in _TYPES:
            raise unknown_name("type", self.dtype, _TYPES)

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*pair(text))

    def obstacle(self, port: ir.Value) -> str | None:
        if type(port.type) is ir.TensorType and port.dtype not in _TYPES.values():
            return f"{port.name!r} holds {type_name(port.dtype or 0)}, which {self.name} does not convert"
        return super().obstacle(port)

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        capacity = Capacity(model)
        formats: dict[ir.Value, _PortFormat] = {}
        guesses: list[str] = []
        for port, edit in _by_port(edits, model, warnings).items():
            wanted = _TYPES[edit.dtype]
            if port.dtype is None or port.dtype == wanted:
                continue
            misfit = capacity.misfit(port.name or "", wanted)
            if misfit is not None and misfit.kind == "certain":
                if edit.names_without_glob(port):
                    raise OptionError(f"{port.name!r} cannot be {edit.dtype}: {misfit.cause}")
                warnings.append(f"{cls.name}: {port.name!r} stays {type_name(port.dtype)}: {misfit.cause}")
                continue
            if misfit is not None and (misfit.kind == "likely" or not edit.names_without_glob(port)):
                remedy = "a wider type" if misfit.kind == "likely" else "naming it without a glob"
                guesses.append(f"{port.name!r} is taken to fit, but {misfit.cause}; {remedy} settles it")
            formats[port] = _cast(port, port.dtype if port.is_graph_input() else wanted, wanted)
        return cls._reformat(model, formats, guesses)


def _cast(port: ir.Value, to: ir.DataType, declared: ir.DataType) -> _PortFormat:
    shape = None if port.shape is None else list(port.shape)
    return _PortFormat(
        declared,
        shape,
        lambda b, x: b.Cast(x, to=to.value),
        lambda array: np.asarray(array, to.numpy()),
        is_elementwise=True,
    )


@dataclass(frozen=True, eq=False)
class Layout(_Reformat):
    """Gives a port another order of axes. `nhwc` leaves its present one to the graph, and `nchw:nhwc` states it."""

    layout: str
    name, form = "--layout", "NAME=LAYOUT, such as images=nhwc or images=nchw:nhwc"

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", self.layout.lower())
        for layout in self.layout.split(":", 1):
            if layout not in _OPPOSITES:
                raise unknown_name("layout", layout, _OPPOSITES)
        if len(set(map(len, self.layout.split(":")))) > 1:
            raise OptionError(f"the layouts in {self.layout!r} differ in their number of axes")

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*pair(text))

    def obstacle(self, port: ir.Value) -> str | None:
        wanted = self.layout.rpartition(":")[2]
        if type(port.type) is ir.TensorType and len(port.shape or ()) != len(wanted):
            return f"{port.name!r} has the shape {port.shape}, but {wanted} has {len(wanted)} axes"
        return super().obstacle(port)

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        facts = Facts(model.graph)
        formats: dict[ir.Value, _PortFormat] = {}
        guesses: list[str] = []
        for port, edit in _by_port(edits, model, warnings).items():
            assert port.shape is not None and port.dtype is not None
            stated, _, wanted = edit.layout.rpartition(":")
            if stated:
                noted = layouts.noted_as_channels_last(port)
                is_last = stated.endswith("c") if noted is None else noted
            elif (shown := layouts.has_channels_last(port, facts)) is not None:
                is_last = shown
            else:
                is_last = not wanted.endswith("c")
                guesses += _doubts(port.name or "", port.shape, wanted)
            if is_last != wanted.endswith("c"):
                formats[port] = _transposed(port, port.dtype, port.shape, wanted)
                layouts.note_layout(port, wanted)
        return cls._reformat(model, formats, guesses)


def _doubts(name: str, shape: ir.Shape, wanted: str) -> list[str]:
    """The guess that a port which no layer tells of has the opposite layout, unless its sizes bear that out."""
    opposite = _OPPOSITES[wanted]
    looks_last = layouts.looks_channels_last(shape)
    setting = f"{name}={opposite}:{wanted}"
    if looks_last is None:
        return [f"{name!r} is taken to have been {opposite}, which the graph does not show; {setting!r} settles it"]
    if looks_last == wanted.endswith("c"):
        raise OptionError(f"{name!r} has the shape {shape}, which looks like {wanted} already; if not, say {setting!r}")
    return []


def _transposed(port: ir.Value, dtype: ir.DataType, shape: ir.Shape, layout: str) -> _PortFormat:
    rank = len(layout)
    is_last = layout.endswith("c")
    outwards = [0, *range(2, rank), 1] if is_last else [0, rank - 1, *range(1, rank - 1)]
    perm = np.argsort(outwards).tolist() if port.is_graph_input() else outwards
    source = -1 if is_last == port.is_graph_input() else 1
    return _PortFormat(
        dtype,
        [shape[axis] for axis in outwards],
        lambda b, x: b.Transpose(x, perm=perm),
        lambda array: np.moveaxis(array, source, -source),
    )
