"""The price list of a model on a cluster.

A search asks for many splits of one layout, so blocks, stages and ranks are priced once each.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from itertools import groupby
from typing import NamedTuple
from weakref import proxy

from pipesim.cost.blocks import Block, Redo, make_block
from pipesim.cost.buckets import Runs, stage_sync
from pipesim.cost.evidence import error_bars, notes
from pipesim.cost.kernels import peak_flops
from pipesim.cost.network import Group
from pipesim.cost.operators import Tally
from pipesim.cost.parts import tally_layer
from pipesim.cost.parts.ends import tally_embedding, tally_head
from pipesim.cost.replicas import Replicas, Share
from pipesim.cost.setup import FP32_BYTES, Setup
from pipesim.cost.shared_head import with_shared_head
from pipesim.cost.stages import stage_cost
from pipesim.cost.state import rank_cost
from pipesim.cost.table import Costs, ErrorBars, PassTime, RankCost, Send, StageCost, StageSync
from pipesim.model.layers import LayerSpec
from pipesim.spec.job import Job, Workload
from pipesim.spec.profiles import Framework

CACHED_LAYOUTS = 256


class Contents(NamedTuple):
    """What a stage holds. `layers` numbers each layer's kind."""

    layers: bytes
    recomputed: int
    has_embedding: bool
    has_head: bool
    shares_table: bool  # it has the head, and the embedding is on the same rank


class Ending(NamedTuple):
    """What the last stage has after its layers, and which of that are heads, and which layers."""

    runs: list[tuple[Block, int]]
    heads: list[tuple[Block, int]]
    layers: list[tuple[Block, int]]


def price_workload(job: Job, work: Workload, layers: Sequence[LayerSpec] | None) -> Costs:
    prices, placement = layout_prices(job, work), job.placement
    contents = list(prices.contents(work, placement, layers))
    if 0 in job.held_by(placement[-1]):  # if only as a copy for another route
        contents[-1] = contents[-1]._replace(shares_table=True)
    syncs = list(map(prices.sync, contents))
    on_rank: list[list[Contents]] = [[] for _ in range(job.shape.ranks)]
    incoming = [0] * job.shape.ranks
    for stage, holders in enumerate(prices.holders(job.routes)):
        if len(holders) > 1:
            copies = prices.sum_of_copies(contents[stage], tuple(sorted(holders)))
            syncs[stage] = replace(syncs[stage], copies=copies)
        for rank, links in holders.items():
            on_rank[rank].append(contents[stage])
            incoming[rank] += links
    buffers = job.shape.microbatches if job.framework.keeps_receive_buffers else 1
    accumulates = job.shape.microbatches > 1 or job.framework.keeps_gradient_buffers
    ends = placement[-1 if contents[-1].shares_table else 0], placement[-1]
    carried = (job.shape.splits > 1) * job.work.seq_len / work.seq_len  # type: ignore[union-attr]
    tied_s, tied_bytes = prices.tied_exchange(*ends)
    return Costs(
        variants=(tuple(map(prices.stage, contents, prices.sends(placement))),),
        syncs=tuple(syncs),
        ranks=tuple(
            prices.rank(tuple(stages), links * buffers, accumulates, carried)
            for stages, links in zip(on_rank, incoming, strict=True)
        ),
        overlap_reduce=prices.replicas.overlaps_reduction,
        overlap_gather=work.dp_overlap,
        tied_exchange_s=tied_s,
        tied_exchange_bytes=tied_bytes,
        tokens=job.shape.microbatches * work.dp * work.micro_batch * work.seq_len,
        ideal_s=job.shape.microbatches * prices.ideal_s,
        error_bars=prices.error_bars,
        notes=prices.notes,
    )


def price_passes(job: Job, work: Workload, layers: Sequence[LayerSpec]) -> list[StageCost]:
    """Of stages on one rank that `layers` fill, for a search that needs nothing else."""
    prices = layout_prices(job, work)
    contents = prices.contents(work, job.placement, layers)
    return list(map(prices.stage, contents, prices.sends(job.placement)))


def layout_prices(job: Job, work: Workload) -> LayoutPrices:
    recompute = "selective" if work.recompute == "selective" else "none"
    unsplit = replace(work, layers_per_stage=(), balance=False, recompute=recompute)  # type: ignore[arg-type]
    return _layout_prices(unsplit, job.framework, job.shape.ranks)


