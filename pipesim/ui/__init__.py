"""The interactive page: the report's own templates, served on loopback."""
