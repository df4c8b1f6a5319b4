"""Changes that the user asks for: to a model's inputs, outputs, shapes and opset."""
