from math import dist

import pytest

import pipesim
from pipesim.report.pictures import style
from pipesim.report.sweep.files import sweep_files
from pipesim.search.sweep import sweep

COSTS = {"forward": 1, "backward_input": 1, "backward_weight": 1}
DIRECT = {"parallel": {"pp": 4}, "training": {"microbatches": 8}, "costs": COSTS}


@pytest.fixture
def plots(monkeypatch):
    """The axes of each picture by its title, in place of drawing it."""
    by_title = {}

    def keep(figure):
        by_title[figure.get_suptitle()] = figure.axes[0]
        return b""

    monkeypatch.setattr(style, "png", keep)
    return by_title


def test_bubble_against_microbatches_is_the_closed_form(plots):
    label = "<img src=x>"
    changes = {"schedules": [{"name": "1f1b", "label": label}]}
    files = sweep_files(sweep(DIRECT, {"training.microbatches": [16, 0, 4]}, changes, workers=1))
    points = plots["Bubble against micro-batches"].lines[0].get_xydata()
    assert points.ravel() == pytest.approx([4, 100 * 3 / 7, 16, 100 * 3 / 19])
    assert "bubble-training.microbatches.png" in files
    assert label not in files["report.html"] and "&lt;img src=x&gt;" in files["report.html"]
    assert "why some points are invalid" in files["report.html"]


def test_scaling_is_drawn_beside_perfect_scaling(plots):
    vary, changes = {"cluster.devices": [32, 128]}, {"schedules": ["1f1b"]}
    sweep_files(sweep("llama8", vary, changes, workers=1, engine="fast"))
    lines = plots["Throughput against cluster.devices"].lines
    real, perfect = lines[0].get_ydata(), lines[-1].get_ydata()
    assert perfect == pytest.approx([real[0], 4 * real[0]]) and real[1] < perfect[1]


def test_a_large_grid_is_drawn_as_its_best_points(plots):
    vary = {"parallel.pp": [2, 4], "costs.transfer": [0.5, 0.4, 0, 0.3, 0.2]}
    sweep_files(sweep(DIRECT, vary, {"schedules": ["gpipe", "1f1b"]}, workers=1))
    axes = plots["Bubble against parallel.pp"]
    assert "fastest over the other keys" in axes.get_title("left")
    assert axes.lines[0].get_ydata() == pytest.approx([100 / 9, 300 / 11])  # free transfers


def test_the_command_names_the_best_point_and_shows_the_jitter(cli):
    vary = ("--vary", "training.microbatches=8,16", "--set", "schedules=1f1b")
    outcome = cli("sweep", "jitter", *vary, "--no-report", "--workers", 1)
    assert "highest throughput is that of 1f1b with training.microbatches = 16" in outcome.out
    assert "99th pct" in outcome.out


def test_a_row_has_the_verdict_of_run_and_the_best_is_one_that_fits(cli):
    (result,) = pipesim.simulate(pipesim.load("llama8", {"schedules": "1f1b"}), "fast").results
    need_gib = result.memory[result.fullest_rank].device_bytes / 2**30
    sizes = ",".join(f"{{preset: h100, memory_gib: {need_gib * n:.1f}}}" for n in (0.8, 1.03, 1.3))
    vary = ("--vary", f"cluster.accelerator={sizes}", "--set", "schedules=1f1b")
    lines = cli("sweep", "llama8", *vary, "--no-report", "--workers", 1).out.splitlines()
    assert [line.split()[-1] for line in lines[2:5]] == ["no", "barely", "yes"]
    assert "best" in lines[4] and "highest throughput that fits" in lines[-1]


def test_a_schedule_keeps_its_colour_and_a_ring_holds_only_its_own_point(plots):
    vary = {"training.global_batch": [64, 256]}
    sweep_files(sweep("llama8", vary, {"schedules": ["gpipe", "1f1b"]}, workers=1, engine="fast"))
    assert len({tuple(line.get_color() for line in axes.lines[:2]) for axes in plots.values()}) == 1
    marks = [line for line in plots["Bubble against micro-batches"].lines if line.get_marker()]
    pixels = [mark.get_transform().transform(mark.get_xydata())[0] for mark in marks]
    rings = [n for n, mark in enumerate(marks) if mark.get_markerfacecolor() == "none"]
    inside = [
        (ring, n) for ring in rings for n, at in enumerate(pixels) if dist(at, pixels[ring]) < 12
    ]
    assert rings and all(marks[ring].get_color() == marks[n].get_color() for ring, n in inside)


def test_a_grid_of_deadlocks_is_not_said_to_lack_memory():
    changes = {"schedules": [{"name": "interleaved", "group": 1}]}
    page = sweep_files(sweep(DIRECT, {"parallel.pp": [4]}, changes, workers=1))["report.html"]
    assert "Nothing in this grid can run." in page
