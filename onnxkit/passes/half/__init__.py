"""Half precision and quantisation: the steps that change what a model computes, within a stated error."""
