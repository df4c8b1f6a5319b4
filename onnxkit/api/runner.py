"""Calls an ONNX model as one calls a torch module."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxkit.api.sources import executable_of
from onnxkit.engines.providers import resolve_provider
from onnxkit.engines.session import Runtime
from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.interop.torch.arrays import is_tensor, to_array, to_tensor
from onnxkit.interop.torch.nesting import leaves
from onnxkit.pipeline import Result


class NamedOutputs(tuple[Any, ...]):
    """Several outputs, to unpack, or to read as `outputs["logits"]` or `outputs.logits`."""

    def __new__(cls, named: Mapping[str, Any]) -> Self:
        outputs = super().__new__(cls, named.values())
        vars(outputs).update(named)
        return outputs

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (vars(self),)

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)


class Runner:
    """`Runner("model.onnx")(x, mask=mask)` takes tensors or arrays, and answers in kind.

    `model` is whatever `slim` takes, or its result. The first of `providers` that is installed runs it, and
    `provider` says which one really does.
    """

    def __init__(self, model: Any, providers: str | Iterable[str] = ()) -> None:
        executable = executable_of(model.model if isinstance(model, Result) else model)
        self._inputs = {value.name or "": value for value in executable.model.graph.inputs}
        self._required = [value.name or "" for value in walk.required_inputs(executable.model)]
        files = ExitStack()
        weakref.finalize(self, files.close)
        wanted = _first_installed([providers] if isinstance(providers, str) else list(providers))
        self._session = files.enter_context(executable.opened(Runtime(wanted), as_deployed=True))
        self.provider = self._session.provider

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        given = self._bound(arguments, named)
        outputs = self._session.run({name: _as_input(self._inputs[name], item) for name, item in given.items()})
        if (like := next(filter(is_tensor, given.values()), None)) is not None:
            outputs = {
                name: to_tensor(item).to(like.device) if isinstance(item, np.ndarray) and item.dtype != object else item
                for name, item in outputs.items()
            }
        return NamedOutputs(outputs) if len(outputs) > 1 else next(iter(outputs.values()))

    def _bound(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        positional = [item for _, item in leaves("", arguments) if item is not None]
        if len(positional) > len(self._required):
            raise OptionError(f"the model takes {', '.join(self._required)}, but got {len(positional)} inputs")
        given = dict(zip(self._required, positional, strict=False))
        for key, tree in named.items():
            for name, item in [(key, tree)] if key in self._inputs else leaves(key, tree):
                if item is None:
                    continue
                if name not in self._inputs:
                    raise unknown_name("input", name, self._inputs)
                if name in given:
                    raise OptionError(f"input {name!r} is given twice")
                given[name] = item
        if missing := [name for name in self._required if name not in given]:
            raise OptionError(f"input {missing[0]!r} is missing")
        return given


def _as_input(value: ir.Value, item: Any) -> Any:
    """Floats take the input's precision, so that a model in half precision is called like the original."""
    if not isinstance(value.type, ir.TensorType):
        return item
    array = to_array(item) if is_tensor(item) else np.asarray(item)
    return array.astype(value.type.dtype.numpy(), copy=False) if value.type.dtype.is_floating_point() else array


def _first_installed(providers: list[str]) -> str | None:
    for name in providers[:-1]:
        try:
            return resolve_provider(name)
        except OptionError:  # the next one is the fallback
            continue
    return providers[-1] if providers else None
