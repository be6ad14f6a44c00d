"""The task graph: a schedule with its transfers, reductions and update made explicit."""
