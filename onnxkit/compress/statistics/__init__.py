"""What passes learn from the calibration data: the ranges and moments of tensors, and the effects of small changes."""
