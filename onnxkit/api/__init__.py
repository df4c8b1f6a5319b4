"""The library's functions, one module per job: options in, a list of passes out."""
