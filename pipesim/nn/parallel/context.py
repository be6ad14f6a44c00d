"""MindSpore's auto-parallel context, as one validated and frozen object.

A key either takes effect or is refused. The wrappers read the context that is current when they
are first called or described.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

from pipesim.errors import InputError, suggest
from pipesim.nn.cell import NO_SHARDING_SEARCH
from pipesim.nn.parallel.context_keys import (
    COLLECTIVES,
    COMPILED_MODES,
    LEVELS,
    MANUAL_MODES,
    UNSUPPORTED,
    read_key,
)

AUTO_FUSION_MIB = 64.0
UNFUSED_MIB = 2.0**-20  # one byte, so that every parameter fills a bucket


@dataclass(frozen=True)
class ParallelContext:
    """MindSpore's keys, with the nested ones flattened. Change it through `updated`."""

    parallel_mode: str = "stand_alone"
    device_num: int = 1
    global_rank: int = 0
    pipeline_stages: int = 1
    pipeline_interleave: bool = False
    pipeline_scheduler: str = "1f1b"
    pipeline_segments: int = 1
    auto_pipeline: bool = False
    pipeline_result_broadcast: bool = False
    enable_parallel_optimizer: bool = False
    parallel_optimizer_threshold: int = 64
    optimizer_weight_shard_size: int = -1
    optimizer_level: str = "level1"
    fusion_open: bool = True
    allreduce_mib: float | None = None  # None is the mode "auto"
    allgather_mib: float | None = None
    reducescatter_mib: float | None = None
    all_reduce_fusion_config: tuple[int, ...] = ()
    gradients_mean: bool = False
    gradient_fp32_sync: bool = True
    force_fp32_communication: bool = False
    dataset_strategy: str | tuple[tuple[int, ...], ...] = "data_parallel"
    full_batch_is_set: bool = False
    parameter_broadcast: bool = False
    grad_accumulation_step: int = 1
    strategy_ckpt_load_file: str = ""
    strategy_ckpt_save_file: str = ""
    group_ckpt_save_file: str = ""
    dump_local_norm: bool = False
    dump_local_norm_path: str = ""
    dump_device_local_norm: bool = False
    # No setting of these changes a result here; docs/wrappers.md says why for each.
    loss_repeated_mean: bool = True
    optimizer_weight_shard_aggregated_save: bool = False
    enable_alltoall: bool = False
    communi_parallel_mode: str = "all_group_parallel"
    init_param_in_compile: bool = True

    def updated(self, **settings: Any) -> ParallelContext:
        """A copy with the keys of `set_auto_parallel_context` applied."""
        changes: dict[str, Any] = {}
        for key, value in settings.items():
            changes |= read_key(key, value)
        context = replace(self, **changes)
        context._check()
        return context

    def _check(self) -> None:
        if isinstance(self.dataset_strategy, tuple):
            rows = self.dataset_strategy[0][0]
            if self.device_num % rows:
                fix = f"set device_num to a multiple of {rows} first or in the same call"
                problem = f"{rows} shards do not fit {self.device_num} devices; {fix}"
                raise InputError(problem, key="dataset_strategy")
        if len({self.allgather_mib, self.reducescatter_mib} - {None}) > 1:
            problem = "allgather and reducescatter share their buckets; give both the same size"
            raise InputError(problem, key="comm_fusion")

    @property
    def full_batch(self) -> bool:
        """Whether every device is handed the whole global batch, and takes its rows from it."""
        strategy = self.dataset_strategy
        return strategy == "full_batch" if isinstance(strategy, str) else strategy[0][0] == 1

    @property
    def zero(self) -> int:
        return LEVELS.index(self.optimizer_level) + 1 if self.enable_parallel_optimizer else 0

    def shard_group(self, replicas: int) -> int:
        """How many replicas shard together. A size that does not divide them is ignored."""
        size = self.optimizer_weight_shard_size
        return size if size > 0 and replicas % size == 0 else replicas

    @property
    def is_compiled(self) -> bool:
        """Whether MindSpore's compiler, and not a reducer, would reduce the gradients."""
        return self.parallel_mode in COMPILED_MODES

    @property
    def cuts_stages(self) -> bool:
        """In the manual modes every device runs the whole network, whatever its cells' stages."""
        return self.parallel_mode not in MANUAL_MODES

    @property
    def reduces_in_fp32(self) -> bool:
        """Outside the compiled modes, MindSpore's reducer always casts to float32."""
        return self.force_fp32_communication or self.gradient_fp32_sync or not self.is_compiled

    @property
    def bucket_ends(self) -> tuple[int, ...] | None:
        """The last parameter of each fused reduction, where fusion goes by index."""
        return self.all_reduce_fusion_config or None if self.fusion_open else None

    @property
    def bucket_mib(self) -> float | None:
        """The size of a fused reduction, unless fusion goes by index."""
        if self.bucket_ends:
            return None
        sizes = (self.reducescatter_mib, self.allgather_mib) if self.zero else ()
        size = next((s for s in (*sizes, self.allreduce_mib) if s is not None), AUTO_FUSION_MIB)
        return max(size, UNFUSED_MIB) if self.fusion_open else UNFUSED_MIB

    def schedule_name(self, chunks: int) -> str:
        """pipesim's name for the order in which MindSpore runs this many chunks a rank."""
        if self.pipeline_scheduler == "zero_bubble_v":
            return "dualpipe-v"
        if self.pipeline_scheduler.startswith("seq"):
            return self.pipeline_scheduler
        if self.pipeline_segments > 1:
            if chunks != self.pipeline_segments:
                problem = f"is {self.pipeline_segments}, but the cells visit each stage {chunks}×"
                raise InputError(f"{problem}; use {chunks}", key="pipeline_segments")
            return "looped-bfs"
        if self.pipeline_scheduler == "gpipe":
            return "gpipe" if chunks == 1 else "looped-bfs"
        return "interleaved" if self.pipeline_interleave or chunks > 1 else "1f1b"

    def readable(self) -> dict[str, Any]:
        """What `get_auto_parallel_context` answers."""
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _NO_GETTER}
        fusion: dict[str, Any] = {"openstate": self.fusion_open}
        for name in COLLECTIVES:
            size = getattr(self, f"{name}_mib")
            fusion[name] = {"mode": "auto" if size is None else "size", "config": size}
        if ends := list(self.all_reduce_fusion_config):
            fusion["allreduce"] = {"mode": "index", "config": ends}
        files = {f"{way}_file": own[f"strategy_ckpt_{way}_file"] for way in ("load", "save")}
        derived = {"comm_fusion": fusion, "all_reduce_fusion_config": ends}
        derived["strategy_ckpt_config"] = files | {"only_trainable_params": True}
        return deepcopy(UNSUPPORTED) | own | derived | {"full_batch": self.full_batch}


