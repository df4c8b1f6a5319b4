"""Finds the first node that makes a NaN or an infinity which reaches an output.

Many are harmless, such as a mask's, or those on the side of a Where that is not chosen. So a node is blamed only if the
outputs are still spoilt once all later sources of such numbers are mended.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnxkit.diagnosis.bodies import executions_of
from onnxkit.diagnosis.locate import Location
from onnxkit.diagnosis.specimen import Specimen
from onnxkit.diagnosis.trial import Symptom
from onnxkit.engines.session import Outputs
from onnxkit.graph import constants, tensors, traits, walk
from onnxkit.io.copy import copy
from onnxkit.metrics.tolerance import Tolerance, compare
from onnxkit.rewrite import VERBATIM, Builder, Rewriter
from onnxkit.targets.limits import Objection
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.stages import in_stages, is_carried

_HALF = ir.DataType.FLOAT16
_FAR_OFF = Tolerance(rtol=0.2, relative_l2=0.1)
"""Well past what rounding alone does to a model in float16."""
_MASKING = 1e4

Suspect = TypeVar("Suspect")


@dataclass(frozen=True)
class Spoilage:
    """How much of a tensor is not finite."""

    nans: int = 0
    infinities: int = 0
    size: int = 0

    @classmethod
    def of(cls, data: object) -> Spoilage:
        if isinstance(data, list):
            return sum(map(cls.of, data), cls())
        if not isinstance(data, np.ndarray) or data.dtype.kind not in "fV" or np.isfinite(data).all():
            return cls(size=getattr(data, "size", 0))
        return cls(int(np.isnan(data).sum()), int(np.isinf(data).sum()), data.size)

    @property
    def share(self) -> Fraction:
        return Fraction(self.nans + self.infinities, self.size or 1)

    def __add__(self, other: Spoilage) -> Spoilage:
        return Spoilage(self.nans + other.nans, self.infinities + other.infinities, self.size + other.size)

    def __bool__(self) -> bool:
        return bool(self.nans or self.infinities)

    def __str__(self) -> str:
        return "NaN" if self.nans else "infinity"


def spoilt_output(specimen: Specimen, rounds: bool, among: Collection[str] | None = None) -> Symptom | None:
    """The first output that is not finite. With `rounds`, float16 is really rounded after each node, as on a GPU."""
    outputs = _rounded(specimen).expected if rounds else specimen.expected
    for name, data in (outputs or {}).items():
        if (spoilage := Spoilage.of(data)) and (among is None or name in among):
            return Symptom(Objection.WRONG, f"output {name!r} holds {spoilage}")
    return None


def find_overflow(specimen: Specimen, rounds: bool) -> Location | None:
    """None if the outputs are sound, or hold only the infinities that the model stores. Functions must be inlined."""
    run = _TracedRun(specimen, rounds)
    if (symptom := spoilt_output(specimen, rounds)) is not None:
        node = run.spoiler_of_outputs()
        if node is not None:
            affected = {value.name or "" for value in walk.descendants(specimen.model.graph, node.outputs)}
            symptom = spoilt_output(specimen, rounds, affected) or symptom
        if (given := run.given_nan(node)) is not None:
            symptom = replace(symptom, words=f"{symptom.words}, and so does {given} from the start")
            if node is None:
                return Location(specimen.part([]), [], symptom)
    elif rounds and (symptom := run.far_off_output()) is not None:
        node = run.overflow_that_vanishes()
    else:
        return None

    for owner in [node] if node is not None else list(filter(walk.subgraphs, specimen.model.graph)):
        for label, body in executions_of(specimen, owner):
            if (inner := find_overflow(body, rounds)) is not None:
                return replace(inner, symptom=symptom, within=[label, *inner.within])
            if owner is node and node.op_type not in ("Loop", "Scan") and not run.makes_nan(node):
                return None  # its body only stores an infinity
    return None if node is None else Location(run.part_of(node), [node.name or ""], symptom)


def _rounded(specimen: Specimen, only: Collection[str] | None = None) -> Specimen:
    return Specimen(with_rounding(specimen.model, _HALF, only), specimen.feed, specimen.runtime)


@dataclass
class _TracedRun:
    """One run of a specimen, of which it is known which tensors were not finite."""

    given: Specimen
    rounds: bool

    @cached_property
    def _ran(self) -> Specimen:
        return _rounded(self.given) if self.rounds else self.given

    def spoiler_of_outputs(self) -> ir.Node | None:
        outputs = [value for value in self._ran.model.graph.outputs if self._spoilage(value)]
        cone = walk.ancestors(outputs, stops_at=lambda value: not self._spoilage(value))
        nodes = [node for node in self._ran.model.graph if node in cone]
        reached = dict.fromkeys(value for node in nodes for value in (*walk.operands(node), *node.outputs))
        sources = [value for value in reached if self._is_source(value)]
        if not sources:
            return None
        source = _first_that_suffices(sources, self._spoils_outputs)
        if not _is_given(source):
            return self._own_node(source.producer())

        # The model means to hold this infinity, so the fault lies where it first turns into NaN.
        following = walk.descendants(nodes, [source], walk.operands)
        for node in (node for node in nodes if not following.isdisjoint(walk.operands(node))):
            if self.makes_nan(node):
                return self._own_node(node)
        return None

    def makes_nan(self, node: ir.Node) -> bool:
        return any(self._spoilage(value).nans for value in node.outputs)

    def given_nan(self, reader: ir.Node | None) -> str | None:
        """The input or the weight with a NaN that this node reads, or else that the model returns as it is."""
        for value in self.given.model.graph.outputs if reader is None else walk.operands(reader):
            if _is_given(value) and self._spoilage(value).nans:
                return f"the {'input' if value.name in self.given.feed else 'weight'} {value.name!r}"
        return None

    def far_off_output(self) -> Symptom | None:
        return self._difference_from_float(self._ran.expected)

    def overflow_that_vanishes(self) -> ir.Node | None:
        """A division by an infinite variance gives zeros, so the outputs are wrong and yet finite."""
        computed = (value for node in self._ran.model.graph for value in node.outputs)
        sources = [value for value in computed if self._is_source(value) and not _is_given(value)]
        nodes = list(dict.fromkeys(filter(None, (self._own_node(value.producer()) for value in sources))))

        def is_far_off(rounded: Sequence[ir.Node], _: Sequence[ir.Node]) -> bool:
            names = {value.name or "" for node in rounded for value in node.outputs}
            return self._difference_from_float(_rounded(self.given, names).expected) is not None

        return _first_that_suffices(nodes, is_far_off) if nodes and is_far_off(nodes, ()) else None

    def part_of(self, node: ir.Node) -> Specimen:
        """The node alone, with the inputs that it had in this run."""
        part = self.given.part([node])
        if not self.rounds:
            return part
        values = [value for value in walk.own_values(self._ran.model.graph) if value.name in part.feed]
        rounded = {value.name or "": array for value, array in self._ran.tensors(values).items()}
        return Specimen(part.model, {**part.feed, **rounded}, part.runtime)

    @cached_property
    def _unrounded(self) -> Outputs | None:
        return _rounded(self.given, only=()).expected

    def _difference_from_float(self, outputs: Outputs | None) -> Symptom | None:
        if outputs is None or self._unrounded is None:
            return None
        for name, want in self._unrounded.items():
            if isinstance(want, np.ndarray) and not (difference := compare(want, outputs[name], _FAR_OFF)).passed:
                return Symptom(Objection.WRONG, f"output {name!r} differs from float32's: {difference}")
        return None

    @cached_property
    def _computed(self) -> dict[str, Spoilage]:
        """The tensors that are not finite, by name. Only a few tensors are in memory at a time."""
        ran = self._ran
        results = (value for node in ran.model.graph for value in node.outputs if value.name)
        wanted = {value for value in results if is_carried(ran.facts, value) and _is_float(ran, value)}
        found = {name: Spoilage.of(data) for name, data in {**ran.feed, **(ran.expected or {})}.items()}
        for _, outputs in in_stages(ran.facts, ran.model, [ran.feed], ran.runtime, wanted, "tracing"):
            found |= {name: Spoilage.of(data) for name, data in outputs.items()}
        return found

    def _spoilage(self, value: ir.Value) -> Spoilage:
        name, producer = value.name or "", value.producer()
        if name not in self._computed:
            parts: Iterable[Spoilage] = ()
            if value.const_value is not None and value.const_value.dtype.is_floating_point():
                parts = map(Spoilage.of, tensors.flat_blocks(value.const_value))
            elif producer is not None and not is_carried(self._ran.facts, value):  # such as a sequence
                parts = map(self._spoilage, walk.operands(producer))
            self._computed[name] = sum(parts, Spoilage())
        return self._computed[name]

    def _is_source(self, value: ir.Value) -> bool:
        """Whether the value is not finite, in places where all that it is computed from is."""
        if not self._spoilage(value):
            return False
        if (producer := value.producer()) is None:
            return True
        spoilt = [operand for operand in walk.operands(producer) if self._spoilage(operand)]
        if producer.op_type in traits.ELEMENTWISE_OPS:  # a mask in some places hides no overflow in others
            return self._spoilage(value).share > sum(self._spoilage(operand).share for operand in spoilt)
        return not spoilt or (bool(walk.subgraphs(producer)) and all(map(_is_given, spoilt)))

    def _spoils_outputs(self, kept: Sequence[ir.Value], mended: Sequence[ir.Value]) -> bool:
        model, names = copy(self._ran.model), {value.name for value in mended}
        with Rewriter(model, VERBATIM) as rewriter:
            for value in [value for value in walk.own_values(model.graph) if value.name in names]:
                rewriter.wrap(value, _finite)
        outputs = Specimen(model, self._ran.feed, self._ran.runtime).expected or {}
        spoilage = Spoilage.of(list(outputs.values()))
        return bool(spoilage.nans or (spoilage and not all(map(_is_given, kept))))

    def _own_node(self, node: ir.Node | None) -> ir.Node | None:
        """The specimen's node that this one is a copy of, or whose result it rounds."""
        while node is not None and node.name not in self._nodes_by_name:
            node = walk.operands(node)[0].producer()
        return None if node is None else self._nodes_by_name[node.name]

    @cached_property
    def _nodes_by_name(self) -> dict[str | None, ir.Node]:
        return {node.name: node for node in self.given.model.graph}


def _first_that_suffices(suspects: Sequence[Suspect], fails: Callable[..., bool]) -> Suspect:
    """The first suspect such that `fails(those up to it, those after it)`. That holds for the last."""
    counts = range(1, len(suspects))
    return suspects[bisect_left(counts, True, key=lambda count: fails(suspects[:count], suspects[count:]))]


def _is_given(value: ir.Value) -> bool:
    """Whether the value is an input or a constant."""
    producer = value.producer()
    is_filled = producer is not None and producer.op_type == "ConstantOfShape"
    return producer is None or is_filled or constants.tensor_of(value) is not None


def _is_float(specimen: Specimen, value: ir.Value) -> bool:
    dtype = specimen.facts[value].dtype
    return dtype is not None and dtype.is_floating_point()


def _finite(b: Builder, value: ir.Value) -> ir.Value:
    """Minus infinity becomes a number that still masks, and the rest becomes 1."""
    instead = b.Where(b.Less(value, 0), b.constant(-_MASKING, b.dtype(value)), b.constant(1, b.dtype(value)))
    return b.Where(b.Less(b.Abs(value), np.inf), value, instead)
