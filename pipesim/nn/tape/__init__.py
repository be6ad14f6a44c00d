"""Differentiates a `construct`: it runs once for each part of the batch, and is recorded.

The record is then cut into stages, which the devices replay on their own weights.
"""