_NO_GETTER = {"pipeline_segments", "fusion_open", *(f"{name}_mib" for name in COLLECTIVES)}
_current = ParallelContext()


def current_context() -> ParallelContext:
    return _current


def set_auto_parallel_context(**settings: Any) -> None:
    """Apply all of the keys or, if one is wrong, none."""
    global _current
    _current = _current.updated(**settings)


def get_auto_parallel_context(attr_key: str) -> Any:
    known = _current.readable()
    if attr_key not in known:
        raise InputError(f"cannot be read; {suggest(str(attr_key), known)}", key=str(attr_key))
    return known[attr_key]


def reset_auto_parallel_context() -> None:
    global _current
    _current = ParallelContext()


class _Accessors:
    """`get_KEY()` and `set_KEY(value)` for each key of the context."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        verb, _, key = name.partition("_")
        if verb == "get":
            return lambda: get_auto_parallel_context(key)
        if verb == "set":
            return lambda value: set_auto_parallel_context(**{key: value})
        raise AttributeError(name)


def auto_parallel_context() -> _Accessors:
    return _Accessors()


_PROCESS: dict[str, object] = {"mode": 1, "device_target": "CPU", "device_id": 0}


def set_context(**settings: object) -> None:
    """Only remembered: there is one mode, and numpy runs on the CPU."""
    _PROCESS.update(settings)


def get_context(attr_key: str) -> object:
    if attr_key not in _PROCESS:
        raise InputError(f"cannot be read; {suggest(attr_key, _PROCESS)}", key=attr_key)
    return _PROCESS[attr_key]


def set_algo_parameters(**_: object) -> NoReturn:
    raise InputError(NO_SHARDING_SEARCH, key="set_algo_parameters")


def set_op_strategy_config(*_: object, **__: object) -> NoReturn:
    raise InputError(NO_SHARDING_SEARCH, key="set_op_strategy_config")


@contextmanager
def using(context: ParallelContext) -> Iterator[None]:
    """Make `context` current for the block."""
    global _current
    outer, _current = _current, context
    try:
        yield
    finally:
        _current = outer
