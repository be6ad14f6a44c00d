"""One schedule on one layout, with every default filled in: what the lower layers work from."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from pipesim.model.layers import ModelSpec, with_frozen
from pipesim.schedule.actions import Route, Schedule
from pipesim.schedule.catalog import FAMILIES
from pipesim.schedule.shape import Shape
from pipesim.spec import techniques
from pipesim.spec.document import DirectCosts, Dtype, Recompute
from pipesim.spec.layer_costs import LayerCosts
from pipesim.spec.model import Model
from pipesim.spec.profiles import Accelerator, Framework
from pipesim.spec.what_if import WhatIf


@dataclass(frozen=True)
class Workload:
    """A model on a cluster. Where a value is None, the framework's profile decides."""

    model: Model
    accelerator: Accelerator
    devices_per_node: int
    network_gbit: float

    tp: int
    cp: int
    ep: int
    etp: int | None  # read `expert_tp`, which has the default
    dp: int
    dispatcher: techniques.Dispatcher
    ep_overlap: bool
    cp_kind: techniques.ContextKind
    vocab_parallel: bool
    zero: int
    zero_group: int | None
    zero_threshold_kib: float
    bucket_mib: float | None
    bucket_ends: tuple[int, ...] | None
    sequence_parallel: bool
    tp_overlap: bool
    dp_overlap: bool
    interleave_num: int

    seq_len: int
    micro_batch: int
    dtype: Dtype
    gradient_dtype: Dtype | None
    reduce_dtype: Dtype | None
    moment_dtype: Dtype
    master_dtype: Dtype | Literal["none"] | None
    offload: float
    flash_attention: bool
    fused_loss: techniques.LossFusion | None
    loss_chunks: int
    dropout: bool | None
    expert_imbalance: float | None
    expert_capacity: float | None
    expert_padding: bool
    grouped_gemm: bool
    fp8_recipe: techniques.Fp8Recipe
    cuda_graphs: tuple[techniques.GraphedModule, ...]
    recompute_modules: tuple[techniques.RecomputedModule, ...]
    offload_modules: tuple[techniques.OffloadedModule, ...]
    offload_optimizer: bool
    optimizer: techniques.Optimizer
    compile: bool
    release: str | None
    lora: techniques.Lora | None
    frozen_layers: int

    layers_per_stage: tuple[int, ...]
    balance: bool  # the split is even for now, and a search is to replace it
    recompute: Recompute  # that search also replaces "auto" with a count per stage

    documents: tuple[int, ...] = ()  # the lengths of those packed into each whole sequence
    earlier_tokens: int = 0  # of the sequence, if `seq_len` is only a piece of it
    unexplained_gib: float = 0.0  # on every device, of whatever kind

    @property
    def spec(self) -> ModelSpec:
        """The model's layers, among which a frozen one is of another kind."""
        return with_frozen(self.model.spec, self.frozen_layers)

    @property
    def rank_devices(self) -> int:
        """The devices at one position of the pipeline, over all replicas."""
        return self.tp * self.cp * self.dp

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def expert_replicas(self) -> int:
        """The devices of a rank that hold the same slice of the same experts."""
        return self.rank_devices // (self.ep * self.expert_tp)

    @property
    def recomputed_counts(self) -> tuple[int, ...]:
        return tuple(map(self.recomputed_layers, range(len(self.layers_per_stage))))

    @property
    def stated_recompute(self) -> str | list[int]:
        """As a scenario would write it."""
        if not isinstance(counts := self.recompute, tuple):
            return counts
        is_full = counts == self.layers_per_stage
        return "none" if not any(counts) else "full" if is_full else list(counts)

    def has_dropout(self, framework: Framework) -> bool:
        usual = framework.dropout and not self.model.gated_mlp
        return usual if self.dropout is None else self.dropout

    def master_bytes(self, framework: Framework) -> int:
        """For a parameter, beside the weight that the passes use."""
        if self.dtype == "fp32" or self.master_dtype == "none":
            return 0
        if self.master_dtype:
            return 4 if self.master_dtype == "fp32" else 2
        # 16-bit moments take Megatron's precision-aware Adam, which keeps only what bf16 cuts off.
        is_aware = framework.is_current_megatron and self.moment_dtype != "fp32" and self.zero == 1
        return 2 if is_aware and self.dtype == "bf16" else 4

    def stores_fp8_weights(self, framework: Framework) -> bool:
        """Whether Megatron runs it with --fp8-param-gather, and so keeps no 16-bit weights."""
        is_wanted = self.dtype == "fp8" and not framework.fp8_weight_copies
        is_allowed = self.zero > 0 and self.optimizer == "adam"
        is_allowed &= self.fp8_recipe == "delayed" or not self.offload_optimizer
        return framework.family == "megatron" and is_wanted and is_allowed

    @property
    def trains_embedding(self) -> bool:
        return not (self.lora or self.frozen_layers)

    @property
    def is_open(self) -> bool:
        return self.balance or self.recompute == "auto"

    def layers_of(self, stage: int) -> range:
        ends = list(accumulate(self.layers_per_stage[: stage + 1]))
        return range(ends[-1] - self.layers_per_stage[stage], ends[-1])

    def recomputed_layers(self, stage: int) -> int:
        """How many of the stage's first layers are fully recomputed."""
        if isinstance(self.recompute, tuple):
            return self.recompute[stage]
        return self.layers_per_stage[stage] if self.recompute == "full" else 0


@dataclass(frozen=True)
class Job:
    label: str
    key: str  # where the schedule stands in the scenario, for messages
    schedule: str | Schedule  # a name, or the user's own
    shape: Shape
    placement: Route  # the rank of each stage; if it is held twice, that of one of the `routes`
    max_in_flight: float | None
    blocking: bool
    sync_optimizer: bool
    framework: Framework
    work: Workload | DirectCosts
    what_if: WhatIf
    warnings: tuple[str, ...] = ()
    balanced_pieces: bool = False  # a sequence's pieces have equal cost, and not equal length
    layer_costs: LayerCosts | None = None  # given directly, and still to be balanced

    @property
    def routes(self) -> tuple[Route, ...]:
        """The ways that micro-batches take through the ranks, from that of the first."""
        if isinstance(self.schedule, Schedule):
            return self.schedule.routes
        if (family := FAMILIES.get(self.schedule)) and family.two_way:
            return tuple(sorted((self.placement, self.placement[::-1])))
        return (self.placement,)

    @property
    def route_of_microbatch(self) -> list[int]:
        if isinstance(self.schedule, Schedule):
            return [self.routes.index(tuple(route)) for route in self.schedule.homes.T.tolist()]
        count, routes = self.shape.microbatches, len(self.routes)
        return [microbatch * routes // count for microbatch in range(count)]

    def held_by(self, rank: int) -> list[int]:
        """The stages whose weights the rank has, on any route."""
        return sorted({s for route in self.routes for s, home in enumerate(route) if home == rank})

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, home in enumerate(self.placement) if home == rank]


def even_split(layers: int, stages: int) -> tuple[int, ...]:
    """Earlier stages take the remainder, since the last also has the output head."""
    share, rest = divmod(layers, stages)
    return tuple(share + (stage < rest) for stage in range(stages))
