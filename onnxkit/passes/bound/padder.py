"""Rebuilds a graph at fixed sizes, node by node, after XLA's dynamic padder.

Inference knows each size of the original as a formula. So each tensor becomes one of the largest size that its formula
takes, and only an op that mixes positions along a padded axis has to do anything about the padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph import constants, tensors, traits, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.erase import sweep
from onnxkit.graph.names import Names
from onnxkit.passes.bound import ops  # noqa: F401 (it fills the table of handlers)
from onnxkit.passes.bound.emitter import Emitter
from onnxkit.passes.bound.layouts import AxisLayout, Junk, Padded, UnpaddableError, plain
from onnxkit.passes.bound.limits import SizeLimits
from onnxkit.passes.bound.padding import Paddings
from onnxkit.passes.bound.site import HANDLERS, UNKNOWN, Site
from onnxkit.passes.bound.sizes import INDEX, SizeValues
from onnxkit.rewrite import Rewriter
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.shapes import dims
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import Atom, Dim, TooComplexError, symbols


class NodeNotPaddedError(ModelError):
    """A node keeps the model from being bounded. Spelling its op in others may help."""

    def __init__(self, message: str, node: ir.Node) -> None:
        super().__init__(message)
        self.op = walk.op_name(node)


class Padder:
    """Give it each input, then `convert` the graph, and `finish` with the outputs."""

    def __init__(self, original: Rewriter, limits: SizeLimits) -> None:
        self._original, self.facts, self._source = original, original.facts(), original.model.graph
        graph = ir.Graph([], [], nodes=[], opset_imports=self._source.opset_imports, name=self._source.name)
        self.emit = Emitter(graph, Names.of(self._source))
        self.sizes = SizeValues(self.emit, limits, self._free_symbol)
        self.paddings = Paddings(self.sizes)
        self.strides: set[tuple[Dim, int]] = set()
        self._padded: dict[ir.Value, Padded] = {}
        self._dependent: set[ir.Value] = set()
        """The original's values that are computed from a bounded input."""
        self._named: set[ir.Value] = set()
        """The new values that have the name of one of the original's."""

    def add_input(self, name: str, kind: ir.TypeProtocol | None, shape: Sequence[int | str | None] | None) -> ir.Value:
        value = ir.Value(name=name, type=kind, shape=None if shape is None else ir.Shape(shape))
        self.emit.root.inputs.append(value)
        self._named.add(value)
        return value

    def add_input_like(self, original: ir.Value, shape: Sequence[int | str | None]) -> ir.Value:
        """It keeps the original's notes, and its default if it has one."""
        value = self.add_input(original.name or "", original.type, None if original.shape is None else shape)
        value.doc_string = original.doc_string
        value.metadata_props.update(original.metadata_props)
        if original.const_value is not None:
            value.const_value = tensors.alias(original.const_value)
            self.emit.root.register_initializer(value)
        return value

    def stand_in(self, original: ir.Value, padded: Padded) -> None:
        self._padded[original] = padded
        if self.paddings.padded_axes(padded):
            self._dependent.add(original)

    def layouts_of(self, value: ir.Value) -> tuple[AxisLayout, ...] | None:
        shape = self.facts[value].shape
        return None if shape is None else tuple(map(plain, shape))

    def padded_of(self, value: ir.Value) -> Padded:
        """Weights and sizes come into the new graph only when something reads them."""
        if value in self._padded:
            return self._padded[value]
        if (tensor := constants.tensor_of(value)) is None:
            return self._true_sizes(value)
        weight = constants.new_constant(tensors.alias(tensor), value.name)
        weight.metadata_props.update(value.metadata_props)
        self.emit.root.register_initializer(weight)
        self._named.add(weight)
        return self._padded.setdefault(value, Padded(weight, self.layouts_of(value)))

    def convert(self, graph: ir.Graph) -> None:
        """Raises NodeNotPaddedError."""
        for node in graph:
            if not self._dependent.isdisjoint(walk.operands(node)):
                self._dependent.update(node.outputs)
            if all(map(self._is_deferred, node.outputs)):
                continue
            self.emit.stem, first_new = node.outputs[0].name or node.op_type, len(self.emit.graph)
            try:
                results = self._results_of(node)
            except (UnpaddableError, UnbuildableError, TooComplexError) as error:
                reason = str(error) or "its sizes are too complex to reason about"
                raise NodeNotPaddedError(f"{walk.describe(node)} cannot be bounded: {reason}", node) from None
            for value, result in zip(node.outputs, results, strict=False):
                if value.name and result is not None:
                    self._adopt(value, result, is_new=len(self.emit.graph) > first_new)

    def compacted(self, value: ir.Value) -> Padded:
        """The value with its valid elements at the start of each axis."""
        padded = self.padded_of(value)
        if padded.is_by_row:
            raise ModelError(f"{value.name!r} is one number for the batch, and each row would have its own")
        try:
            for axis in self.paddings.padded_axes(padded):
                padded = self.paddings.laid_out(padded, axis, (self.layouts_of(value) or ())[axis])
        except UnpaddableError as error:
            raise ModelError(f"{value.name!r} cannot be bounded: {error}") from None
        return padded

    def output(self, name: str, value: ir.Value) -> ir.Value:
        """A value of its own with this name, which the graph that is being built may return."""
        holder = next((other for other in walk.own_values(self.emit.graph) if other.name == name), None)
        if holder is value and (value.producer() is not None or value.is_graph_input()):
            return value
        if holder is not None:
            holder.name = self.emit.names.fresh(f"{name}/unmoved")
        if value in self._named or value.graph is not self.emit.graph or value.producer() is None:
            value = self.emit.Identity(value)
        value.name = name
        self._named.add(value)
        return value

    def finish(self, outputs: Sequence[ir.Value]) -> ir.Graph:
        graph = self.emit.root
        graph.outputs.extend(outputs)
        graph.doc_string = self._source.doc_string
        graph.metadata_props.update(self._source.metadata_props)
        sweep(graph, set())
        return graph

    def _is_deferred(self, value: ir.Value) -> bool:
        """Whether the value is a constant, or sizes that can be computed from their formulas if they are needed."""
        if constants.tensor_of(value) is not None:
            return True
        elements = self.facts[value].elements
        is_formula = elements is not None and all(map(self._is_traced, elements))
        return is_formula and value in self._dependent

    def _is_traced(self, size: Dim) -> bool:
        """Whether the size follows from those of the inputs, or from tensors that no bound touches."""
        origins = (self.facts.origins[symbol] for symbol in symbols(size))
        return all(
            (value.is_graph_input() and axis is not None) or value not in self._dependent for value, axis in origins
        )

    def _results_of(self, node: ir.Node) -> Sequence[Padded | None]:
        site = Site(node, self._original.at(node), self.paddings, self.padded_of, self.strides)
        if node.op_type == "If" and self.facts.schema(node) and node.outputs[0] in self._dependent:
            return self._branches(site)
        results = [value for value in node.outputs if value.name]
        if results and results[0] in self._dependent:
            self._require_traced(node, results)
        operands = (self._padded[value] for value in walk.operands(node) if value in self._padded)
        has_padding = any(map(self.paddings.padded_axes, operands)) or any(map(self._is_bounded, results))
        if not has_padding and not self._reads_sizes_by_row(node):
            return self._unchanged(node)
        if not has_padding and all(
            dims.static(self.facts[value].shape or ()) in ([], [1], [1, 1]) for value in results
        ):
            return self._by_row(site)
        if walk.subgraphs(node) or (not node.domain and self.facts.schema(node) is None):
            raise UnpaddableError(UNKNOWN)
        found = HANDLERS.get(walk.op_name(node), Site.copied)(site)
        return [found] if isinstance(found, Padded) else found

    def _require_traced(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        for value in results:
            shape = self.facts[value].shape
            if shape is None or not all(map(self._is_traced, shape)):
                data = (operand for operand in walk.operands(node) if operand in self._dependent)
                places = ",".join(dict.fromkeys(operand.name or "" for operand in data if operand.producer()))
                advice = f"; `onnxkit split --at {places}` cuts the model before it" if places else ""
                raise UnpaddableError(
                    f"the size of {value.name!r} depends on the data, or on arithmetic that cannot be traced{advice}"
                )

    def _is_bounded(self, value: ir.Value) -> bool:
        return any(map(self.sizes.limits.is_bounded, self.facts[value].shape or ()))

    def _reads_sizes_by_row(self, node: ir.Node) -> bool:
        def is_by_row(value: ir.Value) -> bool:
            if value in self._padded:
                return self._padded[value].is_by_row
            return any(self.sizes.rows_of(size) is not None for size in self.facts[value].elements or ())

        return bool(self.sizes.by_row) and any(map(is_by_row, walk.operands(node)))

    def _unchanged(self, node: ir.Node) -> list[Padded]:
        operands = {value: self.padded_of(value) for value in walk.operands(node)}
        copy = Cloner({value: padded.value for value, padded in operands.items()}, lambda name: name).node(node)
        self.emit.graph.append(copy)
        self._named.update(copy.outputs)
        junk = Junk.FINITE if node.outputs[0] in self._dependent else Junk.TAME
        return [Padded(new, self.layouts_of(old), junk) for old, new in zip(node.outputs, copy.outputs, strict=True)]

    def _by_row(self, site: Site) -> list[Padded]:
        """Arithmetic on one number, such as the root of a length, is done on all the rows' numbers at once."""
        node = site.node
        if node.op_type in traits.VIEW_OPS:
            return [replace(site.operand(), axes=self.layouts_of(node.outputs[0]))]
        if node.op_type not in traits.ELEMENTWISE_OPS:
            raise UnpaddableError("it takes a size as one number, and each row has its own")
        vectors = [self.emit.Reshape(self.padded_of(value).value, [-1]) for value in walk.operands(node)]
        (value,) = self.emit.like(node, vectors)
        return [Padded(value, self.layouts_of(node.outputs[0]), Junk.FINITE, is_by_row=True)]

    def _branches(self, site: Site) -> list[Padded]:
        node, condition = site.node, dims.static(self.facts[walk.operands(site.node)[0]].elements)
        if condition is not None:
            self.convert(taken := node.attributes["then_branch" if condition[0] else "else_branch"].value)
            return [self.padded_of(value) for value in taken.outputs]
        self._require_traced(node, node.outputs)
        if site.operand().is_by_row:
            raise UnpaddableError("its condition differs from row to row")
        given, branches = site.operand(), {}
        for name in ("then_branch", "else_branch"):
            branches[name] = self._body(node.attributes[name].value)
        values = self.emit.like(node, [given.value], **branches)
        return [Padded(new, self.layouts_of(old), Junk.ANYTHING) for old, new in zip(node.outputs, values, strict=True)]

    def _body(self, body: ir.Graph) -> ir.Graph:
        """What is built inside cannot be used outside."""
        outer, remembered = self.emit.graph, dict(self.sizes.remembered)
        self.emit.graph = ir.Graph([], [], nodes=[], name=body.name)
        self.convert(body)
        for value in body.outputs:
            result = self.emit.Identity(self.compacted(value).value)
            result.type = value.type
            self.emit.graph.outputs.append(result)
        built, self.emit.graph, self.sizes.remembered = self.emit.graph, outer, remembered
        return built

    def _adopt(self, original: ir.Value, result: Padded, is_new: bool) -> None:
        """The result takes the original's name, unless it has another's, or is shared."""
        self._padded[original] = result
        value = result.value
        if is_new and value not in self._named and value.producer() is self.emit.graph[-1]:
            value.name = original.name
            self._named.add(value)
        if self.emit.dtype(value) is None:
            self.emit.facts.assume([value], [Fact(self.facts[original].dtype)])

    def _true_sizes(self, value: ir.Value) -> Padded:
        fact, emit = self.facts[value], self.emit
        elements, shape = fact.elements, dims.static(fact.shape)
        assert elements is not None and shape is not None
        if (numbers := dims.static(elements)) is not None:
            return Padded(emit.constant(np.reshape(numbers, shape), fact.dtype), self.layouts_of(value))
        is_by_row = any(self.sizes.rows_of(size) is not None for size in elements)
        if is_by_row and len(elements) > 1:
            raise UnpaddableError("it reads a list of sizes, and each row has its own")
        parts = list(map(self.sizes.value, elements))
        numbers_of_type = emit.Cast(parts[0] if len(parts) == 1 else emit.Concat(*parts, axis=0), to=fact.dtype)
        shaped = (
            numbers_of_type if is_by_row or len(shape) == 1 else emit.Reshape(numbers_of_type, self.sizes.shape(shape))
        )
        return Padded(shaped, self.layouts_of(value), Junk.FINITE, is_by_row=is_by_row)

    def _free_symbol(self, symbol: Atom) -> ir.Value:
        """A size without a bound is read from the tensor that it was first seen in."""
        origin, axis = self.facts.origins[symbol]
        source = self.padded_of(origin).value
        if axis is None:
            axis = (self.facts[origin].elements or []).index(symbol.as_dim())
        else:
            source = self.emit.Shape(source)
        return self.emit.Cast(self.emit.Gather(self.emit.Reshape(source, [-1]), [axis]), to=INDEX)
