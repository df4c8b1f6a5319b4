"""What every check is given: a result, what it is held against, and what is known of how it was made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir

from onnxkit.rewrite import Listener
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Finding, Inconclusive, first_of
from onnxkit.verify.local.audit import Audit
from onnxkit.verify.reference import Reference
from onnxkit.verify.workload import Workload


class Rewrites(Protocol):
    """The exact passes that made a result of its original. They can be run again."""

    counts: Counter[str]
    """How many rewrites each rule made."""
    audit: Audit | None
    """The local checks that followed their first run, if any did."""

    @property
    def start(self) -> Callable[[], ir.Model]:
        """Gives a fresh copy of the model before them."""

    def replay(self, model: ir.Model, listeners: Sequence[Listener]) -> None:
        """Make the rewrites again, in a copy of the model before them."""

    def culprit(self, is_right: Callable[[Executable], bool]) -> str:
        """A sentence that names the first rewrite after which the model is wrong."""


@dataclass
class Comparison:
    reference: Reference
    result: Workload
    claim: Exact | Approximate = field(default_factory=Exact)
    rewrites: Rewrites | None = None
    """None where nothing is known of how the result was made, as in `compare`."""
    proof: str | None = None
    """A clause that says why the result is right by its structure alone, if that was proved."""
    findings: list[Finding] = field(default_factory=list)
    """What the checks so far have found."""
    agreeing: list[str] = field(default_factory=list)
    """The inner tensors that were found to respond to the feeds, and to be the same in both models."""

    @property
    def inconclusive(self) -> Inconclusive | None:
        """Why the outputs showed nothing, if they did not."""
        return first_of(Inconclusive, self.findings)

    @property
    def pair(self) -> tuple[Executable, Executable] | None:
        """The original and the result, if each is one model and their outputs were compared."""
        original, result = self.reference.original, self.result.single
        if original is None or result is None or self.inconclusive is not None:
            return None
        return original, result

    @property
    def is_unchanged(self) -> bool:
        """Whether the result is known to compute just as the original does, since no pass rewrote anything."""
        return self.rewrites is not None and not self.rewrites.counts.total()
