"""The named schedules. Adding one means writing a generator and listing it here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from pipesim.errors import ScenarioError
from pipesim.schedule import (
    blocking,
    classic,
    looped,
    low_memory_v,
    sequence_splits,
    v_shaped,
    vocabulary,
    zero_bubble,
)
from pipesim.schedule.actions import Exchanges, Schedule, looped_placement, v_placement
from pipesim.schedule.shape import Shape

AUTO = "auto"  # not in the catalog, since it is built for the costs and not from a shape
AUTO_CHUNKS = (1, 2)


@dataclass(frozen=True)
class Family:
    summary: str
    generate: Callable[[Shape], Schedule]
    placement: Callable[[int, int], tuple[int, ...]] = looped_placement
    chunks: int = 1  # the default
    any_chunks: bool = False
    grouped: bool = False  # whether it takes `group`
    exchanges: Callable[[Schedule, Shape], Exchanges] | None = None
    splits: int = 0  # the default number of pieces, if it takes `splits`
    two_way: bool = False  # whether half of the micro-batches take the placement in reverse
    pairs: bool = False  # whether it takes `Shape.paired`
    shares_vocabulary: Callable[[Shape], Schedule] | None = None  # its form for `vocab_parallel`
    obstacle: Callable[[Shape], str | None] = lambda shape: None  # why a shape has no valid order
    balances_pieces: bool = False  # by default; else they are of equal length

    @property
    def fits_csv(self) -> bool:
        """Whether torch can run it from a file: it knows no pieces or copies of a stage."""
        return not self.splits and not self.two_way


FAMILIES: dict[str, Family] = {
    "gpipe": Family(
        "every forward, then every backward", classic.gpipe, exchanges=blocking.one_at_a_time
    ),
    "1f1b": Family(
        "one forward, one backward: GPipe's bubble with at most pp micro-batches in flight",
        classic.one_f_one_b,
        exchanges=blocking.megatron_one_f_one_b,
        pairs=True,
        shares_vocabulary=vocabulary.shared_vocabulary,
    ),
    "interleaved": Family(
        "1F1B over several chunks a rank: a smaller bubble for more transfers",
        classic.interleaved,
        chunks=2,
        any_chunks=True,
        grouped=True,
        exchanges=blocking.megatron_interleaved,
        pairs=True,
    ),
    "interleaved-low-memory": Family(
        "MindSpore's interleaving: a shorter warm-up, which leaves transfers no slack",
        looped.low_memory_interleaved,
        chunks=2,
        any_chunks=True,
        grouped=True,
    ),
    "looped-bfs": Family(
        "GPipe over several chunks a rank: every micro-batch finishes a chunk before the next",
        looped.breadth_first,
        chunks=2,
        any_chunks=True,
    ),
    "zb-h1": Family(
        "1F1B with late weight gradients: a third of its bubble at its peak memory",
        zero_bubble.interleaved_zero_bubble,
    ),
    "zb-h2": Family(
        "no bubble if ranks step on their own, for twice the activations of 1F1B",
        zero_bubble.zb_h2,
    ),
    "interleaved-zb": Family(
        "ZB-H1 over several chunks a rank",
        zero_bubble.interleaved_zero_bubble,
        chunks=2,
        any_chunks=True,
        grouped=True,
    ),
    "zb-v": Family(
        "two chunks in a V with split backwards: almost no bubble at 1F1B's peak memory",
        v_shaped.zb_v,
        placement=v_placement,
        chunks=2,
    ),
    "v-half": Family(
        "ZB-V with about half the activations of 1F1B, and half its bubble",
        low_memory_v.v_half,
        placement=v_placement,
        chunks=2,
    ),
    "v-min": Family(
        "ZB-V with about a third of the activations of 1F1B; unequal passes make it idle",
        low_memory_v.v_min,
        placement=v_placement,
        chunks=2,
    ),
    "dualpipe-v": Family(
        "a V that pairs forwards with backwards, so that each hides the other's expert traffic",
        v_shaped.dualpipe_v,
        placement=v_placement,
        chunks=2,
    ),
    "dualpipe": Family(
        "DeepSeek-V3's paired passes, fed from both ends: every stage is held twice",
        v_shaped.dualpipe,
        two_way=True,
        obstacle=v_shaped.dualpipe_obstacle,
    ),
    "seq1f1b": Family(
        "1F1B over pieces of a sequence: a smaller bubble and less memory for long sequences",
        sequence_splits.seq1f1b,
        any_chunks=True,
        splits=2,
        obstacle=sequence_splits.seq1f1b_obstacle,
        balances_pieces=True,
    ),
    "seqpipe": Family(
        "MindSpore's pieces of a sequence, which interleave in groups of pp micro-batches",
        sequence_splits.seqpipe,
        any_chunks=True,
        splits=2,
    ),
    "seqvpp": Family(
        "seqpipe in groups of pp pieces, which hold less",
        sequence_splits.seqvpp,
        chunks=2,
        any_chunks=True,
        splits=2,
        obstacle=sequence_splits.seqvpp_obstacle,
    ),
    "seqsmartvpp": Family(
        "seqvpp with a shorter warm-up, which holds less again and leaves transfers no slack",
        sequence_splits.seqsmartvpp,
        chunks=2,
        any_chunks=True,
        splits=2,
        obstacle=sequence_splits.seqvpp_obstacle,
    ),
}


def blocking_obstacle(name: str, shape: Shape) -> str | None:
    """Why the schedule has no known order of blocking sends and receives, if it has none."""
    family = FAMILIES.get(name)
    if family is None or family.exchanges is None:
        known = ", ".join(key for key, other in FAMILIES.items() if other.exchanges)
        return f"{name} has no known order of blocking sends and receives (only {known} do)"
    if shape.vocab_parallel:
        return "vocab_parallel has no known order of blocking sends and receives"
    if family.grouped and shape.chunks > 1 and (refusal := shape.megatron_refusal):
        return f"blocking transfers follow Megatron's calls, and {refusal}"
    return None


def generate(name: str, shape: Shape, blocks: bool = False) -> Schedule:
    """The named schedule, with its order of sends and receives if transfers block."""
    if blocks and (obstacle := blocking_obstacle(name, shape)):
        raise ScenarioError(f"{obstacle}; use async", key="transfers")
    family = FAMILIES[name]
    if obstacle := family.obstacle(shape):
        raise ScenarioError(obstacle)
    schedule = ((shape.vocab_parallel and family.shares_vocabulary) or family.generate)(shape)
    if blocks and family.exchanges:
        return replace(schedule, exchanges=family.exchanges(schedule, shape))
    return schedule
