"""Runs the models of a folder as their users do: by generating."""
