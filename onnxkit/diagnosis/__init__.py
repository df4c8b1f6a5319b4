"""Finds the nodes that an engine objects to, by asking it about parts of a model."""
