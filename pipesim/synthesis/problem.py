"""What a schedule has to achieve, as arrays: the time and memory of each pass, and the limits."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from pipesim.cost.table import Costs, StageSync
from pipesim.errors import ScenarioError
from pipesim.graph.tasks import DIRECTION, Kind
from pipesim.schedule.actions import KIND, MICROBATCH, STAGE, Pass, Schedule, passes
from pipesim.sim.durations import Floats, seconds_table
from pipesim.sim.memory import bytes_change, pass_bytes
from pipesim.spec.job import Job

_ROUNDING = 1e-12  # of a rank's room, so that a sum of floats that just fits is seen to fit
_SPARE_BYTES = 64  # more than that rounding, so that what fits here fits the device


@dataclass(frozen=True, eq=False)
class Problem:
    """`seconds`, `change` and `need` are indexed by `Pass`, stage and micro-batch."""

    placement: tuple[int, ...]
    seconds: Floats
    hidden_s: Floats  # as `seconds`: the part that a pass saves if it is one of a pair
    send_s: Floats  # by direction (forward first), sending stage and micro-batch
    busiest_port_s: float  # the time of all the messages that leave one rank by one port
    change: Floats  # the bytes that a pass leaves behind, or frees
    need: Floats  # the free bytes that it needs to run
    room: Floats  # by rank: the bytes that passes may use
    opening_s: float  # before the first forward
    closing_s: Floats  # by rank: the least time from its last pass to the end of its step
    together: bool  # whether ranks step together; if not, a step is the longest span of one rank

    @property
    def ranks(self) -> int:
        return len(self.room)

    @property
    def stages(self) -> int:
        return len(self.placement)

    @property
    def microbatches(self) -> int:
        return int(self.seconds.shape[2])

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, home in enumerate(self.placement) if home == rank]

    def peaks(self, schedule: Schedule) -> Floats:
        """By rank, the most bytes that the schedule's passes use."""
        slots = [(row[:, KIND], row[:, STAGE], row[:, MICROBATCH]) for row in schedule.rows]
        return np.array(
            [(self.change[at].cumsum() - self.change[at] + self.need[at]).max() for at in slots]
        )

    def fits(self, schedule: Schedule) -> bool:
        return bool((self.peaks(schedule) <= self.room).all())


def pose(job: Job, costs: Costs) -> Problem:
    """If a rank cannot hold even one micro-batch, it is given the room for one."""
    variant_of = costs.variants_of(job.shape.microbatches).tolist()

    def by_microbatch(table: Floats) -> Floats:
        """From values by variant, stage and kind to values by kind, stage and micro-batch."""
        return np.transpose(table[variant_of])

    by_kind = by_microbatch(seconds_table(costs))
    seconds = by_kind[list(Pass)]
    hidden_s = by_microbatch(costs.table(lambda cost: cost.hidden_in_pair_s))[DIRECTION[list(Pass)]]
    change, need = (by_microbatch(table.sum(axis=3)) for table in pass_bytes(costs))
    if job.max_in_flight is not None:
        # Recomputed or gathered inputs can make a pending weight gradient hold more than its
        # forward. It counts as one micro-batch all the same, or ZB-H1 would exceed `pp`.
        held = change[Pass.FORWARD]
        change = bytes_change(held, np.minimum(-change[Pass.WEIGHT_GRAD], held))
        need = np.maximum(change, 0.0)  # a budget of activations leaves out workspace
    overlaps_gather = costs.overlap_gather and any(sync.gather_s for sync in costs.syncs)
    problem = Problem(
        placement=job.placement,
        seconds=seconds,
        hidden_s=np.minimum(hidden_s, seconds),
        send_s=by_kind[[Kind.SEND_ACTIVATION, Kind.SEND_GRADIENT]],
        busiest_port_s=_busiest_port_s(job, costs, variant_of),
        change=change,
        need=need,
        room=_room(job, costs, change[Pass.FORWARD]),
        opening_s=costs.syncs[0].gather_lead_s if overlaps_gather else 0.0,
        closing_s=_closing_s(job, costs, seconds.max(axis=(0, 2))),
        together=job.sync_optimizer,
    )
    least = problem.peaks(one_at_a_time(problem))
    return replace(problem, room=np.maximum(problem.room, least) * (1 + _ROUNDING))


def one_at_a_time(problem: Problem) -> Schedule:
    """The order that needs the least memory: a micro-batch finishes before the next one starts."""
    rows = []
    for rank in range(problem.ranks):
        stages, each = problem.stages_of(rank), np.arange(problem.microbatches)[:, None]
        kinds = np.tile(np.repeat([Pass.FORWARD, Pass.BACKWARD], len(stages)), len(each))
        rows.append(passes(kinds, stages + stages[::-1], each))
    return Schedule.of(rows)


def _room(job: Job, costs: Costs, held: Floats) -> Floats:
    if job.max_in_flight is None:
        return np.array(
            [
                np.inf
                if rank.allocatable_bytes is None
                else rank.allocatable_bytes - sum(rank.static_bytes.values()) - _SPARE_BYTES
                for rank in costs.ranks
            ]
        )
    if job.max_in_flight < 1:
        raise ScenarioError(
            f"{job.max_in_flight:g} leaves no room for one micro-batch; give 1 or more "
            f"(1F1B needs pp = {job.shape.ranks})",
            key=f"{job.key}.max_in_flight",
        )
    shares = [held[job.stages_of(rank)].sum(axis=0).max() for rank in range(job.shape.ranks)]
    return np.array([job.max_in_flight * share for share in shares])


def _busiest_port_s(job: Job, costs: Costs, variant_of: list[int]) -> float:
    load_s: dict[tuple[int, str], float] = defaultdict(float)
    for variant, count in Counter(variant_of).items():
        for rank, cost in zip(job.placement, costs.variants[variant], strict=True):
            for send in (cost.send_activation, cost.send_gradient):
                if send.port:
                    load_s[rank, send.port] += count * send.seconds
    return max(load_s.values(), default=0.0)


def _closing_s(job: Job, costs: Costs, longest_pass_s: Floats) -> Floats:
    reduce_s, update_s = np.zeros((2, job.shape.ranks))
    for rank, cost in enumerate(costs.ranks):
        stages = job.stages_of(rank)
        exposed = [
            _exposed_s(costs.syncs[stage], longest_pass_s[stage], costs.overlap_reduce)
            for stage in stages
        ]
        reduce_s[rank] = min(exposed) if costs.overlap_reduce else sum(exposed)
        gather_s = 0 if costs.overlap_gather else sum(costs.syncs[s].gather_s for s in stages)
        update_s[rank] = cost.update_s + gather_s
    if job.placement[0] != job.placement[-1]:
        reduce_s[[job.placement[0], job.placement[-1]]] += costs.tied_exchange_s
    closing_s: Floats = reduce_s + (update_s.max() if job.sync_optimizer else update_s)
    return closing_s


def _exposed_s(sync: StageSync, backward_s: float, overlaps: bool) -> float:
    """How long a stage's reductions outlast its final backward."""
    end_s = 0.0
    for bucket in sync.buckets:
        end_s = max(end_s, (bucket.ready_share if overlaps else 1.0) * backward_s) + bucket.seconds
    return max(0.0, end_s - backward_s)
