"""What rules and passes ask of a graph, beyond the types and shapes that the builder knows."""
