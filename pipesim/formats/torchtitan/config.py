"""Reads a torchtitan job's TOML, of the versions up to 0.2."""

from __future__ import annotations

import math
import os
import re
import tomllib
from pathlib import Path

from pipesim.errors import InputError, shown, suggest
from pipesim.files import is_file
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.keys import Keys
from pipesim.formats.rows import Row, read_rows, switch
from pipesim.formats.scenario_yaml import Changes
from pipesim.formats.torchtitan.layers import (
    FLAVOURS,
    SINGLE_STAGE,
    count_modules,
    weighted_split,
)
from pipesim.frameworks.torch import CLASSES, every_nth_layer
from pipesim.schedule.catalog import FAMILIES
from pipesim.spec import values
from pipesim.spec.document import MAX_CHUNKS, MAX_RANKS

_MAX_BYTES = 256 * 1024
_MODULES = "module_fqns_per_model_part|pipeline_parallel_module_fqns_per_model_part"
_PER_STAGE = "pipeline_parallel_layers_per_stage"
_USUAL_KEYS = (
    *(f"{kind}_parallel_degree" for kind in ("pipeline", "tensor", "context", "expert")),
    *("data_parallel_shard_degree", "data_parallel_replicate_degree", "local_batch_size"),
    *("global_batch_size", "seq_len"),
)
DEGREES = (
    Row("parallel.tp", "tensor_parallel_degree", 1),
    switch("parallel.tp_overlap", "enable_async_tensor_parallel"),
    Row("parallel.cp", "context_parallel_degree", 1),
    Row("parallel.ep", "expert_parallel_degree", 1),
)
HALVED_MOMENTS = "fused_opt_states_bf16"
COMPILED = {"training.compile": "model", "training.fused_loss": "loss"}
_UNMODELLED = {
    "training.enable_cpu_offload": "weights and optimizer state in host memory",
    "optimizer.early_step_in_backward": "an optimizer step inside the backward",
    "parallelism.disable_loss_parallel": "whole logits on every tensor-parallel device",
    "quantize.linear.float8.enable_fsdp_float8_all_gather": "weights gathered in FP8",
}


def import_torchtitan(path: Path, text: str, changes: Changes) -> Imported:
    imported = Imported(path, "a torchtitan config", changes)
    Config(imported, Keys(_parse_toml(text))).read()
    return imported


def _parse_toml(text: str) -> object:
    if len(text) > _MAX_BYTES or re.search(
        r"(?m)^(?:[^.\n=]*+\.){30}[^\n=]*+=|^\s?\[(?:[^.\n,]*+\.){30}", text
    ):
        raise InputError("is too long or too deeply nested for a job's TOML; shorten it")
    try:
        return tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML ({str(error)[:200]}); check that place") from None


