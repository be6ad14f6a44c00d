import pytest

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
    assert "highest for 1f1b with training.microbatches = 16" in outcome.out
    assert "99th pct" in outcome.out
