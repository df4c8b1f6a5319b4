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
from onnxkit.verify.claims import Remapped, Resized

_REMOVED = "onnxkit.removed"


class ModelEdit(Pass):
    """`name` is its flag."""

    is_edit = True
    form: ClassVar[str] = ""
    """How the flag's argument is written."""
    is_cosmetic: ClassVar[bool] = False
    """Whether the model takes and gives just what it did."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From the flag's argument."""
        try:
            return cls.from_text(text)
        except (ValueError, ZeroDivisionError):
            raise OptionError(f"{cls.name} takes {cls.form}, not {text!r}") from None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Raises ValueError for a text that is not in the flag's form."""
        raise ValueError

    @property
    def least_opset(self) -> int:
        """An older model is first converted to this."""
        return 0

    @property
    def is_repeatable(self) -> bool:
        """False if a second run would stack on the first, or undo it."""
        return True

    @property
    def files(self) -> Sequence[PathLike]:
        """Those that it reads."""
        return ()

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        """One edit for this and the next, if they are meant to happen at once."""
        return None

    def passes(self) -> Sequence[Pass]:
        return [self]

    def run(self, model: ir.Model, context: Context) -> Outcome:
        claim = self.apply(model)
        return Outcome(claim is not None, claim or Remapped())

    def apply(self, model: ir.Model) -> Remapped | Resized | None:
        """All that most edits implement. None if the model has the edit already."""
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
        """Like `select`. The model remembers the names, so that a second run can tell them from typos."""
        notes = model.graph.metadata_props
        gone = notes.get(_REMOVED, "").splitlines()
        lines = {name: f"{cls.name} {json.dumps(name)}" for name in split_names(given, known)}
        chosen = select(kind, [it for it in lines if matching(it, known) or lines[it] not in gone], known)
        if chosen:
            notes[_REMOVED] = "\n".join(dict.fromkeys([*gone, *lines.values()]))
        return chosen
