"""Adds post-processing to an output."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.passes import Pass
from onnxkit.passes.edit import steps
from onnxkit.passes.edit.detections import Nms
from onnxkit.passes.edit.ports import describe_outputs, port_named, return_instead
from onnxkit.passes.edit.protocol import ModelEdit, pair
from onnxkit.passes.edit.steps import Step
from onnxkit.verify.claims import Adapter, Remapped

_PLAIN = {"softmax": steps.Softmax, "sigmoid": steps.Sigmoid, "argmax": steps.ArgMax, "l2norm": steps.L2Norm}
_MASKED = {"mean-pool": steps.MeanPool, "last-token": steps.LastToken}
_STEPS = (*_PLAIN, *_MASKED, "topk", "nms")
_NEXT_STEP = re.compile(rf"[:,+]\s*(?=(?:{'|'.join(_STEPS)})(?:$|[=:,+]))")


@dataclass(frozen=True, eq=False, init=False)
class Append(ModelEdit):
    """The steps are written as for the flag: `Append("logits", "softmax", "topk=5")`."""

    output: str
    steps: tuple[str, ...]
    name, form = "--append", "OUTPUT:STEP, such as logits:softmax"

    def __init__(self, output: str, *steps: str) -> None:
        object.__setattr__(self, "output", output)
        object.__setattr__(self, "steps", tuple(it for text in steps for it in _NEXT_STEP.split(text)))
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

    def passes(self) -> list[Pass]:
        """Each is checked alone, since the rounding of one could flip a near tie in the next."""
        return [Append(self.output, text) for text in self.steps] if len(self.steps) > 1 else [self]

    def apply(self, model: ir.Model) -> Remapped:
        (text,), step = self.steps, _step(self.steps[0])
        old, returned = port_named("output", self.output, model.graph.outputs), [*model.graph.outputs]
        names = [self.output + suffix for suffix in step.suffixes]
        promised = [name for it in returned for name in (names if it is old else [it.name or ""])]
        mask = None if step.mask is None else port_named("mask", step.mask, [*walk.own_values(model.graph)])
        with self.rewriting(model) as rewriter:
            b, facts = rewriter.after(old), rewriter.facts()
            if facts[old].shape is None or (old.shape is not None and old.shape.is_static()):
                facts.assume([old], [facts.declared(old)])
            rank = b.rank(old)
            if (rank is not None and rank < step.least_rank) or (mask is not None and b.rank(mask) not in (2, None)):
                raise OptionError(f"{text} needs an output of {step.least_rank} or more axes, and a mask of two")
            results = step.build(b, old, mask)
            return_instead(rewriter, old, dict(zip(names, results, strict=True)))
        describe_outputs(model, results, old)
        types = [(value.dtype or ir.DataType.FLOAT).numpy() for value in results]

        def compute(x: Array, mask: Array | None = None) -> list[Array]:
            found = step.compute(x if x.dtype.kind in "biu" else x.astype(np.float64), mask)
            return [np.asarray(array).astype(dtype) for array, dtype in zip(found, types, strict=True)]

        def sample(rng: np.random.Generator, x: Array, *mask: Array) -> list[Array]:
            return _samples(step, old, rng, x, *mask)

        sources = [it.name or "" for it in (old, mask) if it is not None]
        kept = dict(zip(sources, [self.output, step.mask or ""], strict=False))
        return Remapped(kept=kept, adapters=[Adapter(sources, names, compute, sample)], outputs=promised)


def _samples(step: Step, old: ir.Value, rng: np.random.Generator, x: Array, *mask: Array) -> list[Array]:
    """Dynamic axes are long enough for the step, and a mask has padding on both sides."""
    if isinstance(step, (steps.TopK, Nms)) and old.shape is not None:
        least = step.count + 2 if isinstance(step, steps.TopK) else 64
        shape = [*x.shape[:1], *(size if isinstance(size, int) and size > 0 else least for size in old.shape[1:])]
        x = rng.standard_normal([max(least, *shape)] if x.ndim == 1 and old.shape.is_dynamic() else shape).astype(
            x.dtype
        )
    if not mask:
        return [step.sample(rng, x)]
    length = x.shape[1] if isinstance(step, steps.MeanPool) else max(x.shape[1], mask[0].shape[1])
    kept = rng.random((len(x), length)) < 0.6
    kept[:, -1 - x.shape[1] // 2] = True
    return [x, kept.astype(mask[0].dtype)]


def _step(text: str) -> Step:
    name, argument = (re.split("[=:,]", text.strip(), maxsplit=1) + [""])[:2]  # noqa: RUF005
    if name not in _STEPS:
        raise unknown_name("step", name, _STEPS)
    if name in _MASKED:
        return _MASKED[name](argument or None)
    if name in _PLAIN and not argument:
        return _PLAIN[name]()
    try:
        if name == "topk":
            return steps.TopK(int(argument))
        settings: dict[str, Any] = dict(pair(part.strip()) for part in re.split("[,:]", argument) if part)
        if name == "nms" and settings.keys() <= {it.name for it in fields(Nms)}:
            return Nms(**{key: float(it) if key in ("iou", "score") else int(it) for key, it in settings.items()})  # type: ignore[arg-type]
    except ValueError:
        pass
    raise OptionError(f"cannot read the step {text!r}; write softmax, topk=5 or nms:iou=0.45,score=0.25,max=300")
