"""Traces torch modules, and runs them as the reference for an export."""
