"""MindSpore's training stack, on numpy arrays."""

from pipesim.nn.cell import Cell, Residual, SequentialCell
from pipesim.nn.parameter import Parameter

__all__ = ["Cell", "Parameter", "Residual", "SequentialCell"]
