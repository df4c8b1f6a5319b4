"""The runtimes that a model can be slimmed for. To add one, write its table and list it here."""

from onnxkit.errors import unknown_name
from onnxkit.targets.npu import NPU
from onnxkit.targets.onnxruntime import GENAI, ONNX, ONNXRUNTIME
from onnxkit.targets.target import Target
from onnxkit.targets.tensorrt import TENSORRT

TARGETS = {target.name: target for target in (ONNX, ONNXRUNTIME, GENAI, TENSORRT, NPU)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise unknown_name("target", name, TARGETS)
    return TARGETS[name]
