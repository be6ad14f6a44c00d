"""The keys of `set_auto_parallel_context`: each is checked, and becomes fields of the context."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from pipesim.errors import InputError, shown, suggest
from pipesim.nn import checks
from pipesim.nn.cell import NO_SHARDING_SEARCH
from pipesim.nn.parallel.layout import Layout

Fields = dict[str, Any]


class ParallelMode:
    """The values of `parallel_mode`."""

    STAND_ALONE = "stand_alone"
    DATA_PARALLEL = "data_parallel"
    HYBRID_PARALLEL = "hybrid_parallel"
    SEMI_AUTO_PARALLEL = "semi_auto_parallel"
    AUTO_PARALLEL = "auto_parallel"


MODES = tuple(mode for name, mode in vars(ParallelMode).items() if name.isupper())
COMPILED_MODES = (ParallelMode.SEMI_AUTO_PARALLEL, ParallelMode.AUTO_PARALLEL)
MANUAL_MODES = (ParallelMode.DATA_PARALLEL, ParallelMode.HYBRID_PARALLEL)
SCHEDULERS = ("1f1b", "gpipe", "seqpipe", "seqvpp", "seqsmartvpp", "zero_bubble_v")
LEVELS = ("level1", "level2", "level3")
COLLECTIVES = ("allreduce", "allgather", "reducescatter")

# Those of the search for operators' sharding. They can be set only to these values.
UNSUPPORTED: dict[str, Any] = {
    "auto_parallel_new_interface": False,
    "auto_parallel_search_mode": "recursive_programming",
    "search_mode": "recursive_programming",
    "sharding_propagation": False,
}


def read_key(key: str, value: Any) -> Fields:
    if key in _PLAIN:
        return {key: _PLAIN[key](value, key)}
    if key in _NESTED:
        return _NESTED[key](value, key)
    if key not in UNSUPPORTED:
        raise InputError(f"unknown key; {suggest(key, [*_PLAIN, *_NESTED])}", key=key)
    default = UNSUPPORTED[key]
    if type(value) is not type(default):
        raise TypeError(f"{key}: expected a value such as {default!r}, not {shown(value)}")
    if value != default:
        raise InputError(NO_SHARDING_SEARCH, key=key)
    return {}


def _pipeline_config(value: object, key: str) -> Fields:
    names = ("pipeline_interleave", "pipeline_scheduler")
    config = checks.mapping(value, key, names)
    if len(config) < len(names):
        raise KeyError(f"{key}: needs both {' and '.join(names)}")
    interleave = checks.flag(config["pipeline_interleave"], "pipeline_interleave")
    scheduler = checks.choice(config["pipeline_scheduler"], "pipeline_scheduler", SCHEDULERS)
    if scheduler != "1f1b" and not interleave:
        raise TypeError(f"{key}: {scheduler} needs pipeline_interleave to be True")
    return dict(config)


def _shard_size(value: object, key: str) -> int:
    if (size := checks.whole(value, key, low=-1)) == 0:
        raise InputError("0 replicas cannot shard; use -1 for all of them", key=key)
    return size


def _accumulation_step(value: object, key: str) -> int:
    if checks.whole(value, key) > 1:
        raise InputError("is retired, as in MindSpore; use nn.GradAccumulationCell", key=key)
    return 1


def _optimizer_config(value: object, key: str) -> Fields:
    readers: dict[str, Callable[[object, str], object]] = {
        "parallel_optimizer_threshold": partial(checks.whole, low=0),
        "optimizer_weight_shard_size": _shard_size,
        "optimizer_level": partial(checks.choice, choices=LEVELS),
        "gradient_accumulation_shard": checks.flag,
    }
    given = checks.mapping(value, key, readers)
    config = {name: readers[name](item, name) for name, item in given.items()}
    if "gradient_accumulation_shard" in config:
        if config.get("optimizer_level", "level2") != "level2":
            problem = "is the older spelling of level2; remove it, and keep optimizer_level"
            raise InputError(problem, key="gradient_accumulation_shard")
        shards = config.pop("gradient_accumulation_shard")
        config.setdefault("optimizer_level", "level2" if shards else "level1")
    return config


def _split_indices(value: object, key: str) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{key}: expected a list of indices such as [1, 3], not {shown(value)}")
    ends = tuple(checks.whole(index, key, low=0) for index in value)
    if any(before >= after for before, after in pairwise(ends)):
        raise InputError(f"must increase, as {sorted(set(ends))} does", key=key)
    return ends


def _comm_fusion(value: object, key: str) -> Fields:
    changes: Fields = {}
    for name, entry in checks.mapping(value, key, ("openstate", *COLLECTIVES), KeyError).items():
        place = f"{key}.{name}"
        if name == "openstate":
            changes["fusion_open"] = checks.flag(entry, place)
            continue
        if len(checks.mapping(entry, place, ("mode", "config"), KeyError)) < 2:
            raise KeyError(f"{place}: needs both mode and config, which is None for auto")
        mode, config = entry["mode"], entry["config"]
        modes = ("auto", "size", "index") if name == "allreduce" else ("auto", "size")
        if mode not in modes:
            raise KeyError(f"{place}: mode {shown(mode)} is unknown; {suggest(str(mode), modes)}")
        changes[f"{name}_mib"] = checks.number(config, place) if mode == "size" else None
        if name == "allreduce":
            ends = _split_indices(config, place) if mode == "index" else ()
            changes["all_reduce_fusion_config"] = ends
    return changes


def _path(value: object, key: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{key}: expected a path, not {shown(value)}")
    return os.fspath(value)


def _strategy_files(value: object, key: str) -> Fields:
    given = checks.mapping(value, key, ("load_file", "save_file", "only_trainable_params"))
    return {
        f"strategy_ckpt_{n}": _path(path, key) for n, path in given.items() if n.endswith("file")
    }


def _full_batch(value: object, key: str) -> Fields:
    strategy = "full_batch" if checks.flag(value, key) else "data_parallel"
    return {"dataset_strategy": strategy, "full_batch_is_set": True}


def _dataset_strategy(value: object, key: str) -> str | tuple[tuple[int, ...], ...]:
    if isinstance(value, str):
        return checks.choice(value, key, ("data_parallel", "full_batch"))
    value = (value,) if isinstance(value, Layout) else value
    if isinstance(value, tuple | list) and any(isinstance(row, Layout) for row in value):
        value = tuple(row.shards_per_axis if isinstance(row, Layout) else row for row in value)
    if not isinstance(value, tuple) or not all(isinstance(row, tuple) for row in value):
        example = "'full_batch', or shard counts for each input such as ((2, 1), (2,))"
        raise TypeError(f"{key}: expected {example}, not {shown(value)}")
    shards = tuple(tuple(checks.whole(count, key) for count in row) for row in value)
    is_by_rows = all(row and set(row[1:]) <= {1} for row in shards)
    if not is_by_rows or len({row[0] for row in shards}) != 1:
        problem = "only axis 0 can be split, alike for all inputs; use such as ((2, 1), (2,))"
        raise InputError(f"{shown(value)} is not supported: {problem}", key=key)
    return shards


_PLAIN: dict[str, Callable[[object, str], object]] = {
    "parallel_mode": partial(checks.choice, choices=MODES),
    "device_num": checks.whole,
    "global_rank": partial(checks.whole, low=0, high=4095),
    "pipeline_stages": checks.whole,
    "pipeline_segments": checks.whole,
    "auto_pipeline": checks.flag,
    "pipeline_result_broadcast": checks.flag,
    "enable_parallel_optimizer": checks.flag,
    "all_reduce_fusion_config": _split_indices,
    "gradients_mean": checks.flag,
    "gradient_fp32_sync": checks.flag,
    "force_fp32_communication": checks.flag,
    "dataset_strategy": _dataset_strategy,
    "parameter_broadcast": checks.flag,
    "grad_accumulation_step": _accumulation_step,
    "optimizer_weight_shard_size": _shard_size,
    "communi_parallel_mode": partial(
        checks.choice,
        choices=("all_group_parallel", "same_server_group_parallel", "no_group_parallel"),
    ),
    **dict.fromkeys(("strategy_ckpt_load_file", "strategy_ckpt_save_file"), _path),
    **dict.fromkeys(("group_ckpt_save_file", "dump_local_norm_path"), _path),
    **dict.fromkeys(
        ("dump_local_norm", "dump_device_local_norm", "loss_repeated_mean"), checks.flag
    ),
    **dict.fromkeys(("optimizer_weight_shard_aggregated_save", "enable_alltoall"), checks.flag),
    "init_param_in_compile": checks.flag,
}
_NESTED: dict[str, Callable[[object, str], Fields]] = {
    "pipeline_config": _pipeline_config,
    "parallel_optimizer_config": _optimizer_config,
    "comm_fusion": _comm_fusion,
    "full_batch": _full_batch,
    "strategy_ckpt_config": _strategy_files,
}
