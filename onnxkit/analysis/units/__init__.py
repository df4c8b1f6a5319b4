"""Finds the neurons, heads and channels that a model can do without, and cuts them out.

Each output channel of a layer gets a *channel id*, which is followed through the graph to the layers that read it.
Channels that meet on the way, as in a residual or an attention head, make up a *channel group*, and can only go
together. Channel groups that occur alike everywhere make up a *prunable group*, of which any but one can go.
"""
