"""The table and files of `plan`."""
