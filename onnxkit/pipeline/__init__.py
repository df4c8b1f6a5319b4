"""The one runner. It takes a bundle of models through passes, and then verifies, writes and reports."""

from onnxkit.pipeline.result import Result
from onnxkit.pipeline.runner import Examination, FinalCheck, Pipeline, Run

__all__ = ["Examination", "FinalCheck", "Pipeline", "Result", "Run"]
