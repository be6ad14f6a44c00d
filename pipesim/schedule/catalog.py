"""The named schedules. Adding one means writing a generator and listing it here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from pipesim.errors import ScenarioError
from pipesim.schedule import blocking, classic, looped, v_shaped, zero_bubble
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


FAMILIES: dict[str, Family] = {
    "gpipe": Family(
        "every forward, then every backward", classic.gpipe, exchanges=blocking.one_at_a_time
    ),
    "1f1b": Family(
        "one forward, one backward: GPipe's bubble with at most pp micro-batches in flight",
        classic.one_f_one_b,
        exchanges=blocking.megatron_one_f_one_b,
    ),
    "interleaved": Family(
        "1F1B over several chunks a rank: a smaller bubble for more transfers",
        classic.interleaved,
        chunks=2,
        any_chunks=True,
        grouped=True,
        exchanges=blocking.megatron_interleaved,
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
    "dualpipe-v": Family(
        "a V that pairs forwards with backwards, so that each hides the other's expert traffic",
        v_shaped.dualpipe_v,
        placement=v_placement,
        chunks=2,
    ),
}


def blocking_obstacle(name: str, shape: Shape) -> str | None:
    """Why the schedule has no known order of blocking sends and receives, if it has none."""
    family = FAMILIES.get(name)
    if family is None or family.exchanges is None:
        known = ", ".join(key for key, other in FAMILIES.items() if other.exchanges)
        return f"{name} has no known order of blocking sends and receives (only {known} do)"
    if family.grouped and shape.chunks > 1 and (refusal := shape.megatron_refusal):
        return f"blocking transfers follow Megatron's calls, and {refusal}"
    return None


def generate(name: str, shape: Shape, blocks: bool = False) -> Schedule:
    """The named schedule, with its order of sends and receives if transfers block."""
    if blocks and (obstacle := blocking_obstacle(name, shape)):
        raise ScenarioError(f"{obstacle}; use async", key="transfers")
    family = FAMILIES[name]
    schedule = family.generate(shape)
    if blocks and family.exchanges:
        return replace(schedule, exchanges=family.exchanges(schedule, shape))
    return schedule
