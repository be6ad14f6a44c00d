"""Times against measurements of single passes and collectives, and traffic against closed forms."""

import csv
import math
from dataclasses import fields, replace
from statistics import fmean

import pytest
from hypothesis import given, settings

import pipesim
from pipesim.accuracy.published import TABLES
from pipesim.accuracy.runs import read_runs
from pipesim.cost.network import Group, Network
from pipesim.cost.price import price
from pipesim.resolve import simulate_job
from pipesim.spec.job import Workload
from pipesim.spec.techniques import Lora
from pipesim.units import GIB, MIB
from tests.builders import DATA, model_scenarios, only_result, small_model
from tests.traffic import Flow, step_traffic

H, S = 1024, 2048


def job_of(changes):
    return pipesim.load(small_model(changes)).jobs[0]


def middle(changes):
    """The times of the four passes of a stage with layers alone."""
    return price(job_of(changes)).stages[1].times


@pytest.fixture(scope="module")
def published():
    return {run.id: run for run in read_runs(TABLES[0])}


def test_stage_times_and_memory_match_those_measured_per_stage(published):
    time_errors, memory_errors = [], []
    for row in csv.DictReader((DATA / "per_stage.csv").open()):
        job, stage = published[row["id"]].job, int(row["stage"])
        if row["forward_ms"]:
            times = price(job).stages[stage].times
            for time, column in zip(times, ("forward_ms", "backward_ms"), strict=False):
                time_errors.append(abs(time.total_s * 1e3 / float(row[column]) - 1))
        else:
            peak_gib = simulate_job(job).memory[stage].peak_bytes / GIB
            memory_errors.append(abs(peak_gib / float(row["peak_allocated_gib"]) - 1))
    assert fmean(time_errors) < 0.06
    assert max(time_errors) < 0.13
    assert max(memory_errors) < 0.01


@pytest.mark.parametrize(
    ("run", "measured_ms"),
    [
        ("zero-bubble-0025", (18.522, 18.086, 9.337)),
        ("zero-bubble-0028", (29.718, 29.444, 19.927)),
        ("zero-bubble-0031", (11.347, 11.248, 8.132)),
    ],
)
def test_the_three_passes_match_the_zero_bubble_papers_profile(published, run, measured_ms):
    forward, _, input_grad, weight_grad = price(published[run].job).stages[1].times
    predicted_ms = [time.total_s * 1e3 for time in (forward, input_grad, weight_grad)]
    assert predicted_ms == pytest.approx(measured_ms, rel=0.18)


@pytest.mark.parametrize(
    ("accelerator", "mib", "bus_gb_per_s"),
    [
        *(("a100-80g", *pair) for pair in ((1, 19.8), (16, 126.3), (1024, 229.4))),
        *(("h200", *pair) for pair in ((16, 219.9), (64, 346.5), (1024, 463.6))),
        *(("b200", *pair) for pair in ((16, 255.0), (256, 646.1), (1024, 723.3))),
    ],
)
def test_all_reduce_follows_nccl_by_message_size(accelerator, mib, bus_gb_per_s):
    job = job_of({"cluster.accelerator": accelerator})
    seconds = Network(job.work, job.framework, 4).seconds("all_reduce", mib * MIB, Group(8, 8))
    assert 2 * 7 / 8 * mib * MIB / seconds / 1e9 == pytest.approx(bus_gb_per_s, rel=0.2)


@pytest.mark.parametrize(
    ("devices", "per_node", "size", "stride", "together"),
    [(64, 8, 8, 1, 8), (64, 8, 8, 4, 2), (64, 8, 8, 8, 1), (48, 8, 6, 1, 2), (128, 72, 32, 4, 16)],
)
def test_groups_know_how_many_members_share_a_node(devices, per_node, size, stride, together):
    cluster = {"cluster.devices": devices, "cluster.devices_per_node": per_node}
    job = job_of(cluster | {"training.global_batch": devices})
    assert Network(job.work, job.framework, 4).group(size, stride) == (size, together)


