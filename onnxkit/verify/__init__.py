"""Checks a model, and compares what it computes with the original."""
