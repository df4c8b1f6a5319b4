"""What the calibration data shows of a model: ranges, moments, and how far a change moves its outputs."""