def test_only_messages_between_nodes_use_the_network():
    stages = price(job_of({"cluster.devices_per_node": 4})).stages
    assert [stage.send_activation.port for stage in stages] == ["node", "network", "node", None]
    assert stages[1].send_activation.message_bytes == 2 * S * H


def test_model_flops_are_megatrons_formula_with_causal_attention():
    per_token = 72 * 8 * H**2 + 6 * 8 * S * H + 6 * 32000 * H
    assert price(job_of({})).ideal_s == pytest.approx(16 * S * per_token / 8 / 989e12)


def test_tensor_traffic_is_four_all_reduces_a_layer():
    job = job_of({"parallel.tp": 2, "parallel.sequence_parallel": False})
    assert step_traffic(job, job.work)[Flow(1, "tensor", "all_reduce")] == 16 * 2 * 4 * (2 * S * H)


@pytest.mark.parametrize(("zero", "scatters", "gathers"), [(1, 1, 1), (2, 8, 1), (3, 8, 16)])
def test_zero_levels_communicate_as_often_as_they_must(zero, scatters, gathers):
    job = job_of({"parallel.zero": zero})
    moved, parameters = step_traffic(job, job.work), 2 * job.work.model.spec.layers[0].parameters
    assert moved[Flow(1, "data", "reduce_scatter")] == scatters * 4 * parameters
    assert moved[Flow(1, "data", "all_gather")] == gathers * 2 * parameters


def test_experts_send_each_routed_copy_there_and_back():
    job = job_of({"model.experts": 8, "parallel.ep": 2, "training.expert_imbalance": 1.5})
    copies = 2 * 1.5 * (2 * S * H)
    assert step_traffic(job, job.work)[Flow(1, "expert", "all_to_all")] == 8 * 2 * 4 * copies


def test_dualpipe_v_hides_expert_traffic_in_its_pairs():
    moe = {"model.experts": 8, "parallel.ep": 2, "cluster.devices_per_node": 1}
    result = only_result(small_model(moe | {"schedules": "dualpipe-v"}))
    graph, stages = result.timeline.graph, result.costs.stages
    for task in graph.paired.nonzero()[0]:
        time = stages[graph.stage[task]].times[graph.kind[task]]
        assert time.total_s - time.expert_s < result.timeline.seconds[task] < time.total_s


@pytest.mark.parametrize("change", [{"parallel.tp_overlap": True}, {"parallel.interleave_num": 2}])
def test_overlap_and_slices_hide_some_tensor_traffic(change):
    large = {"model.hidden": 8192, "parallel.tp": 2, "training.micro_batch": 4}
    plain, hidden = middle(large)[0], middle(large | change)[0]
    assert 0 < hidden.tensor_s < 0.7 * plain.tensor_s
    assert hidden.total_s < plain.total_s


def test_a_window_makes_attention_linear_in_length():
    def forward_s(length, window):
        return middle({"training.seq_len": length, "model.sliding_window": window})[0].total_s

    assert forward_s(2**18, 1024) / forward_s(2**17, 1024) == pytest.approx(2, rel=0.02)
    assert forward_s(2**18, None) / forward_s(2**17, None) > 3.7


def test_a_tiny_layer_takes_the_hosts_time_whatever_its_size():
    tiny, double = (middle({"training.seq_len": length})[0].total_s for length in (32, 64))
    assert double == pytest.approx(tiny, rel=0.01)


def test_smaller_buckets_hide_more_until_latency_wins():
    def step_s(mib):
        slow = {"cluster.devices_per_node": 1, "cluster.network_gbit": 400, "parallel.pp": 1}
        large = {"model.layers": 32, "training.micro_batch": 2, "parallel.bucket_mib": mib}
        return only_result(small_model(slow | large)).step_time_s

    assert step_s(64) < min(step_s(1e6), step_s(1e-6))


