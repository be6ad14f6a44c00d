"""The parallel context, and how a wrapper stack is laid out on devices."""
