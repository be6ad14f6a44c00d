"""16-bit moments and offloading, from the scenario to the planner and to Megatron's flags."""

import pytest

import pipesim
from pipesim.cost.price import price
from pipesim.errors import InputError
from pipesim.formats.exports import export
from pipesim.formats.imports import import_files
from pipesim.search.space import Space
from tests.builders import only_result, small_model

ONE_RANK = {"parallel.pp": 1}
SAVERS = {"training.moment_dtype": "bf16", "training.offload": 0.75}


def costs_of(changes):
    return price(pipesim.load(small_model(changes)).jobs[0])


@pytest.mark.parametrize(("dtype", "each"), [("fp32", 4 + 8), ("bf16", 4 + 4)])
def test_the_optimizer_holds_a_master_weight_and_two_moments(dtype, each):
    changes = ONE_RANK | {"parallel.zero": 0, "training.moment_dtype": dtype}
    parameters = pipesim.load(small_model(changes)).model.parameters
    assert costs_of(changes).ranks[0].static_bytes["optimizer"] == each * parameters


def test_offloading_frees_its_share_of_the_layers_but_not_the_logits():
    plain, away = (costs_of({"training.offload": share}).stages for share in (0, 0.75))
    assert away[1].held.activations == pytest.approx(plain[1].held.activations / 4)
    assert away[-1].held.logits == plain[-1].held.logits


def test_a_slow_link_to_the_host_sets_the_pace_in_both_directions():
    held = costs_of({}).stages[1].held.activations
    link = {"cluster.accelerator.host_gb_per_s": 0.01, "cluster.accelerator.link_efficiency": 1}
    forward, backward, *_ = costs_of(link | {"training.offload": 0.5}).stages[1].times
    assert [forward.total_s, backward.total_s] == pytest.approx([held / 2 / 1e7] * 2, rel=1e-3)


def test_both_come_back_from_megatrons_flags(tmp_path):
    scenario = pipesim.load(small_model(ONE_RANK | SAVERS))
    flags = export(scenario, "megatron", None, "").text
    assert "--cpu-offloading-num-layers 6\n" in flags and "--exp-avg-sq-dtype bf16\n" in flags
    (tmp_path / "job.txt").write_text(flags)
    cluster = {"cluster.accelerator": "h100", "cluster.devices": 8}
    before, after = map(
        only_result, (scenario, import_files([tmp_path / "job.txt"], cluster).scenario())
    )
    assert after.step_time_s == before.step_time_s
    assert after.memory[0].device_bytes == before.memory[0].device_bytes


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({}, "training.offload"),
        (ONE_RANK | {"training.recompute": "full"}, "training.offload"),
        (ONE_RANK | {"parallel.zero": 0}, "parallel.zero"),
    ],
)
def test_what_megatron_would_refuse_is_not_exported(changes, key):
    with pytest.raises(InputError, match=key):
        export(pipesim.load(small_model(SAVERS | changes)), "megatron", None, "")


def test_megatron_is_offered_offloading_only_without_a_pipeline_or_recomputation():
    settings = small_model(SAVERS | {"parallel.pp": None})
    own, anything = (Space(settings, any_framework) for any_framework in (False, True))
    offered = {(at.pp, option.entry.recompute) for at in own.layouts for option in own.options(at)}
    assert offered == {(1, "none")}
    assert {at.pp for at in anything.layouts} == {1, 2, 4, 8}


def test_the_planner_finds_a_job_that_fits_only_with_16_bit_moments():
    wide = {"model.hidden": 8192, "cluster.devices": 1, "training.seq_len": 128}
    settings = small_model(ONE_RANK | wide | {"training.gradient_dtype": "bf16"})
    lean = {"training.moment_dtype": "bf16"}
    needed_gib = only_result(pipesim.load(settings, lean)).memory[0].device_bytes / 2**30
    room = {"cluster.accelerator.memory_gib": needed_gib * 1.01}
    assert pipesim.plan(settings, room | lean) and not pipesim.plan(settings, room)


def test_the_waits_of_offloading_are_not_called_recomputation_alone(cli):
    quick = ("--no-verify", "--no-report", "--set", "schedules=1f1b", "--explain")
    outcome = cli("run", "llama8", "--set", "training.offload=0.8", *quick)
    assert "% offloading and recomputation" in " ".join(outcome.out.split())