def test_buckets_by_index_end_at_the_named_parameters():
    """Parameters 0 to 4 are the first layer's norm and its four attention matrices."""
    last, first = price(job_of({"parallel.bucket_ends": [4]})).syncs[1].buckets
    assert first.message_bytes == 4 * (H + 4 * H * H)
    assert last.ready_share < first.ready_share == 1


def test_every_field_of_a_workload_changes_the_prices():
    base = {"model.experts": 4, "cluster.devices": 64, "parallel.pp": 2, "parallel.tp": 2}
    base |= {"parallel.ep": 2, "training.micro_batch": 2, "training.global_batch": 64}
    job = job_of(base)
    others = {
        "model": job_of({"model.experts": 8}).work.model,
        "accelerator": job_of({"cluster.accelerator": "h200"}).work.accelerator,
        **dict.fromkeys(("tp", "ep", "dp", "zero_group", "devices_per_node", "micro_batch"), 4),
        **dict.fromkeys(("cp", "zero", "interleave_num", "bucket_mib", "expert_imbalance"), 2),
        **dict.fromkeys(("network_gbit", "zero_threshold_kib", "seq_len"), 100),
        **dict.fromkeys(("sequence_parallel", "dp_overlap", "flash_attention"), False),
        **dict.fromkeys(("dtype", "gradient_dtype", "reduce_dtype"), "fp16"),
        "tp_overlap": True,
        "dropout": True,
        **dict.fromkeys(("moment_dtype", "master_dtype"), "bf16"),
        **dict.fromkeys(("loss_chunks", "unexplained_gib"), 2),
        "offload": 0.5,
        "fused_loss": False,
        "bucket_ends": (3,),
        "layers_per_stage": (8, 0),
        "recompute": (1, 0),
        **dict.fromkeys(("etp", "frozen_layers", "expert_capacity"), 1),
        **dict.fromkeys(("offload_optimizer", "expert_padding", "compile"), True),
        **dict.fromkeys(("cuda_graphs", "recompute_modules"), ("moe",)),
        "offload_modules": ("core_attn",),
        "dispatcher": "deepep",
        "cp_kind": "all_to_all",
        "grouped_gemm": False,
        "fp8_recipe": "tensorwise",
        "optimizer": "muon",
        "release": "2024-01",
        "lora": Lora(rank=8),
        "documents": (S // 2, S // 2),
        "earlier_tokens": S,
    }
    needs = {"cp_kind": {"cp": 2}, "fp8_recipe": {"dtype": "fp8"}}
    needs |= {"expert_padding": {"expert_capacity": 2}}
    of_the_schedule = {"balance", "ep_overlap", "vocab_parallel"}
    assert {field.name for field in fields(Workload)} - others.keys() == of_the_schedule
    for name, value in others.items():
        own = job_of(base | {"training.framework": "torch"}) if name == "compile" else job
        work = replace(own.work, **needs.get(name, {}))
        changed = replace(work, **{name: value})
        assert price(replace(own, work=changed)) != price(replace(own, work=work)), name


@settings(max_examples=40)
@given(model_scenarios())
def test_prices_are_finite_and_never_beat_the_peak_rate(scenario):
    result = only_result(scenario, "fast")
    assert 0 < result.mfu < 0.8
    for stage in result.costs.stages:
        parts = (*stage.times, *stage.scratch, stage.held, stage.kept_for_weight)
        assert all(-1e-6 < value < math.inf for part in parts for value in part)
        _, whole, input_grad, weight_grad = stage.times
        assert whole.total_s <= input_grad.total_s + weight_grad.total_s


@pytest.mark.parametrize(
    ("accelerator", "native", "is_told"),
    [
        ("h100", False, True),
        ("h100", True, False),
        ("a100-80g", False, False),
        ("b200", False, False),
    ],
)
def test_torch_is_told_where_cudnn_would_be_much_faster(accelerator, native, is_told):
    framework = {"preset": "torch", "native_attention": native}
    changes = {"cluster.accelerator": accelerator, "training.framework": framework}
    notes = only_result(small_model(changes)).costs.notes
    assert any("native_attention" in note for note in notes) == is_told
