"""Searches over scenarios: the best layout, a grid of variations, and single changes that help."""
