"""From a torch model to a verified ONNX file, and back to something that is called like the model."""

from onnxkit.exporting.exporter import export
from onnxkit.exporting.runner import Runner

__all__ = ["Runner", "export"]
