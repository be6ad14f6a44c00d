"""Simulate, verify and plan pipeline-parallel training on a laptop."""
