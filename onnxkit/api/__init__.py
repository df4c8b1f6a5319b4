"""What the library does besides `slim`, one module per job."""
