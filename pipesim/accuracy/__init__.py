"""Predictions against measured runs: scoring them, and fitting constants to them."""
