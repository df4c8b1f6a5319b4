"""Rules that remove what is dead, repeated, idle or constant."""
