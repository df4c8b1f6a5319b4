"""Loading and saving, with weights left on disk."""
