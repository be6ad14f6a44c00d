import io

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from matplotlib.text import Text

from pipesim.report import palette
from pipesim.report.bars import memory_bars, work_bars
from pipesim.report.blocks import block_legend, blocks_of
from pipesim.report.pictures import style
from pipesim.report.pictures.timeline import timeline_plot
from pipesim.report.pictures.tradeoff import Point, tradeoff_plot
from pipesim.report.run.plots import bubble_plot, memory_plot


def area(png, colour, rows=slice(None)):
    pixels = imread(io.BytesIO(png))[rows, :, :3]
    return (np.abs(pixels - to_rgb(colour)).max(axis=2) < 0.01).sum()


@pytest.fixture
def drawn(monkeypatch):
    """The figures that are saved during a test."""
    figures, save = [], style.png
    monkeypatch.setattr(style, "png", lambda figure: figures.append(figure) or save(figure))
    return figures


@pytest.mark.parametrize(("microbatches", "panels"), [(8, 1), (600, 3)])
def test_ink_in_a_timeline_is_in_proportion_to_time(findings_of, drawn, microbatches, panels):
    changes = {"training.microbatches": microbatches, "costs.backward_weight": 2}
    png = timeline_plot(findings_of(["1f1b"], changes).best)
    (figure,) = drawn
    top, whole = figure.bbox.height, figure.axes[0].bbox
    rows = slice(int(top - whole.y1), int(top - whole.y0))
    assert len(figure.axes) == panels
    ratio = area(png, palette.ORANGE, rows) / area(png, palette.BLUE, rows)
    assert ratio == pytest.approx(3, rel=0.12)


def test_pictures_show_labels_as_text_whatever_the_users_settings(findings_of, drawn):
    label = r"<img src=x> $a_b$ $\no$"  # as mathematics, this would not even parse
    with matplotlib.rc_context({"text.usetex": True}):
        bubble_plot(findings_of([{"name": "1f1b", "label": label}]))
    (text,) = {
        text for text in drawn[0].findobj(Text) if text.get_text() == label and text.get_visible()
    }
    assert not text.get_parse_math()


def test_the_memory_plot_has_the_limit_and_the_outcome(findings_of, drawn):
    findings = findings_of(["gpipe", "1f1b"], source="llama8")
    memory_plot(findings.results)
    limit_gib = findings.best.costs.ranks[0].capacity_bytes / 2**30
    for axes, outcome in zip(drawn[0].axes, [": does not fit", ": fits"], strict=True):
        assert axes.get_title("left").endswith(outcome)
        assert set(axes.patches[0].get_data().values) == {limit_gib}
        assert axes.get_ylim()[1] > limit_gib


def test_whole_and_split_backwards_differ_in_colour(findings_of):
    colours = block_legend(blocks_of(findings_of(["dualpipe-v"]).best.timeline))
    assert len(set(colours.values())) == len(colours) == 4


def test_bars_add_up_to_the_json(findings_of):
    result = findings_of(["interleaved"], source="llama8").best
    ranks = result.to_dict()["ranks"]
    for bars, key in ((memory_bars, "device_memory_bytes"), (work_bars, "busy_s")):
        totals = [bar.total for bar in bars(result)]
        assert totals == pytest.approx([rank[key] for rank in ranks], rel=1e-3)


def test_the_frontier_and_labels_that_do_not_collide(drawn):
    points = [Point(f"same-{number}", 4, 30, True) for number in range(4)]
    points += [Point("lean", 2, 40, True), Point("beaten", 6, 35, True), Point("big", 9, 20, False)]
    tradeoff_plot(points, None)
    (axes,) = drawn[0].axes
    marks = {line.get_label(): set(line.get_xdata()) for line in axes.lines}
    assert [marks["best for its memory"], marks["beaten"], marks["does not fit"]] == [
        {2, 4},
        {6},
        {9},
    ]
    boxes = [Text.get_window_extent(text) for text in axes.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(points)
