"""The steps of a pipeline. Each states what it claims of its result, and the runner holds it to that."""

from onnxkit.passes.protocol import BundleOutcome, BundlePass, Context, Outcome, Pass

__all__ = ["BundleOutcome", "BundlePass", "Context", "Outcome", "Pass"]
