"""The one search that quantisation and pruning share."""
