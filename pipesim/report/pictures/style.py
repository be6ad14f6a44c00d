"""The look of every picture: one figure maker, and one way from a figure to a PNG file."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Affine2D
from numpy.typing import ArrayLike

from pipesim.report.palette import GRID, INK, MUTED, SERIES

DPI = 160
NARROW_IN = (5.4, 3.9)  # a figure of this size still reads on a phone
LEGEND_ROW_IN = 0.18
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
def drawing(
    title: str, width_in: float = 7.0, height_in: float = 4.2, *, fitted: bool = True
) -> Iterator[Figure]:
    """A titled figure in the house style, whatever the user's own matplotlib settings are.

    Draw on it and call `png` inside the block. Margins that are `fitted` to the text take a third
    of the drawing time; the other way is to call `arrange`.
    """
    installed = set(fontManager.get_font_names())
    fonts = {"font.family": ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]}
    with matplotlib.style.context(["default", _SETTINGS | fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the page shows such text
        layout: Literal["constrained"] | None = "constrained" if fitted else None
        figure = Figure(figsize=(width_in, height_in), dpi=DPI, layout=layout)
        figure.suptitle(title, x=0.1 / width_in, ha="left")
        yield figure


def arrange(
    figure: Figure,
    left_in: float,
    right_in: float,
    top_in: float,
    bottom_in: float,
    gap_in: tuple[float, float] = (0, 0),
) -> None:
    """Place the plots by given margins, and gaps across and down. Call it once all are drawn."""
    width_in, height_in = figure.get_size_inches().tolist()
    rows, columns = figure.axes[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
    cell_width_in = (width_in - left_in - right_in - (columns - 1) * gap_in[0]) / columns
    cell_height_in = (height_in - top_in - bottom_in - (rows - 1) * gap_in[1]) / rows
    figure.subplots_adjust(
        left=left_in / width_in,
        right=1 - right_in / width_in,
        top=1 - top_in / height_in,
        bottom=bottom_in / height_in,
        wspace=gap_in[0] / cell_width_in,
        hspace=gap_in[1] / cell_height_in,
    )
    figure.texts[0].set_y(1 - 0.1 / height_in)  # the title
    for axes in figure.axes:  # left to itself, matplotlib measures every tick label for these
        axes.xaxis.set_label_coords(0.5, -0.27 * DPI / axes.bbox.height)
        axes.yaxis.set_label_coords((0.28 - left_in) * DPI / axes.bbox.width, 0.5)


def png(figure: Figure) -> bytes:
    """The same figure gives the same bytes."""
    file = io.BytesIO()
    canvas = FigureCanvasAgg(figure)  # `savefig` would draw everything twice
    canvas.print_png(file, metadata={"Software": None})  # type: ignore[no-untyped-call]
    return file.getvalue()


def shortened(label: str, most: int = 32) -> str:
    """Both ends of a long label, since labels often differ only at the end."""
    return label if len(label) <= most else f"{label[: most // 2]}…{label[1 - most // 2 :]}"


def add_legend(figure: Figure, colours: Mapping[str, str], *lines: Line2D) -> float:
    """Swatches under the figure, and then the labelled `lines`. Returns their height in inches."""
    handles = [*(Patch(color=colour, label=title) for title, colour in colours.items()), *lines]
    widths_in = [0.38 + 0.066 * len(str(handle.get_label())) for handle in handles]
    columns = len(handles)
    while columns > 1 and sum(map(max, np.array_split(widths_in, columns))) > figure.get_figwidth():
        columns -= 1
    rows = -(-len(handles) // columns)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_IN * (rows - 1))  # the plot keeps room
    figure.legend(handles=handles, loc="outside lower left", ncols=columns)
    return 0.1 + LEGEND_ROW_IN * rows


def add_rectangles(
    axes: Axes, left: ArrayLike, right: ArrayLike, low: ArrayLike, high: ArrayLike, colours: Any
) -> None:
    """Many at once: `Axes.bar` takes a millisecond for each."""
    x0, x1, y0, y1 = np.broadcast_arrays(left, right, low, high)
    corners = np.stack([x0, y0, x1, y0, x1, y1, x0, y1], axis=-1).reshape(-1, 4, 2)
    shapes = PolyCollection(corners, facecolors=colours, linewidths=0, antialiaseds=False)  # type: ignore[arg-type]
    axes.add_collection(shapes, autolim=False)


def add_ticks(
    axes: Axes, side: Literal["x", "y"], labels: Mapping[float, str], colour: str = MUTED
) -> None:
    """Labels along an axis as plain text, which is several times quicker than real ticks."""
    is_x = side == "x"
    (axes.xaxis if is_x else axes.yaxis).set_ticks([])
    along = axes.get_xaxis_transform() if is_x else axes.get_yaxis_transform()
    beside = along + Affine2D().translate(*((0, -0.06 * DPI) if is_x else (-0.06 * DPI, 0)))
    va, ha = ("top", "center") if is_x else ("center", "right")
    for place, text in labels.items():
        x, y = (place, 0.0) if is_x else (0.0, place)
        axes.text(x, y, text, transform=beside, color=colour, va=va, ha=ha)


def label_log_axis(axis: Axis, steps: tuple[int, ...] = (1, 2, 5)) -> None:
    """Plain numbers at these steps of each decade, in place of powers of ten."""
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def text_width_in(text: str) -> float:
    return float(text_to_path.get_text_width_height_descent(text, FontProperties(), False)[0]) / 72


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit for an axis that reaches this far, and its length in seconds."""
    return ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
