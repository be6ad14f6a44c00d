"""Starts a function on several local MPI processes, and names the one that dies or hangs."""
