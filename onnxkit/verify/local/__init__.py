"""Checks each edit where it is made, by running the nodes that it removes beside those that it adds."""
