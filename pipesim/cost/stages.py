"""Blocks put together into a stage: times add up, and the peak comes from walking through them."""

from __future__ import annotations

from pipesim.cost.blocks import Block
from pipesim.cost.buckets import Runs
from pipesim.cost.setup import Setup
from pipesim.cost.table import Bytes, PassTime, Send, StageCost
from pipesim.schedule.actions import HELD_CHANGE, KEPT_CHANGE, Pass


def stage_cost(setup: Setup, runs: Runs, head: Block | None, sends: tuple[Send, Send]) -> StageCost:
    """`head` is the last of `runs`, if the stage has it; what it holds counts as logits."""
    forward, backward, input_grad, weight_grad = (_pass_time(setup, runs, kind) for kind in Pass)
    held = sum(count * block.held_bytes for block, count in runs)
    kept = sum(count * block.kept_bytes for block, count in runs)
    head_held, head_kept = (head.held_bytes, head.kept_bytes) if head else (0.0, 0.0)
    return StageCost(
        times=(forward, backward, input_grad, weight_grad),
        held=Bytes(held - head_held, head_held),
        kept_for_weight=Bytes(kept - head_kept, head_kept),
        scratch=(
            Bytes(workspace=_peak_rise(runs, Pass.FORWARD) - held),
            Bytes(workspace=_peak_rise(runs, Pass.BACKWARD)),
            Bytes(workspace=_peak_rise(runs, Pass.INPUT_GRAD)),
            Bytes(workspace=_peak_rise(runs, Pass.WEIGHT_GRAD)),
        ),
        hidden_in_pair_s=(
            sum(count * block.hidden_in_pair_s[0] for block, count in runs),
            sum(count * block.hidden_in_pair_s[1] for block, count in runs),
        ),
        send_activation=sends[0],
        send_gradient=sends[1],
    )


def _pass_time(setup: Setup, runs: Runs, kind: Pass) -> PassTime:
    scheduling = PassTime(host_s=setup.framework.pass_us * 1e-6)
    scaled = ([count * part for part in block.times[kind]] for block, count in runs)
    return PassTime(*map(sum, zip(scheduling, *scaled, strict=True)))


def _peak_rise(runs: Runs, kind: Pass) -> float:
    """The most that memory stands above its level at the start of the pass."""
    level = peak = 0.0
    for block, count in runs if kind == Pass.FORWARD else reversed(runs):
        held, kept = block.held_bytes, block.kept_bytes
        change = HELD_CHANGE.item(kind) * held + KEPT_CHANGE.item(kind) * kept
        within = block.scratch_bytes[kind] + held * (kind == Pass.FORWARD)
        peak = max(peak, level + max(0.0, (count - 1) * change) + max(within, change))
        level += count * change
    return max(peak, level)
