"""A tally of operators: their seconds, the bytes they keep, their parameters and their traffic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from pipesim.cost.network import Collective, Group
from pipesim.cost.setup import FP32_BYTES, Setup
from pipesim.model.parts import NormSpec

FORWARD, INPUT, WEIGHT = range(3)  # the phases of an operator
Cause = Literal["tensor", "context", "expert", "data"]
REPLAY_LAUNCHES = 2  # of a graph: the copy into its fixed input, and the replay
Split = Literal["columns", "rows", "none"]


class Tensor(NamedTuple):
    """A device's part of one parameter."""

    elements: float
    routed: bool = False  # of a routed expert, and so shared by fewer replicas
    partial: bool = False  # whole on each tensor-parallel device, with a part of the gradient
    whole: tuple[float, ...] = ()  # the shape of the unsplit matrix that it belongs to


class Exchange(NamedTuple):
    """A collective inside a pass. `overlap` of it hides, as far as `beside_s` of compute lasts."""

    cause: Cause
    phase: int
    collective: Collective
    payload_bytes: float
    group: Group
    beside_s: float = 0.0
    overlap: float = 0.0
    repeats: int = 1
    needs_whole_backward: bool = False  # the compute beside it is the backward's other half
    launches: float = 1
    seconds: float | None = None  # where a library has a way of its own


