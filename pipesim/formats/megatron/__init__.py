"""Megatron-LM and its forks: flags, launch scripts and logs in, flags out."""
