"""What the user should know about a model, or could gain with other options."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxkit.graph import edges, walk
from onnxkit.rewrite.record import Refusal
from onnxkit.shapes import dims
from onnxkit.shapes.annotate import spell
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, exact_quotient, symbols, terms_of

_MOST_WARNINGS = 5


def hints(model: ir.Model, refusals: Sequence[Refusal]) -> list[str]:
    """The options that would allow more rewrites, each with a count. `(s)` in a remedy follows that count."""
    remedies = Counter(refusal.remedy for refusal in refusals if refusal.remedy)
    found = [f"{count} {remedy.replace('(s)', '' if count == 1 else 's')}" for remedy, count in remedies.items()]
    return [*found, *on_stored_defaults(model)]


def on_stored_defaults(model: ir.Model) -> list[str]:
    if not (defaults := sum(value.is_initializer() for value in model.graph.inputs)):
        return []
    subject = "1 input has" if defaults == 1 else f"{defaults} inputs have"
    return [f"{subject} a stored default; if those are weights, use --freeze-initializers"]


def idle_rules(names: Sequence[str], edits: Mapping[str, int]) -> list[str]:
    """A hint that names those of these rules that made no edit."""
    idle = [name for name in names if not edits.get(name)]
    if not idle:
        return []
    subject = f"the rule {idle[0]}" if len(idle) == 1 else f"the rules {', '.join(idle)}"
    return [f"{subject} never fired; `onnxkit rules --plugin FILE --explain MODEL` says why"]


def unread_inputs(model: ir.Model) -> list[str]:
    unread = (value.name for value in walk.required_inputs(model) if not edges.is_read(value))
    return [f"input {name!r} is no longer read, but must still be fed; --inputs lists those to keep" for name in unread]


def certain_failure(model: ir.Model) -> str | None:
    """Why the model fails on every run, if its sizes prove that it does."""
    demand = next(iter(Facts(model.graph).infer_all().contradictions), None)
    if demand is None:
        return None
    return f"{walk.describe(demand.node)} works only if {demand.left} {demand.relation} {demand.right}"


def frozen_dimensions(facts: Facts) -> list[str]:
    """Inputs that are declared dynamic, although some node works for one size only."""
    found: dict[frozenset[Atom], str] = {}
    for demand, involved in _fixing_demands(facts):
        found.setdefault(involved, _frozen_message(facts, demand, involved))
    return list(found.values())[:_MOST_WARNINGS]


def _fixing_demands(facts: Facts) -> Iterator[tuple[Demand, frozenset[Atom]]]:
    """The demands that tie the inputs' sizes to a number, each with its symbols."""
    for demand in facts.demands:
        involved = symbols(demand.left) | symbols(demand.right)
        origins = (facts.origins[symbol] for symbol in involved)
        is_on_inputs = all(value.is_graph_input() and axis is not None for value, axis in origins)
        has_number = isinstance(demand.left, int) or isinstance(demand.right, int)
        if demand.relation in ("equals", "broadcasts with") and has_number and is_on_inputs and demand.node.graph:
            yield demand, involved


def _frozen_message(facts: Facts, demand: Demand, involved: frozenset[Atom]) -> str:
    size, number = (demand.right, demand.left) if isinstance(demand.left, int) else (demand.left, demand.right)
    origins = (facts.origins[symbol] for symbol in involved)
    places = sorted({f"axis {axis} of input {value.name!r}" for value, axis in origins})
    condition = f"{spell(facts, size)} is {number}"
    if len(involved) == 1:
        (symbol,) = involved
        offset = terms_of(size).get((), 0)
        factor = exact_quotient(size - offset, symbol.as_dim())
        if isinstance(factor, int) and dims.static([solution := exact_quotient(number - offset, factor) or 0]):
            condition = f"{facts.labels.get(symbol, 'its size')} is {solution}"
    return f"{' and '.join(places)}: declared dynamic, but {walk.describe(demand.node)} works only if {condition}"
