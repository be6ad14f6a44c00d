"""Blocks put together into a stage: times add up, and the peak comes from walking through them."""

from __future__ import annotations

from pipesim.cost.buckets import Runs
from pipesim.cost.setup import Setup
from pipesim.cost.table import Bytes, PassTime, Send, StageCost
from pipesim.schedule.actions import HELD_CHANGE, KEPT_CHANGE, Pass


def stage_cost(setup: Setup, runs: Runs, heads: Runs, sends: tuple[Send, Send]) -> StageCost:
    """`heads` are those of `runs` that end in a loss; what they hold counts as logits."""
    forward, backward, input_grad, weight_grad = (_pass_time(setup, runs, kind) for kind in Pass)
    (held, kept), (head_held, head_kept) = _bytes(runs), _bytes(heads)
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


def _bytes(runs: Runs) -> tuple[float, float]:
    held = sum(count * block.held_bytes for block, count in runs)
    return held, sum(count * block.kept_bytes for block, count in runs)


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
