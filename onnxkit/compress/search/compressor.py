"""What a way of compressing a model offers to the search."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Generic

import onnx_ir as ir

from onnxkit.compress.search.frontier import Choice, Frontier, Part, Selection


class Compressor(ABC, Generic[Part, Choice]):
    """Divides a model into parts, and offers a few choices for each, such as the schemes of a weight.

    Creating one runs no model. Only `frontier` measures, and the search calls it only if it needs the answer.
    """

    always_loses: ClassVar[bool] = False
    """Whether even the mildest choices change the model, and so have an error that all other choices share."""
    stops_early: ClassVar[bool] = True
    """Whether a trial may stop at the first feed that exceeds the budget."""

    @abstractmethod
    def apply(self, model: ir.Model, choices: Mapping[Part, Choice]) -> None:
        """Edit the model, or a copy of it, in place."""

    @abstractmethod
    def frontier(self, notable: float = 0.0) -> Frontier[Part, Choice]:
        """Measure the error of each option, and order the options by it. A variance below `notable` may be rough."""

    @abstractmethod
    def most_trials(self) -> int:
        """How many selections of the frontier are worth building and running."""

    def mildest(self) -> Mapping[Part, Choice]:
        """The choices that lose the least."""
        return {}

    def cheapest(self, variance: float) -> Mapping[Part, Choice] | None:
        """Choices that no search could beat, if they may stay within this variance and so make `frontier` needless."""
        return None

    def uniform_selections(self, frontier: Frontier[Part, Choice]) -> Iterable[Selection[Part, Choice]]:
        """Selections that treat all parts alike. They are tried if they would beat the search's own result."""
        return ()

    def fallback_frontier(self) -> Frontier[Part, Choice] | None:
        """The options at other costs, for when no selection of the first frontier has met the budget."""
        return None
