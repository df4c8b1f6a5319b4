"""Runs models, in onnxruntime or, where that is not installed, in onnx's reference evaluator."""
