"""One module per command, with its SUMMARY, EXAMPLES, `add_arguments` and `run`."""
