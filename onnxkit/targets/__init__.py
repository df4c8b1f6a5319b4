"""The runtimes that a model can be slimmed for. To add one, write its table and list it here."""

from onnxkit.errors import unknown_name
from onnxkit.targets.engines import COREML, NNAPI, NPU, OPENCV, OPENVINO, QNN, TENSORRT, TRACT, WASM, WEB, WEBGPU
from onnxkit.targets.onnxruntime import GENAI, ONNX, ONNXRUNTIME, on_release
from onnxkit.targets.releases import OLDEST, Release, installed
from onnxkit.targets.target import Target

TARGETS = {
    target.name: target
    for target in (
        ONNX,
        ONNXRUNTIME,
        GENAI,
        WEB,
        WEBGPU,
        WASM,
        NPU,
        QNN,
        TENSORRT,
        OPENVINO,
        OPENCV,
        TRACT,
        COREML,
        NNAPI,
    )
}


def target_named(name: str, runtime_version: str | None = None) -> Target:
    """Fitted to that release of onnxruntime, or else to the installed one."""
    if name not in TARGETS:
        raise unknown_name("target", name, TARGETS)
    if runtime_version is not None:
        return on_release(TARGETS[name], Release.named(runtime_version))
    return on_release(TARGETS[name], installed() if TARGETS[name].follows_installed else OLDEST)
