"""Repairs what a model says of itself: the names of its nodes, its imports and its IR version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError, OptionError
from onnxkit.graph import schemas, walk
from onnxkit.graph.names import Names
from onnxkit.io.copy import copy
from onnxkit.passes.opset import convert_opset, ir_versions
from onnxkit.targets.releases import installed

_MACHINE_LEARNING = "ai.onnx.ml"


def rename_duplicate_nodes(model: ir.Model) -> Iterator[str]:
    renamed = []
    for graph in walk.model_graphs(model):
        given = [node.name for node in graph if node.name]
        if len(set(given)) == len(given):
            continue
        names, seen = Names(given), set[str]()
        for node in graph:
            if node.name and node.name in seen:
                renamed.append(node.name)
                node.name = names.fresh(node.name)
            seen.add(node.name or "")
    if renamed:
        count = f"{len(renamed)} nodes" if len(renamed) > 1 else "a node"
        yield f"renamed {count} whose name was taken, such as {renamed[0]!r}"


def add_missing_imports(model: ir.Model, opset: int | None) -> Iterator[str]:
    """A function that lacks an import gets the model's."""
    for root in walk.roots(model):
        for domain in sorted({node.domain for node in walk.nodes(root)} - root.opset_imports.keys()):
            if domain not in model.opset_imports:
                model.opset_imports[domain] = _version_of(domain, model, opset)
            root.opset_imports[domain] = version = model.opset_imports[domain]
            yield f"imported {domain or 'ai.onnx'} at version {version}, which its nodes need"


def _version_of(domain: str, model: ir.Model, opset: int | None) -> int:
    stated = (root.opset_imports[domain] for root in walk.roots(model) if domain in root.opset_imports)
    if (version := next(stated, None)) is not None:
        return version
    nodes = [node for node in walk.model_nodes(model) if node.domain == domain]
    if domain == _MACHINE_LEARNING:
        return next(iter(_fitting_versions(nodes, range(1, onnx.defs.onnx_ml_opset_version() + 1))), 1)
    if domain:
        return 1
    return opset or _only_meaning(model, nodes)


def _fitting_versions(nodes: Sequence[ir.Node], versions: range) -> list[int]:
    def fits(node: ir.Node, version: int) -> bool:
        schema = schemas.schema(node.op_type, version, node.domain)
        return schema is not None and schema.fits(node)

    return [version for version in versions if all(fits(node, version) for node in nodes)]


def _only_meaning(model: ir.Model, nodes: Sequence[ir.Node]) -> int:
    """The newest opset that suits the nodes and the IR version, if they mean the same at each that suits them."""
    fitting = _fitting_versions(nodes, range(schemas.OLDEST_OPSET, installed().newest_opset + 1))
    if not fitting:
        raise ModelError("the model imports no opset, and none fits all its nodes; --opset N says which is meant")
    if model.ir_version >= 1:
        of_its_time = [opset for opset in fitting if ir_versions.for_opset(opset) <= max(model.ir_version, 4)]
        fitting = of_its_time or [fitting[0]]
    oldest, newest = fitting[0], fitting[-1]
    trial = copy(model)
    for root in walk.roots(trial):
        root.opset_imports[""] = oldest
    as_written = list(walk.model_nodes(trial))
    try:
        convert_opset(trial, newest)
    except OptionError:
        return oldest
    if (changed := next((node for node in as_written if node.graph is None), None)) is not None:
        raise ModelError(
            f"the model imports no opset, and {walk.describe(changed)} may mean one thing at opset {oldest} and "
            f"another at {newest}; --opset N says which is meant"
        )
    return newest


def fit_ir_version(model: ir.Model) -> Iterator[str]:
    old, newest = model.ir_version, installed().newest_ir_version
    if old < 1:
        model.ir_version = newest
        model.ir_version = ir_versions.least(model)
        yield f"set the missing IR version to {model.ir_version}"
    elif old > newest >= ir_versions.least(model):
        model.ir_version = newest
        yield f"lowered the IR version from {old} to {newest}, the newest that onnxruntime {installed()} loads"
