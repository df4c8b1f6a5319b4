"""Finds out what a decoder's masks and rotary tables are, by computing them. Exporters spell them in many ways."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.data.roles import Role, role_of, typed
from onnxkit.engines.session import Outputs, RunError, Runtime
from onnxkit.graph import edges, walk
from onnxkit.graph.tensors import Array
from onnxkit.io.companions import Companions
from onnxkit.io.copy import copy
from onnxkit.rewrite.cut import select_outputs
from onnxkit.verify.executable import Executable
from onnxkit.workloads.decode.decoding import EmptyCache

_HIDES = -1e4
_PROBES = ((5, 0), (3, 4), (1, 9))
"""Counts of new tokens, each with the count of those before them."""


@dataclass(frozen=True)
class Visibility:
    window: int | None
    """How many tokens a query sees, itself included, if that is not all before it."""
    is_biased: bool
    """Whether the mask also adds something to the scores of those that it sees."""


class Probe:
    """Runs the parts of the model that compute some tensors, for one row without padding."""

    def __init__(self, model: ir.Model, context: int, runtime: Runtime) -> None:
        self._model, self._context, self._runtime = model, context, runtime
        self._cache = EmptyCache(model, Companions())

    def visibility(self, mask: ir.Value) -> Visibility | None:
        """None unless each query sees just the tokens up to itself, or the last so many of them."""
        steps = [*((new, past) for new, past in _PROBES if new + past <= self._context), (1, self._context - 1)]
        if (runs := self._run([mask], steps)) is None:
            return None
        masks = [run[mask.name or ""] for run in runs]
        seen = [array if array.dtype == bool else array > _HIDES for array in masks]
        window = int(seen[-1].reshape(-1, seen[-1].shape[-1])[0].sum())
        for (new, past), found in zip(steps, seen, strict=True):
            distance = np.arange(past, past + new)[:, None] - np.arange(past + new)
            if found.shape[-2:] != distance.shape or not (found == ((distance >= 0) & (distance < window))).all():
                return None
        is_biased = any(array.dtype != bool and array[where].any() for array, where in zip(masks, seen, strict=True))
        return Visibility(window if window < self._context else None, is_biased)

    def tables(self, cos: ir.Value, sin: ir.Value) -> tuple[Array, Array] | None:
        """The tables by position. None if they depend on more than that, as they do where a long context is scaled."""
        steps = [(self._context, 0), *((new, past) for new, past in _PROBES if new + past <= self._context)]
        if (runs := self._run([cos, sin], steps)) is None:
            return None
        whole = [runs[0][value.name or ""] for value in (cos, sin)]
        for (new, past), run in zip(steps, runs, strict=True):
            for value, table in zip((cos, sin), whole, strict=True):
                part = run[value.name or ""]
                if part.shape[:-1] != (1, new) or not np.allclose(part, table[:, past : past + new], 0, 1e-6):
                    return None
        return whole[0][0], whole[1][0]

    def _run(self, values: list[ir.Value], steps: list[tuple[int, int]]) -> list[Outputs] | None:
        select_outputs(part := copy(self._model), [value.name or "" for value in values])
        part.graph.inputs[:] = [value for value in part.graph.inputs if edges.is_read(value)]
        if any("Attention" in node.op_type for node in walk.nodes(part.graph)):
            return None
        try:
            return Executable(part).run([self._feed(part, *step) for step in steps], self._runtime)
        except RunError:
            return None

    def _feed(self, part: ir.Model, new: int, past: int) -> dict[str, Array]:
        """The tokens differ from step to step, so that whatever depends on them shows."""
        arrays: dict[Role | None, object] = {
            Role.TOKENS: (np.arange(new)[None] + new) % 2,
            Role.MASK: np.ones((1, past + new)),
            Role.POSITIONS: np.arange(past, past + new)[None],
            Role.CACHE_POSITIONS: np.arange(past, past + new),
        }
        feed = {}
        for value in walk.required_inputs(part):
            role = role_of(value)
            is_cache = role is Role.CACHE
            feed[value.name or ""] = self._cache(value, 1, past) if is_cache else typed(value, arrays.get(role, 0))
        return feed
