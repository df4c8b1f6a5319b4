"""The shapes that tensors have on one feed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Sizes, lone_atom, symbols


class ConcreteShapes:
    def __init__(self, facts: Facts, feed: Mapping[str, Any]) -> None:
        self._facts = facts
        self.sizes = Sizes()
        for value in facts.root.inputs:
            pairs = zip(facts[value].shape or (), getattr(feed.get(value.name or ""), "shape", ()), strict=False)
            self.sizes.update({atom: size for dim, size in pairs if (atom := lone_atom(dim))})

    def __getitem__(self, value: ir.Value) -> list[int | None] | None:
        """The value's shape. None stands for a size or a rank that depends on more than the inputs' sizes."""
        if (shape := self._facts[value].shape) is None:
            return None
        return [dims.evaluate(dim, self.sizes) if symbols(dim) <= self.sizes.keys() else None for dim in shape]
