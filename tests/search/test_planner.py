"""The planner against exhaustive simulation, which here enumerates scenarios by itself."""

import json
import random
from itertools import product

import pytest
import simpy
from hypothesis import given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.balance.search import Limit
from pipesim.formats.exports import export
from pipesim.formats.scenario_yaml import read_draft
from pipesim.resolve import simulate_job
from pipesim.search.bounds import Bounds
from pipesim.search.estimate import Estimator
from pipesim.search.goodput import Failures
from pipesim.search.space import Space
from tests.builders import direct

MODEL = {"layers": 6, "hidden": 2048, "heads": 16, "kv_heads": 2, "vocab": 64_000}
OPEN = {
    "model": MODEL,
    "cluster": {"accelerator": "h100", "devices": 4, "devices_per_node": 2, "network_gbit": 50},
    "training": {"seq_len": 4096, "global_batch": 8},
}
FEW = {"parallel.cp": 1, "parallel.tp": 1, "parallel.zero": 1, "training.micro_batch": 1}
INTERLEAVED = {"name": "interleaved", "chunks": 2}


def memory_of(gib):
    return {"cluster.accelerator": {"preset": "h100", "memory_gib": gib}}


def exhaustive(candidates, fixed):
    """The result of every combination that its framework launches and that fits, fastest first."""
    results = []
    for values in product(*candidates.values()):
        try:
            scenario = pipesim.load(OPEN, fixed | dict(zip(candidates, values, strict=True)))
        except pipesim.ScenarioError:
            continue
        results += [r for r in pipesim.simulate(scenario).results if r.fits and not r.warnings]
    return sorted(results, key=lambda result: result.step_time_s)


def times(results):
    return [result.step_time_s for result in results]


def peak_bytes(result):
    return round(max(rank.device_bytes for rank in result.memory))


@pytest.mark.parametrize("gib", [80, 7])
def test_top_plans_equal_those_of_exhaustive_simulation(gib):
    candidates = {
        "parallel.pp": [1, 2, 4],
        "parallel.tp": [1, 2],
        "parallel.zero": [0, 1],
        "training.micro_batch": [1, 2],
        "training.recompute": ["none", "full"],
        "schedules": ["1f1b", INTERLEAVED],
    }
    fixed = {"parallel.cp": 1, "parallel.layers_per_stage": "even"} | memory_of(gib)
    plans = pipesim.plan(OPEN, fixed | candidates, top=6, fill_memory=True)
    assert plans.exact and len(plans) == 6
    assert times(plan.result for plan in plans) == times(exhaustive(candidates, fixed))[:6]


def test_with_the_split_and_the_sizes_left_open_too():
    fixed = {"parallel.zero": 1, "training.recompute": "none", "parallel.cp": 1}
    fixed |= {"training.framework": "torch", "model.layers": 4}
    schedules = {"schedules": ["1f1b", "zb-v", INTERLEAVED]}
    sizes = {"parallel.pp": [2, 4], "parallel.tp": [1, 2], "training.micro_batch": [1, 2, 4, 8]}
    plans = pipesim.plan(OPEN, fixed | schedules | {"parallel.pp": {"min": 2}}, top=4)
    best = exhaustive(sizes | schedules, fixed | {"parallel.layers_per_stage": "balanced"})[:4]
    assert plans.exact
    assert times(plan.result for plan in plans) == pytest.approx(times(best), rel=1e-9)


def test_the_frontier_of_a_tiny_space_is_whole():
    candidates = {"parallel.pp": [1, 2, 4], "training.recompute": ["none", "full"]}
    candidates |= {"parallel.tp": [1, 2]}
    fixed = {"parallel.cp": 1, "parallel.zero": 1, "parallel.layers_per_stage": "even"}
    fixed |= {"training.micro_batch": 1, "schedules": "1f1b"}
    results = exhaustive(candidates, fixed)
    unbeaten = [
        r for n, r in enumerate(results) if all(peak_bytes(r) < peak_bytes(o) for o in results[:n])
    ]
    frontier = pipesim.plan(OPEN, fixed | candidates, top=1).frontier
    assert len(unbeaten) > 2 and times(plan.result for plan in frontier) == times(unbeaten)


@pytest.fixture(scope="module")
def tight():
    narrow = {"parallel.cp": 1, "parallel.tp": 1, "training.micro_batch": 1, "model.layers": 4}
    return pipesim.plan(OPEN, memory_of(7) | narrow, tokens="2B")


