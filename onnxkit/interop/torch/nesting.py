"""ONNX has flat lists of inputs and outputs, where Python has nested ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Whatever in the tree is no container, named by its path, as in `past_0_key`."""
    if (children := _children(tree)) is None:
        yield name, tree
        return
    for key, child in children.items():
        yield from leaves(f"{name}_{key}" if name else str(key), child)


def with_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """The same containers, with the leaves changed in the order of `leaves`."""
    if (children := _children(tree)) is None:
        return change(tree)
    changed = {key: with_leaves(child, change) for key, child in children.items()}
    if dataclasses.is_dataclass(tree) or hasattr(tree, "_fields"):
        return type(tree)(**changed)
    return changed if isinstance(tree, Mapping) else type(tree)(changed.values())


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, (list, tuple)):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return None
