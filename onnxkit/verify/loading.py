"""Asks whether the runtime loads some models, and tells a refusal from the lack of a custom kernel."""

from __future__ import annotations

import onnx

from onnxkit.engines.session import ResourceError, RunError, Runtime
from onnxkit.graph import walk
from onnxkit.verify.checker import check
from onnxkit.verify.workload import Workload

_UNKNOWN_OP_PHRASES = ("not a registered", "No Op registered", "No implementation", "No conversion rule")
"""How onnxruntime, `onnx.reference` and OpenVINO say that they have never heard of an op."""
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


def refusal(workload: Workload, runtime: Runtime) -> RunError | None:
    """Why the runtime does not load these models, unless all that it lacks is memory or a custom op's kernel."""
    error = load_error(workload, runtime)
    if error is None or isinstance(error, ResourceError):
        return None
    if not lacks_custom_kernel(workload, error):
        return error
    # The runtime stops at its first complaint, and the checker can look behind a custom op.
    for executable in workload.models.values():
        if (fault := check(executable.model).without_custom_ops().first) is not None:
            return RunError(fault)
    return None


def lacks_custom_kernel(workload: Workload, error: RunError) -> bool:
    """Whether the runtime's complaint is that it does not know an op which no opset of ONNX defines."""
    message = str(error)
    if not any(phrase in message for phrase in _UNKNOWN_OP_PHRASES):
        return False
    for executable in workload.models.values():
        for node in walk.model_nodes(executable.model):
            is_standard = node.domain in _STANDARD_DOMAINS and onnx.defs.has(node.op_type, node.domain)
            if not is_standard and node.op_type in message:
                return True
    return False


def load_error(workload: Workload, runtime: Runtime) -> RunError | None:
    for executable in workload.models.values():
        try:
            with executable.opened(runtime):
                pass
        except RunError as error:
            return error
    return None
