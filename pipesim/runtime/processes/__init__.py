"""Starts a function on several processes of this machine, and names the one that dies or hangs."""
