"""Builds a schedule for the costs and the memory at hand: the schedule named `auto`."""