class Redone(NamedTuple):
    """The part of a forward that the backward repeats, and the bytes that this frees."""

    seconds: float = 0.0
    launches: float = 0.0
    awaited_launches: float = 0.0
    exchanges: tuple[Exchange, ...] = ()
    freed_bytes: float = 0.0

    def plus(self, other: Redone) -> Redone:
        return Redone(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[operator]


@dataclass
class Tally:
    """Lists of three are by phase."""

    setup: Setup
    trains: bool = True  # false: its matrices are frozen, and have no weight gradient
    adapts: bool = False  # it takes the job's adapters
    seconds: list[float] = field(default_factory=lambda: [0.0] * 3)
    launches: list[float] = field(default_factory=lambda: [0.0] * 3)
    flops: float = 0.0  # of the forward, on this device, without padding or masked work
    saved_bytes: float = 0.0  # from the forward to the input gradient
    kept_bytes: float = 0.0  # from the input gradient to the weight gradient
    scratch_bytes: list[float] = field(default_factory=lambda: [0.0] * 3)
    tensors: list[Tensor] = field(default_factory=list)
    tuned: list[Tensor] = field(default_factory=list)  # trained even if `tensors` are frozen
    matrices: set[tuple[float, float]] = field(default_factory=set)  # the shapes that it trains
    exchanges: list[Exchange] = field(default_factory=list)
    core_s: float = 0.0  # the attention core's forward, and what it saves for itself alone
    core_bytes: float = 0.0
    core_launches: float = 0.0
    core_flops: float = 0.0
    key_value_bytes: float = 0.0
    stored_s: float = 0.0  # the forward work whose results recomputing by operator keeps
    stored_bytes: float = 0.0
    tail_s: float = 0.0  # the forward work after the last tensor that the backward needs
    awaited_launches: float = 0.0  # of the forward's, those that follow a wait for the device
    routed_s: list[float] = field(default_factory=lambda: [0.0] * 3)  # between dispatch and combine
    redone: Redone = Redone()  # by recompute_modules  # noqa: RUF009
    offloaded_bytes: float = 0.0  # by offload_modules

    @contextmanager
    def module(self, name: str, *, keeps: float = 0, frees: float | None = None) -> Iterator[None]:
        """What is tallied inside is the module that cuda_graphs and recompute_modules call `name`.

        Recomputed, it drops all that it saved but `keeps` bytes, or else `frees` bytes of output.
        """
        if name not in self.setup.named_modules:
            yield
            return
        before = replace(self, seconds=self.seconds[:], launches=self.launches[:])
        first = len(self.exchanges)
        yield
        if name in self.setup.graphed:
            self.launches = [count + REPLAY_LAUNCHES for count in before.launches]
            self.launches[WEIGHT] = before.launches[WEIGHT]
            self.exchanges[first:] = [e._replace(launches=0) for e in self.exchanges[first:]]
            self.redone = self.redone._replace(launches=before.redone.launches)
        if name in self.setup.work.recompute_modules:
            if frees is None:  # which takes the place of whatever modules inside it would free
                frees = self.saved_bytes - before.saved_bytes - keeps
                self.redone, self.offloaded_bytes = before.redone, before.offloaded_bytes
            again = Redone(
                self.seconds[FORWARD] - before.seconds[FORWARD],
                self.launches[FORWARD] - before.launches[FORWARD],
                self.awaited_launches - before.awaited_launches,
                tuple(e for e in self.exchanges[first:] if e.phase == FORWARD),
                max(0.0, frees),
            )
            self.redone = self.redone.plus(again)

    def offloadable(self, name: str, input_bytes: float) -> None:
        """The saved input of the module that offload_modules calls `name`."""
        if name in self.setup.work.offload_modules:
            self.offloaded_bytes += input_bytes

    def spend(self, phase: int, seconds: float, launches: float = 1) -> None:
        self.seconds[phase] += seconds
        self.launches[phase] += launches

    def need_scratch(self, phase: int, size: float) -> None:
        self.scratch_bytes[phase] = max(self.scratch_bytes[phase], size)

    def elementwise(
        self, forward_bytes: float, backward_bytes: float, saved: float = 0, launches: float = 1
    ) -> None:
        """An operator that memory bandwidth bounds, given the bytes of a fused kernel."""
        traffic, kernels = self.setup.framework.elementwise_traffic, self.setup.kernels
        self.spend(FORWARD, kernels.stream_s(traffic * forward_bytes), launches)
        self.spend(INPUT, kernels.stream_s(traffic * backward_bytes), launches)
        self.saved_bytes += saved
        self.tail_s *= not saved

    def norm(self, norm: NormSpec) -> None:
        """Of the hidden state."""
        size = self.setup.own_hidden_bytes
        self.elementwise(2 * size, 5 * size, saved=size)
        vector = Tensor(norm.hidden, partial=self.setup.sequence_parallel)
        self.tensors += [vector] * (1 + norm.bias)

    def inner_norm(self, rows: float, width: int) -> None:
        """Of heads or of a low-rank vector, inside the tensor-parallel region."""
        size = rows * width * self.setup.value_bytes
        self.elementwise(2 * size, 5 * size, saved=size)
        self.tensors.append(Tensor(width, partial=True))

    def residual(self) -> None:
        """Bias, dropout and the sum with the skip connection."""
        size = self.setup.own_hidden_bytes
        mask = self.setup.dropout * size / self.setup.value_bytes
        # With dropout the branch's gradient is a tensor of its own, to be read and written.
        self.elementwise(3 * size + mask, 3 * size + 5 * mask, saved=mask)

    def linear(
        self,
        inputs: float,
        parts: Sequence[float],
        split: Split,
        *,
        bias: bool = False,
        saves_input: bool = True,
        redone: float = 0.0,
        quantised: bool = True,
        chunks: int = 1,
    ) -> None:
        """A projection of this device's widths, with its tensor-parallel traffic.

        `parts` are the output widths of the parameters that one product serves, such as queries,
        keys and values. `redone` is the share of it that recomputing by operator repeats.
        It takes the tokens in `chunks` turns.
        """
        setup, outputs, tp = self.setup, sum(parts), self.setup.work.tp
        tokens = setup.own_tokens if split == "none" else setup.tokens
        seconds = self.products(tokens, inputs, outputs, fp8=setup.fp8 and quantised, turns=chunks)
        whole = inputs * tp ** (split == "rows"), outputs * tp ** (split == "columns")
        for width in parts:
            self.tensors.append(Tensor(inputs * width, partial=split == "none", whole=whole))
            self.tensors += [Tensor(width, partial=split != "columns")] * bias
        self.tail_s = seconds[FORWARD]
        input_bytes = 1 if setup.fp8 and quantised else setup.value_bytes
        regathered = split == "columns" and setup.framework.regathers_inputs
        saved = (setup.own_tokens if regathered else tokens) * inputs * input_bytes
        self.saved_bytes += saved * (saves_input and self.trains)
        self.kept_bytes += (saved + tokens * outputs * input_bytes) * self.trains
        self.stored_s += (1 - redone) * seconds[FORWARD]
        output_tokens = setup.tokens if split == "columns" else setup.own_tokens
        self.stored_bytes += (1 - redone) * output_tokens * outputs * setup.value_bytes
        if split != "none":
            payload = tokens * (inputs if split == "columns" else outputs) * setup.value_bytes
            self.tensor_traffic(split, payload, seconds)

    def products(
        self,
        tokens: float,
        inputs: float,
        outputs: float,
        *,
        fp8: bool,
        experts: int = 0,
        turns: int = 1,
    ) -> tuple[float, float, float]:
        """The three products of a weight matrix, or of one for each expert, with `tokens` rows."""
        setup, kernels, count = self.setup, self.setup.kernels, experts or 1
        tokens /= turns
        size, operand, widths = (
            setup.value_bytes,
            1 if fp8 else setup.value_bytes,
            (inputs, outputs),
        )
        x, y, w = count * tokens * inputs, count * tokens * outputs, count * inputs * outputs
        fused = setup.framework.fused_accumulation
        written = 2 * setup.gradient_bytes if fused else size
        seconds = [
            kernels.grouped_s(shape, moved, weights, count=count, fp8=fp8, widths=widths)
            if experts
            else kernels.matmul_s(shape, moved + weights, fp8=fp8, widths=widths)
            for shape, moved, weights in (
                ((tokens, outputs, inputs), x * operand + y * size, w * operand),
                ((tokens, inputs, outputs), y * operand + x * size, w * operand),
                ((inputs, outputs, tokens), (x + y) * operand, w * written),
            )
        ]
        if turns > 1 or not self.trains:
            speed = 1 if self.trains else setup.framework.frozen_speed
            seconds = [turns * each / speed for each in seconds]
        forward_s, input_s, weight_s = seconds
        for phase in (FORWARD, INPUT, WEIGHT) if self.trains else (FORWARD, INPUT):
            self.spend(phase, seconds[phase], turns + experts * setup.framework.expert_launches)
        if fp8:
            self._cast(x, y, experts)
        if self.trains and not fused:
            self.accumulate(w, turns)
        self.matrices |= {widths} if self.trains else set()
        self.flops += 2 * turns * tokens * w
        self.need_scratch(INPUT, (x + y) * size)
        return forward_s, input_s, weight_s * self.trains

    def _cast(self, inputs: float, gradients: float, experts: int) -> None:
        """Read each operand, and write it in FP8 the other way round too for a weight gradient."""
        setup, framework = self.setup, self.setup.framework
        written = 1.0 + self.trains
        moved = setup.recipe.reads * setup.value_bytes + written
        if experts:  # the fused expert kernels cast as they write
            moved = written if setup.fuses_experts else moved * framework.expert_cast_traffic
        launches = setup.recipe.launches * (1 + experts * framework.expert_cast_launches)
        self.elementwise(inputs * moved, gradients * moved, launches=launches)

    def accumulate(self, elements: float, times: int = 1) -> None:
        """Add a gradient that was written on its own to the sum over micro-batches."""
        setup = self.setup
        moved = elements * (setup.value_bytes + 2 * setup.gradient_bytes)
        self.spend(WEIGHT, times * setup.kernels.stream_s(moved), times)
        self.need_scratch(WEIGHT, elements * setup.value_bytes)

    def tensor_traffic(
        self, split: Split, payload_bytes: float, beside: tuple[float, float, float] = (0, 0, 0)
    ) -> None:
        """Megatron's collectives around one split product, whose phases take `beside`."""
        setup, framework = self.setup, self.setup.framework
        if setup.work.tp == 1:
            return
        # The chunks of an overlapped collective are copied into peers' memory, so within a node.
        in_chunks = setup.work.tp_overlap and setup.tensor_group.port == "node"
        chunked = framework.tensor_overlap if in_chunks else 0.0

        def add(phase: int, collective: Collective, beside_phase: int) -> None:
            apart = phase != beside_phase
            overlap = max(chunked, framework.async_overlap) if apart else chunked
            widened = framework.fp32_reductions and collective != "all_gather"
            size = payload_bytes * (FP32_BYTES / setup.value_bytes if widened else 1)
            exchange = Exchange("tensor", phase, collective, size, setup.tensor_group)
            self.exchanges.append(
                exchange._replace(
                    beside_s=beside[beside_phase],
                    overlap=overlap,
                    needs_whole_backward=apart and not chunked,
                )
            )

        if not setup.sequence_parallel and split == "columns":
            add(INPUT, "all_reduce", WEIGHT)
        elif not setup.sequence_parallel:
            add(FORWARD, "all_reduce", FORWARD)
        elif split == "columns":
            add(FORWARD, "all_gather", FORWARD)
            add(INPUT, "reduce_scatter", WEIGHT)
            if framework.regathers_inputs and self.trains:
                add(WEIGHT, "all_gather", INPUT)
        else:
            add(FORWARD, "reduce_scatter", FORWARD)
            add(INPUT, "all_gather", INPUT)
