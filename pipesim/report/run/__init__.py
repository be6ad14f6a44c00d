"""The table, pictures and files of `run`."""
