"""MindFormers' classic YAML, in and out."""
