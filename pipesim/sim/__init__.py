"""Gives a task graph times, and reads step time, bubble and memory from the outcome."""
