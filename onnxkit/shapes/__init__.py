"""What is provable about each value: its type, its symbolic shape, and the contents of small integer tensors."""
