"""Every way to run a scenario that leaves keys open: layouts, each with its schedule options.

Whether a point is valid is decided by the code that checks any scenario, so plans run as they are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from pipesim.errors import InputError, ScenarioError
from pipesim.frameworks import framework_of
from pipesim.frameworks.framework import RECOMPUTE, SCHEDULE, SPLIT, Framework
from pipesim.schedule.catalog import AUTO, AUTO_CHUNKS, FAMILIES
from pipesim.search.axes import Axis, listed, per_stage_candidates
from pipesim.spec.document import (
    MAX_CHUNKS,
    MAX_RANKS,
    SEARCHED_SIZES,
    Document,
    Parallel,
    ScheduleEntry,
    Training,
)
from pipesim.spec.job import Job, Workload, even_split
from pipesim.spec.scenario import build_job
from pipesim.spec.settings import Settings, with_changes
from pipesim.spec.what_if import WhatIf
from pipesim.spec.workload import divisors, required

MAX_LAYOUTS = 500_000
EVERY_CHUNK_COUNT_UP_TO = 8  # above it, only counts that give every stage the same load
LAYOUT_KEYS = tuple(f"{section}.{key}" for section, keys in SEARCHED_SIZES.items() for key in keys)
SEARCHED_KEYS = (*LAYOUT_KEYS, SPLIT, RECOMPUTE, SCHEDULE)
_RANGES = {"parallel.pp": (1, MAX_RANKS), "parallel.zero": (0, 3)}


class Layout(NamedTuple):
    """The values of LAYOUT_KEYS, in their order."""

    pp: int
    tp: int
    cp: int
    ep: int
    zero: int
    micro_batch: int


class Listing(NamedTuple):
    """An entry of `schedules`, whose chunks may be open."""

    key: str
    settings: Settings
    entry: ScheduleEntry
    chunks: Axis


@dataclass(frozen=True, eq=False)
class Option:
    """A schedule with its chunks, split and recomputation. `job` is so on a layout of its shape."""

    listing: Listing
    entry: ScheduleEntry
    job: Job
    uniform: bool  # automatic recomputation is one count for all stages
    rivals: ScheduleEntry  # options that are equal in this yield one plan between them


class Space:
    """`any_framework` lifts the limits of the scenario's framework, as listing a value does."""

    def __init__(self, settings: Settings, any_framework: bool = False) -> None:
        if "costs" in settings:
            problem = "leave no layout to search; give a model and a cluster, or use pipesim sweep"
            raise ScenarioError(problem, key="costs")
        searched = dict.fromkeys(SEARCHED_KEYS)
        self.settings, self.any_framework = settings, any_framework
        self.document = Document.parse(with_changes(settings, searched | {"parallel.pp": 1}))
        self.model = required(self.document.model, "model", "llama3-8b")
        self.cluster = required(
            self.document.cluster, "cluster", "{accelerator: h100, devices: 64}"
        )
        training = self.document.training
        self.seq_len = required(training.seq_len, "training.seq_len", 8192)
        self.batch = required(training.global_batch, "training.global_batch", 256)
        self.framework = Framework() if any_framework else framework_of(training.framework)
        self._open = {key for key in (*LAYOUT_KEYS, SPLIT, RECOMPUTE) if self._given(key) is None}
        self._open |= {SCHEDULE} - settings.keys()
        self._is_lenient = False
        self._axes = [
            Axis.read(self._given(key), key, *_RANGES.get(key, ())) for key in LAYOUT_KEYS
        ]
        self._splits = self._candidates(SPLIT, Parallel, {"pp": 1})
        self._recomputes = self._candidates(RECOMPUTE, Training, {})
        self._listings = self._read_listings()
        self._options: dict[tuple[int, int], list[Option]] = {}
        self._obstacle: InputError | None = None

    def _given(self, key: str) -> Any:
        section, name = key.split(".")
        return self.settings.get(section, {}).get(name)

    def _candidates(self, key: str, kind: type[Parallel | Training], rest: Settings) -> list[Any]:
        section, name = key.split(".")
        given = [] if self._given(key) is None else per_stage_candidates(self._given(key), key)
        return [getattr(kind.parse(rest | {name: value}, section), name) for value in given]

    def _read_listings(self) -> list[Listing]:
        listings = []
        names = sorted(self.framework.schedules, key=lambda name: name != "1f1b")
        for number, given in enumerate(listed(self.settings.get("schedules", names), "schedules")):
            key = f"schedules.{number}"
            settings = dict(given) if isinstance(given, dict) else {"name": given}
            chunks = Axis.read(settings.pop("chunks", None), f"{key}.chunks", high=MAX_CHUNKS)
            listings.append(Listing(key, settings, ScheduleEntry.parse(settings, key), chunks))
        return listings

    def replicas(self, layout: Layout) -> int:
        return self.cluster.devices // (layout.pp * layout.tp * layout.cp)

    def microbatches(self, layout: Layout) -> int:
        return self.batch // (self.replicas(layout) * layout.micro_batch)

    def sizes(self, devices: int | None = None) -> tuple[list[int], list[int], list[int]]:
        """The pp, tp and cp to try: on this many devices, or on any number."""
        model = self.model
        heads = model.divisible_heads
        # Causal attention is balanced over a context group by giving each device two pieces.
        usual = (
            range(1, model.layers + 1),
            divisors(math.gcd(heads, model.ffn_hidden, model.expert_ffn_hidden)),
            divisors(self.seq_len // 2) if self.seq_len % 2 == 0 else [1],
        )
        pp, tp, cp = (
            axis.among(size for size in sizes if (devices or size) % size == 0)
            for axis, sizes in zip(self._axes, usual, strict=False)
        )
        return pp, tp, cp

    @cached_property
    def layouts(self) -> list[Layout]:
        """Those with an option. If none would launch, those that a user's value keeps from it."""
        if not (layouts := self._layouts_with_options()):
            self._is_lenient, self._options = True, {}
        return layouts or self._layouts_with_options()

    def _layouts_with_options(self) -> list[Layout]:
        layouts = []
        for layout in self._divisible_layouts():
            layouts += [layout] * bool(self.options(layout))
            if len(layouts) > MAX_LAYOUTS:
                problem = (
                    f"more than {MAX_LAYOUTS:,} layouts to search; bound one, as in {{max: 8}}"
                )
                raise ScenarioError(problem, key="training.micro_batch")
        return layouts

    def _divisible_layouts(self) -> Iterator[Layout]:
        *_, ep_axis, zero_axis, batch_axis = self._axes
        slices, devices = self.document.parallel.interleave_num, self.cluster.devices
        for pp, tp, cp in product(*self.sizes(devices)):
            dp, spare = divmod(devices, pp * tp * cp)
            if spare or self.batch % dp:
                continue
            share = self.batch // dp
            batches = [n for n in batch_axis.among(divisors(share)) if not share % n + n % slices]
            for ep in ep_axis.among(divisors(math.gcd(self.model.experts or 1, dp))):
                if not (job := batches and self.plain_job(Layout(pp, tp, cp, ep, 1, batches[-1]))):
                    continue
                assert isinstance(job.work, Workload)
                zeros = [
                    zero
                    for zero in zero_axis.among(self.framework.zero_levels(pp))
                    if self._admits(replace(job, work=replace(job.work, zero=zero)))
                ]
                if dp * cp == 1 and not zero_axis.listed:  # with nothing to shard over, all are one
                    zeros = zeros[:1]
                yield from (Layout(pp, tp, cp, ep, *rest) for rest in product(zeros, batches))

    def _admits(self, job: Job, listing: Listing | None = None) -> bool:
        """Whether its obstacles are the user's: those of its layout, or of a listed schedule."""
        given = {
            key for key in (SPLIT, RECOMPUTE) if listing and key.split(".")[1] in listing.settings
        }
        for obstacle in self.framework.obstacles(job):
            keys = {obstacle.key, *obstacle.involves}
            chosen = keys & self._open - given
            is_asked = keys.isdisjoint((SCHEDULE, SPLIT, RECOMPUTE)) == (listing is None)
            if is_asked and (chosen == keys if self._is_lenient else chosen):
                self._obstacle = obstacle.error(job)
                return False
        return True

    def options(self, layout: Layout) -> list[Option]:
        shape = (layout.pp, self.microbatches(layout))
        if shape not in self._options:
            distinct = {_unlabelled(option.entry): option for option in self._options_on(layout)}
            self._options[shape] = list(distinct.values())
        return self._options[shape]

    def _options_on(self, layout: Layout) -> Iterator[Option]:
        is_open = "schedules" not in self.settings
        document = self._document(layout, {})
        # One rank runs every schedule alike, or worse.
        for listing in self._listings[:1] if is_open and layout.pp == 1 else self._listings:
            given = listing.entry
            recomputes = [given.recompute] if given.recompute else self._recomputes
            for chunks, recompute in product(
                self._chunks(listing, layout.pp), recomputes or self._usual_recomputes
            ):
                for split in self._splits_of(given, layout.pp * (chunks or 1)):
                    chosen = {"chunks": chunks, "layers_per_stage": split, "recompute": recompute}
                    entry = given.model_copy(update=chosen)
                    job = self._built(document, entry, listing.key)
                    if job and self._admits(job, listing):
                        uniform = not recomputes and not self.framework.recompute_per_stage
                        alike = (
                            entry if recomputes else entry.model_copy(update={"recompute": None})
                        )
                        yield Option(listing, entry, job, uniform, _unlabelled(alike))

    def _chunks(self, listing: Listing, ranks: int) -> list[int | None]:
        name, layers = listing.entry.name, self.model.layers
        usual: Any = AUTO_CHUNKS if name == AUTO else [FAMILIES[name].chunks] if name else []
        if name in FAMILIES and FAMILIES[name].any_chunks:
            given = (listing.entry.layers_per_stage, *self._splits, *self._recomputes)
            lengths = [len(counts) for counts in given if isinstance(counts, tuple)]
            whole = (layers, layers + 1, layers + 2, *lengths)
            usual = [
                chunks
                for chunks in range(2, max(whole) // ranks + 1 if ranks > 1 else 3)
                if chunks <= EVERY_CHUNK_COUNT_UP_TO
                or any(n % (ranks * chunks) == 0 for n in whole)
            ]
        return [*listing.chunks.among(usual)] or [None] * (name is None)

    def _splits_of(self, entry: ScheduleEntry, stages: int) -> list[Any]:
        if entry.layers_per_stage or self._splits:
            return [entry.layers_per_stage] if entry.layers_per_stage else self._splits
        if self.framework.any_split or not entry.name:
            return ["balanced"]
        splits: list[Any] = ["even"] * (self.model.layers % stages == 0)
        each, rest = divmod(self.model.layers + 2, stages)
        if stages > 2 and not rest:
            splits.append((each - 1, *(each,) * (stages - 2), each - 1))
        return splits

    @cached_property
    def _usual_recomputes(self) -> list[str]:
        """Flash attention leaves selective nothing to drop."""
        training = self.document.training
        flash, framework = training.flash_attention, training.framework
        is_flash = framework.flash_attention if flash is None else flash
        modes = self.framework.recomputes(training)
        is_useless = is_flash and framework.selective_recompute == "attention"
        return [mode for mode in modes if not (is_useless and mode == "selective")]

    def job(self, layout: Layout, option: Option) -> Job | None:
        return self._built(self._document(layout, {}), option.entry, option.listing.key)

    def plain_job(self, layout: Layout) -> Job | None:
        """The layout under 1F1B, evenly split, with nothing recomputed and no what-ifs."""
        document, entry = self._plain
        return self._built(self._document(layout, {"microbatches": None}, document), entry, "")

    def probe(self, layout: Layout) -> tuple[Job, Workload]:
        """A plain job to price, for which the batch need not divide."""
        job = self._first_plain_job
        assert job and isinstance(job.work, Workload)
        sizes, shape = layout._asdict(), replace(job.shape, ranks=layout.pp, microbatches=0)
        split = even_split(self.model.layers, sizes.pop("pp"))
        work = replace(job.work, dp=self.replicas(layout), layers_per_stage=split, **sizes)
        return replace(job, shape=shape, placement=tuple(range(layout.pp)), work=work), work

    @cached_property
    def _first_plain_job(self) -> Job | None:
        return self.plain_job(self.layouts[0])

    @cached_property
    def _plain(self) -> tuple[Document, ScheduleEntry]:
        document = self.document.model_copy(update={"what_if": WhatIf.parse({})})
        return document, ScheduleEntry.parse("1f1b")

    def _document(
        self, layout: Layout, training: Settings, base: Document | None = None
    ) -> Document:
        base, sizes = base or self.document, layout._asdict()
        training = training | {"micro_batch": sizes.pop("micro_batch")}
        sections = {
            "parallel": base.parallel.model_copy(update=sizes),
            "training": base.training.model_copy(update=training),
        }
        return base.model_copy(update=sections)

    def _built(self, document: Document, entry: ScheduleEntry, key: str) -> Job | None:
        try:
            return build_job(document, entry, key)
        except InputError as error:
            self._obstacle = error
            return None

    def obstacle(self) -> InputError:
        """Why there is no layout: what is wrong with the last that was tried, or with the first."""
        if self._obstacle is None:
            first = Layout(*((axis.listed or (axis.low,))[0] for axis in self._axes))
            self.plain_job(first)
        fix = "widen the candidates and bounds, or plan with --any-framework"
        return self._obstacle or ScenarioError(
            f"no layout is left to search; {fix}", key="parallel"
        )


def _unlabelled(entry: ScheduleEntry) -> ScheduleEntry:
    return entry.model_copy(update={"label": None})
