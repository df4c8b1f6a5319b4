"""Joins models into one, and cuts one into parts."""
