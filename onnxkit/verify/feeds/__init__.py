"""Data to run a model on: read from files, or made up to suit the graph."""
