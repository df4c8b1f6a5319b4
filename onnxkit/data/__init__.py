"""The data that a user gives as `--feed` or `--calibration`, and its conversion to the feeds of a model."""
