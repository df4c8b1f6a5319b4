"""A torch model as a function from named arrays to named arrays. Only this module's import needs torch."""

from __future__ import annotations

import inspect
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxkit.errors import ModelError, OptionError
from onnxkit.graph import walk
from onnxkit.graph.names import Names
from onnxkit.interop.torch.arrays import is_tensor, to_array, to_tensor
from onnxkit.interop.torch.dynamic_axes import Arrays, Axes, Bounds
from onnxkit.interop.torch.nesting import leaves, with_leaves

_OPSET = 20


class Program(torch.nn.Module):
    """A module that takes and returns flat tuples of tensors. Whatever in the example is no tensor is fixed."""

    def __init__(self, source: Any, method: str | None, example: Any, input_names: Sequence[str] | None) -> None:
        super().__init__()
        self.training = False
        if isinstance(source, (str, os.PathLike)):
            with blaming(f"cannot load {source} as a .pt2 program"):
                source = torch.export.load(source)
        self._saved = source if isinstance(source, torch.export.ExportedProgram) else None
        self.model, self._method = _module_and_method(source.module() if self._saved else source, method)
        if example is None and self._saved and self._saved.example_inputs:
            arguments, keywords = self._saved.example_inputs
        elif example is None:
            raise OptionError("export needs example inputs")
        elif isinstance(example, Mapping):
            arguments, keywords = (), example
        else:
            arguments = example if isinstance(example, (tuple, list)) else (example,)
            keywords = {}
        self._call = _bound(getattr(self.model, self._method), arguments, keywords)
        found = [(name, item) for name, item in _named_arguments(self._call) if _is_data(item)]
        names = _renamed("input", [name for name, _ in found], input_names)
        self._devices = [item.device if is_tensor(item) else "cpu" for _, item in found]
        self.example = {
            name: to_array(item) if is_tensor(item) else item for name, (_, item) in zip(names, found, strict=True)
        }

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor for _, tensor in self._results(tensors))

    def output_names(self, given: Sequence[str] | None) -> list[str]:
        with blaming("the model does not run on the example"):
            names = [name for name, _ in self._results(self._tensors(self.example))]
        if not names:
            raise ModelError("the model returns no tensor")
        names = [
            f"output_{name}" if name[:1].isdecimal() or name in self.example else name or "output" for name in names
        ]
        if clash := set(given or ()) & set(self.example):
            raise OptionError(f"{min(clash)!r} cannot name both an input and an output")
        return _renamed("output", names, given)

    def run(self, feed: Arrays, names: Sequence[str]) -> Arrays | None:
        """The outputs for this feed, or None where the model itself rejects it."""
        try:
            with blaming("the model does not run"):
                results = self(*self._tensors(feed))
        except ModelError:
            return None
        return {name: to_array(tensor).copy() for name, tensor in zip(names, results, strict=False)}

    def saved_axes(self) -> dict[str, dict[int, str]]:
        """The axes that a saved program has as dynamic, under the names that torch gave them."""
        if self._saved is None:
            return {}
        inputs = self._saved.graph_signature.user_inputs
        held = (node.meta.get("val") for node in self._saved.graph.find_nodes(op="placeholder") if node.name in inputs)
        return {
            name: {axis: _identifier(str(size)) for axis, size in enumerate(tensor.shape) if not isinstance(size, int)}
            for name, tensor in zip(self.example, filter(is_tensor, held), strict=False)
        }

    def to_onnx(self, axes: Axes, output_names: Sequence[str]) -> tuple[ir.Model, Bounds]:
        """The model as torch's exporter writes it, without its optimiser and without the source paths that it notes.

        The bounds are those that the traced path through the code puts on each named axis.
        """
        dynamic = tuple(dict.fromkeys(names, torch.export.Dim.AUTO) for names in axes.names.values())
        with blaming("torch cannot export the model"):
            exported = torch.onnx.export(
                self,
                self._tensors(axes.for_tracing()),
                dynamic_shapes=(dynamic,) if axes.sizes else None,
                opset_version=_OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
        assert exported is not None
        model: ir.Model = exported.model
        for graph in walk.model_graphs(model):
            for holder in (graph, *graph, *walk.own_values(graph)):
                holder.metadata_props.clear()
        _rename_ports(model, [*self.example, *output_names])
        assert exported.exported_program is not None
        ranges = exported.exported_program.range_constraints
        return model, axes.name_in(
            model, {str(size): (float(span.lower), float(span.upper)) for size, span in ranges.items()}
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run the block in eval mode and without gradients, and then restore the modes that the caller had."""
        modes = {module: module.training for module in self.model.modules()}
        try:
            if self._saved is None:  # a program's mode was fixed when it was saved
                self.model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training

    def _tensors(self, feed: Arrays) -> tuple[torch.Tensor, ...]:
        return tuple(to_tensor(array).to(device) for array, device in zip(feed.values(), self._devices, strict=True))

    def _results(self, tensors: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        remaining = iter(tensors)
        filled = with_leaves(self._call.arguments, lambda item: next(remaining) if _is_data(item) else item)
        call = inspect.BoundArguments(self._call.signature, filled)
        function = self.model if self._method == "forward" else getattr(self.model, self._method)  # hooks run too
        return [(name, item) for name, item in leaves("", function(*call.args, **call.kwargs)) if is_tensor(item)]


def _rename_ports(model: ir.Model, wanted: Sequence[str]) -> None:
    """Give the inputs and outputs these names. An inner value that has one, such as `embedding`, gives way."""
    values = list(walk.all_values(model.graph))
    names = Names([*wanted, *(value.name for value in values)])
    for value in values:
        if value.name and value.name in wanted:
            value.name = names.fresh(value.name)
    for index, value in enumerate(model.graph.outputs):  # it may also be an input, a weight or another output
        model.graph.outputs[index] = copy = ir.Value(type=value.type, shape=value.shape)
        model.graph.append(ir.node("Identity", [value], outputs=[copy]))
    for value, name in zip((*model.graph.inputs, *model.graph.outputs), wanted, strict=True):
        value.name = name


def _module_and_method(source: Any, method: str | None) -> tuple[torch.nn.Module, str]:
    if inspect.ismethod(source) and method is None:
        source, method = source.__self__, source.__name__
    if not isinstance(source, torch.nn.Module):
        raise ModelError(f"export takes an nn.Module, a method of one or a .pt2 file, not {type(source).__name__}")
    if not callable(getattr(source, method := method or "forward", None)):
        raise OptionError(f"{type(source).__name__} has no method {method!r}")
    return source, method


def _bound(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> inspect.BoundArguments:
    signature = inspect.signature(function)
    try:
        return signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise OptionError(
            f"the example does not fit the parameters ({', '.join(signature.parameters)}): {error}"
        ) from None


def _named_arguments(call: inspect.BoundArguments) -> Iterator[tuple[str, Any]]:
    for name, tree in call.arguments.items():
        yield from leaves("" if call.signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD else name, tree)


def _is_data(item: Any) -> bool:
    return is_tensor(item) or isinstance(item, np.ndarray)


def _renamed(kind: str, names: list[str], given: Sequence[str] | None) -> list[str]:
    if isinstance(given, str):
        given = [given]
    chosen = names if given is None else list(given)
    if not len(names) == len(chosen) == len(set(chosen)):
        raise OptionError(f"the {kind}s ({', '.join(names)}) need {len(names)} different names, not {chosen}")
    return chosen


def _identifier(expression: str) -> str:
    if expression.isidentifier():
        return expression
    return "size_" + "".join(letter if letter.isalnum() else "_" for letter in expression)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turns whatever torch or the user's code raises into one line, and hides the pages that torch prints."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # it is the user's code, so anything can happen
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"{what}: {type(cause).__name__}: {' '.join(str(cause).split())[:400]}") from error
    finally:
        logging.disable(level)
