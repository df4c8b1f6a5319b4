"""The one way in which graphs are changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import onnx_ir as ir

from onnxkit.errors import OptionError, RuleError
from onnxkit.graph import constants, edges, marks, walk
from onnxkit.graph.erase import sweep
from onnxkit.graph.names import Names, rename_shadows
from onnxkit.graph.retype import with_element
from onnxkit.graph.tensors import Tensor, shape_of
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.builder import Builder
from onnxkit.rewrite.editor import Editor
from onnxkit.rewrite.listener import Edit, Listener
from onnxkit.rewrite.runnable import require_runnable
from onnxkit.rewrite.settings import Settings
from onnxkit.rewrite.stage import Stage
from onnxkit.shapes.annotate import describe
from onnxkit.shapes.facts import Assumptions, Facts

_Analysis = TypeVar("_Analysis", bound=Listener)


class Rewriter:
    """Edits a model in any of its graphs and functions, and keeps it valid. Use it in a `with` block.

    Build new values with `at` or `after`, and then hand them to one of the edits, which takes the nodes that they need.
    """

    def __init__(
        self,
        model: ir.Model,
        settings: Settings | None = None,
        *,
        listeners: Iterable[Listener] = (),
        assumptions: Assumptions | None = None,
    ) -> None:
        self.model, self.settings, self.listeners = model, settings or Settings(), list(listeners)
        self.rule = ""
        """What listeners are told that the edits are by."""
        self._assumptions = assumptions or Assumptions(self.settings.distinct_dims)
        self._stages: dict[ir.Graph, Stage] = {}
        self._builders: dict[ir.Graph, Builder] = {}
        self._analyses: dict[object, Any] = {}
        self._edited: dict[ir.Graph, None] = {}
        self._current: Stage | None = None
        if model.ir_version < 4:  # every initializer had to be listed as an input then, and was a constant all the same
            constants.freeze_initializers(model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()
        for root in self._edited:
            try:
                if not walk.is_sorted(root):
                    root.sort()
            except ValueError:
                raise RuleError(f"the edits made a cycle; the last was by {self.rule or 'a rewriter'}") from None
        for root in (root for root in walk.roots(self.model)[1:] if root in self._stages):
            constants.lower_initializers(root)
            self.model.opset_imports.update({**root.opset_imports, **self.model.opset_imports})

    def at(self, node: ir.Node) -> Builder:
        """A builder for nodes that will stand beside this one."""
        builder = self.inside(node.graph)
        builder.node = node
        return builder

    def after(self, value: ir.Value) -> Builder:
        """A builder for nodes that will read this value, which may be an input or a constant."""
        return self.inside(value.graph) if (node := value.producer()) is None else self.at(node)

    def inside(self, graph: ir.Graph | None) -> Builder:
        """A builder for nodes of this graph."""
        stage = self._stage(graph)
        if stage is not self._current or (graph is not None and graph is not stage.graph):
            self.discard()
            self._current, stage.graph = stage, stage.graph if graph is None else graph
        return self._builders[stage.editor.facts.root]

    def replace(self, old: ir.Value | Mapping[ir.Value, ir.Value], new: ir.Value | None = None) -> None:
        """Let `new` stand for `old` everywhere, and remove whatever then has no reader. A dict replaces several.

        A `new` that reads `old` is inserted after it. Where it can, `new` takes over the name.
        """
        swaps = dict(old) if isinstance(old, Mapping) else {old: new or old}
        stage = self._stage(next(iter(swaps)).graph)
        nodes = stage.needed(swaps.values())
        is_insertion = any(value in swaps for node in nodes for value in walk.operands(node))
        if (is_insertion and len(swaps) > 1) or not swaps.keys().isdisjoint(swaps.values()):
            raise UnbuildableError("the replacement reads a value that it replaces")
        apply = stage.editor.interpose if is_insertion else stage.editor.replace
        self._commit(stage, nodes, swaps, lambda weights: apply(nodes, weights, swaps))

    def wrap(self, value: ir.Value, build: Callable[[Builder, ir.Value], ir.Value]) -> None:
        """Insert `build(b, value)` between the value and all that read or return it. Its type may be another."""
        new, facts = build(self.after(value), value), self.facts(value.graph)
        is_alike = (facts[new].dtype, facts[new].shape) == (facts[value].dtype, facts[value].shape)
        if not is_alike and value.producer() is not None:  # the value will be the result of the new nodes
            describe(facts, [new])
            value.type, new.type, value.shape, new.shape = new.type, value.type, new.shape, value.shape
        self.replace(value, new)

    def rewire(self, reader: ir.Node | ir.Graph, position: int, value: ir.Value) -> None:
        """Change one input of a node, or one output of a graph. What it was before stays in the graph."""
        self.insert(value)
        if isinstance(reader, ir.Node):
            edges.set_input(reader, position, value)
        else:
            reader.outputs[position] = value

    def insert(self, *values: ir.Value) -> None:
        """Put new values into the graph, although nothing reads them yet."""
        if (stage := self._current) is not None and any(value.graph is None for value in values):
            nodes = stage.needed(values)
            self._commit(stage, nodes, {}, lambda weights: stage.editor.insert(stage.graph, nodes, weights, values))
        else:
            self._edited.update(dict.fromkeys(self.facts(value.graph).root for value in values))
            self.note()

    def add_input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str | None] | None = None) -> ir.Value:
        """A further input of the model."""
        value = ir.Value(type=ir.TensorType(dtype), shape=None if shape is None else ir.Shape(shape))
        self.rename(value, name)
        self.model.graph.inputs.append(value)
        return value

    def add_output(self, value: ir.Value) -> None:
        """Return a value of the main graph from the model too, with its inferred type and shape."""
        self.insert(value)
        if value.graph is not self.model.graph:
            raise OptionError(f"{value.name!r} is inside a subgraph or a function, so it cannot be an output")
        if not value.is_graph_output():
            describe(self.facts(), [] if value.is_graph_input() else [value])
            self.model.graph.outputs.append(value)

    def rename(self, value: ir.Value, name: str) -> None:
        if name != value.name:
            if value in self._stage(value.graph).editor.pinned or not self.names(value.graph).claim(name, value.name):
                raise OptionError(f"cannot rename {value.name!r} to {name!r}: that name is taken, or this one is fixed")
            value.name = name
            self.note()

    def set_attributes(self, node: ir.Node, *attributes: ir.Attr, without: Iterable[str] = ()) -> None:
        """Give a node these attributes in place of any of the same names, and remove those named in `without`."""
        for name in without:
            node.attributes.pop(name, None)
        for attribute in attributes:
            node.attributes.add(attribute)
        self._changed_in_place(node.outputs, [node])

    def set_weight(self, value: ir.Value, tensor: Tensor) -> None:
        """Let an initializer or a Constant node hold another tensor, for all of its readers."""
        if (node := value.producer()) is not None:
            self.set_attributes(node, ir.AttrTensor("value", tensor), without=list(node.attributes))
            return
        self._forget_constant(value)
        value.const_value, value.shape = tensor, ir.Shape(shape_of(tensor))
        self.set_type(value, tensor.dtype)

    def set_type(self, value: ir.Value, dtype: ir.DataType) -> None:
        """Declare another element type for a value. A sequence or an optional stays one."""
        value.type = with_element(value.type, dtype)
        self._changed_in_place([value], list(edges.readers(value)))

    def remove_dead_nodes(self) -> None:
        """With the constants that nothing reads. The inputs stay."""
        count = sum(sweep(root, marks.pinned(root)) for root in walk.roots(self.model))
        self._announce(Edit(self.rule, count=count, removes_dead_nodes=True))

    def note(self, count: int = 1, at: Sequence[ir.Node] = ()) -> None:
        """Tell the listeners of changes that were made to the model directly. They concern the nodes `at`, or any."""
        self._announce(Edit(self.rule, count=count, _find_removed=lambda: at))

    def discard(self) -> None:
        """Drop what was built and not used."""
        if self._current is not None:
            self._current.discard()

    def facts(self, graph: ir.Graph | None = None) -> Facts:
        return self._stage(graph).editor.facts

    def names(self, graph: ir.Graph | None = None) -> Names:
        return self._stage(graph).editor.names

    def stage(self, root: ir.Graph) -> Stage:
        """For the driver, which tries many rules at each node."""
        if root not in self._stages:
            is_main = root is self.model.graph
            facts = Facts(root, self._assumptions if is_main else None, is_function=not is_main)
            self._stages[root] = stage = Stage(Editor(facts, rename_shadows(root), self._touched))
            self._builders[root] = Builder(stage, self.settings, self._analysis)
        return self._stages[root]

    def _stage(self, graph: ir.Graph | None) -> Stage:
        if graph is None or not self.model.functions:
            return self.stage(self.model.graph)
        if graph not in self._roots:  # a body that an edit has added
            del self._roots
        return self.stage(self._roots[graph])

    @cached_property
    def _roots(self) -> dict[ir.Graph, ir.Graph]:
        return {graph: root for root in walk.roots(self.model) for graph in walk.graphs(root)}

    def _commit(
        self,
        stage: Stage,
        nodes: list[ir.Node],
        swaps: Mapping[ir.Value, ir.Value],
        apply: Callable[[list[ir.Value]], None],
    ) -> None:
        builder = self._builders[root := stage.editor.facts.root]
        for node in () if self.settings.is_verbatim else nodes:
            if node not in stage.judged:
                require_runnable(builder, node, self.settings.target)
        edit = Edit(
            self.rule,
            swaps,
            nodes,
            graph=stage.graph,
            facts=stage.editor.facts,
            opset=builder.opset,
            functions=self.model.functions,
            _find_removed=lambda: stage.freed(swaps, nodes)[::-1],
        )
        for listener in self.listeners:
            listener.proposed(edit)
        self._edited[root] = None
        apply(stage.take(nodes))
        self._announce(edit)

    def _changed_in_place(self, values: Sequence[ir.Value], nodes: Sequence[ir.Node]) -> None:
        """Have these values inferred again. What is known of later values stays, so edit in the graph's order."""
        for stage in self._stages.values():
            stage.editor.facts.forget_values(values)
        self._touched(nodes)
        self.note(at=nodes)

    def _forget_constant(self, value: ir.Value) -> None:
        for stage in self._stages.values():
            stage.editor.index.forget_constant(value, value.graph)

    def _announce(self, edit: Edit) -> None:
        for listener in self.listeners if edit.count else ():
            listener.committed(edit)

    def _touched(self, nodes: Sequence[ir.Node]) -> None:
        for listener in self.listeners:
            listener.touched(nodes)

    def _analysis(self, kind: Callable[[ir.Model], _Analysis]) -> _Analysis:
        if kind not in self._analyses:
            self._analyses[kind] = kind(self.model)
            self.listeners.insert(0, self._analyses[kind])
        found: _Analysis = self._analyses[kind]
        return found
