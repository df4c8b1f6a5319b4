"""Draws a graph with Graphviz."""
