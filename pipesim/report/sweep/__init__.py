"""The table, pictures and files of `sweep`."""
