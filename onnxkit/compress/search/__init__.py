"""The one search, which quantisation, pruning and half precision share. `compressor` says what it needs of each."""
