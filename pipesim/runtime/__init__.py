"""Gives a task graph values: each device runs its tasks on arrays of its own."""
