"""What has been measured of one float model on its calibration data, so that no further run measures it again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.compress.statistics.moments import Observed
from onnxkit.compress.statistics.observation import Port, Watch, observe_padded_too
from onnxkit.data.feeds import NamedFeed
from onnxkit.engines.session import Outputs, Runtime


@dataclass
class Measurements:
    """They go by names, which mean the same tensor however a target has the model spelled."""

    observed: dict[Port, Observed] = field(default_factory=dict)
    outputs: Sequence[Outputs] = ()
    """The model's own, on the first feeds."""
    gains: dict[Hashable, float] = field(default_factory=dict)
    """How much of a layer's squared error arrives at the outputs."""

    def observe(
        self,
        model: ir.Model,
        watches: Mapping[Port, Watch],
        feeds: Sequence[NamedFeed],
        runtime: Runtime,
        kept: int = 0,
    ) -> dict[Port, Observed]:
        """The statistics of these ports. The same pass gives the `outputs` on the first `kept` feeds."""
        if missing := {port: watch for port, watch in watches.items() if not self._has(port, watch)}:
            returned: list[Outputs] = [{} for _ in range(kept)]
            self.observed |= observe_padded_too(model, missing, feeds, runtime, returned)
            self.outputs = [
                {value.name or "": run[value.name or ""] for value in model.graph.outputs} for run in returned
            ]
        return {port: self.observed[port] for port in watches}

    def _has(self, port: Port, watch: Watch) -> bool:
        seen = self.observed.get(port)
        return seen is not None and (watch.fields <= seen.moments.keys() or not seen.rows.any())
