"""Keeps a bounded model's metadata true through a later edit, or refuses an edit that would see the padding."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.shapes.bounds import KEY, Bounds
from onnxkit.verify.claims import Bounded, EditClaim, Remapped, Resized


def carry_bounds(bounds: Bounds | None, claim: EditClaim, edited: ir.Model, edit: str, outputs: set[str]) -> None:
    """`bounds` and `outputs` are those from before the edit."""
    if bounds is None or KEY not in edited.metadata_props or isinstance(claim, Bounded):
        return
    if isinstance(claim, Resized) or (isinstance(claim, Remapped) and _sees_padding(bounds, claim, edited, outputs)):
        raise OptionError(f"{edit} would see the padding of a bounded model; make it before --bound, on the original")
    if isinstance(claim, Remapped):
        inputs, results = ({value.name or "" for value in side} for side in (edited.graph.inputs, edited.graph.outputs))
        names = {old: new for old, new in claim.given.items() if new in inputs}
        names |= {old: new for new, old in claim.kept.items() if new in results}
        bounds = bounds.renamed(names, results)
    if not bounds.fits(edited):
        raise OptionError(f"{edit} would change an input that is bounded; make it before --bound, on the original")
    bounds.store(edited)


def _sees_padding(bounds: Bounds, claim: Remapped, edited: ir.Model, outputs: set[str]) -> bool:
    padded_inputs = {name for size in bounds.sizes for name in size.axes}
    padded = {claim.given.get(name, name) for name in padded_inputs}
    padded |= {new for new, old in claim.kept.items() if old in bounds.outputs} | bounds.outputs.keys()
    mixing = (adapter for adapter in claim.adapters if not adapter.is_elementwise)
    made = {name for adapter in claim.adapters for name in adapter.results}
    returned = {value.name or "" for value in edited.graph.outputs} - made
    has_new_outputs = any(claim.kept.get(name, name) not in outputs for name in returned)
    is_exchanged = claim.stand_ins == "differ"
    return is_exchanged or has_new_outputs or any(padded & {*each.sources, *each.results} for each in mixing)
