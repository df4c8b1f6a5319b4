"""Finds the fewest traits that tell the probes on which an engine failed from those on which it did not."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import combinations

Traits = frozenset[str]
_VARIABLE_TYPE = re.compile(r"on [a-z]\w+, with variable \w+")
_FEWEST_OPS_FOR_ALL = 8
"""A type or a rank on which this many ops fail, and none passes, is taken to fail on all."""


@dataclass(frozen=True)
class Outcome:
    traits: Traits
    fault: str | None


def shared_limits(outcomes: dict[str, list[Outcome]]) -> dict[str, str]:
    passing = {trait for each in outcomes.values() for outcome in each if not outcome.fault for trait in outcome.traits}
    faults: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for op, each in outcomes.items():
        if any(outcome.fault is None for outcome in each):
            for outcome in each:
                for trait in outcome.traits - passing:
                    if trait.startswith("on ") and outcome.fault:
                        faults[trait][op] = outcome.fault
    shared = {trait: by_op for trait, by_op in sorted(faults.items()) if len(by_op) >= _FEWEST_OPS_FOR_ALL}
    return {trait: Counter(by_op.values()).most_common(1)[0][0] for trait, by_op in shared.items()}


def limits_of(outcomes: list[Outcome], shared: dict[str, str]) -> dict[str, str]:
    """One op's row of the table."""
    passing = [outcome.traits for outcome in outcomes if outcome.fault is None]
    failing = [outcome for outcome in outcomes if outcome.fault and outcome.traits.isdisjoint(shared)]
    if not passing:
        return {"": _commonest_fault(outcomes)} if outcomes else {}

    suspects = {outcome: found for outcome in failing if (found := _suspects(outcome.traits, passing))}
    row = {}
    while suspects:
        cause = _likeliest_cause(suspects)
        explained = [outcome for outcome in suspects if cause <= outcome.traits]
        row[", ".join(sorted(cause))] = _commonest_fault(explained)
        suspects = {outcome: found for outcome, found in suspects.items() if outcome not in explained}
    return dict(sorted(row.items()))


def _suspects(traits: Traits, passing: list[Traits]) -> list[Traits]:
    """The smallest sets of these traits that no passing probe has. None, if the cause lies in no trait."""
    for size in (1, 2, len(traits)):
        sets = map(frozenset, combinations(sorted(traits), size))
        if unseen := [candidate for candidate in sets if not any(candidate <= other for other in passing)]:
            return unseen
    return []


def _likeliest_cause(suspects: dict[Outcome, list[Traits]]) -> Traits:
    """The suspect that explains most failures. Suspects that the probes cannot tell apart are needed together.

    A version is blamed alone, since what differs beside it is only how that version spells the same node.
    So is a type with an input that varies, since engines fold what they could not compute.
    """
    explains: defaultdict[Traits, set[Outcome]] = defaultdict(set)
    for outcome, found in suspects.items():
        for candidate in found:
            explains[candidate].add(outcome)
    best = min(explains, key=lambda candidate: (len(candidate), -len(explains[candidate]), sorted(candidate)))
    tied = [candidate for candidate in explains if explains[candidate] == explains[best]]
    versions = [candidate for candidate in tied if len(candidate) == 1 and min(candidate).startswith("at version")]
    variable_types = [candidate for candidate in tied if _VARIABLE_TYPE.fullmatch(", ".join(sorted(candidate)))]
    return frozenset().union(*(versions or variable_types or tied))


def _commonest_fault(outcomes: list[Outcome]) -> str:
    return Counter(outcome.fault or "" for outcome in outcomes).most_common(1)[0][0]


def limits_by_pairing(outcomes: list[Outcome], shared: dict[str, str]) -> dict[str, str]:
    """The row of a Q or a DQ. On an integer accelerator, one outside a pair says nothing of those in pairs."""
    row = {}
    for pairing in ("in a pair", "outside a pair"):
        own = limits_of([outcome for outcome in outcomes if pairing in outcome.traits], shared)
        row |= {", ".join(sorted({pairing, *filter(None, traits.split(", "))})): fault for traits, fault in own.items()}
    return row
