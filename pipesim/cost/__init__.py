"""Seconds and bytes for each kind of task, from a model and a cluster or given directly."""
