"""MindSpore's newer spelling of the context: settings that travel with one network."""

from __future__ import annotations

from typing import Any, NoReturn, Self

from pipesim.errors import InputError
from pipesim.nn import checks
from pipesim.nn.cell import NO_SHARDING_SEARCH
from pipesim.nn.parallel.context import ParallelContext, current_context, using
from pipesim.nn.parallel.context_keys import SCHEDULERS, read_key
from pipesim.nn.parameter import Parameter
from pipesim.nn.tensor import RECORDING

_MODES = {
    "semi_auto": "semi_auto_parallel",
    "recursive_programming": "auto_parallel",
    "sharding_propagation": None,
}


class AutoParallel:
    """Wraps a whole stack, and runs it under the current context plus the settings given here."""

    def __init__(self, network: Any, parallel_mode: str = "semi_auto") -> None:
        if not callable(network):
            raise TypeError(f"network: expected a Cell, not {type(network).__name__}")
        mode = _MODES[checks.choice(parallel_mode, "parallel_mode", _MODES)]
        if mode is None:
            problem = "is not supported, since layers state their own sharding; use semi_auto"
            raise InputError(f"{parallel_mode} {problem}", key="parallel_mode")
        self.network = network
        self._settings: dict[str, Any] = {"parallel_mode": mode}

    def __call__(self, *inputs: Any) -> Any:
        if (recording := RECORDING.get()) and recording.wrappers:
            return recording.call_pipeline(self, inputs)
        with using(self.context):
            return self.network(*inputs)

    def set_train(self, mode: bool = True) -> Self:
        self.network.set_train(mode)
        return self

    def trainable_params(self, recurse: bool = True) -> list[Parameter]:
        return list(self.network.trainable_params(recurse))

    @property
    def full_batch(self) -> bool:
        return self.context.full_batch

    @full_batch.setter
    def full_batch(self, value: bool) -> None:
        self._record(full_batch=value)

    @property
    def context(self) -> ParallelContext:
        context = current_context().updated(**self._settings)
        is_alone = context.device_num == 1 and context.pipeline_stages == 1
        return context.updated(parallel_mode="stand_alone") if is_alone else context

    def pipeline(
        self,
        stages: int = 1,
        output_broadcast: bool = False,
        interleave: bool = False,
        scheduler: str = "1f1b",
    ) -> None:
        """As in MindSpore, `gpipe` without `interleave` is refused only on the first call."""
        self._settings |= {
            "pipeline_stages": checks.whole(1 if stages is True else stages, "stages"),
            "pipeline_result_broadcast": checks.flag(output_broadcast, "output_broadcast"),
            "pipeline_config": {
                "pipeline_interleave": checks.flag(interleave, "interleave"),
                "pipeline_scheduler": checks.choice(scheduler, "scheduler", SCHEDULERS),
            },
        }

    def hsdp(
        self, shard_size: int = -1, threshold: int = 64, optimizer_level: str = "level1"
    ) -> None:
        """Shard weights of `threshold` KB or more, and their state, over `shard_size` replicas."""
        config = {
            "optimizer_weight_shard_size": shard_size,
            "parallel_optimizer_threshold": threshold,
            "optimizer_level": optimizer_level,
        }
        try:
            self._record(parallel_optimizer_config=config, enable_parallel_optimizer=True)
        except TypeError as error:  # here MindSpore has a ValueError for every bad argument
            raise InputError(str(error)) from None

    def dataset_strategy(self, config: object) -> None:
        self._record(dataset_strategy=config)

    def comm_fusion(self, config: dict[str, Any]) -> None:
        self._record(comm_fusion=config)

    def enable_gradients_mean(self) -> None:
        self._record(gradients_mean=True)

    def disable_gradient_fp32_sync(self) -> None:
        self._record(gradient_fp32_sync=False)

    def enable_fp32_communication(self) -> None:
        self._record(force_fp32_communication=True)

    def load_param_strategy_file(self, file_path: str) -> None:
        self._record(strategy_ckpt_load_file=file_path)

    def save_param_strategy_file(self, file_path: str) -> None:
        self._record(strategy_ckpt_save_file=file_path)

    def disable_strategy_file_only_for_trainable_params(self) -> None:
        """Changes nothing, since the file always has all parameters."""

    def set_group_ckpt_save_file(self, file_path: str) -> None:
        self._record(group_ckpt_save_file=file_path)

    def print_local_norm(self) -> None:
        self._record(dump_local_norm=True)

    def dump_local_norm(self, file_path: str) -> None:
        self._record(dump_local_norm=True, dump_local_norm_path=file_path)

    def enable_device_local_norm(self) -> None:
        self._record(dump_device_local_norm=True)

    def disable_loss_repeated_mean(self) -> None:
        self._record(loss_repeated_mean=False)

    def no_init_parameters_in_compile(self) -> None:
        self._record(init_param_in_compile=False)

    def transformer_opt(self, file_path: str) -> NoReturn:
        problem = "sets passes of Ascend's compiler; a scenario has tp_overlap and dp_overlap"
        raise InputError(problem, key="transformer_opt")

    def load_operator_strategy_file(self, file_path: str) -> NoReturn:
        raise InputError(NO_SHARDING_SEARCH, key="operator_strategy_file")

    save_operator_strategy_file = load_operator_strategy_file

    def _record(self, **settings: Any) -> None:
        for key, value in settings.items():
            read_key(key, value)
        self._settings |= settings
