"""The look of every picture: one figure maker, and one way from a figure to a PNG file."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from pipesim.report.palette import GRID, INK, MUTED, SERIES

DPI = 160
NARROW_IN = (5.4, 3.9)  # a figure of this size still reads on a phone
MARKERS = "osD^vPX*"  # with the colours, so that no series is told by its colour alone
# For the characters that matplotlib's own font lacks, where one of these is installed.
_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")
_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # a label such as $a_b$ stays text
    "text.hinting": "no_hinting",
    "text.color": INK,
    "font.size": 9,
    "figure.titlesize": 11.5,
    "figure.titleweight": "bold",
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.07,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # spares the search for a free place
    "axes.titlelocation": "left",
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GRID,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": f"cycler(color={SERIES})",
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
    "legend.handlelength": 1.5,
    "legend.columnspacing": 1.4,
}


@contextmanager
def drawing(title: str, width_in: float = 7.0, height_in: float = 4.2) -> Iterator[Figure]:
    """A titled figure in the house style, whatever the user's own matplotlib settings are.

    Draw on it and call `png` inside the block.
    """
    installed = set(fontManager.get_font_names())
    fonts = {"font.family": ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]}
    with matplotlib.style.context(["default", _SETTINGS | fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the page shows such text
        figure = Figure(figsize=(width_in, height_in), dpi=DPI, layout="constrained")
        figure.suptitle(title, x=0.1 / width_in, ha="left")
        yield figure


def png(figure: Figure) -> bytes:
    """The same figure gives the same bytes."""
    file = io.BytesIO()
    canvas = FigureCanvasAgg(figure)  # `savefig` would draw everything twice
    canvas.print_png(file, metadata={"Software": None})  # type: ignore[no-untyped-call]
    return file.getvalue()


def shortened(label: str, most: int = 32) -> str:
    """Both ends of a long label, since labels often differ only at the end."""
    return label if len(label) <= most else f"{label[: most // 2]}…{label[1 - most // 2 :]}"


def add_legend(figure: Figure, colours: Mapping[str, str], *lines: Line2D) -> None:
    """A row of swatches under the figure, and then the labelled `lines`."""
    handles = [*(Patch(color=colour, label=title) for title, colour in colours.items()), *lines]
    widths_in = [0.38 + 0.066 * len(str(handle.get_label())) for handle in handles]
    columns = len(handles)
    while columns > 1 and sum(map(max, np.array_split(widths_in, columns))) > figure.get_figwidth():
        columns -= 1
    more_rows = max(0, -(-len(handles) // columns) - 2)  # these must not take the plot's room
    figure.set_figheight(figure.get_figheight() + 0.17 * more_rows)
    figure.legend(handles=handles, loc="outside lower left", ncols=columns)


def add_rectangles(
    axes: Axes, left: ArrayLike, right: ArrayLike, low: ArrayLike, high: ArrayLike, colours: Any
) -> None:
    """Many at once: `Axes.bar` takes a millisecond for each."""
    x0, x1, y0, y1 = np.broadcast_arrays(left, right, low, high)
    corners = np.stack([x0, y0, x1, y0, x1, y1, x0, y1], axis=-1).reshape(-1, 4, 2)
    shapes = PolyCollection(corners, facecolors=colours, linewidths=0, antialiaseds=False)  # type: ignore[arg-type]
    axes.add_collection(shapes, autolim=False)


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit for an axis that reaches this far, and its length in seconds."""
    return ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
