import pytest

from pipesim.nn.parallel.auto_parallel import AutoParallel
from pipesim.nn.parallel.context import (
    ParallelContext,
    current_context,
    get_auto_parallel_context,
    reset_auto_parallel_context,
    set_auto_parallel_context,
)
from tests.nn.goldens import assert_same_outcome, cases


@pytest.fixture(autouse=True)
def clean_context():
    yield
    reset_auto_parallel_context()


def context(**keys):
    return ParallelContext().updated(**keys)


def scheduler(name, interleave=True):
    return {"pipeline_interleave": interleave, "pipeline_scheduler": name}


@cases("context/defaults")
def test_defaults_are_mindspores(case):
    assert {key: get_auto_parallel_context(key) for key in case["expected"]} == case["expected"]


@cases("error/ctx(", "error/get(", "error/AutoParallel(")
def test_errors_are_mindspores(case):
    if "zero_bubble_v" in str(case):
        pytest.skip("recorded from MindSpore 2.7.0rc1, which is older than this scheduler")
    names = {"ctx": set_auto_parallel_context, "get": get_auto_parallel_context}
    assert_same_outcome(case, AutoParallel=AutoParallel, net=current_context, **names)


def test_nested_keys_read_back_and_reset():
    fusion = {"allreduce": {"mode": "index", "config": [1, 3]}}
    set_auto_parallel_context(pipeline_config=scheduler("gpipe"), comm_fusion=fusion)
    set_auto_parallel_context(full_batch=True)
    assert get_auto_parallel_context("pipeline_scheduler") == "gpipe"
    assert get_auto_parallel_context("all_reduce_fusion_config") == [1, 3]
    assert get_auto_parallel_context("comm_fusion")["allreduce"] == fusion["allreduce"]
    assert get_auto_parallel_context("dataset_strategy") == "full_batch"
    reset_auto_parallel_context()
    assert current_context() == ParallelContext()


def test_a_wrong_key_changes_nothing():
    with pytest.raises(ValueError, match="did you mean pipeline_stages"):
        set_auto_parallel_context(device_num=4, pipeline_stage=2)
    assert get_auto_parallel_context("device_num") == 1


@pytest.mark.parametrize(
    "keys",
    [
        {"search_mode": "dynamic_programming"},
        {"grad_accumulation_step": 2},
        {"device_num": 4, "dataset_strategy": ((2, 2),)},
    ],
)
def test_what_would_have_no_effect_is_refused(keys):
    with pytest.raises(ValueError, match=r"not supported|needs a search|retired"):
        set_auto_parallel_context(**keys)


@pytest.mark.parametrize(
    ("keys", "chunks", "name"),
    [
        ({}, 1, "1f1b"),
        ({"pipeline_config": scheduler("1f1b")}, 2, "interleaved"),
        ({"pipeline_config": scheduler("gpipe")}, 1, "gpipe"),
        ({"pipeline_segments": 3}, 3, "looped-bfs"),
    ],
)
def test_the_schedule_follows_the_keys(keys, chunks, name):
    assert context(**keys).schedule_name(chunks) == name


def test_schedules_that_cannot_run_are_refused():
    with pytest.raises(ValueError, match=r"pipeline_segments.*use 2"):
        context(pipeline_segments=3).schedule_name(2)


def test_sharding_keys():
    config = {"gradient_accumulation_shard": True, "optimizer_weight_shard_size": 4}
    assert context(parallel_optimizer_config=config).zero == 0
    sharded = context(parallel_optimizer_config=config, enable_parallel_optimizer=True)
    assert (sharded.zero, sharded.shard_group(8), sharded.shard_group(6)) == (2, 4, 6)


def test_the_bucket_size_is_that_of_the_collective_in_use():
    sizes = {"allreduce": 8, "reducescatter": 16}
    fusion = {name: {"mode": "size", "config": size} for name, size in sizes.items()}
    assert context().bucket_mib == 64
    assert context(comm_fusion=fusion).bucket_mib == 8
    assert context(comm_fusion=fusion, enable_parallel_optimizer=True).bucket_mib == 16
    closed = context(comm_fusion={"openstate": False}, all_reduce_fusion_config=[1])
    assert (closed.bucket_mib * 2**20, closed.bucket_ends) == (1, None)


def test_auto_parallel_holds_only_during_its_call():
    set_auto_parallel_context(device_num=8)
    parallel = AutoParallel(current_context)
    parallel.pipeline(2, interleave=True, scheduler="gpipe")
    parallel.hsdp(2, 0, "level3")
    seen = parallel()
    assert (seen.device_num, seen.pipeline_stages, seen.zero) == (8, 2, 3)
    assert (seen.parallel_mode, seen.schedule_name(1)) == ("semi_auto_parallel", "gpipe")
    assert current_context() == context(device_num=8)
    parallel.pipeline(2, scheduler="gpipe")
    with pytest.raises(TypeError, match="needs pipeline_interleave"):
        parallel()
