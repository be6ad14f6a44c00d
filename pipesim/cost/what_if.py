"""Applies a scenario's what-ifs to its price list, so that every search sees them too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from pipesim.cost.table import Costs, PassTime, Send, StageCost
from pipesim.spec.job import Job, Workload
from pipesim.spec.what_if import SlowLink, StageExtra
from pipesim.units import BYTES_PER_GBIT, GIB

Pricer = Callable[[Job], Costs]


def price_with_what_ifs(job: Job, price_uniform: Pricer) -> Costs:
    costs = _with_lengths(job, lambda job: _with_accelerators(job, price_uniform))
    for extra in job.what_if.stages:
        costs = _with_extra(costs, job, extra)
    for change in job.what_if.ranks:
        costs = _slowed(costs, job, change.rank, 1 / change.speed)
    for link in job.what_if.links:
        costs = _with_link(costs, job, link)
    return costs


def _with_lengths(job: Job, price: Pricer) -> Costs:
    if not isinstance(work := job.work, Workload):
        return price(job)
    if not (lengths := job.what_if.sequences(work.seq_len, job.shape.microbatches)):
        return price(job)
    uses = Counter(sorted(lengths, key=sum, reverse=True))  # the longest sizes the buffers
    works = (replace(work, seq_len=sum(each), documents=each * (len(each) > 1)) for each in uses)
    priced = [price(replace(job, work=each)) for each in works]
    shares = [
        (costs, uses[length] / len(lengths)) for costs, length in zip(priced, uses, strict=True)
    ]
    variant_of = {length: variant for variant, length in enumerate(uses)}
    return replace(
        priced[0],
        variants=tuple(costs.stages for costs in priced),
        variant_of_microbatch=tuple(
            variant_of[lengths[n % len(lengths)]] for n in range(job.shape.microbatches)
        ),
        tokens=round(sum((costs.tokens or 0) * share for costs, share in shares)),
        ideal_s=sum((costs.ideal_s or 0) * share for costs, share in shares),
    )


def _with_accelerators(job: Job, price: Pricer) -> Costs:
    """Each rank's figures come from pricing the whole job on that rank's accelerator."""
    own = {change.rank: change.accelerator for change in job.what_if.ranks if change.accelerator}
    if not own or not isinstance(work := job.work, Workload):
        return price(job)
    of_rank = [own.get(rank, work.accelerator) for rank in range(job.shape.ranks)]
    priced = {
        accelerator: price(replace(job, work=replace(work, accelerator=accelerator)))
        for accelerator in dict.fromkeys(of_rank)
    }
    by_rank = [priced[accelerator] for accelerator in of_rank]
    return replace(
        by_rank[0],
        variants=(tuple(by_rank[rank].stages[s] for s, rank in enumerate(job.placement)),),
        syncs=tuple(by_rank[rank].syncs[s] for s, rank in enumerate(job.placement)),
        ranks=tuple(costs.ranks[rank] for rank, costs in enumerate(by_rank)),
        tied_exchange_s=max(costs.tied_exchange_s for costs in priced.values()),
        ideal_s=len(by_rank) / sum(1 / (costs.ideal_s or 1) for costs in by_rank),  # peaks add up
        notes=tuple(dict.fromkeys(note for costs in priced.values() for note in costs.notes)),
    )


def _with_extra(costs: Costs, job: Job, extra: StageExtra) -> Costs:
    stage = extra.stage % len(job.placement)
    numbers: dict[tuple[int, tuple[float, ...]], int] = {}  # of each variant and what it gains
    variant_of = tuple(
        numbers.setdefault((variant, extra.at(microbatch)), len(numbers))
        for microbatch, variant in enumerate(costs.variants_of(job.shape.microbatches).tolist())
    )

    def loaded(cost: StageCost, forward_s: float, backward_s: float, gib: float) -> StageCost:
        added_s = (forward_s, backward_s, backward_s / 2, backward_s / 2)
        forward, backward, input_grad, weight_grad = (
            time._replace(compute_s=time.compute_s + seconds / job.shape.splits)
            for time, seconds in zip(cost.times, added_s, strict=True)
        )
        held, kept = (
            part._replace(activations=part.activations + gib * GIB / job.shape.splits)
            for part in (cost.held, cost.kept_for_weight)
        )
        times = (forward, backward, input_grad, weight_grad)
        return replace(cost, times=times, held=held, kept_for_weight=kept)

    variants = tuple(
        tuple(loaded(c, *more) if s == stage else c for s, c in enumerate(costs.variants[variant]))
        for variant, more in numbers
    )
    ranks = list(costs.ranks)
    if extra.weights_gib:
        rank = job.placement[stage]
        static = dict(ranks[rank].static_bytes)
        static["weights"] += extra.weights_gib * GIB
        ranks[rank] = replace(ranks[rank], static_bytes=static)
    return replace(costs, variants=variants, variant_of_microbatch=variant_of, ranks=tuple(ranks))


def _slowed(costs: Costs, job: Job, rank: int, factor: float) -> Costs:
    """A slow device computes for longer; its links keep their rate."""

    def longer(time: PassTime) -> PassTime:
        own = ("compute_s", "recompute_s", "host_s")
        return time._replace(**{part: getattr(time, part) * factor for part in own})

    def slow(cost: StageCost) -> StageCost:
        forward, backward, input_grad, weight_grad = map(longer, cost.times)
        return replace(cost, times=(forward, backward, input_grad, weight_grad))

    ranks = list(costs.ranks)
    ranks[rank] = replace(ranks[rank], update_s=ranks[rank].update_s * factor)
    slowed = _with_stages(costs, dict.fromkeys(job.stages_of(rank), slow))
    return replace(slowed, ranks=tuple(ranks))


def _with_link(costs: Costs, job: Job, link: SlowLink) -> Costs:
    def crosses(stage: int, other: int) -> bool:
        return tuple(sorted((job.placement[stage], job.placement[other]))) == link.between

    def seconds(usual_s: float, size_bytes: float) -> float:
        return link.latency_s + (
            size_bytes / (link.gbit * BYTES_PER_GBIT) if link.gbit else usual_s
        )

    def over_link(send: Send) -> Send:
        return send._replace(seconds=seconds(send.seconds, send.message_bytes))

    def slow_activation(cost: StageCost) -> StageCost:
        return replace(cost, send_activation=over_link(cost.send_activation))

    def slow_gradient(cost: StageCost) -> StageCost:
        return replace(cost, send_gradient=over_link(cost.send_gradient))

    boundaries = [stage for stage in range(len(job.placement) - 1) if crosses(stage, stage + 1)]
    costs = _with_stages(costs, dict.fromkeys(boundaries, slow_activation))
    costs = _with_stages(costs, dict.fromkeys([stage + 1 for stage in boundaries], slow_gradient))
    if costs.tied_exchange_s and crosses(0, -1):
        return replace(
            costs, tied_exchange_s=seconds(costs.tied_exchange_s, costs.tied_exchange_bytes)
        )
    return costs


def _with_stages(costs: Costs, changes: dict[int, Callable[[StageCost], StageCost]]) -> Costs:
    variants = tuple(
        tuple(
            changes[stage](cost) if stage in changes else cost for stage, cost in enumerate(stages)
        )
        for stages in costs.variants
    )
    return replace(costs, variants=variants)
