"""What a pass says of its result, and so what that is held to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, TypeAlias

import onnx_ir as ir

from onnxkit.graph.tensors import Array
from onnxkit.metrics.choice import checked_budget
from onnxkit.shapes.bounds import Bounds


@dataclass(frozen=True)
class Exact:
    """The same outputs: integers exactly, and floats up to rounding."""


@dataclass(frozen=True)
class Approximate:
    """Outputs near those of the float original."""

    max_error: float | None = None
    half: ir.DataType | None = None
    """The type that it computes in, if that is narrower than the original's."""
    chosen_by: str | None = None
    """What chose how to compress it, such as `the plan`."""
    is_deployed: bool = False
    """Whether it is run with the runtime's optimiser on, which integer kernels need, and held to its budget alone."""
    advice: str | None = None
    """For a result that is too far off."""
    is_on_made_up_data: bool = False
    """Whether the pass gave the reference feeds that it had made up itself."""

    def __post_init__(self) -> None:
        checked_budget(self.max_error)

    @property
    def data_flag(self) -> str:
        """The flag that gives real data to the pass that made this claim."""
        return "--calibration" if self.chosen_by else "--feed"

    def then(self, later: Approximate) -> Approximate:
        """The claim of this pass and a later one together. Each budget is for the final result, so the least holds."""
        values = {item.name: getattr(self, item.name) or getattr(later, item.name) for item in fields(self)}
        budgets = [claim.max_error for claim in (self, later) if claim.max_error is not None]
        values["max_error"] = min(budgets, default=None)
        return Approximate(**values)


@dataclass(frozen=True)
class Adapter:
    """New nodes between tensors of the edited model, and what they compute, in numpy."""

    sources: Sequence[str]
    results: Sequence[str]
    compute: Callable[..., Sequence[Array]]
    sample: Callable[..., Sequence[Array]] | None = None
    """Turns a random generator and made-up sources into ones that suit it."""
    is_elementwise: bool = False


@dataclass(frozen=True)
class Remapped:
    """The original with another interface: on feeds that correspond, outputs that correspond.

    An input or an output that is not mentioned corresponds to the one of its name.
    """

    given: Mapping[str, str] = field(default_factory=dict)
    """For a tensor of the original, the one of the edited model that stands in for it."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """For a tensor of the edited model, the one of the original that it then equals."""
    adapters: Sequence[Adapter] = ()
    outputs: Sequence[str] | None = None
    """All those of the edited model, if they are not the original's."""
    dims: Mapping[str, int | str] = field(default_factory=dict)
    """What has become of named dimensions."""
    stand_ins: Literal["agree", "differ"] | None = None
    """Where nodes were exchanged, whether the outputs are meant to stay. Both models then run."""
    guesses: Sequence[str] = ()
    """What the graph could not settle, each with the setting that would. The edit is then not called passed."""


@dataclass(frozen=True)
class Resized:
    """The original at its old sizes, which also runs at others. Each row of a batch is the original on that row."""

    old_sizes: Mapping[str, int]
    """By the names of the freed dimensions."""
    batches: Mapping[str, Mapping[str, int]]
    """For those that are batches, the axis in each output that has one."""
    wanted: Mapping[str, int] = field(default_factory=dict)
    """Sizes that it must run at."""
    guesses: Sequence[str] = ()
    """What the graph could not settle, each with the setting that would. The edit is then not called passed."""
    exports: Sequence[tuple[str, ir.Model]] = ()
    """The same module exported at other sizes, which it equals there, each with its name."""


@dataclass(frozen=True)
class Bounded:
    """The original on padded inputs: the start of each output is the original's, whatever the padding holds."""

    bounds: Bounds
    least: Sequence[Mapping[str, int]]
    """True sizes from the least upwards. The first at which the original runs is tried."""
    sizes: Sequence[Mapping[str, int]]
    """The further true sizes to try."""


@dataclass(frozen=True)
class Retyped:
    """The original in float32, which equals it up to the rounding of the coarser of the two."""

    coarsest: ir.DataType
    """Of the types that it had."""


@dataclass(frozen=True)
class Repaired:
    """What the original would compute if it were valid. It stands for the original from then on."""


EditClaim: TypeAlias = Remapped | Resized | Bounded | Retyped
Claim: TypeAlias = Exact | Approximate | EditClaim | Repaired
