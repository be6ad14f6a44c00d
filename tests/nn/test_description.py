import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import pipesim
from pipesim import nn
from pipesim.errors import InputError
from pipesim.resolve import simulate_job

SMALL = {"preset": "llama3-8b", "layers": 4}
SCENARIO = {
    "model": SMALL,
    "cluster": {"accelerator": "h100", "devices": 16},
    "parallel": {"pp": 2, "zero": 0, "sequence_parallel": False, "bucket_mib": 100},
    "training": {"framework": "mindspore", "seq_len": 4096, "global_batch": 32}
    | {"gradient_dtype": "fp32", "reduce_dtype": "fp32"},
    "schedules": "1f1b",
}
BATCH = (32, 4096)


@pytest.fixture(autouse=True)
def clean_context():
    yield
    nn.reset_auto_parallel_context()


def stack(model=SMALL, split=(2, 2), micro_size=4, slices=1, tp=1, **options):
    net = nn.Transformer(model, tp=tp).place(split).to_float("bf16")
    inner = nn.MicroBatchInterleaved(nn.WithLossCell(net, nn.CrossEntropyLoss()), slices)
    piped = nn.PipelineCell(inner, micro_size)
    return nn.TrainOneStepCell(piped, nn.Adam(net.trainable_params()), **options)


def simulated(step, batch=BATCH, **keys):
    nn.reset_auto_parallel_context()
    nn.set_auto_parallel_context(**{"device_num": 16, "parallel_mode": "semi_auto_parallel"} | keys)
    (job,) = pipesim.load(nn.describe(step, "h100", batch)).jobs
    return simulate_job(job, "fast")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"schedules": {"name": "interleaved"}, "training.recompute": [1, 0, 0, 1]},
        {"schedules": "zb-v", "parallel.tp": 2, "parallel.sequence_parallel": True},
        {"parallel.zero": 3, "parallel.zero_group": 4, "parallel.zero_threshold_kib": 64},
        {"parallel.interleave_num": 2, "training.micro_batch": 2, "training.recompute": "full"},
        {"parallel.bucket_mib": None, "parallel.bucket_ends": [1, 5], "model": "gpt3-175b"}
        | {"training.seq_len": 2048},
        {"training.dtype": "fp16", "training.reduce_dtype": "fp16", "schedules": "gpipe"},
        {"parallel.layers_per_stage": [4, 0], "training.recompute": "selective"},
        {"parallel.cp": 2, "training.lora": {"rank": 4}, "training.frozen_layers": 1},
        {"model.experts": 4, "model.top_k": 2, "parallel.ep": 2, "parallel.etp": 1},
        {"parallel.vocab_parallel": True},
    ],
    ids=str,
)
def test_the_stack_of_a_scenario_describes_itself_as_that_scenario(changes):
    scenario = pipesim.load(SCENARIO, changes)
    batch = (32, scenario.jobs[0].work.seq_len)
    described = pipesim.load(nn.describe(nn.from_scenario(scenario), "h100", batch))
    before, after = (simulate_job(each.jobs[0], "fast") for each in (scenario, described))
    assert replace(after.workload, model=scenario.model) == before.workload
    assert described.model.model_dump(exclude={"source"}) == scenario.model.model_dump(
        exclude={"source"}
    )
    assert all(map(np.array_equal, after.schedule.rows, before.schedule.rows))
    assert after.step_time_s == before.step_time_s


def test_an_8b_model_is_simulated_without_being_allocated():
    simulated(stack())  # so that imports and presets do not count
    tracemalloc.start()
    step = stack("llama3-8b", [4] * 8, micro_size=16)
    settings = nn.describe(step, "h100", BATCH)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pipesim.simulate(settings, "fast").to_dict()["model"]["parameters"] == 8_030_261_248
    assert sum(parameter.size for parameter in step.weights) == 8_030_261_248
    assert peak_bytes < 2**22


def fusion(mib):
    return {"allreduce": {"mode": "size", "config": mib}}


def buckets(result):
    return [[bucket.message_bytes for bucket in sync.buckets] for sync in result.costs.syncs]


def test_smaller_buckets_hide_more_of_the_reduction():
    small, one = (simulated(stack(), comm_fusion=fusion(mib)) for mib in (200, 10**5))
    assert [len(stage) for stage in buckets(one)] == [1, 1]
    assert [sum(stage) for stage in buckets(small)] == [sum(stage) for stage in buckets(one)]
    assert small.step_time_s < one.step_time_s


