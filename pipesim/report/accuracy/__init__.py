"""Predictions beside measurements: published runs, and steps timed on this machine."""
