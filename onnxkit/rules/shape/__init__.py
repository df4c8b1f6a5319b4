"""Rules on sizes, layout and slices."""
