"""Finds the neurons, heads and channels that a model can do without, and cuts them out.

Each output channel of a layer is followed through the graph to the layers that read it. Channels that meet on the way,
as in a residual or an attention head, make up one unit. Units that occur alike everywhere make up a pool.
"""