class LayoutPrices:
    """The prices that do not depend on where a model is cut, and a memory of those that do."""

    def __init__(self, work: Workload, framework: Framework, ranks: int) -> None:
        self.setup = setup = Setup(work, framework, ranks)
        self.replicas = Replicas(setup)
        self.spec = spec = work.spec
        self._tallies = [tally_layer(setup, kind) for kind in spec.kinds]
        self.embedding = self._lookup(tally_embedding(setup, spec.embedding))
        self.message_bytes = setup.own_hidden_bytes * work.interleave_num * spec.streams
        # Per instance and by a weak reference, so that they are freed as soon as it is dropped.
        own, weak = LayoutPrices, proxy(self)
        self._ending = cache(partial(own._ending_blocks, weak))
        self._block = cache(partial(own._layer_block, weak))
        self.stage, self.sync = cache(partial(own._stage, weak)), cache(partial(own._sync, weak))
        self.rank, self.sends = cache(partial(own._rank, weak)), cache(partial(own._sends, weak))
        self.holders = cache(partial(own._holders, weak))

    def contents(
        self, work: Workload, placement: tuple[int, ...], layers: Sequence[LayerSpec] | None = None
    ) -> Iterator[Contents]:
        everywhere = self.setup.vocab_ranks > 1
        shares_table = everywhere or placement[0] == placement[-1]
        start, last = 0, len(placement) - 1
        kinds = bytes(map(self.spec.kinds.index, layers)) if layers else self.spec.kind_of_layer
        for stage, count in enumerate(work.layers_per_stage):
            own, is_last = kinds[start : start + count], everywhere or stage == last
            recomputed = work.recomputed_layers(stage)
            yield Contents(
                own, recomputed, everywhere or stage == 0, is_last, is_last and shares_table
            )
            start += count

    def runs(self, contents: Contents) -> Runs:
        first = [(self.embedding, 1)] * contents.has_embedding
        last = self._ending(contents.shares_table).runs if contents.has_head else []
        return first + self._layer_runs(contents) + last

    @cached_property
    def error_bars(self) -> ErrorBars | None:
        return error_bars(self.setup)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return notes(self.setup)

    @cached_property
    def ideal_s(self) -> float:
        """One micro-batch's model FLOPs, spread over the pipeline, at the peak rate."""
        setup, spec = self.setup, self.spec
        tallies = [self._tallies[kind] for kind in spec.kind_of_layer]
        tallies += [tally_layer(setup, layer) for layer in spec.predictions]
        tallies += [tally_head(setup, spec.head)] * (1 + len(spec.predictions)) * setup.vocab_ranks
        frozen = setup.work.frozen_layers
        flops = sum(tally.flops for tally in tallies[:frozen])
        for tally in tallies[frozen:]:  # a product has two gradients, or one if it is frozen
            flops += 2 * tally.flops + (tally.flops if tally.trains else tally.core_flops)
        flops *= setup.work.interleave_num
        return flops / setup.ranks / peak_flops(setup.work.accelerator, setup.work.dtype)

    def tied_exchange(self, first_rank: int, last_rank: int) -> tuple[float, float]:
        """Seconds and bytes."""
        setup = self.setup
        has_copy = self.spec.head.tied or self.spec.predictions
        if not (has_copy and setup.work.trains_embedding) or first_rank == last_rank:
            return 0.0, 0.0
        table = self.replicas.share(self.embedding.tensors[:1])
        scattered = setup.work.zero >= 2 or setup.framework.exchanges_tied_shards
        elements = self.replicas.own_elements(table) if scattered else sum(table)
        size = elements * (FP32_BYTES if setup.framework.fp32_reductions else setup.gradient_bytes)
        same_node = setup.network.send(size, first_rank, last_rank).port == "node"
        return setup.network.seconds("all_reduce", size, Group(2, 1 + same_node)), size

    def sum_of_copies(self, contents: Contents, holders: tuple[int, ...]) -> Send:
        """It follows the reduction over replicas, so under ZeRO a device sums only its shard."""
        setup = self.setup
        share = Share.total((block.share, count) for block, count in self.runs(contents))
        scattered = setup.work.zero >= 2 or setup.framework.scatters_gradients
        size = setup.reduce_bytes * (self.replicas.own_elements(share) if scattered else sum(share))
        same_node = setup.network.send(size, holders[0], holders[-1]).port == "node"
        group = Group(len(holders), len(holders) if same_node else 1)
        return Send(setup.network.seconds("all_reduce", size, group), group.port, size)

    def _layer_block(self, kind: int, recomputed: bool, is_first_stage: bool) -> Block:
        """Only torch knows past the first stage that a received activation needs no gradient."""
        tally = self._tallies[kind]
        if not tally.adapts and (is_first_stage or self.setup.framework.family == "torch"):
            return _forward_only(make_block(tally, self.replicas))
        return self._stored(tally, recomputed)

    def _lookup(self, tally: Tally) -> Block:
        block = make_block(tally, self.replicas)
        return block if tally.trains else _forward_only(block)

    def _stored(self, tally: Tally, recomputed: bool = False) -> Block:
        work = self.setup.work
        otherwise: Redo = "selective" if work.recompute == "selective" else "none"
        return make_block(tally, self.replicas, "full" if recomputed else otherwise, work.offload)

    def _ending_blocks(self, shares_table: bool) -> Ending:
        """Each depth of prediction looks up the next tokens, and runs its layer and the head."""
        setup, spec = self.setup, self.spec
        head = tally_head(setup, spec.head)
        if shares_table and spec.head.tied:
            head.tensors.pop()
        runs = [(make_block(head, self.replicas), 1)]
        ending = Ending(runs, runs.copy(), [])
        for depth, layer in enumerate(spec.predictions):
            lookup, own = tally_embedding(setup, spec.embedding), tally_layer(setup, layer)
            again = tally_head(setup, replace(spec.head, norm=None))
            again.tensors, again.tuned = [], []
            if depth or shares_table or spec.head.tied:  # else it needs a copy of the table
                lookup.tensors.clear()
            if depth and spec.predictions_tied:
                own.tensors, own.tuned = [], []
            ending.layers.append((self._stored(own), 1))
            ending.heads.append((make_block(again, self.replicas), 1))
            runs += [(self._lookup(lookup), 1), ending.layers[-1], ending.heads[-1]]
        runs.append(runs.pop(0))  # the main loss comes last
        return ending

    def _layer_runs(self, contents: Contents) -> list[tuple[Block, int]]:
        layers, cut = contents.layers, contents.recomputed
        has_frozen_start = contents.has_embedding and self.setup.work.frozen_layers > 0
        return [
            (self._block(kind, recomputed, has_frozen_start), len(list(run)))
            for part, recomputed in ((layers[:cut], True), (layers[cut:], False))
            for kind, run in groupby(part)
        ]

    def _stage(self, contents: Contents, sends: tuple[Send, Send]) -> StageCost:
        heads = self._ending(contents.shares_table).heads if contents.has_head else []
        if self.setup.vocab_ranks == 1:
            cost = stage_cost(self.setup, self.runs(contents), heads, sends)
            if not (self.setup.work.ep_overlap and contents.layers):
                return cost
            share = 1 - 1 / len(contents.layers)
            return replace(cost, freed_in_pair=share * cost.held.activations)
        layers = stage_cost(self.setup, self.runs(contents._replace(has_head=False)), [], sends)
        return with_shared_head(self.setup, layers, stage_cost(self.setup, heads, heads, sends))

    def _sync(self, contents: Contents) -> StageSync:
        return stage_sync(self.replicas, self.runs(contents), contents.has_embedding)

    def _rank(
        self, stages: tuple[Contents, ...], receive_buffers: int, accumulates: bool, pieces: float
    ) -> RankCost:
        """Between the backwards of a cut sequence, one stage carries its keys' and values'
        gradients. The sequence is as long as `pieces` of the piece that is priced."""
        runs = [run for contents in stages for run in self.runs(contents)]
        layers = [run for contents in stages for run in self._layer_runs(contents)]
        layers += [r for c in stages if c.has_head for r in self._ending(c.shares_table).layers]
        buffer_bytes = receive_buffers * self.message_bytes
        if pieces:
            each = max(sum(self._tallies[k].key_value_bytes for k in c.layers) for c in stages)
            buffer_bytes += pieces * self.setup.work.interleave_num * each
        return rank_cost(self.replicas, runs, layers, buffer_bytes, accumulates)

    def _sends(self, placement: tuple[int, ...]) -> list[tuple[Send, Send]]:
        """For each stage, its message to the next stage and to the one before."""
        links = [Send(), *map(cache(self._send), placement, placement[1:]), Send()]
        return list(zip(links[1:], links, strict=False))

    def _holders(self, routes: tuple[tuple[int, ...], ...]) -> list[dict[int, int]]:
        """For each stage, the ranks that hold it, with the number of its links to other ranks."""
        holders: list[dict[int, int]] = [{} for _ in routes[0]]
        for route in routes:
            for own, rank, sends in zip(holders, route, self.sends(route), strict=True):
                own[rank] = sum(send.port is not None for send in sends)
        return holders

    def _send(self, sender: int, receiver: int) -> Send:
        setup, size = self.setup, self.message_bytes
        if sender == receiver:
            return Send()
        if setup.sequence_parallel or not setup.framework.splits_messages:
            return setup.network.send(size, sender, receiver)
        send = setup.network.send(size / setup.work.tp, sender, receiver)
        gather_s = setup.network.seconds("all_gather", size, setup.tensor_group)
        return send._replace(seconds=send.seconds + gather_s)


def _forward_only(block: Block) -> Block:
    """Below the first trained parameter nothing is saved, and there is no backward."""
    return replace(
        block,
        times=(block.times[0], *[PassTime()] * 3),
        hidden_in_pair_s=(0.0, 0.0),
        held_bytes=0.0,
        kept_bytes=0.0,
        # Its values live only until the next operator has read them, about half at a time.
        scratch_bytes=(block.scratch_bytes[0] + block.held_bytes / 2, 0.0, 0.0, 0.0),
        exchanges=(block.exchanges[0], (), (), ()),
    )


_layout_prices = lru_cache(CACHED_LAYOUTS)(LayoutPrices)
