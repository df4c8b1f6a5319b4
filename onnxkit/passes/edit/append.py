"""Adds post-processing to an output."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.pairs import pair
from onnxkit.passes import Pass
from onnxkit.passes.edit import steps
from onnxkit.passes.edit.detections import Nms
from onnxkit.passes.edit.ports import describe_outputs_of_each, require_plain, return_instead_of_each
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.passes.edit.steps import Step
from onnxkit.rewrite import Rewriter
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Dim, symbols
from onnxkit.verify.claims import Adapter, Remapped

_PLAIN = {"softmax": steps.Softmax, "argmax": steps.ArgMax, "l2norm": steps.L2Norm}
_MASKED = {"mean-pool": steps.MeanPool, "last-token": steps.LastToken}
_STEPS = (*_PLAIN, *_MASKED, "sigmoid", "topk", "nms")
_NMS_SETTINGS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("iou", "score"), float),
    **dict.fromkeys(("max", "objectness", "classes", "agnostic"), int),
    **dict.fromkeys(("layout", "boxes"), str),
}
_AXIS = re.compile(r"[:,]\s*axis=(-?\d+)\s*$")
_NEXT_STEP = re.compile(rf"[:,+]\s*(?=(?:{'|'.join(_STEPS)})(?:$|[=:,+]))")


@dataclass(frozen=True, eq=False, init=False)
class Append(ModelEdit):
    """The steps are written as for the flag: `Append("logits", "softmax", "topk=5")`."""

    output: str
    steps: tuple[str, ...]
    name, form = "--append", "OUTPUT:STEP, such as logits:softmax"
    extends_outputs = True

    def __init__(self, output: str, *steps: str) -> None:
        object.__setattr__(self, "output", output)
        object.__setattr__(self, "steps", tuple(step for text in steps for step in _NEXT_STEP.split(text)))
        if not self.steps or any(len(_step(text).suffixes) > 1 for text in self.steps[:-1]):
            raise OptionError(f"{self.name} needs a step, and none can follow topk, which has two results")

    @classmethod
    def from_text(cls, text: str) -> Self:
        starts = (found for found in _NEXT_STEP.finditer(text) if found[0].startswith(":"))
        first = next(starts, None)
        return cls(text[: first.start()], text[first.end() :]) if first else cls(*pair(text, ":"))

    @property
    def least_opset(self) -> int:
        return max(_step(text).least_opset for text in self.steps)

    @property
    def is_repeatable(self) -> bool:
        return False

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        return _Appends([self]).joined(later)

    def passes(self) -> Sequence[Pass]:
        return [self] if len(self.steps) == 1 else _Appends([self]).passes()

    def apply(self, model: ir.Model) -> Remapped:
        (text,) = self.steps
        return _StepRound({self.output: text}).apply(model)


@dataclass(frozen=True, eq=False)
class _Appends(ModelEdit):
    """Several `Append` edits in a row."""

    edits: Sequence[Append]
    name = Append.name

    @property
    def least_opset(self) -> int:
        return max(edit.least_opset for edit in self.edits)

    @property
    def is_repeatable(self) -> bool:
        return False

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        return _Appends([*self.edits, later]) if isinstance(later, Append) else None

    def passes(self) -> Sequence[Pass]:
        """Steps on one output are checked apart, since the rounding of one could flip a near tie in the next."""
        rounds: list[dict[str, str]] = []
        free_from: dict[str, int] = {}  # for each tensor, the first round in which no earlier step touches it
        for edit in self.edits:
            for text in edit.steps:
                step = _step(text)
                touched = [edit.output, *(edit.output + suffix for suffix in step.suffixes)]
                index = max(free_from.get(name, 0) for name in (*touched, step.mask or ""))
                if index == len(rounds):
                    rounds.append({})
                rounds[index][edit.output] = text
                free_from.update(dict.fromkeys(touched, index + 1))
        return [_StepRound(steps) for steps in rounds]


@dataclass(frozen=True, eq=False)
class _StepRound(ModelEdit):
    """One step on each of some outputs, made and verified together."""

    texts: Mapping[str, str]
    name = Append.name

    def apply(self, model: ir.Model) -> Remapped:
        outputs = {value.name or "": value for value in model.graph.outputs}
        tensors = {value.name or "": value for value in walk.own_values(model.graph)}
        built: dict[ir.Value, _BuiltStep] = {}
        with self.rewriting(model) as rewriter:
            for name, text in self.texts.items():
                step = _step(text)
                old = _port("output", name, outputs)
                mask = None if step.mask is None else _port("mask", step.mask, tensors)
                built[old] = _BuiltStep.of(rewriter, text, step, old, mask)
            old_names = {value: value.name or "" for made in built.values() for value in made.sources}
            promised: list[str] = []
            for value in model.graph.outputs:
                promised += built[value].results if value in built else [value.name or ""]
            return_instead_of_each(rewriter, {old: made.results for old, made in built.items()})
        describe_outputs_of_each(model, {old: list(made.results.values()) for old, made in built.items()})
        return Remapped(
            kept={value.name or "": name for value, name in old_names.items()},
            adapters=[made.adapter() for made in built.values()],
            outputs=promised,
            guesses=[guess for made in built.values() for guess in made.guesses],
        )


@dataclass(frozen=True)
class _BuiltStep:
    """A step whose nodes are in the graph."""

    step: Step
    sources: list[ir.Value]
    """The output, and the mask if there is one."""
    results: dict[str, ir.Value]
    guesses: list[str]

    @classmethod
    def of(cls, rewriter: Rewriter, text: str, step: Step, old: ir.Value, mask: ir.Value | None) -> _BuiltStep:
        b = rewriter.after(old)
        facts = rewriter.facts()
        _trust_declared_sizes(facts, old)
        rank = b.rank(old)
        if (rank is not None and rank < step.least_rank) or (mask is not None and b.rank(mask) not in (2, None)):
            raise OptionError(f"{text} needs an output of {step.least_rank} or more axes, and a mask of two")
        step, guesses = step.fitted(facts, old, mask)
        rewriter.insert(*(results := step.build(b, old, mask)))
        named = {f"{old.name}{suffix}": value for suffix, value in zip(step.suffixes, results, strict=True)}
        sources = [old] if mask is None else [old, mask]
        return cls(step, sources, named, [f"on {old.name!r}, {guess}" for guess in guesses])

    def adapter(self) -> Adapter:
        types = [(value.dtype or ir.DataType.FLOAT).numpy() for value in self.results.values()]

        def compute(x: Array, mask: Array | None = None) -> list[Array]:
            found = self.step.compute(x if x.dtype.kind in "biu" else x.astype(np.float64), mask)
            return [np.asarray(array).astype(dtype) for array, dtype in zip(found, types, strict=True)]

        sample = partial(_samples, self.step, self.sources[0])
        return Adapter([value.name or "" for value in self.sources], list(self.results), compute, sample)


def _port(kind: str, name: str, known: Mapping[str, ir.Value]) -> ir.Value:
    if name not in known:
        raise unknown_name(kind, name, known)
    require_plain(known[name])
    return known[name]


def _trust_declared_sizes(facts: Facts, output: ir.Value) -> None:
    """The numbers that an output declares stand in for the sizes that cannot be inferred."""
    inferred = facts[output].shape
    declared = facts.declared(output)
    if inferred is None or (output.shape is not None and output.shape.is_static()):
        facts.assume([output], [declared])
    elif declared.shape is not None and len(declared.shape) == len(inferred):
        sizes = zip(inferred, declared.shape, strict=True)
        shape = tuple(stated if isinstance(stated, int) and _is_opaque(facts, size) else size for size, stated in sizes)
        facts.assume([output], [Fact(facts[output].dtype or declared.dtype, shape)])


def _is_opaque(facts: Facts, size: Dim) -> bool:
    """Whether inference gave up on the size, which then does not follow from those of the inputs."""
    return any(not facts.origins[symbol][0].is_graph_input() for symbol in symbols(size))


def _samples(step: Step, old: ir.Value, rng: np.random.Generator, x: Array, *mask: Array) -> list[Array]:
    """Operands to check the step on. Dynamic axes are long enough for it, and a mask has padding on both sides."""
    if isinstance(step, (steps.TopK, Nms)) and old.shape is not None:
        least = step.count + 2 if isinstance(step, steps.TopK) else 64
        shape = [size if isinstance(size, int) and size > 0 else least for size in old.shape]
        is_first_a_batch = x.ndim > 1 and not (isinstance(step, steps.TopK) and step.axis == 0)
        if is_first_a_batch:
            shape[0] = len(x)
        x = rng.standard_normal(shape).astype(x.dtype)
    if not mask or not isinstance(step, steps.AlongPositions):
        return [step.sample(rng, x)]
    batch, positions = np.moveaxis(x, step.axis or 0, 1).shape[:2]
    length = positions if isinstance(step, steps.MeanPool) else max(positions, mask[0].shape[1])
    kept = rng.random((batch, length)) < 0.6
    kept[:, -1 - positions // 2] = True
    return [x, kept.astype(mask[0].dtype)]


def _step(text: str) -> Step:
    """The step that a text such as `topk=5:axis=1` stands for."""
    given = _AXIS.search(text)
    axis = None if given is None else int(given[1])
    name, *rest = re.split("[=:,]", _AXIS.sub("", text).strip(), maxsplit=1)
    argument = "".join(rest)
    if name not in _STEPS:
        raise unknown_name("step", name, _STEPS)
    if name in _MASKED:
        return _MASKED[name](argument or None, axis=axis)
    if name in _PLAIN and not argument:
        return _PLAIN[name](axis=axis)
    if name == "sigmoid" and not argument and axis is None:
        return steps.Sigmoid()
    try:
        if name == "topk":
            return steps.TopK(int(argument), axis=axis)
        if name == "nms" and axis is None:
            return _nms(argument)
    except ValueError:
        pass
    raise OptionError(f"cannot read the step {text!r}; write softmax, topk=5:axis=1 or nms:iou=0.45,classes=80")


def _nms(argument: str) -> Nms:
    settings = {}
    for part in filter(None, map(str.strip, re.split("[,:]", argument))):
        key, value = ("agnostic", "1") if part == "agnostic" else pair(part)
        if key not in _NMS_SETTINGS:
            raise unknown_name("setting of nms", key, _NMS_SETTINGS)
        settings[key] = _NMS_SETTINGS[key](value)
    return Nms(**settings)
