"""A checkpoint's folder, which holds the old checkpoint or the new one whenever a save is cut off.

A save writes everything under `.saving`, and commits by renaming that to `.committed`. Then it
moves the files into place, the strategy last. Readers look in `.committed` first, and the next
save finishes the move. Other files in the folder are left alone.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pipesim.errors import InputError
from pipesim.nn.checkpoint.shards import SUFFIX, shard_bytes
from pipesim.nn.parallel.strategy import PREFIX_PATTERN, Strategy, read_strategy
from pipesim.runtime.precision import Array

STRATEGY = "strategy.json"
_DRAFT = ".saving"
_COMMITTED = ".committed"


def write_checkpoint(
    folder: Path, strategy: Strategy, tensors_of: Callable[[int], Mapping[str, Array]]
) -> None:
    """Holds one rank's tensors in memory at a time."""
    if not isinstance(strategy.prefix, str):
        raise TypeError(f"ckpt_prefix: expected a string, not {strategy.prefix!r}")
    if not re.match(PREFIX_PATTERN, strategy.prefix):
        raise InputError("must be a plain name, such as checkpoint_", key="ckpt_prefix")
    draft = folder / _DRAFT
    with _writing(folder):
        _move_into_place(folder)
        _require_replaceable(folder, strategy)
        shutil.rmtree(draft, ignore_errors=True)
        try:
            for rank, name in _shard_names(strategy).items():
                _write(draft / name, shard_bytes(tensors_of(rank), strategy, rank))
            _write(draft / STRATEGY, strategy.to_json().encode())
            draft.rename(folder / _COMMITTED)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        _move_into_place(folder)


def write_one_file(file: Path, data: bytes) -> None:
    draft = file.with_name(f"{_DRAFT}-{file.name}.part")
    with _writing(file):
        try:
            _write(draft, data)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def stored_strategy(folder: Path) -> Strategy | None:
    file = _current(folder, STRATEGY)
    return read_strategy(file) if file.exists() else None


def shard_files(folder: Path) -> dict[int, Path]:
    """Those that the folder's strategy lists, or else whatever lies in its `rank_N` folders."""
    if not folder.is_dir():
        raise InputError("no such folder; name the one that holds rank_0", file=folder)
    strategy = stored_strategy(folder)
    if strategy and strategy.checkpoint:
        return {rank: _current(folder, name) for rank, name in _shard_names(strategy).items()}
    found: dict[int, Path] = {}
    for file in sorted(folder.glob("rank_*/*")):
        number = file.parent.name.removeprefix("rank_")
        is_shard = number.isdecimal() and file.suffix in (SUFFIX, ".ckpt")
        if is_shard and found.setdefault(int(number), file) != file:
            raise InputError("holds more than one checkpoint; keep one", file=file.parent)
    if not found:
        raise InputError(f"holds no rank_N/*{SUFFIX}; name a checkpoint's folder", file=folder)
    return found


def _shard_names(strategy: Strategy) -> dict[int, str]:
    return {rank: f"rank_{rank}/{strategy.prefix or ''}{rank}{SUFFIX}" for rank in strategy.ranks}


def _require_replaceable(folder: Path, new: Strategy) -> None:
    """A `strategy.json` that is neither a checkpoint's nor the new one's is the user's own."""
    try:
        old = stored_strategy(folder)
    except InputError as error:
        problem = f"would be replaced, but cannot be read ({error.problem}); move it first"
        raise InputError(problem, file=folder / STRATEGY) from None
    if old and not old.checkpoint and old.to_json() != Strategy(new.placements).to_json():
        problem = "would be replaced by another strategy; move it first"
        raise InputError(problem, file=folder / STRATEGY)


def _listed_files(folder: Path) -> set[str]:
    strategy = read_strategy(folder / STRATEGY) if (folder / STRATEGY).exists() else None
    return set(_shard_names(strategy).values()) if strategy and strategy.checkpoint else set()


def _current(folder: Path, name: str) -> Path:
    waiting = folder / _COMMITTED / name
    return waiting if waiting.exists() else folder / name


def _move_into_place(folder: Path) -> None:
    committed = folder / _COMMITTED
    if (committed / STRATEGY).exists():
        names = _listed_files(committed)
        for name in _listed_files(folder) - names:
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # it may hold other files
                (folder / name).parent.rmdir()
        for name in [*sorted(names), STRATEGY]:
            if (committed / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (committed / name).replace(folder / name)
    if committed.exists():
        shutil.rmtree(committed)


def _write(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot be written ({error.strerror or error}); free space or choose another"
        raise InputError(f"{problem} place", file=path) from None
