"""What an engine does not take, as data."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import Enum
from fnmatch import fnmatchcase
from functools import cache
from importlib import resources
from typing import Protocol

import onnx

from onnxkit.errors import unknown_name
from onnxkit.targets.kinds import Kind

ANY_OP = "*"
"""The row of a table for traits that no op may have."""
_RUNTIME_OPS = frozenset({"SimplifiedLayerNormalization"})
"""onnxruntime's own, which it has in the standard's domain."""
_DOMAINS = ("com.microsoft", "ai.onnx.ml")
_LIKENESS_OF_A_TYPO = 0.9


class Objection(Enum):
    """What an engine does with a node. Tables name it in lower case."""

    REFUSED = "refuses it"
    CPU = "leaves it to the CPU"
    WRONG = "computes it wrongly"
    UNWANTED = "names it"

    def said_of(self, subject: str) -> str:
        return " ".join(subject if word == "it" else word for word in self.value.split())


@dataclass(frozen=True)
class Limit:
    """Holds against each node of an op that has all these traits."""

    source: str
    """The engine, or the option, whose limit it is."""
    fault: Objection
    traits: frozenset[str] = frozenset()
    words: str = ""
    """The engine's own, where it was asked. The traits are then all of the node's, and not the cause."""

    @property
    def is_of_a_version(self) -> bool:
        return any(trait.startswith("at version") for trait in self.traits)

    def __str__(self) -> str:
        if self.words:
            return f"{self.source} {self.fault.value}: {self.words}"
        return " ".join([self.source, self.fault.value, ", ".join(sorted(self.traits))]).strip()


class Limits(Protocol):
    def against(self, kind: Kind) -> Limit | None: ...


@dataclass(frozen=True)
class LimitTable:
    """The limits of one engine, by op."""

    engine: str
    rows: Mapping[str, Sequence[Limit]] = field(default_factory=dict)
    unlisted: Objection | None = None
    """What it does with an op of another domain that has no row. None takes those as legal."""
    origin: str = ""
    """Where the rows come from, such as the release that was probed."""

    def against(self, kind: Kind) -> Limit | None:
        if self.unlisted is not None and "::" in kind.op and kind.op not in self.rows:
            return Limit(self.engine, self.unlisted)
        limits = (*self.rows.get(kind.op, ()), *self.rows.get(ANY_OP, ()))
        return next((limit for limit in limits if limit.traits <= kind.traits), None)

    def adding(self, op: str, limit: Limit) -> LimitTable:
        return replace(self, rows={**self.rows, op: [*self.rows.get(op, ()), limit]})


@dataclass(frozen=True)
class StoredTable:
    """A table in `targets/tables`, which is read when it is first needed."""

    engine: str

    def against(self, kind: Kind) -> Limit | None:
        return stored_table(self.engine).against(kind)


@cache
def stored_table(engine: str) -> LimitTable:
    """In the file, each op maps traits that are joined by commas to a fault. No traits means any such node."""
    stored = json.loads(resources.files(__package__).joinpath("tables", f"{engine}.json").read_bytes())
    rows = {
        op: [
            Limit(engine, Objection[fault.upper()], frozenset(filter(None, traits.split(", "))))
            for traits, fault in row.items()
        ]
        for op, row in stored["ops"].items()
    }
    return LimitTable(engine, rows, Objection[stored["unlisted"].upper()], stored["origin"])


@dataclass(frozen=True)
class UnwantedOps:
    """The ops that the user wants lowered, as globs."""

    patterns: tuple[str, ...]

    @classmethod
    def named(cls, patterns: Sequence[str]) -> UnwantedOps:
        """Raises OptionError for a pattern that looks misspelt, which would lower nothing in silence."""
        known = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} | _RUNTIME_OPS
        patterns = [pattern.removeprefix("ai.onnx::") for pattern in patterns]
        for pattern in patterns:
            domain, has_domain, _ = pattern.partition("::")
            if not has_domain and not pattern.startswith("*") and not any(fnmatchcase(op, pattern) for op in known):
                raise unknown_name("op", pattern, sorted(known))
            is_like_another = has_domain and get_close_matches(domain, _DOMAINS, cutoff=_LIKENESS_OF_A_TYPO)
            if is_like_another and not any(fnmatchcase(other, domain) for other in _DOMAINS):
                raise unknown_name("domain", domain, _DOMAINS)
        return cls(tuple(patterns))

    def against(self, kind: Kind) -> Limit | None:
        is_named = any(fnmatchcase(kind.op, pattern) for pattern in self.patterns)
        return Limit("--lower", Objection.UNWANTED) if is_named else None
