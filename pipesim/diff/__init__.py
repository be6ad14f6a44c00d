"""Compares two gradient dumps from any framework, and names the likely cause of a difference."""
