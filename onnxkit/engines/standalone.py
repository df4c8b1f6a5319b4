"""Engines with an ONNX reader of their own, which take a whole model or none of it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from onnxkit.engines.engine import Loaded, PackagedEngine, RefusedError
from onnxkit.engines.in_openvino import OpenvinoSession
from onnxkit.engines.session import Feed, Outputs, Runtime
from onnxkit.io.load import load


def _output_names(model: Path) -> list[str]:
    return [value.name or "" for value in load(model).graph.outputs]


class TensorRt(PackagedEngine):
    """TensorRT for RTX, which parses and builds for a GPU that need not be there. The result is not run."""

    target = "tensorrt"
    module = "tensorrt_rtx"
    distributions = ("tensorrt-rtx",)

    def load(self, model: Path, feed: Feed) -> Loaded:
        import tensorrt_rtx as trt

        errors: list[str] = []

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                    errors.append(message)

        logger = Logger()
        builder = trt.Builder(logger)
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(model)):
            raise RefusedError(parser.get_error(0).desc() if parser.num_errors else " ".join(errors))

        config = builder.create_builder_config()
        config.add_optimization_profile(_profile(builder, network, feed))
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        if builder.build_serialized_network(network, config) is None:
            raise RefusedError(" ".join(errors) or "it does not build")
        return Loaded()


def _profile(builder: Any, network: Any, feed: Feed) -> Any:
    """A profile whose least, best and greatest sizes are those of the feed."""
    profile = builder.create_optimization_profile()
    for port in map(network.get_input, range(network.num_inputs)):
        if port.is_shape_tensor:
            sizes = feed[port.name].ravel().tolist()
            profile.set_shape_input(port.name, sizes, sizes, sizes)
        elif -1 in port.shape:
            shape = feed[port.name].shape
            profile.set_shape(port.name, shape, shape, shape)
    return profile


class OpenCv(PackagedEngine):
    """OpenCV's dnn module. It finds many of its faults only as it runs."""

    target = "opencv"
    module = "cv2"
    distributions = ("opencv-python-headless", "opencv-python", "opencv-contrib-python")

    def load(self, model: Path, feed: Feed) -> Loaded:
        import cv2

        net, names = cv2.dnn.readNetFromONNX(str(model)), _output_names(model)

        def run(feed: Feed) -> Outputs:
            for name, array in feed.items():
                net.setInput(array, name)
            return {name: np.array(result) for name, result in zip(names, net.forward(names), strict=True)}

        return Loaded(run)


class Tract(PackagedEngine):
    target = "tract"
    module = "tract"
    distributions = ("tract",)

    def load(self, model: Path, feed: Feed) -> Loaded:
        os.environ["RUST_BACKTRACE"] = "0"  # or it is appended to each error
        import tract

        parsed = tract.onnx().load(str(model))
        inputs, outputs = [parsed.input_name(index) for index in range(parsed.input_count())], _output_names(model)
        runnable = parsed.into_model().into_runnable()

        def run(feed: Feed) -> Outputs:
            results = runnable.run([np.array(feed[name], order="C") for name in inputs])
            return {name: np.array(result.to_numpy()) for name, result in zip(outputs, results, strict=True)}

        return Loaded(run)


class OpenVino(PackagedEngine):
    """OpenVINO's CPU device, in float32."""

    target = "openvino"
    module = "openvino"
    distributions = ("openvino",)

    def load(self, model: Path, feed: Feed) -> Loaded:
        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]  # it reports its use to Intel
        return Loaded(OpenvinoSession(model, Runtime(), as_deployed=False, deadline=None).run)
