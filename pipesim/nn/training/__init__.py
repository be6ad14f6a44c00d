"""The wrappers and step cells that train a network."""
