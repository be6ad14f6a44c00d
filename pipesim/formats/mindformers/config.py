"""Reads MindFormers' classic YAML, for its legacy models and for `use_legacy: False`."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, shown, suggest
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.keys import Keys
from pipesim.formats.mindformers.layers import first_layers, place_layers, recomputed_layers
from pipesim.formats.mindformers.model import read_model
from pipesim.formats.rows import Row, read_rows, switch
from pipesim.formats.scenario_yaml import Changes
from pipesim.formats.yaml_text import MAX_YAML_BYTES, parse_yaml
from pipesim.spec import values
from pipesim.spec.document import MAX_CHUNKS, MAX_RANKS, MAX_SPLITS

ACCELERATOR = "ascend-910b"
LOW_MEMORY = "ENABLE_LESS_MEM_VPP=1"
SELECTIVE_DIFFERS = "select_recompute redoes the MLP's activation, and is priced as attention's"
_SCHEDULERS = ("1f1b", "gpipe", "seqpipe", "seqvpp", "seqsmartvpp", "zero_bubble_v")
_OTHER_LAYOUTS = {"parallelism": "PyNative", "distribute_parallel_config": "template v2"}
DEGREES = (
    Row("parallel.tp", "model_parallel", 1),
    Row("parallel.cp", "context_parallel", 1),
    Row("parallel.ep", "expert_parallel", 1),
    Row("parallel.pp", "pipeline_stage", 1, partial(values.whole, high=MAX_RANKS)),
    switch("parallel.sequence_parallel", "use_seq_parallel"),
)
_LORA_TARGETS = {
    "qkv": "w[qkv]|qkv|query",
    "proj": "wo|linear_proj",
    "fc1": "w[13]|fc1|gating|hidden",
    "fc2": "w2|fc2",
}
_MODEL = "model.model_config."
_STORED = f"{_MODEL}param_init_type|{_MODEL}params_dtype"
_SHARDING = "parallel.parallel_optimizer_config."
# Each key's effect, and the value at which it has none.
_UNMODELLED: dict[str, tuple[str, str]] = {
    _MODEL + "fine_grain_interleave": ("slices of the sequence that hide tensor traffic", "1"),
    _MODEL + "fp32_residual_connection": ("float32 between layers and stages", "false"),
    "recompute_config.select_comm_recompute": ("recomputed communication", "false"),
    "recompute_config.parallel_optimizer_comm_recompute": ("weights gathered twice", "false"),
    "recompute_config.recompute_slice_activation": ("saved inputs split over devices", "false"),
    "swap_config.swap": ("activations in host memory", "false"),
    "moe_config.capacity_factor": ("dropped or padded tokens", "-1"),
}


def import_mindformers(path: Path, text: str, changes: Changes | None = None) -> Imported:
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"is past the limit of {MAX_YAML_BYTES:,} bytes for YAML; shorten it")
    document = parse_yaml(text)
    imported = Imported(path, "a MindFormers config", changes)
    try:
        Config(imported, Keys(document.value), LOW_MEMORY in text).read()
    except InputError as error:
        error.line = error.line or document.lines.get(error.key or "")
        raise
    return imported


class Config:
    def __init__(self, imported: Imported, file: Keys, low_memory: bool) -> None:
        for key, layout in _OTHER_LAYOUTS.items():
            if key in file:
                problem = f"pipesim reads MindFormers' classic layout, and this is the {layout} one"
                raise file.error(key, f"{problem}; write it with parallel_config, or as a scenario")
        if file.get("base_config"):
            raise file.error("base_config", "pipesim reads one file; paste the files into one")
        self._imported, self._file, self._low_memory = imported, file, low_memory
        self._is_sharded = file.word("parallel.parallel_mode") not in ("0", "data_parallel")
        self._degrees = file.section("parallel_config") if self._is_sharded else Keys({})
        self._degrees.refuse_misspelt(
            "data_parallel", "micro_batch_num", *(r.name for r in DEGREES)
        )
        file.refuse_misspelt("parallel_config", "recompute_config", "runner_config")
        pipeline = file.section("parallel.pipeline_config")
        interleaves = pipeline.flag("pipeline_interleave")
        chunks = file.whole(_MODEL + "pp_interleave_num", 1, high=MAX_CHUNKS)
        self._chunks = chunks if interleaves else 1
        self._scheduler = pipeline.word("pipeline_scheduler", "1f1b")
        if self._scheduler not in _SCHEDULERS:
            problem = f"unknown name; {suggest(self._scheduler, _SCHEDULERS)}"
            raise pipeline.error("pipeline_scheduler", problem)
        self._is_folded = self._scheduler == "zero_bubble_v"
        if self._is_folded and self._chunks != 2:
            raise file.error(_MODEL + "pp_interleave_num", "zero_bubble_v needs 2; set it to 2")
        if chunks > self._chunks:
            imported.assumed.append("pp_interleave_num 1, since pipeline_interleave is not True")

    def read(self) -> None:
        imported, file, degrees = self._imported, self._file, self._degrees
        slices = file.whole("micro_batch_interleave_num", 1)
        imported.decide("model", lambda: read_model(file, imported.file.parent))
        imported.decide("cluster.accelerator", self._accelerator)
        read_rows(imported, degrees, DEGREES)
        imported.decide("cluster.devices", self._devices)
        imported.decide("parallel.etp", self._expert_tp)
        self._read_sharding()
        imported.put("parallel.interleave_num", slices if slices > 1 else None)
        imported.put_split(self._split)
        imported.put("training.framework", "mindspore")
        imported.decide("training.seq_len", self._seq_len)
        imported.put("training.micro_batch", file.whole("runner_config.batch_size", 1) * slices)
        imported.decide("training.global_batch", lambda: self._global_batch(slices))
        is_legacy = file.flag("use_legacy", True)
        dtype = file.word(_MODEL + "compute_dtype", "float16" if is_legacy else "bfloat16")
        imported.put("training.dtype", _short(dtype))
        stored = file.word(_STORED, "float16" if is_legacy else "float32")
        if stored.endswith("16"):  # Adam updates these weights themselves, and keeps no others
            imported.put("training.master_dtype", "none")
            imported.put("training.gradient_dtype", _short(stored))
        imported.decide("training.recompute", self._recompute)
        flash = file.flag(_MODEL + "use_flash_attention", not is_legacy)
        imported.put("training.flash_attention", flash)
        rates = [
            f"{_MODEL}{at}_dropout{end}" for at in ("hidden", "attention") for end in ("", "_rate")
        ]
        imported.put("training.dropout", any(file.read(k, values.number, 0) for k in rates) or None)
        imported.put("training.offload_optimizer", file.flag("optimizer.swap") or None)
        is_muon = file.word("optimizer.type") == "muon"
        imported.put("training.optimizer", "muon" if is_muon else None)
        imported.put("training.lora", self._lora())
        imported.decide("schedules", lambda: [self._schedule()])
        self._list_unmodelled()

    def _accelerator(self) -> object:
        if (target := self._file.word("context.device_target", "ascend")) != "ascend":
            raise Undecided(f"device_target is {shown(target)}")
        self._imported.assumed.append(f"{ACCELERATOR}, the one Ascend device with a profile")
        limit = self._file.read("context.max_device_memory", _gibibytes, None)
        # The limit is that of MindSpore's pool. The driver and HCCL use the memory outside it.
        pool = {"memory_gib": limit, "context_gib": 0, "communicator_gib": 0}
        return {"preset": ACCELERATOR, **pool} if limit else ACCELERATOR

    def _expert_tp(self) -> int | None:
        """Experts that outnumber the replicas are spread over the tensor-parallel devices too."""
        tp, cp, ep = (self._imported.count(f"parallel.{name}") for name in ("tp", "cp", "ep"))
        return 1 if tp > 1 and self._imported.replicas() * cp % ep else None

    def _lora(self) -> dict[str, Any] | None:
        config = self._file.section(_MODEL + "pet_config")
        if config.word("pet_type") != "lora":
            return None
        pattern = config.word("target_modules", "wq")
        targets = [target for target, names in _LORA_TARGETS.items() if re.search(names, pattern)]
        return {"rank": config.whole("lora_rank", 8)} | ({"targets": targets} if targets else {})

    def _devices(self) -> int:
        if self._degrees.word("data_parallel") in ("", "auto", "-1"):
            raise Undecided("the file does not fix parallel_config.data_parallel")
        return self._degrees.whole("data_parallel", 1) * self._imported.replica_devices()

    def _global_batch(self, slices: int) -> int:
        file = self._file
        if self._degrees.whole("pipeline_stage", 1) > 1:
            microbatches = self._degrees.whole("micro_batch_num", 1)
        else:
            microbatches = file.whole("runner_config.gradient_accumulation_steps", 1)
        rows = file.whole("runner_config.batch_size", 1) * slices
        return rows * microbatches * self._imported.replicas()

    def _seq_len(self) -> int:
        places = (_MODEL, "train_dataset.data_loader.config.")
        if length := self._file.whole("|".join(f"{place}seq_length" for place in places), 0):
            return length
        raise Undecided("model_config has no seq_length")

    def _read_sharding(self) -> None:
        file, put = self._file, self._imported.put
        fusion = file.section("parallel.comm_fusion.allreduce")
        if fusion.word("mode") == "size":
            put("parallel.bucket_mib", fusion.get("config"))
        else:
            by_index = fusion.get("config") if fusion.word("mode") == "index" else None
            ends = by_index or file.get("parallel.all_reduce_fusion_config")
            put("parallel.bucket_ends", ends or None)
        if not file.flag("parallel.enable_parallel_optimizer"):
            put("parallel.zero", 0)
            return
        known = partial(values.choice, names=("level1", "level2", "level3"))
        level = int(file.read(_SHARDING + "optimizer_level", known, "level1")[-1])
        put("parallel.zero", max(level, 2 * file.flag(_SHARDING + "gradient_accumulation_shard")))
        threshold = file.read(_SHARDING + "parallel_optimizer_threshold", values.number, 64)
        put("parallel.zero_threshold_kib", int(threshold) if threshold % 1 == 0 else threshold)
        self._imported.decide("parallel.zero_group", self._shard_size)

    def _shard_size(self) -> int | None:
        size = self._file.whole(_SHARDING + "optimizer_weight_shard_size", -1, low=-1)
        sharers = self._imported.replicas() * self._imported.count("parallel.cp")
        return size if size > 0 and sharers % size == 0 else None  # as MindSpore ignores it

    def _split(self) -> tuple[int, ...]:
        layers, ranks = self._imported.count("model.layers"), self._imported.count("parallel.pp")
        if ranks * self._chunks == 1:
            return (layers,)
        slots = layers + self._file.whole(_MODEL + "mtp_depth", 0, 0, 64)  # in legacy models only
        try:
            offset = self._file.get(_MODEL + "offset", 0)
            counts = place_layers(offset, slots, ranks, self._chunks, self._is_folded)
        except ValueError as error:
            fix = "Or add --set parallel.layers_per_stage=even"
            raise self._file.error(_MODEL + "offset", f"{error}. {fix}") from None
        return tuple(first_layers(counts, layers))

    def _recompute(self) -> str | list[int]:
        config, imported = self._file.section("recompute_config"), self._imported
        if isinstance(config.get("recompute"), list) and self._file.flag("swap_config.swap"):
            raise Undecided("with swap_config, the recompute list holds layer numbers")
        layers, ranks = imported.split(self._chunks), imported.count("parallel.pp")
        counts = config.read(
            "recompute", lambda v: recomputed_layers(v, layers, ranks, self._is_folded), [0]
        )
        if counts == list(layers):
            return "full"
        selected = config.get("select_recompute", False)
        is_everywhere = not isinstance(selected, list | dict) and config.flag("select_recompute")
        if is_everywhere and not any(counts):
            imported.unmodelled.append(SELECTIVE_DIFFERS)
            return "selective"
        if selected and str(selected).lower() not in ("false", "no", "off"):
            imported.unmodelled.append(f"select_recompute {shown(selected)}: it saves more memory")
        return counts if any(counts) else "none"

    def _schedule(self) -> object:
        if self._is_folded:
            return "dualpipe-v"
        if self._scheduler.startswith("seq"):
            splits = self._degrees.whole("seq_split_num", 1, high=MAX_SPLITS)
            return {"name": self._scheduler, "chunks": self._chunks, "splits": splits}
        if self._chunks == 1:
            return "gpipe" if self._scheduler == "gpipe" else "1f1b"
        name = "looped-bfs" if self._scheduler == "gpipe" else "interleaved"
        if name == "interleaved" and self._low_memory:
            name = "interleaved-low-memory"
            self._imported.assumed.append(f"{LOW_MEMORY} is in the environment, as the file says")
        return {"name": name, "chunks": self._chunks}

    def _list_unmodelled(self) -> None:
        for key, (effect, neutral) in _UNMODELLED.items():
            if self._file.word(key) not in ("", "0", neutral):
                value = shown(self._file.get(key), 40)
                self._imported.unmodelled.append(f"{key.removeprefix(_MODEL)} {value}: {effect}")
        if self._file.word(_MODEL + "pet_config.pet_type", "lora") != "lora":
            self._imported.unmodelled.append("pet_config: every weight is taken as trained")
        if not re.search("adam|muon", optimizer := self._file.word("optimizer.type", "adam")):
            self._imported.unmodelled.append(f"optimizer {optimizer}: it is priced as Adam")


def _short(dtype: str) -> str:
    return dtype.replace("bfloat", "bf").replace("float", "fp")


def _gibibytes(value: Any) -> float:
    if not (match := re.fullmatch(r"([0-9.]+) ?(?:gi?b?)?", str(value).strip().lower())):
        raise ValueError(f'expected a size such as "58GB", not {shown(value)}')
    size = values.number(match[1], 0, 1e6, above_low=True)
    return int(size) if size.is_integer() else size