def test_the_reducers_own_fusion_overrules_the_contexts():
    step = stack()
    step.grad_reducer = nn.DistributedGradReducer(step.weights, fusion_type=2)
    assert [len(stage) for stage in buckets(simulated(step))] == [1, 1]
    for first in (step.weights[0], step.stack.backbone.layers[2].attention_norm.gamma):
        first.comm_fusion = 1
    assert simulated(step).workload.bucket_ends == (0,)


def test_context_keys_reach_the_simulation():
    step = stack(gradient_dtype="bf16")
    plain = simulated(step)
    sharded = simulated(step, enable_parallel_optimizer=True)
    assert sharded.memory[0].static_bytes < 0.5 * plain.memory[0].static_bytes
    halved = simulated(step, gradient_fp32_sync=False)
    assert 2 * sum(buckets(halved)[0]) == sum(buckets(plain)[0])
    forced = simulated(step, gradient_fp32_sync=False, force_fp32_communication=True)
    assert buckets(forced) == buckets(plain)
    tensor_s = [
        simulated(stack(tp=2), force_fp32_communication=flag).costs.stages[0].times[0].tensor_s
        for flag in (False, True)
    ]
    assert tensor_s[1] > 1.5 * tensor_s[0]
    gpipe = {"pipeline_interleave": True, "pipeline_scheduler": "gpipe"}
    assert simulated(step, pipeline_config=gpipe).memory[0].peak_in_flight == 4
    assert plain.memory[0].peak_in_flight == 2
    assert simulated(step, device_num=8).workload.dp == 4


def test_segments_fold_the_pipeline():
    step = stack()
    for number, layer in enumerate(step.stack.backbone.layers):
        layer.pipeline_stage = number % 2
    job = simulated(step, pipeline_stages=2, pipeline_segments=2).job
    assert (job.schedule, job.placement) == ("looped-bfs", (0, 1, 0, 1))


def test_slices_hide_tensor_parallel_traffic():
    whole, sliced = (simulated(stack(tp=8, slices=count)) for count in (1, 2))
    assert sliced.costs.stages[0].times[0].tensor_s < 0.7 * whole.costs.stages[0].times[0].tensor_s


def test_auto_pipeline_takes_a_depth_that_fits():
    step = nn.AutoParallel(stack("llama3-8b", [32], micro_size=8), "recursive_programming")
    step.pipeline(4)
    result = simulated(step, (32, 512), auto_pipeline=True, device_num=4)
    assert (result.fits, result.schedule.microbatches) == (True, 8)
    assert result.schedule.ranks in (2, 4)
    step.pipeline(1)  # 16 bytes a parameter are 128 GB
    with pytest.raises(InputError, match="no depth up to 1"):
        simulated(step, (32, 512), auto_pipeline=True, device_num=4)


def test_any_network_can_be_simulated_with_its_times():
    net = nn.SequentialCell(nn.Dense(3, 4), nn.Dense(4, 3))
    piped = nn.PipelineCell(net, 4, {"1": 1})
    with pytest.raises(InputError, match="only a Transformer"):
        nn.describe(piped, "h100", BATCH)
    costs = {"forward": 1, "backward_input": 1, "backward_weight": 1}
    (result,) = pipesim.simulate(nn.describe(piped, changes={"costs": costs})).results
    assert result.step_time_s == (4 + 2 - 1) * 3


def test_what_the_simulator_cannot_price_is_refused():
    step = stack()
    with pytest.raises(InputError, match=r"batch_shape: 30 sequences .* use 32"):
        nn.describe(step, "h100", (30, 4096))
    step.stack.backbone.layers[1].mlp.recompute()
    with pytest.raises(InputError, match=r"recompute: .*layers\.1\.mlp"):
        nn.describe(step, "h100", BATCH)


def test_choosing_the_depth_keeps_context_parallelism():
    net = nn.Transformer({"layers": 2, "hidden": 32, "heads": 4, "vocab": 64}, cp=2)
    nn.set_auto_parallel_context(
        parallel_mode="auto_parallel", auto_pipeline=True, pipeline_stages=2, device_num=2
    )
    piped = nn.PipelineCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), 4)
    (job,) = pipesim.load(nn.describe(piped, "h100", (4, 8))).jobs
    assert (job.work.cp, job.work.dp, job.work.micro_batch) == (2, 1, 1)