def test_each_plan_runs_as_it_stands_to_the_same_result(tight):
    document = json.loads(json.dumps(tight.to_dict(), allow_nan=False))
    assert document["version"] == 1 and len(document["plans"]) == 5
    for plan in document["plans"] + document["frontier"]:
        assert pipesim.simulate(plan["scenario"]).to_dict()["results"] == [plan["result"]]
        assert plan["result"]["fits"]


def test_days_and_device_hours_follow_from_the_step(tight):
    row = tight.to_frame().loc[1]
    seconds = 2e9 / (8 * 4096) * row.step_time_s
    assert (row.days, row.device_hours) == pytest.approx((seconds / 86400, 4 * seconds / 3600))
    assert "1. Plan(pp" in repr(tight) and "<table" in tight._repr_html_()


def test_megatron_is_offered_only_what_it_can_launch(tight):
    for plan in (*tight.plans, *tight.frontier):
        chosen, work = plan.choices, plan.result.workload
        assert chosen["schedule"] in ("1f1b", "interleaved") and not plan.result.warnings
        assert chosen["zero"] < 2 or chosen["pp"] == 1
        counts = list(map(work.recomputed_layers, range(len(work.layers_per_stage))))
        assert counts == [min(max(counts), layers) for layers in work.layers_per_stage]


def offered(changes, any_framework=False):
    space = Space(read_draft(OPEN, changes).settings, any_framework)
    return [(layout, option.entry) for layout in space.layouts for option in space.options(layout)]


def test_more_is_offered_when_asked_for():
    assert "zb-v" in {entry.name for _, entry in offered({}, any_framework=True)}
    assert {entry.name for _, entry in offered({"schedules": "zb-v"})} == {"zb-v"}
    assert (2, 3) in {
        (at.pp, at.zero) for at, _ in offered({"parallel.zero": [1, 3], "parallel.pp": 2})
    }
    old = offered({"training.framework": "megatron-deepspeed"})
    assert {(at.cp, entry.name) for at, entry in old} == {(1, "1f1b")}


def test_bounds_lists_and_per_stage_counts_narrow_the_space():
    assert {at.pp for at, _ in offered({"parallel.pp": {"min": 2, "max": "3"}})} == {2}
    assert {at.micro_batch for at, _ in offered({"training.micro_batch": [2, 3]})} == {2}
    shapes = offered({"parallel.layers_per_stage": [2, 2, 1, 1]})
    assert {(at.pp, entry.chunks) for at, entry in shapes} == {(2, 2), (4, 1)}
    chunked = offered(
        {"schedules": {"name": "interleaved", "chunks": {"max": 3}}, "parallel.pp": 2}
    )
    assert {entry.chunks for _, entry in chunked} == {2, 3}
    assert {at.ep for at, _ in offered({"model.experts": 2})} == {1, 2}


def test_a_slow_rank_gets_fewer_layers():
    fixed = {"parallel": {"pp": 4}, "schedules": "1f1b", "model.layers": 12, "model.vocab": 1000}
    plan = pipesim.plan(OPEN, fixed | {"what_if.ranks": {"rank": 1, "speed": 0.3}}, top=1)[0]
    assert plan.scenario["parallel"]["layers_per_stage"][1] <= 1


def test_auto_and_a_users_own_schedule_can_be_planned():
    rows = {"rows": ["0F0,0F1,0B0,0B1", "1F0,1B0,1F1,1B1"]}
    fixed = {"parallel": {"pp": 2, "tp": 1, "cp": 1, "zero": 1}, "training.global_batch": 4}
    plans = pipesim.plan(OPEN, fixed | {"schedules": [rows, {"name": "auto", "chunks": 1}]})
    assert {plan.choices["schedule"] for plan in plans} == {"custom", "auto"} and not plans.exact
    for plan in plans:
        assert pipesim.simulate(plan.scenario).results[0].step_time_s == plan.result.step_time_s


