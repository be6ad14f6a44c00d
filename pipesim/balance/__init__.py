"""Chooses how many layers each stage holds, and how many of them it recomputes."""
