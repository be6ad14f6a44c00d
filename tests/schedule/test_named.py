import csv

import pytest
from hypothesis import given, settings

import pipesim
from pipesim.schedule.catalog import FAMILIES
from tests.builders import DATA, direct, only_result
from tests.schedule.random_orders import random_scenarios

with (DATA / "zero_bubble_rates.csv").open() as file:
    PAPER = list(csv.DictReader(file))


def paper_scenario(row, schedule):
    columns = {
        "forward": "t_f_ms",
        "backward_input": "t_b_ms",
        "backward_weight": "t_w_ms",
        "transfer": "t_comm_ms",
        "kept_for_weight": "kept_for_weight",
    }
    costs = {key: float(row[column]) for key, column in columns.items()}
    scenario = direct(int(row["stages"]), int(row["microbatches"]), schedule, **costs)
    scenario["training"]["sync_optimizer"] = False
    return scenario


@pytest.mark.parametrize("name", ["zb-h1", "zb-h2"])
def test_handcrafted_schedules_have_the_papers_bubble_rates(name):
    rates = [only_result(paper_scenario(row, name), "fast").bubble_fraction for row in PAPER]
    column = f"rate_{name.replace('-', '_')}"
    assert [f"{rate:.4f}" for rate in rates] == [row[column] for row in PAPER]


def test_zb_h2_has_no_bubble_only_if_ranks_step_alone():
    scenario = direct(4, 12, "zb-h2")
    assert only_result(scenario).step_time_s == 3 * 12 + 3
    scenario["training"]["sync_optimizer"] = False
    assert only_result(scenario).step_time_s == 3 * 12


@pytest.mark.parametrize("chunks", [1, 2, 3])
@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 2), (3, 7), (4, 9), (5, 19)])
def test_low_memory_interleaving_keeps_the_bubble_and_holds_less(ranks, chunks, microbatches):
    entry = {"name": "interleaved-low-memory", "chunks": chunks}
    result = only_result(direct(ranks, microbatches, entry), "fast")
    assert result.step_time_s == 3 * (microbatches * chunks + ranks - 1)
    first_group = ranks + microbatches % ranks
    assert result.memory[0].peak_in_flight == first_group * (chunks - 1) + ranks


@pytest.mark.parametrize(("ranks", "microbatches"), [(3, 2), (2, 6)])
def test_every_named_schedule_gives_the_right_gradients_and_memory(ranks, microbatches):
    scenario = direct(ranks, microbatches, "1f1b")
    autos = [{"name": "auto", "chunks": chunks} for chunks in (1, 2)]
    names = [name for name, family in FAMILIES.items() if family.fits_csv]
    verdicts = list(pipesim.verify(scenario | {"schedules": [*names, *autos]}))
    assert len(verdicts) == len(names) + 2
    assert [verdict.label for verdict in verdicts if not verdict.passed] == []


@settings(max_examples=15)
@given(random_scenarios())
def test_random_schedules_give_the_right_gradients_and_memory(scenario):
    verification = pipesim.verify(scenario)
    assert verification.passed
    assert verification.max_relative_error < 1e-12


def test_the_listing_draws_every_schedule(cli):
    listing = cli("schedules", "--pp", 2, "--microbatches", 2, "--json").json["schedules"]
    assert [entry["name"] for entry in listing] == [*FAMILIES, "auto"]
    assert listing[1]["timeline"] == ["FFFF....BBBB..BBBB", "..FFBBBBFFBBBB...."]
    assert "0 FFFFFFFfiwfiw" in cli("schedules", "ZB_V").out
    unknown = cli("schedules", "zb-h3")
    assert unknown.code == 2 and "did you mean zb-h" in unknown.err