def test_if_nothing_fits_it_finds_the_closest_miss_and_enough_devices():
    changes = memory_of(6) | {"model.layers": 20, "cluster.devices": 2, "schedules": "1f1b"}
    changes |= {"parallel": {"tp": 1, "cp": 1, "zero": 0}, "training.micro_batch": 1}
    plans = pipesim.plan(OPEN, changes)
    assert not plans.plans and plans.closest.result.fits is False and "nothing fits" in repr(plans)
    enough = plans.smallest_devices
    assert pipesim.plan(OPEN, changes | {"cluster.devices": enough}, top=1).plans
    assert enough > 4 and not pipesim.plan(OPEN, changes | {"cluster.devices": enough - 2}).plans


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallel.pp": []}, "parallel.pp: list from 1 to 64"),
        ({"parallel.pp": {"maxx": 2}}, "parallel.pp.maxx: unknown key; did you mean max"),
        ({"parallel.tp": {"min": 4, "max": 2}}, "parallel.tp: min 4 is above max 2"),
        ({"parallel.zero": [1, 7]}, "parallel.zero: expected a whole number from 0 to 3"),
        ({"parallel.pp": 3}, "4 is not a multiple of pp"),
        ({"parallel.tp": 3, "cluster.devices": 6}, "parallel.tp: 3 does not divide"),
        ({"parallel.ep": 2}, "parallel.ep: the model has no experts"),
        ({"training.micro_batch": 16}, "training.global_batch: 8 is not a multiple"),
        ({"training.recompute": ["none", "ful"]}, "training.recompute: unknown name 'ful'"),
        ({"parallel.layers_per_stage": [1, 1]}, "layers_per_stage: places 2 layers"),
        ({"schedules": ["1f1c"]}, "schedules.0.name: unknown name"),
        ({"training.seq_len": None}, "training.seq_len: missing"),
    ],
)
def test_bad_input_names_its_key(changes, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.plan(OPEN, changes)


@settings(max_examples=8)
@given(
    framework=st.sampled_from(["megatron", "megatron-2022", "torch", "mindspore"]),
    experts=st.sampled_from([0, 4]),
    synced=st.booleans(),
    gib=st.sampled_from([3, 80]),
    random=st.randoms(use_true_random=False),
)
def test_no_bound_of_a_layout_exceeds_its_true_time(framework, experts, synced, gib, random):
    changes = {"training.framework": framework, "training.sync_optimizer": synced}
    changes |= {
        "model.experts": experts,
        "parallel.cp": {"max": 2},
        "training.global_batch": 4,
        **memory_of(gib),
    }
    changes |= {"parallel.layers_per_stage": "even", "training.recompute": "none"}
    space = Space(read_draft(OPEN, changes).settings, any_framework=True)
    bounds = Bounds(Estimator(space))
    for _ in range(6):
        layout = random.choice(space.layouts)
        result = simulate_job(space.job(layout, random.choice(space.options(layout))), "fast")
        assert 0 < bounds.of_layout(layout) <= result.step_time_s
        assert not result.fits or bounds.within(layout, Limit()) <= result.step_time_s
        assert not result.fits or layout in bounds.possible(Limit())


def test_a_longer_list_has_no_slower_head():
    short, long = (pipesim.plan(OPEN, FEW | memory_of(7), top=top) for top in (1, 12))
    assert long[0].result.step_time_s <= short[0].result.step_time_s


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("framework", "to"),
    [("megatron", "megatron"), ("torch", "torchtitan"), ("mindspore", "mindformers")],
)
def test_every_plan_can_be_exported_to_its_framework(framework, to, tied):
    model = MODEL | {"gated_mlp": True, "vocab": 8000, "tied_embeddings": tied}
    sizes = {"parallel.cp": 1, "parallel.tp": 1, "training.micro_batch": 1}
    changes = {"model": model, "training.framework": framework, "training.seq_len": 16384}
    sizes |= {"parallel.zero": 1} if framework == "mindspore" else {}
    plans = pipesim.plan(OPEN, changes | sizes | memory_of(9), top=3)
    assert any(plan.choices["recompute"] != "none" for plan in plans.plans)
    for plan in (*plans.plans, *plans.frontier):
        assert export(pipesim.load(plan.scenario), to, None, "order.csv").text


