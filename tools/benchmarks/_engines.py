"""Asks a real engine what it makes of a model. None needs a GPU, and nothing here runs onnxkit.

pip install onnxruntime-ep-webgpu onnxruntime-qnn tensorrt-rtx opencv-python-headless tract openvino
apt-get install chromium libvulkan1    # software Vulkan, for WebGPU
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from _task import Feed

_SWIFTSHADER = "/usr/lib/chromium/vk_swiftshader_icd.json"
_SNAPDRAGON_8_ELITE = {"soc_model": "69", "htp_arch": "79"}


@dataclass(frozen=True)
class Answer:
    refusal: str | None = None
    """In the engine's own words."""
    on_cpu: dict[str, int] = field(default_factory=dict)
    """The ops that an accelerator leaves to the CPU."""
    partitions: int = 1
    """For WebGPU, one more than its copies back to the host."""
    error: float | None = None
    """The relative L2 error of the worst output, if the model ran."""


Loaded = tuple[Answer, Callable[[], list[np.ndarray]] | None]


def _plugin_session(plugin, model: Path, settings: dict[str, str], options: onnxruntime.SessionOptions):
    name = plugin.get_ep_name()
    onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    options.add_provider_for_devices(devices[:1], settings)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    parts = session.get_provider_graph_assignment_info()
    on_cpu = Counter(node.op_type for part in parts if part.ep_name != name for node in part.get_nodes())
    return session, Answer(on_cpu=dict(on_cpu), partitions=sum(part.ep_name == name for part in parts))


def _copies_to_host(graph: onnx.GraphProto) -> int:
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return sum(node.op_type == "MemcpyToHost" for node in graph.node) + sum(map(_copies_to_host, bodies))


def webgpu(model: Path, feed: Feed) -> Loaded:
    os.environ.update(ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1", VK_ICD_FILENAMES=_SWIFTSHADER)
    import onnxruntime_ep_webgpu

    with tempfile.TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = f"{scratch}/placed.onnx"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "placed.data")
        session, answer = _plugin_session(onnxruntime_ep_webgpu, model, {}, options)
        copies = _copies_to_host(onnx.load(f"{scratch}/placed.onnx", load_external_data=False).graph)
    return replace(answer, partitions=copies + bool(answer.partitions)), lambda: session.run(None, feed)


def qnn(model: Path, feed: Feed) -> Loaded:
    import onnxruntime_qnn

    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options = onnxruntime.SessionOptions()
    session, answer = _plugin_session(onnxruntime_qnn, model, settings | _SNAPDRAGON_8_ELITE, options)
    return answer, lambda: session.run(None, feed)


def tensorrt(model: Path, feed: Feed) -> Loaded:
    """TensorRT for RTX, which builds for a GPU that is not there, and so cannot run."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        return Answer(refusal=str(parser.get_error(0))), None
    profile = builder.create_optimization_profile()
    for port in map(network.get_input, range(network.num_inputs)):
        if port.is_shape_tensor:
            profile.set_shape_input(port.name, *[feed[port.name].ravel().tolist()] * 3)
        elif -1 in port.shape:
            profile.set_shape(port.name, *[feed[port.name].shape] * 3)
    config.add_optimization_profile(profile)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    is_built = builder.build_serialized_network(network, config) is not None
    return Answer(refusal=None if is_built else "it does not build"), None


def opencv(model: Path, feed: Feed) -> Loaded:
    import cv2

    net = cv2.dnn.readNetFromONNX(str(model))
    for name, array in feed.items():
        net.setInput(array, name)
    names = [output.name for output in onnx.load(model, load_external_data=False).graph.output]
    return Answer(), lambda: list(net.forward(names))


def tract(model: Path, feed: Feed) -> Loaded:
    os.environ["RUST_BACKTRACE"] = "0"
    import tract

    loaded = tract.onnx().load(str(model))
    arrays = [feed[loaded.input_name(index)] for index in range(loaded.input_count())]
    runnable = loaded.into_model().into_runnable()
    return Answer(), lambda: [output.to_numpy() for output in runnable.run(arrays)]


def openvino(model: Path, feed: Feed) -> Loaded:
    sys.modules["openvino.tools.ovc"] = None  # which would report the import to its makers
    import openvino

    compiled = openvino.Core().compile_model(str(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return Answer(), lambda: list(compiled(feed).to_tuple())


ENGINES = {engine.__name__: engine for engine in (webgpu, qnn, tensorrt, opencv, tract, openvino)}


def distance(want: np.ndarray, got: np.ndarray) -> float:
    want, got = np.float64(want).ravel(), np.float64(got).ravel()
    if want.size != got.size or not np.isfinite(got[np.isfinite(want)]).all():
        return float("inf")
    finite = np.isfinite(want)
    return float(np.linalg.norm(want[finite] - got[finite]) / max(np.linalg.norm(want[finite]), 1e-12))


def _answer(engine: str, model: Path, feed: Feed, expected: list[np.ndarray] | None, pipe: Connection) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    try:
        answer, run = ENGINES[engine](model, feed)
        if run is not None and expected is not None:
            answer = replace(answer, error=max(map(distance, expected, run())))
    except Exception as error:  # noqa: BLE001 (each engine raises its own kinds)
        answer = Answer(refusal=" ".join(str(error).split())[-300:])
    pipe.send(answer)


def ask(engine: str, model: Path, feed: Feed, expected: list[np.ndarray] | None, seconds: float = 900) -> Answer:
    """The engine runs in a process of its own, since engines abort and hang. Without `expected` it only loads."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_answer, args=(engine, model, feed, expected, theirs))
    child.start()
    child.join(seconds)
    child.kill()
    return ours.recv() if ours.poll() else Answer(refusal="it crashed or hung")
