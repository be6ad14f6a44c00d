"""Departures from a uniform cluster and a uniform batch."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from pipesim.errors import ScenarioError, shown
from pipesim.spec import values
from pipesim.spec.profiles import Accelerator
from pipesim.spec.section import Section
from pipesim.spec.values import (
    Count,
    CountOrZero,
    NonNegative,
    Positive,
    number_between,
    whole_between,
)

MAX_DISTINCT_LENGTHS = 512
MAX_DOCUMENTS, DRAWN_PACKS = 4096, 64
MAX_JITTER_DRAWS = 20_000_000  # samples × stages × micro-batches
_NEEDS_MODEL = "needs a model and a cluster in place of costs; remove it"


def _two_ranks(value: Any) -> tuple[int, ...]:
    ranks = values.each(value, lambda rank: values.whole(rank, 0)) if values.is_list(value) else ()
    if len(ranks) != 2 or ranks[0] == ranks[1]:
        raise ValueError(f"expected two different ranks, such as [3, 4], not {shown(value)}")
    return tuple(sorted(ranks))


def _numbers(value: Any) -> tuple[float, ...]:
    listed = value if values.is_list(value) else [value]
    if not 1 <= len(listed) <= MAX_DISTINCT_LENGTHS:
        raise ValueError(f"give a number, or list from 1 to {MAX_DISTINCT_LENGTHS}")
    return values.each(listed, values.number)


def _documents(value: Any) -> tuple[int, ...]:
    listed = value if values.is_list(value) else [value]
    if not 1 <= len(listed) <= MAX_DOCUMENTS:
        raise ValueError(f"give a length, or list from 1 to {MAX_DOCUMENTS:,} documents' lengths")
    return tuple(map(values.whole, listed))


_ByMicrobatch = Annotated[
    tuple[float, ...], PlainValidator(_numbers, json_schema_input_type=float | list[float])
]
_Sequence = Annotated[
    tuple[int, ...], PlainValidator(_documents, json_schema_input_type=int | list[int])
]
_ONE_OR_MANY = BeforeValidator(lambda value: value if values.is_list(value) else [value])


class RankChange(Section):
    rank: CountOrZero = Field(examples=[3])
    speed: Annotated[float, number_between(0.001, 1000)] = Field(
        1.0, description="0.8 makes its passes and its update take 1 / 0.8 as long"
    )
    accelerator: Accelerator | None = None


class SlowLink(Section):
    between: Annotated[
        tuple[int, ...], PlainValidator(_two_ranks, json_schema_input_type=list[int])
    ] = Field(examples=["[3, 4]"])
    gbit: Positive | None = Field(None, description="per device; default: the usual rate")
    latency_s: NonNegative = Field(0.0, description="added to each message")


class StageExtra(Section):
    """More work on a stage for each micro-batch, such as a vision encoder."""

    stage: Annotated[int, whole_between(-1, values.MAX_COUNT)] = Field(
        examples=[0], description="-1 is the last"
    )
    forward_s: _ByMicrobatch = Field((0.0,), description="a list repeats over the micro-batches")
    backward_s: _ByMicrobatch = Field((0.0,), description="half input, half weight gradient")
    weights_gib: NonNegative = Field(0.0, description="with their gradients and optimizer state")
    activations_gib: _ByMicrobatch = Field((0.0,), description="for each micro-batch in flight")

    def at(self, microbatch: int) -> tuple[float, ...]:
        lists = (self.forward_s, self.backward_s, self.activations_gib)
        return tuple(each[microbatch % len(each)] for each in lists)


class Documents(Section):
    """Log-normal lengths, packed into sequences of `seq_len`. A document may be cut in two."""

    median: Count = Field(examples=[1024], description="tokens")
    spread: Annotated[float, number_between(0, 5)] = Field(1, description="of the logarithm")
    seed: CountOrZero = 0

    def packs(self, seq_len: int, count: int) -> tuple[tuple[int, ...], ...]:
        generator, packs = random.Random(self.seed), []
        for _ in range(count):
            lengths, left = [], seq_len
            while left:
                drawn = self.median * generator.lognormvariate(0, self.spread)
                lengths.append(min(left, max(1, seq_len // MAX_DOCUMENTS, round(drawn))))
                left -= lengths[-1]
            packs.append(tuple(lengths))
        return tuple(packs)


class Jitter(Section):
    spread: Annotated[float, number_between(0, 1)] = Field(
        examples=[0.05], description="standard deviation of a pass, as a share of its time"
    )
    seed: CountOrZero = 0
    samples: Annotated[int, whole_between(1, 100_000)] | None = Field(
        None, description="default: 1,000, and fewer for a very large schedule"
    )

    def samples_for(self, stage_visits: int) -> int:
        return self.samples or min(1000, MAX_JITTER_DRAWS // stage_visits)


class WhatIf(Section):
    ranks: Annotated[tuple[RankChange, ...], _ONE_OR_MANY] = ()
    links: Annotated[tuple[SlowLink, ...], _ONE_OR_MANY] = ()
    stages: Annotated[tuple[StageExtra, ...], _ONE_OR_MANY] = ()
    seq_lens: Annotated[tuple[_Sequence, ...], _ONE_OR_MANY] = Field(
        (), description="for each micro-batch, a length or its documents'; a shorter list repeats"
    )
    documents: Documents | None = None
    jitter: Jitter | None = None

    def sequences(self, seq_len: int, microbatches: int) -> tuple[tuple[int, ...], ...]:
        """The documents of the micro-batches in turn; none if each is one of `seq_len`."""
        if not self.documents:
            return self.seq_lens
        count = max(n for n in range(1, DRAWN_PACKS + 1) if microbatches % n == 0)
        return self.documents.packs(seq_len, count)

    def check_layout(self, ranks: int, stages: int, microbatches: int) -> None:
        _check_targets("ranks", "rank", [(change.rank,) for change in self.ranks], ranks)
        _check_targets("links", "between", [link.between for link in self.links], ranks)
        extras = [(stages - 1 if extra.stage < 0 else extra.stage,) for extra in self.stages]
        _check_targets("stages", "stage", extras, stages)
        for number, link in enumerate(self.links):
            low, high = link.between
            if high - low not in (1, ranks - 1):
                problem = f"ranks {low} and {high} are not neighbours; use [{low}, {low + 1}]"
                raise ScenarioError(problem, key=f"what_if.links.{number}.between")
        if self.seq_lens and microbatches % len(self.seq_lens):
            problem = f"has {len(self.seq_lens)} lengths; list {microbatches}, or a divisor of that"
            raise ScenarioError(problem, key="what_if.seq_lens")
        if len(set(self.seq_lens)) > MAX_DISTINCT_LENGTHS:
            problem = f"has more than {MAX_DISTINCT_LENGTHS} different lengths; round them"
            raise ScenarioError(problem, key="what_if.seq_lens")
        most = MAX_JITTER_DRAWS // (stages * microbatches)
        if self.jitter and (self.jitter.samples or 0) > most:
            problem = f"is past the limit for a schedule of this size; use at most {most}"
            raise ScenarioError(problem, key="what_if.jitter.samples")

    def check_workload(self, seq_len: int, cp: int, needs_fp8: bool) -> None:
        if self.seq_lens and self.documents:
            raise ScenarioError("cannot go with seq_lens; remove one", key="what_if.documents")
        for length in map(sum, self.seq_lens):
            if length > seq_len or length % cp:
                fix = min(seq_len, length + -length % cp)
                problem = f"{length} must be a multiple of cp up to training.seq_len; use {fix}"
                raise ScenarioError(problem, key="what_if.seq_lens")
        for number, change in enumerate(self.ranks):
            if needs_fp8 and change.accelerator and not change.accelerator.fp8_tflops:
                problem = f"{change.accelerator.name} has no FP8; use training.dtype: bf16"
                raise ScenarioError(problem, key=f"what_if.ranks.{number}.accelerator")

    def check_direct_costs(self) -> None:
        """Refuse what is given in bytes or tokens, of which direct costs know nothing."""
        for key in filter(self.__dict__.get, ("seq_lens", "documents")):
            raise ScenarioError(_NEEDS_MODEL, key=f"what_if.{key}")
        in_bytes = {
            "ranks": ("accelerator",),
            "links": ("gbit",),
            "stages": ("weights_gib", "activations_gib"),
        }
        for group, keys in in_bytes.items():
            for number, entry in enumerate(getattr(self, group)):
                for key in (key for key in keys if getattr(entry, key) not in (None, 0, (0,))):
                    raise ScenarioError(_NEEDS_MODEL, key=f"what_if.{group}.{number}.{key}")


def _check_targets(group: str, key: str, targets: Iterable[tuple[int, ...]], count: int) -> None:
    seen: Counter[tuple[int, ...]] = Counter()
    for number, target in enumerate(targets):
        seen[target] += 1
        if max(target) >= count:
            problem = f"there is no {max(target)}; use a number from 0 to {count - 1}"
            raise ScenarioError(problem, key=f"what_if.{group}.{number}.{key}")
        if seen[target] > 1:
            problem = "is listed twice; merge the two entries"
            raise ScenarioError(problem, key=f"what_if.{group}.{number}.{key}")
