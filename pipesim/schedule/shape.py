"""What a schedule generator is given, and how micro-batches are grouped for interleaving."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FrameworkFamily = Literal["megatron", "torch", "mindspore"]


@dataclass(frozen=True)
class Shape:
    ranks: int
    chunks: int
    microbatches: int
    group: int | None = None
    framework: FrameworkFamily = "megatron"
    splits: int = 1  # the pieces of a sequence
    paired: bool = False  # 1F1B issues a forward with each backward, to hide expert traffic
    vocab_parallel: bool = False

    @property
    def stages(self) -> int:
        return self.ranks * self.chunks

    @property
    def torch_group(self) -> int | None:
        """The group that torch derives, or None where it refuses this many micro-batches."""
        rounds = max(1, self.microbatches // self.ranks)
        return None if self.microbatches % rounds else self.microbatches // rounds

    @property
    def groups(self) -> list[int]:
        """The sizes of the groups in which micro-batches visit a rank's chunks."""
        group = self.group or (self.torch_group if self.framework == "torch" else None)
        if group:  # Megatron's rule: the last group may be short
            full, rest = divmod(self.microbatches, group)
            return [group] * full + ([rest] if rest else [])
        full, rest = divmod(self.microbatches, self.ranks)  # MindSpore's: the first may be long
        return [self.ranks + rest] + [self.ranks] * (full - 1) if full else [rest]

    @property
    def megatron_refusal(self) -> str | None:
        """Why Megatron's calls cannot interleave these groups, or None if they can."""
        ranks, count = self.ranks, self.microbatches
        group = self.group or (self.framework == "torch" and self.torch_group) or ranks
        if not ranks <= group <= count:
            return f"Megatron needs pp <= group <= micro-batches, here {ranks}, {group}, {count}"
        if 0 < count % group < ranks:
            return (
                f"Megatron needs a last group of at least pp = {ranks} micro-batches, "
                f"but groups of {group} leave {count % group} of {count}"
            )
        return None
