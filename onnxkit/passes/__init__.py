"""The steps of a pipeline. Each states what it claims of its result."""
