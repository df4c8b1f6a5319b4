"""What onnxkit adds to onnx-ir: tensors that stay on disk, constant-time edits, traversal and schemas."""
