"""What all edits have in common."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, Self

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph.select import NameList, matching, select, split_names
from onnxkit.io.load import PathLike
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.rewrite import Rewriter, Settings
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.verify.claims import EditClaim, Remapped

_REMOVED = "onnxkit.removed"


class ModelEdit(Pass):
    """A change that the user has asked for. `name` is its flag."""

    is_edit = True
    form: ClassVar[str] = ""
    """How the flag's argument is written."""
    is_cosmetic: ClassVar[bool] = False
    """Whether the model takes and gives just what it did."""
    extends_outputs: ClassVar[bool] = False
    """Whether it only adds outputs, or steps after them."""
    follows_new_outputs: ClassVar[bool] = False
    """Whether it is made after the edits next to it that do so, since it must see their nodes."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """The edit that this argument of its flag stands for."""
        try:
            return cls.from_text(text)
        except (ValueError, ZeroDivisionError):
            raise OptionError(f"{cls.name} takes {cls.form}, not {text!r}") from None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read the flag's argument. Raises ValueError for a text that is not in the flag's form."""
        raise ValueError

    @property
    def least_opset(self) -> int:
        """The opset that an older model is first converted to."""
        return 0

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run changes nothing, and neither stacks on the first nor undoes it."""
        return True

    @property
    def files(self) -> Sequence[PathLike]:
        """The files that the edit reads."""
        return ()

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        """One edit for this and the next, if they are meant to happen at once."""
        return None

    def passes(self) -> Sequence[Pass]:
        return [self]

    def run(self, model: ir.Model, context: Context) -> Outcome:
        claim = self.apply(model)
        return Outcome(claim is not None, claim or Remapped())

    def apply(self, model: ir.Model) -> EditClaim | None:
        """Make the edit and return its claim, or None if the model has it already. Most edits implement only this."""
        raise NotImplementedError

    @classmethod
    @contextmanager
    def rewriting(cls, model: ir.Model, settings: Settings | None = None) -> Iterator[Rewriter]:
        try:
            with Rewriter(model, settings) as rewriter:
                yield rewriter
        except UnbuildableError as error:
            raise OptionError(f"{cls.name} cannot be built here: {error}") from None

    @classmethod
    def to_remove(cls, model: ir.Model, kind: str, given: NameList, known: Collection[str]) -> list[str]:
        """Select the names to remove. The model remembers them, so that a second run can tell them from typos."""
        notes = model.graph.metadata_props
        earlier_lines = notes.get(_REMOVED, "").splitlines()
        lines = {pattern: f"{cls.name} {json.dumps(pattern)}" for pattern in split_names(given, known)}
        pending = [pattern for pattern, line in lines.items() if matching(pattern, known) or line not in earlier_lines]
        chosen = select(kind, pending, known)
        if chosen:
            notes[_REMOVED] = "\n".join(dict.fromkeys([*earlier_lines, *lines.values()]))
        return chosen
