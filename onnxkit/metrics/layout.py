"""Where each output has its padding and its parts."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.engines.session import Feed


class Layouts:
    """The layouts of a model's tensors on some feeds. Without a model, each tensor is one part."""

    def __init__(self, model: ir.Model | None = None, feeds: Sequence[Feed] = ()) -> None:
        self.model, self.feeds = model, feeds
