"""What onnxkit tells its user, as data and as text."""
