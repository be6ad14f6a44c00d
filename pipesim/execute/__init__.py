"""Runs a scenario on one process per device: its gradients, and its times against the clock."""
