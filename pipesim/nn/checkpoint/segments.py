"""Whole tensors out of a checkpoint, however it is cut."""

from __future__ import annotations

from pathlib import Path

from pipesim.errors import InputError
from pipesim.nn.checkpoint.reader import open_folder
from pipesim.nn.checkpoint.shards import SUFFIX, checksum, open_shard
from pipesim.runtime.precision import Array


def read_ranks(path: Path) -> dict[str, Array]:
    """From a folder of `rank_N` shards, or from one file."""
    if path.is_file():
        return _joined([path])
    if not path.exists():
        raise InputError("no such file or folder; check the path", file=path)
    reader = open_folder(path)
    return {name: reader.whole(name) for name in reader.shapes}


def read_segments(folder: Path) -> dict[str, Array]:
    """From a folder of files that each hold some of the tensors, such as one file per stage."""
    if not folder.is_dir():
        raise InputError("no such folder; name the one that holds the segments", file=folder)
    segments = sorted(file for file in folder.iterdir() if file.suffix in (SUFFIX, ".ckpt"))
    return _joined(segments) if segments else read_ranks(folder)


def _joined(files: list[Path]) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    origins: dict[str, Path] = {}
    for shard in map(open_shard, files):
        for name in shard.shapes:
            array = shard.read(name)
            first, origin = tensors.setdefault(name, array), origins.setdefault(name, shard.file)
            if (first.shape, checksum(first)) != (array.shape, checksum(array)):
                fix = "keep one of them, or join sliced tensors with transform_checkpoints"
                raise InputError(f"differs from {origin.name}; {fix}", key=name, file=shard.file)
    return tensors
