"""PyTorch profiler traces, read into direct costs."""
