import csv
import html
import json
import re
from pathlib import Path

import pytest

import pipesim
from pipesim.formats.yaml_text import parse_yaml
from pipesim.report.pictures import style
from pipesim.report.plan.plots import cost_plot
from pipesim.report.plan.table import plan_table


@pytest.fixture(autouse=True)
def no_pixels(monkeypatch):
    monkeypatch.setattr(style, "png", lambda figure: b"")


def plan(cli, *changes):
    fixed = ("schedules=1f1b", "parallel.tp=1", "parallel.cp=1", "parallel.pp=[2, 4]", *changes)
    options = [word for change in fixed for word in ("--set", change)]
    return cli("plan", "llama8", "--out", "out", *options), Path("out/report.html").read_text(
        "utf-8"
    )


def test_the_scenario_on_the_page_is_the_best_plan(cli):
    outcome, page = plan(cli)
    shown = parse_yaml(html.unescape(re.search("<pre>(.*?)</pre>", page, re.S)[1])).value
    rows = list(csv.DictReader(Path("out/plans.csv").read_text("utf-8").splitlines()))
    assert outcome.code == 0 and len(rows) == len(
        json.loads(Path("out/plans.json").read_text())["plans"]
    )
    assert pipesim.simulate(shown)[0].step_time_s == float(rows[0]["step_time_s"])


def test_a_plan_on_the_frontier_keeps_its_number():
    plans = pipesim.plan(
        "llama8", {"schedules": "1f1b", "parallel.pp": [2, 4], "training.fused_loss": True}
    )
    places, *_ = plan_table(plans, plans.frontier)
    numbers = {plan.result.step_time_s: str(place) for place, plan in enumerate(plans.plans, 1)}
    expected = [numbers.get(plan.result.step_time_s, "") for plan in plans.frontier]
    assert [cell.text for cell in places.cells] == expected and "2" in expected


def test_each_cluster_is_drawn_at_its_days_and_its_cost(monkeypatch):
    monkeypatch.setattr(style, "png", lambda figure: figure.axes[0].lines)
    fixed = {"schedules": "1f1b", "parallel.tp": 1, "parallel.cp": 1, "cluster.price_per_hour": 2}
    plans = pipesim.plan("llama8", fixed | {"cluster.devices": [32, 64]}, deadline_days=900)
    clusters, _, deadline = cost_plot(plans)
    for (days, cost), devices in zip(clusters.get_xydata(), (32, 64), strict=True):
        assert cost == pytest.approx(days * 24 * devices * 2)
    assert deadline.get_xdata()[0] == 900


def test_a_cluster_without_a_plan_is_named(cli):
    tiny = "{preset: h100, name: tiny, memory_gib: 2}"
    outcome, page = plan(cli, f"cluster.accelerator=[{tiny}, h100]")
    assert "No plan that fits was found on 64 × tiny." in outcome.out
    assert 'data-title="Cluster">64 × h100' in page


def test_a_plan_that_does_not_fit_shows_its_closest_miss(cli):
    outcome, page = plan(cli, "model=llama3-405b", "training.recompute=none")
    assert outcome.code == 1 and 'class="verdict bad"' in page and "too much" in page
