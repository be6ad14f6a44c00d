"""The optimizers, and the groups of parameters that they treat alike."""
