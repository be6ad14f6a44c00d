"""A set of shards, checked against its strategy, from which any block of a tensor can be read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pipesim.errors import InputError
from pipesim.nn.checkpoint.folder import shard_files, stored_strategy
from pipesim.nn.checkpoint.shards import RESTORE, SUFFIX, Shard, open_shard
from pipesim.nn.parallel.strategy import Placement, Strategy
from pipesim.runtime.precision import Array

Index = tuple[slice, ...]
_OWN_STRATEGY = "pass the strategy that the checkpoint was saved with"


class Reader:
    def __init__(self, files: Mapping[int, Path], strategy: Strategy, id_: str | None = None):
        self.strategy = strategy
        self.shards = {rank: open_shard(file) for rank, file in sorted(files.items())}
        stamps = Counter(s.stamp.checkpoint for s in self.shards.values() if s.stamp)
        self.checkpoint = id_ or next((name for name, _ in stamps.most_common(1)), "")
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the whole tensors
        for rank, shard in self.shards.items():
            self._check_origin(rank, shard)
        for rank, shard in self.shards.items():
            for name in shard.shapes:
                self._note_shape(rank, shard, name)
        for name in [*strategy.by_name, *self.shapes]:
            self._check_presence(name)

    def _check_origin(self, rank: int, shard: Shard) -> None:
        if (shard.stamp.checkpoint if shard.stamp else "") != self.checkpoint:
            raise InputError(f"belongs to another checkpoint; {RESTORE}", file=shard.file)
        if shard.stamp and shard.stamp.rank != rank:
            problem = f"is the shard of rank {shard.stamp.rank}, not of rank {rank}; {RESTORE}"
            raise InputError(problem, file=shard.file)
        if rank not in self.strategy.ranks:
            problem = f"the strategy has no rank {rank}; {_OWN_STRATEGY}"
            raise InputError(problem, file=shard.file)

    def _note_shape(self, rank: int, shard: Shard, name: str) -> None:
        found, places = shard.shapes[name], self.strategy.placements_of(name)
        place = self.strategy.placement_on(rank, name)
        counts = place.layout.shards_per_axis if place else (1,) * len(found)
        whole = tuple(size * count for size, count in zip(found, counts, strict=False))
        expected = self.shapes.setdefault(name, (place and place.shape) or whole)
        if len(counts) != len(found) or whole != expected or (places and not place):
            problem = f"has shape {found}, which the strategy does not give rank {rank}"
            raise InputError(f"{problem}; {_OWN_STRATEGY}", key=name, file=shard.file)
        listed = self.strategy.cut_on(rank, name)
        if shard.stamp and (saved := shard.stamp.cuts.get(name, "")) != listed:
            problem = f"was saved as ({saved or 'whole'}), not as ({listed or 'whole'})"
            raise InputError(f"{problem}; {_OWN_STRATEGY}", key=name, file=shard.file)

    def _check_presence(self, name: str) -> None:
        for place in self.strategy.placements_of(name):
            for shard in filter(None, map(self.shards.get, place.layout.rank_list)):
                if name not in shard.shapes:
                    problem = f"is not in this shard; {_OWN_STRATEGY}"
                    raise InputError(problem, key=name, file=shard.file)

    def whole(self, name: str) -> Array:
        return self.block(name, tuple(slice(0, size) for size in self.shapes[name]))

    def block(self, name: str, index: Index) -> Array:
        """Reads only the shards that overlap `index`. Of a tied weight, the first stage's."""
        places = self.strategy.placements_of(name)
        if not places:
            holder = next(shard for shard in self.shards.values() if name in shard.shapes)
            return np.array(holder.read(name)[index])
        block: Array | None = None
        for shard, held in self._sources(name, places[0], index):
            piece = shard.read(name)
            if block is None:
                block = np.empty([part.stop - part.start for part in index], piece.dtype)
            if piece.dtype != block.dtype:
                problem = f"is {piece.dtype} here and {block.dtype} in other shards; {RESTORE}"
                raise InputError(problem, key=name, file=shard.file)
            block[_within(index, held)] = piece[_within(held, index)]
        assert block is not None
        return block

    def _sources(self, name: str, place: Placement, index: Index) -> list[tuple[Shard, Index]]:
        layout, shape = place.layout, self.shapes[name]
        holders: dict[tuple[int, ...], list[int]] = {}
        for rank in layout.rank_list:
            holders.setdefault(layout.block_of(rank), []).append(rank)
        sources = []
        for ranks in holders.values():
            held = layout.index_of(ranks[0], shape)
            if 0 in shape or all(part.start < part.stop for part in _within(held, index)):
                if not (present := [self.shards[rank] for rank in ranks if rank in self.shards]):
                    raise InputError(f"needs the shard of rank {ranks[0]}; add it", key=name)
                sources.append((present[0], held))
        return sources


def _within(outer: Index, other: Index) -> Index:
    """The overlap of two blocks, counted from the corner of `outer`."""
    return tuple(
        slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)
        for a, b in zip(outer, other, strict=True)
    )


def open_folder(folder: Path, strategy: Strategy | None = None) -> Reader:
    """Every rank must be there. Without any strategy, the folder is one whole model."""
    files, stored = shard_files(folder), stored_strategy(folder)
    strategy = strategy or stored or Strategy(())
    for rank in strategy.ranks:
        files.setdefault(rank, folder / f"rank_{rank}" / f"*{SUFFIX}")
    return Reader(files, strategy, stored.checkpoint if stored else None)
