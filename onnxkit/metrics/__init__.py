"""How far outputs are from the right ones: under a tolerance, or under the metric of an error budget."""
