"""Chooses the feeds on which an engine is tried."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.engines.session import Feed
from onnxkit.passes.protocol import Context
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import Reference, VerificationOptions

MOST_FEEDS = 3
"""An emulator takes minutes for one run of a large model."""


def feeds_of_run(model: ir.Model, context: Context) -> list[Feed]:
    """The first of the feeds on which the result is verified."""
    if (generation := context.generation) is not None:
        return [*generation.recorded[generation.part][:MOST_FEEDS]]
    return context.reference.feeds[:MOST_FEEDS] or [unproved_feed(model, context.conditions)]


def feeds_of_model(model: ir.Model, conditions: VerificationOptions) -> list[Feed]:
    """Feeds on which the reference runtime runs this model."""
    return Reference.of(Executable(model), conditions.suiting(model)).feeds[:MOST_FEEDS] or [
        unproved_feed(model, conditions)
    ]


def unproved_feed(model: ir.Model, conditions: VerificationOptions) -> Feed:
    """One that fits the inputs, and on which the model has not been run."""
    spec = next(iter(conditions.suiting(model).feeds), {})
    return next(FeedMaker(model, conditions.distinct_dims).candidates(0, spec))
