"""Finds the first wrong edit, by replaying fewer and fewer of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from onnxkit.rewrite.driver import Settings, rewrite
from onnxkit.rewrite.record import Edit
from onnxkit.terminal import progress


def first_wrong_edit(
    start: Callable[[], ir.Model], settings: Settings, edits: int, is_right: Callable[[ir.Model], bool]
) -> Edit | None:
    """`start` gives a fresh copy of the model before the rewrites. None if the fault is not theirs."""
    culprit: Edit | None = None
    right, wrong = -1, edits + 1
    with progress("finding the wrong edit", (edits + 2).bit_length(), "run") as bar:
        while wrong - right > 1:
            middle, model = (right + wrong) // 2, start()
            record = rewrite(model, replace(settings, max_edits=middle))
            if is_right(model):
                right = middle
            else:
                wrong, culprit = middle, record.last_edit
            bar.update()
    return culprit


def accusation(edit: Edit) -> str:
    nodes = [node.description for node in edit.removed]
    place = f" at {', '.join(nodes[-4:])}" + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "") if nodes else ""
    return f"The first wrong edit is by rule {edit.rule}{place}; --skip {edit.rule} avoids it."
