"""onnxruntime's plugin providers, which take a part of a model and leave the rest to the CPU."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx

from onnxkit.engines.engine import Loaded, PackagedEngine, UnrunnableError
from onnxkit.engines.session import Feed, Outputs
from onnxkit.errors import OptionError

_SOFTWARE_VULKAN = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
_SNAPDRAGON_8_ELITE = {"soc_model": "69", "htp_arch": "79"}
_NO_FLOAT16 = "requires f16"
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16)


@cache
def _registered(module: str) -> str:
    """Registers a plugin's library, which a process may do only once, and returns the provider's name."""
    import onnxruntime

    plugin = importlib.import_module(module)
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    return str(plugin.get_ep_name())


def _open(module: str, model: Path, settings: Mapping[str, str], options: Any) -> Loaded:
    import onnxruntime

    provider = _registered(module)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
    if not devices:
        raise OptionError(f"{provider} finds no device on this machine")
    options.log_severity_level = 3
    options.add_provider_for_devices(devices[:1], dict(settings))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(model, options, enable_fallback=False)

    parts = session.get_provider_graph_assignment_info()
    on_cpu = [node.name for part in parts if part.ep_name != provider for node in part.get_nodes()]
    return Loaded(partial(_run, session), on_cpu, sum(part.ep_name == provider for part in parts))


def _run(session: Any, feed: Feed) -> Outputs:
    names = [output.name for output in session.get_outputs()]
    try:
        return dict(zip(names, session.run(None, dict(feed)), strict=True))
    except Exception as error:  # its errors have no common base
        if _NO_FLOAT16 in str(error):
            raise UnrunnableError("this device has no float16") from error
        raise


class Qnn(PackagedEngine):
    """Qualcomm's compiler for the Hexagon NPU. Off a Snapdragon it runs on their emulator of an 8 Elite."""

    target = "qnn"
    precision = "float16"
    module = "onnxruntime_qnn"
    distributions = ("onnxruntime-qnn",)

    def load(self, model: Path, feed: Feed) -> Loaded:
        import onnxruntime

        backend = importlib.import_module(self.module).get_qnn_htp_path()
        settings = {"backend_path": backend, "offload_graph_io_quantization": "0", **_SNAPDRAGON_8_ELITE}
        return _open(self.module, model, settings, onnxruntime.SessionOptions())


class WebGpu(PackagedEngine):
    """The provider that onnxruntime-web has too. A partition ends with each copy from the GPU back to the host."""

    target = "webgpu"
    module = "onnxruntime_ep_webgpu"
    distributions = ("onnxruntime-ep-webgpu",)

    def __init__(self, counts_host_work: bool = False) -> None:
        """The CPU computes sizes, and reads integer inputs, by design. Such nodes count only if that is asked for."""
        self._counts_host_work = counts_host_work

    def load(self, model: Path, feed: Feed) -> Loaded:
        _allow_software_vulkan()
        try:
            loaded, placed = self._placed(model, packs_weights=True)
        except Exception as error:  # its errors have no common base
            if _NO_FLOAT16 not in str(error):
                raise
            loaded, placed = self._placed(model, packs_weights=False)  # the device can place what it cannot run

        copies = sum(node.op_type == "MemcpyToHost" for node in _nodes(placed))
        on_cpu = loaded.on_cpu if self._counts_host_work else _working_on_data(placed, set(loaded.on_cpu))
        return Loaded(loaded.run, on_cpu, copies + min(loaded.partitions, 1))

    def _placed(self, model: Path, packs_weights: bool) -> tuple[Loaded, onnx.GraphProto]:
        """The loaded model, and its graph with the copies between host and device."""
        import onnxruntime

        with tempfile.TemporaryDirectory(prefix="onnxkit-") as folder:
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "placed.data")
            options.add_session_config_entry("session.disable_prepacking", "0" if packs_weights else "1")
            loaded = _open(self.module, model, {}, options)
            return loaded, onnx.load(options.optimized_model_filepath, load_external_data=False).graph


def _allow_software_vulkan() -> None:
    """Chromium's driver is added to those of the machine, so a real GPU still comes first."""
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    if _SOFTWARE_VULKAN.exists():
        os.environ.setdefault("VK_ADD_DRIVER_FILES", str(_SOFTWARE_VULKAN))


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)
        yield node


def _working_on_data(placed: onnx.GraphProto, on_cpu: set[str]) -> list[str]:
    """Those of the CPU's nodes that read a float input or a copy from the GPU, be it by way of others."""
    data = {port.name for port in placed.input if port.type.tensor_type.elem_type in _FLOATS}
    counted = []
    for node in _nodes(placed):
        if node.op_type == "MemcpyToHost":
            data.update(node.output)
        elif node.name in on_cpu and not data.isdisjoint(node.input):
            counted.append(node.name)
            data.update(() if node.op_type in ("Shape", "Size") else node.output)
    return counted
