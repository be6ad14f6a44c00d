"""The parts that mix tokens at a cost that grows more slowly than full attention's."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipesim.model.parts import Attending, Part, ProjectionsSpec


@dataclass(frozen=True, kw_only=True)
class MambaSpec(Part):
    title = "Mamba-2"
    hidden: int
    heads: int
    head_dim: int
    state: int
    groups: int
    conv_taps: int
    norm: bool

    @property
    def divisible_heads(self) -> int:
        return self.groups

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def convolved(self) -> int:
        return self.inner + 2 * self.groups * self.state

    @property
    def projected(self) -> int:
        return self.inner + self.convolved + self.heads

    @property
    def vectors(self) -> int:
        return (self.conv_taps + 1) * self.convolved + 3 * self.heads + self.norm * self.inner

    @property
    def parameters(self) -> int:
        return self.hidden * (self.projected + self.inner) + self.vectors


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(Part):
    title = "gated delta net"
    hidden: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_taps: int
    channel_decay: bool  # Kimi's: the decay and the output gate come from low-rank products

    @property
    def divisible_heads(self) -> int:
        return self.key_heads

    @property
    def inner(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.inner

    @property
    def projected(self) -> int:
        gates = 0 if self.channel_decay else self.inner + self.value_heads
        return self.convolved + self.value_heads + gates

    @property
    def low_rank_gates(self) -> tuple[int, ...]:
        """Their widths. Each passes through a vector of `value_dim`."""
        return (self.value_heads * self.key_dim, self.inner) * self.channel_decay

    @property
    def vectors(self) -> int:
        decays = self.value_heads * (1 + (self.key_dim if self.channel_decay else 1))
        return self.conv_taps * self.convolved + decays + self.value_dim

    @property
    def parameters(self) -> int:
        gates = sum((self.hidden + width) * self.value_dim for width in self.low_rank_gates)
        return self.hidden * (self.projected + self.inner) + gates + self.vectors


@dataclass(frozen=True)
class ShortConvSpec(Part):
    title = "gated short convolution"
    hidden: int
    taps: int

    @property
    def parameters(self) -> int:
        return self.hidden * (4 * self.hidden + self.taps)


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionSpec(Attending):
    """DeepSeek-V4's: one head is key and value, in a window and pooled over all earlier tokens."""

    title = "compressed attention"
    query_rank: int
    output_groups: int
    output_rank: int
    stride: int  # tokens pooled into one key; 0 leaves only the window
    compressor: ProjectionsSpec | None

    @property
    def divisible_heads(self) -> int:
        return math.gcd(self.heads, self.output_groups)

    @property
    def parameters(self) -> int:
        queries, compressor = self.heads * self.head_dim, self.compressor
        return (
            (self.hidden + 1 + queries) * self.query_rank
            + (self.hidden + 1) * self.head_dim
            + (queries + self.output_groups * self.hidden) * self.output_rank
            + (compressor.parameters if compressor else 0)
            + self.side_parameters
        )
