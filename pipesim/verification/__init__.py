"""Checks that pipelined gradients are right: on a twin, on real weights, and in dumps."""
