"""The steps of a pipeline. Each states what it claims of its result, and the runner holds it to that."""

from onnxkit.passes.protocol import Context, Outcome, Pass

__all__ = ["Context", "Outcome", "Pass"]