def test_several_clusters_give_the_best_of_each_alone():
    prices = {"h100": 3, "a100-80g": 1}
    base = FEW | {"cluster.price_per_hour": prices, "schedules": "1f1b"}

    def best(chips, devices, **goal):
        changes = base | {"cluster.accelerator": chips, "cluster.devices": devices}
        return pipesim.plan(OPEN, changes, top=1, tokens=1e10, **goal).to_dict()["plans"][:1]

    alone = [best(chip, devices)[0] for chip, devices in product(prices, (2, 4))]
    deadline = sorted(plan["days"] for plan in alone)[1] * 1.01
    (cheapest,) = best(list(prices), [2, 4], minimize="cost", deadline_days=deadline)
    assert cheapest["cost"] == min(plan["cost"] for plan in alone if plan["days"] <= deadline)
    cluster = cheapest["scenario"]["cluster"]
    hours = 24 * cheapest["days"] * cluster["devices"]
    assert cheapest["cost"] == pytest.approx(hours * prices[cluster["accelerator"]])


def test_no_default_plan_is_marginal_while_another_exists():
    full = pipesim.plan(OPEN, FEW | memory_of(9), fill_memory=True)[0].result
    tight = FEW | memory_of(peak_bytes(full) / 2**30 * 1.001)
    assert pipesim.plan(OPEN, tight, fill_memory=True)[0].result.marginal
    plans = pipesim.plan(OPEN, tight)
    assert not any(plan.result.marginal for plan in plans.plans)
    assert plans.lower_bound_s <= plans[0].result.step_time_s


@pytest.mark.parametrize("between_h", [720, 24, 1])
def test_goodput_against_simulated_failures(between_h):
    failures, draw = Failures(3600 * between_h, 30, 600), random.Random(0)
    work_s, world, saved = failures.best_work_s(), simpy.Environment(), []

    def train():
        restart_s = 0
        while True:
            try:
                yield world.timeout(restart_s)
                yield world.timeout(work_s + failures.checkpoint_s)
                saved.append(work_s)
                restart_s = 0
            except simpy.Interrupt:
                restart_s = failures.restart_s

    def fail(job):
        while True:
            yield world.timeout(draw.expovariate(1 / failures.between_s))
            job.interrupt()

    world.process(fail(world.process(train())))
    world.run(until=60_000 * work_s)
    assert failures.goodput(work_s) == pytest.approx(sum(saved) / world.now, rel=0.01)
    assert all(failures.goodput(work_s * other) < failures.goodput(work_s) for other in (0.8, 1.2))


def test_a_tie_in_measured_costs_goes_to_less_memory():
    scenario = {
        "parallel": {"pp": 4},
        "training": {"microbatches": 8},
        "costs": {"forward": 0.1, "backward_input": 0.1, "backward_weight": 0.1},
        "schedules": ["gpipe", "1f1b"],
    }
    assert [plan.result.label for plan in pipesim.plan(scenario).plans] == ["1f1b", "gpipe"]


def test_plan_and_run_break_a_tie_alike_when_little_is_kept_for_the_weight_gradient():
    scenario = direct(2, 2, "v-half", kept_for_weight=0.1) | {"schedules": ["v-half", "v-min"]}
    first, second = pipesim.plan(scenario).plans
    assert first.result.step_time_s == second.result.step_time_s
    assert first.result.label == pipesim.simulate(scenario).best.label == "v-min"


def test_measured_layer_costs_are_balanced():
    layers = [1, 1, 1, 1, 4]
    costs = {"layers": 1, "forward": layers, "backward_input": layers, "backward_weight": layers}
    job = {"parallel": {"pp": 2}, "training": {"microbatches": 16}, "costs": costs}
    job["schedules"] = "1f1b"
    balanced = pipesim.simulate(pipesim.load(job, {"parallel.layers_per_stage": "balanced"}))[0]
    assert list(balanced.layers_per_stage) == [4, 1]
    assert balanced.step_time_s == (16 + 1) * 12 == pipesim.plan(job)[0].result.step_time_s


def test_the_least_state_holds_where_16_bit_shards_are_the_master_weights():
    job = {
        "model": {"layers": 128, "hidden": 2304, "heads": 18, "vocab": 8000},
        "cluster": {"accelerator": {"preset": "h100", "memory_gib": 52}, "devices": 2},
        "parallel": {"pp": 1, "tp": 1, "cp": 1, "zero": 3},
        "training": {"framework": "torch", "seq_len": 128, "global_batch": 2, "recompute": "full"},
    }
    halved = {"training.master_dtype": "bf16", "training.gradient_dtype": "bf16"}
    assert pipesim.plan(job, halved, fill_memory=True).plans
