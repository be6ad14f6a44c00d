"""The look of every picture: one figure maker, and one way from a figure to a PNG file."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from cycler import cycler
from matplotlib.figure import Figure

from pipesim.report.palette import GRID, INK, MUTED, SERIES

DPI = 160
MARKERS = "osD^vPX*"  # with the colours, so that no series is told by its colour alone
_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # a label such as $a_b$ stays text
    "text.hinting": "no_hinting",
    "text.color": INK,
    "font.size": 9,
    "figure.titlesize": 11.5,
    "figure.titleweight": "bold",
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GRID,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=SERIES),
    "grid.color": GRID,
    "grid.linewidth": 0.6,
    "xtick.color": GRID,
    "ytick.color": GRID,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 1.2,
    "legend.columnspacing": 1.4,
}


@contextmanager
def drawing(title: str, width_in: float = 7.0, height_in: float = 4.2) -> Iterator[Figure]:
    """A titled figure in the house style, whatever the user's own matplotlib settings are.

    Draw on it and call `png` inside the block.
    """
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the page shows such text
        figure = Figure(figsize=(width_in, height_in), dpi=DPI, layout="constrained")
        figure.suptitle(title, x=0.1 / width_in, ha="left")
        yield figure


def png(figure: Figure) -> bytes:
    """The same figure gives the same bytes."""
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()
