"""Gives inputs and outputs another element type, or another order of axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import edges, walk
from onnxkit.graph.select import select
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.ports import Sizes, require_plain, return_instead, wrap_input
from onnxkit.passes.edit.protocol import ModelEdit, pair
from onnxkit.report.weights import type_name
from onnxkit.rewrite import Builder
from onnxkit.verify.claims import Adapter, Remapped

_TYPES = {
    type_name(dtype): dtype
    for dtype in ir.DataType
    if dtype.value <= ir.DataType.BFLOAT16 and dtype.name not in ("UNDEFINED", "STRING", "COMPLEX64", "COMPLEX128")
}
_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "fp16": "float16", "fp32": "float32"}
_LAYOUTS = ("nhwc", "nchw", "nwc", "ncw", "ndhwc", "ncdhw")
_LAYOUT = "onnxkit.layout"


@dataclass(frozen=True)
class _Format:
    """A port as the user wants it, and one node that leads to or from the model's own."""

    dtype: ir.DataType
    shape: Sizes | None
    build: Callable[[Builder, ir.Value], ir.Value]
    compute: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class _Reformat(ModelEdit):
    port: str
    """An input or an output. Globs work."""

    def _format(self, port: ir.Value) -> _Format | None:
        raise NotImplementedError

    def apply(self, model: ir.Model) -> Remapped | None:
        ports = {value.name or "": value for value in (*model.graph.inputs, *model.graph.outputs)}
        given, kept, adapters = dict[str, str](), dict[str, str](), list[Adapter]()
        for name in select("input or output", self.port, ports):
            require_plain(port := ports[name])
            if (wanted := self._format(port)) is None:
                continue
            with self.rewriting(model) as rewriter:
                if port.is_graph_input():
                    given[name] = wrap_input(rewriter, port, wanted.dtype, wanted.shape, wanted.build).name or ""
                    ends = [name], [given[name]]
                else:
                    return_instead(rewriter, port, {name: (new := wanted.build(rewriter.after(port), port))})
                    new.type = ir.TensorType(wanted.dtype)
                    new.shape = None if wanted.shape is None else ir.Shape(wanted.shape)
                    kept[port.name or ""], ends = name, ([port.name or ""], [name])
            adapters.append(Adapter(*ends, _listing(wanted.compute), _in_any_range))
        return Remapped(given, kept, adapters) if adapters else None


def _listing(compute: Callable[[Array], Array]) -> Callable[[Array], list[Array]]:
    return lambda array: [compute(array)]


def _in_any_range(rng: np.random.Generator, array: Array) -> list[Array]:
    """A Cast of a number that its result cannot hold is undefined."""
    return [
        array
        if array.dtype == object
        else (rng.random(array.shape) * 9 * (rng.random(array.shape) < 0.8)).astype(array.dtype)
    ]


@dataclass(frozen=True, eq=False)
class IoType(_Reformat):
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

    def _format(self, port: ir.Value) -> _Format | None:
        if (wanted := _TYPES[self.dtype]) == port.dtype:
            return None
        if port.dtype not in _TYPES.values() or port.dtype is None:
            raise OptionError(f"{port.name!r} holds {type_name(port.dtype or 0)}, which {self.name} does not convert")
        to = port.dtype if port.is_graph_input() else wanted
        shape = None if port.shape is None else list(port.shape)
        return _Format(wanted, shape, lambda b, x: b.Cast(x, to=to.value), lambda array: np.asarray(array, to.numpy()))


@dataclass(frozen=True, eq=False)
class Layout(_Reformat):
    """The port is taken to have the other layout of its rank."""

    layout: str
    name, form = "--layout", "NAME=LAYOUT, such as images=nhwc"

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", self.layout.lower())
        if self.layout not in _LAYOUTS:
            raise unknown_name("layout", self.layout, _LAYOUTS)

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*pair(text))

    def _format(self, port: ir.Value) -> _Format | None:
        rank = len(self.layout)
        if port.shape is None or len(port.shape) != rank or port.dtype is None:
            raise OptionError(f"{port.name!r} has the shape {port.shape}, but {self.layout} has {rank} axes")
        if has_channels_last(port) == (is_last := self.layout.endswith("c")):
            return None
        note_layout(port, self.layout)
        outwards = [0, *range(2, rank), 1] if is_last else [0, rank - 1, *range(1, rank - 1)]
        perm = np.argsort(outwards).tolist() if port.is_graph_input() else outwards
        shape, source = [port.shape[axis] for axis in outwards], -1 if is_last == port.is_graph_input() else 1
        return _Format(
            port.dtype,
            shape,
            lambda b, x: b.Transpose(x, perm=perm),
            lambda array: np.moveaxis(array, source, -source),
        )


def note_layout(port: ir.Value, layout: str) -> None:
    port.metadata_props[_LAYOUT] = layout


def has_channels_last(port: ir.Value) -> bool | None:
    """By an earlier edit, or by a Conv beside the port or one Transpose away. None if nothing says."""
    if (noted := port.metadata_props.get(_LAYOUT)) is not None:
        return noted.endswith("c")
    rank, is_input = len(port.shape or ()), port.is_graph_input()

    def beside(value: ir.Value | None) -> list[ir.Node]:
        if value is None:
            return []
        return (
            [it for it in edges.readers(value) if it.inputs[0] is value]
            if is_input
            else [*filter(None, [value.producer()])]
        )

    perm = (0, rank - 1, *range(1, rank - 1)) if is_input else (0, *range(2, rank), 1)
    for node in beside(port):
        if walk.op_name(node) == "Conv":
            return False
        if walk.op_name(node) == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == perm:
            further = beside(node.outputs[0] if is_input else node.inputs[0])
            return any(walk.op_name(it) == "Conv" for it in further) or None
    return None
