"""Schedules as data: what each rank does, in order."""
