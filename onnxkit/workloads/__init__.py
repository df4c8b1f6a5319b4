"""The ways in which several models are run together, and the bundle that holds them. `verify` has the interface."""
