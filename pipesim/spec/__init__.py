"""Validated descriptions of what is to be trained, on what, and how."""
