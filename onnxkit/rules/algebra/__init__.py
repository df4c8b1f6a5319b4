"""Rules that shorten arithmetic and logic, and fold it into weights."""