class Config:
    def __init__(self, imported: Imported, file: Keys) -> None:
        self._imported, self._file = imported, file
        places = ("training", "experimental", "parallelism")  # the degrees have moved twice
        entries = {k: v for place in places for k, v in file.section(place).entries.items()}
        self._degrees = degrees = Keys(entries, "parallelism.")
        degrees.refuse_misspelt(*_USUAL_KEYS)
        self._ranks = degrees.whole("pipeline_parallel_degree", 1, high=MAX_RANKS)
        self._copies = degrees.whole("data_parallel_replicate_degree", 1)
        self._local_batch = file.whole("training.local_batch_size|training.batch_size", 8)
        written = degrees.word("pipeline_parallel_schedule", "1f1b")
        names = {title.lower(): name for name, title in CLASSES.items()}
        if written not in names:
            problem = f"unknown name {shown(written)}; {suggest(written, CLASSES.values())}"
            raise degrees.error("pipeline_parallel_schedule", problem)
        self._name = names[written]

    def read(self) -> None:
        imported, degrees = self._imported, self._degrees
        imported.decide("model", self._preset)
        imported.lack("cluster.accelerator", "the config does not name the hardware")
        imported.put("parallel.pp", self._ranks)
        read_rows(imported, degrees, DEGREES)
        imported.decide("cluster.devices", self._devices)
        if degrees.whole("expert_parallel_degree", 1) > 1:
            imported.put("parallel.etp", degrees.whole("expert_tensor_parallel_degree", 1))
            is_deep = degrees.word("expert_parallel_comm_backend") == "deepep"
            imported.put("parallel.dispatcher", "deepep" if is_deep else None)
        splits_sequence = degrees.read("enable_sequence_parallel", values.flag, None)
        imported.put("parallel.sequence_parallel", splits_sequence)
        imported.decide("parallel.zero", self._zero)
        imported.decide("parallel.zero_group", self._zero_group)
        imported.put_split(self._split)
        imported.put("training.framework", "torch")
        imported.put("training.seq_len", self._file.whole("training.seq_len", 2048))
        imported.decide("training.micro_batch", self._micro_batch)
        imported.decide("training.global_batch", self._global_batch)
        imported.put("training.dtype", self._dtype())
        imported.put("training.fp8_recipe", self._fp8_recipe())
        self._read_precision()
        if self._file.flag("compile.enable|training.compile"):
            usual = "model loss" if self._file.flag("compile.enable") else "model"
            for key, part in COMPILED.items():
                imported.put(key, part in self._file.word("compile.components", usual) or None)
        is_forced = self._file.flag("debug.moe_force_load_balance")
        imported.put("training.expert_imbalance", 1 if is_forced else None)
        imported.put("training.loss_chunks", self._file.whole("loss.num_chunks", 0) or None)
        imported.decide("training.recompute", self._recompute)
        imported.decide("schedules", lambda: [self._schedule()])
        self._list_unmodelled()

    def _preset(self) -> str:
        name, flavour = self._file.word("model.name", "llama3"), self._file.word("model.flavor")
        size = flavour.removesuffix("_flex").removesuffix("_varlen")
        for preset, (family, known) in FLAVOURS.items():
            if (name, size) == (family, known.lower()):
                return preset
        raise Undecided(f"pipesim has no preset for {shown(name)}, flavour {shown(flavour)}")

    def _devices(self) -> int:
        shards = self._degrees.whole("data_parallel_shard_degree", -1, low=-1)
        if shards < 1:
            raise Undecided("data_parallel_shard_degree is -1, which takes whatever is left")
        return shards * self._copies * self._imported.replica_devices()

    def _sharers(self) -> int:
        replicas = self._imported.replicas()
        if replicas % self._copies:
            problem = f"does not divide the {replicas} replicas; change it, or cluster.devices"
            raise self._degrees.error("data_parallel_replicate_degree", problem)
        return replicas // self._copies * self._imported.count("parallel.cp")

    def _zero(self) -> int:
        if self._copies > 1 and self._sharers() == 1:
            return 0
        return 2 if self._degrees.word("fsdp_reshard_after_forward") == "never" else 3

    def _zero_group(self) -> int | None:
        return self._sharers() if self._copies > 1 and self._sharers() > 1 else None

    def _micro_batch(self) -> int:
        if self._imported.count("parallel.pp") == 1:
            return self._local_batch
        size = self._degrees.whole("pipeline_parallel_microbatch_size", 1)
        if count := self._degrees.whole("pipeline_parallel_microbatches", 0):
            size = max(1, self._local_batch // count)
        if self._local_batch % size:
            problem = f"{size} does not divide local_batch_size {self._local_batch}; change one"
            raise self._degrees.error("pipeline_parallel_microbatch_size", problem)
        return size

    def _global_batch(self) -> int:
        one_pass = self._local_batch * self._imported.replicas()
        stated = self._file.whole("training.global_batch_size", -1, low=-1)
        if stated > 0 and stated % one_pass:
            problem = f"is not a multiple of local_batch_size × replicas = {one_pass}; change it"
            raise self._file.error("training.global_batch_size", problem)
        if stated > one_pass and self._imported.count("parallel.pp") > 1:
            self._imported.unmodelled.append(
                f"global_batch_size {stated} fills and drains the pipeline {stated // one_pass} "
                "times a step; one of them is simulated, with the optimizer step"
            )
            return one_pass
        return max(stated, one_pass)

    def _dtype(self) -> str:
        is_converted = re.search(r"float8|\bmx\b", self._file.word("model.converters"))
        if is_converted or self._file.flag("float8.enable_float8_linear"):
            return "fp8"
        return "fp32" if self._file.word("training.mixed_precision_param") == "float32" else "bf16"

    def _read_precision(self) -> None:
        """With training.dtype bfloat16 nothing is kept in fp32, though gradients travel in it."""
        file, put = self._file, self._imported.put
        is_pure = file.word("training.dtype") == "bfloat16"
        halves_moments = file.word("optimizer.implementation") == HALVED_MOMENTS
        halves_sums = file.word("training.mixed_precision_reduce") == "bfloat16"
        put("training.gradient_dtype", "bf16" if is_pure else None)
        put("training.reduce_dtype", "bf16" if halves_sums else "fp32" if is_pure else None)
        put("training.moment_dtype", "bf16" if is_pure or halves_moments else None)
        put("training.master_dtype", "none" if is_pure else None)

    def _fp8_recipe(self) -> str | None:
        if re.search(r"\bmx\b", self._file.word("model.converters")):
            return "mxfp8"
        is_named = self._file.word("quantize.linear.float8.recipe_name") == "tensorwise"
        return "tensorwise" if is_named and self._dtype() == "fp8" else None

    def _split(self) -> tuple[int, ...]:
        imported, degrees = self._imported, self._degrees
        layers, ranks = imported.count("model.layers"), imported.count("parallel.pp")
        if ranks == 1:
            return (layers,)
        if degrees.get("pipeline_parallel_split_points"):
            raise Undecided("pipeline_parallel_split_points is of an older torchtitan")
        if counts := degrees.read(_MODULES, count_modules, ()):
            if sum(counts) != layers:
                raise degrees.error(_MODULES, f"lists {sum(counts)} layers; the model has {layers}")
            return counts
        stages, ends = ranks * self._chunks(), self._end_weights()
        try:
            return weighted_split(layers, stages, *ends)
        except ValueError as error:
            raise degrees.error("pipeline_parallel_degree", str(error)) from None

    def _end_weights(self) -> tuple[int, int]:
        key = "pipeline_parallel_{}_stage_less_layers"
        first, last = (self._degrees.whole(key.format(end), 1, low=0) for end in ("first", "last"))
        return first, last

    def _chunks(self) -> int:
        ranks, degrees = self._imported.count("parallel.pp"), self._degrees
        if ranks == 1:
            return 1
        key, stages = _MODULES, len(degrees.read(_MODULES, count_modules, ()))
        if not stages and (size := degrees.whole(_PER_STAGE, 0)):
            weighted = self._imported.count("model.layers") + sum(self._end_weights())
            key, stages = _PER_STAGE, math.ceil(weighted / size)
        is_single = self._name in SINGLE_STAGE
        chunks, rest = divmod(stages or ranks * (1 if is_single else 2), ranks)
        if rest or chunks > (1 if is_single else MAX_CHUNKS):
            problem = f"gives {stages} stages, which {CLASSES[self._name]} cannot put on {ranks}"
            raise degrees.error(key, f"{problem} ranks; change it")
        return chunks

    def _schedule(self) -> object:
        if self._imported.count("parallel.pp") == 1:
            return "1f1b"
        if not (csv := str(self._degrees.get("pipeline_parallel_schedule_csv", ""))):
            is_fixed = not FAMILIES[self._name].any_chunks
            return self._name if is_fixed else {"name": self._name, "chunks": self._chunks()}
        folder = self._imported.file.parent
        for place in (Path(csv), folder / csv, folder / os.path.basename(csv)):
            if is_file(place):
                return {"csv": os.path.abspath(place)}
        raise Undecided(f"its schedule file {shown(csv)} is not here; give it as {{csv: PATH}}")

    def _recompute(self) -> str | list[int]:
        config = self._file.section("activation_checkpoint")
        mode, option = config.word("mode", "selective"), config.word("selective_ac_option", "2")
        if mode == "memory_budget":
            raise Undecided("the compiler chooses what to recompute in mode memory_budget")
        if mode not in ("none", "selective", "full"):
            raise config.error("mode", f"unknown name {shown(mode)}; use none, selective or full")
        if mode != "selective" or option == "op":
            return mode
        chunks, ranks = self._chunks(), self._imported.count("parallel.pp")
        counts = self._imported.split(chunks)
        placement = FAMILIES[self._name].placement(ranks, chunks)
        if len(counts) != len(placement):
            raise InputError(f"needs {len(placement)} counts", key="parallel.layers_per_stage")
        period = config.whole("selective_ac_option", 2, low=0) or 1
        return every_nth_layer(period, counts, placement)

    def _list_unmodelled(self) -> None:
        file, degrees, notes = self._file, self._degrees, self._imported.unmodelled
        notes += [
            f"{file.find(key)[0]}: {why}" for key, why in _UNMODELLED.items() if file.flag(key)
        ]
        if self._ranks > 1 and degrees.word("fsdp_reshard_after_forward") == "always":
            notes.append("fsdp_reshard_after_forward always: a gather for every micro-batch")
        backend = degrees.word("expert_parallel_comm_backend", "standard")
        if backend not in ("standard", "deepep"):
            notes.append(f"the experts' backend {backend}: the all-to-all is priced as NCCL's")
