"""Cutting a checkpoint again, for another strategy."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from pipesim.errors import InputError, shown
from pipesim.nn import checks
from pipesim.nn.checkpoint.folder import write_checkpoint, write_one_file
from pipesim.nn.checkpoint.reader import Reader, open_folder
from pipesim.nn.checkpoint.shards import checksum, shard_bytes
from pipesim.nn.parallel.strategy import AnyPath, Strategy, read_strategy
from pipesim.runtime.precision import Array


def transform_checkpoints(
    src_checkpoints_dir: AnyPath,
    dst_checkpoints_dir: AnyPath,
    ckpt_prefix: str,
    src_strategy_file: AnyPath | None = None,
    dst_strategy_file: AnyPath | None = None,
) -> None:
    """Write `rank_N/<prefix>N.safetensors` for each target rank, or one whole model.

    The source strategy defaults to the one in the checkpoint's folder.
    """
    given = read_strategy(src_strategy_file) if src_strategy_file else None
    source, target = open_folder(Path(src_checkpoints_dir), given), _read(dst_strategy_file)
    _require_known(target, set(source.shapes), dst_strategy_file)
    origin = source.checkpoint or repr([checksum(source.whole(name)) for name in source.shapes])
    stored = target.stamped(origin, ckpt_prefix)
    write_checkpoint(Path(dst_checkpoints_dir), stored, lambda rank: _share(source, target, rank))


def rank_list_for_transform(
    rank_id: int, src_strategy_file: AnyPath | None = None, dst_strategy_file: AnyPath | None = None
) -> list[int]:
    """The source ranks whose shards suffice for a target rank, in descending order.

    As in MindSpore, a parameter that is cut differently asks for all of its blocks.
    """
    checks.whole(rank_id, "rank_id", low=0)
    source, target = _read(src_strategy_file), _read(dst_strategy_file)
    _require_rank(rank_id, target)
    ranks: set[int] = set()
    for name, (place, *_) in source.by_name.items():
        layout, wanted = place.layout, target.placement_on(rank_id, name)
        holders = {layout.block_of(rank): rank for rank in sorted(layout.rank_list, reverse=True)}
        if wanted and wanted.layout.shards_per_axis == layout.shards_per_axis:
            ranks.add(holders[wanted.layout.block_of(rank_id)])
        elif wanted or name not in target.by_name:
            ranks.update(holders.values())
    return sorted(ranks, reverse=True) or source.ranks[:1]


def transform_checkpoint_by_rank(
    rank_id: int,
    checkpoint_files_map: Mapping[int, AnyPath],
    save_checkpoint_file_name: AnyPath,
    src_strategy_file: AnyPath | None = None,
    dst_strategy_file: AnyPath | None = None,
) -> None:
    """Write one target rank's shard, from the files of `rank_list_for_transform`."""
    if not isinstance(checkpoint_files_map, Mapping):
        raise TypeError(f"checkpoint_files_map: expected a dict, not {shown(checkpoint_files_map)}")
    needed = rank_list_for_transform(rank_id, src_strategy_file, dst_strategy_file)
    if missing := [rank for rank in needed if rank not in checkpoint_files_map]:
        problem = f"lacks the shard of rank {missing[-1]}; give ranks {shown(needed)}"
        raise InputError(problem, key="checkpoint_files_map")
    files = {rank: Path(file) for rank, file in checkpoint_files_map.items()}
    strategy, target = _read(src_strategy_file), _read(dst_strategy_file)
    source = Reader(files, strategy)
    _require_known(target, source.shapes.keys() | strategy.by_name.keys(), dst_strategy_file)
    data = shard_bytes(_share(source, target, rank_id), target.stamped(source.checkpoint), rank_id)
    write_one_file(Path(save_checkpoint_file_name), data)


def _share(source: Reader, target: Strategy, rank: int) -> dict[str, Array]:
    """What the rank holds. A tensor that the target does not place goes whole to every rank."""
    tensors = {}
    for name, shape in source.shapes.items():
        if not target.placements_of(name):
            tensors[name] = source.whole(name)
        elif place := target.placement_on(rank, name):
            if place.shape not in (None, shape):
                problem = f"has shape {shape}, but the target strategy is for {place.shape}"
                raise InputError(f"{problem}; use a strategy of the same model", key=name)
            try:
                index = place.layout.index_of(rank, shape)
            except InputError as error:
                raise InputError(f"the target strategy {error.problem}", key=name) from None
            tensors[name] = source.block(name, index)
    return tensors


def _read(file: AnyPath | None) -> Strategy:
    return read_strategy(file) if file else Strategy(())


def _require_rank(rank: int, target: Strategy) -> None:
    if rank not in target.ranks:
        raise InputError(f"{rank} is not among the target's {shown(target.ranks)}", key="rank_id")


def _require_known(target: Strategy, names: set[str], file: AnyPath | None) -> None:
    if unknown := [name for name in target.by_name if name not in names]:
        problem = "is not in the checkpoint; use a strategy of the same model"
        raise InputError(problem, key=unknown[0], file=file)
