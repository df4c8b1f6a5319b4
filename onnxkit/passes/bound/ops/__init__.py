"""What each op needs in the padding of its operands. Importing a module adds its ops to the table."""

from onnxkit.passes.bound.ops import cutting, indexing, reductions, views, windows

__all__ = ["cutting", "indexing", "reductions", "views", "windows"]
