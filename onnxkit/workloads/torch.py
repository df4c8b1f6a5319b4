"""A torch module, as what an exported model must agree with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.verify.workload import Workload


class Torch(Workload):
    """It holds no ONNX model, so no check can look inside it or perturb it."""

    outputs_name = "torch's"

    def __init__(self, outputs_on: Callable[[Feed], Outputs | None]) -> None:
        """`outputs_on` runs the module, and gives None where the module rejects the feed."""
        super().__init__({})
        self.outputs_on = outputs_on

    def each_run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        for feed in cases:
            outputs = self.outputs_on(feed)
            if outputs is None:
                raise RunError("torch rejects the feed")
            yield outputs
