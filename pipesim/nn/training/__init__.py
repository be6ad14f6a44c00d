"""The wrappers, step cells and optimizers that train a network."""
