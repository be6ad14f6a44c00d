"""Every way to run a scenario on one cluster: layouts, each with its options.

Whether a point is valid is decided by the code that checks any scenario, so plans run as they are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from pipesim.cost.price import price
from pipesim.errors import InputError, ScenarioError
from pipesim.frameworks import framework_of
from pipesim.frameworks.framework import CP, EP, PP, RECOMPUTE, SCHEDULE, SPLIT, TP, ZERO, Framework
from pipesim.schedule.shape import Shape
from pipesim.search.axes import Axis, candidates
from pipesim.search.gate import Gate
from pipesim.search.options import (
    MODULES,
    OPTION_KEYS,
    OVERLAP,
    VOCABULARY,
    Menu,
    Option,
    with_values,
)
from pipesim.spec.document import MAX_RANKS, Document, ScheduleEntry
from pipesim.spec.job import Job, Workload, even_split
from pipesim.spec.settings import Settings, value_at, with_changes
from pipesim.spec.techniques import Dispatcher
from pipesim.spec.what_if import WhatIf
from pipesim.spec.workload import divisors, required

ETP, DISPATCHER, MICRO_BATCH = "parallel.etp", "parallel.dispatcher", "training.micro_batch"
LAYOUT_KEYS = (PP, TP, CP, EP, ETP, ZERO, MICRO_BATCH, DISPATCHER)
SEARCHED_KEYS = (*LAYOUT_KEYS, *OPTION_KEYS)
MAX_LAYOUTS = 500_000
FEW_SIZES = 5  # with fewer ways to cut the model, plans also differ in their other choices
MOST_EXPERT_SLICES = 8
_RANGES = {PP: (1, MAX_RANKS), ZERO: (0, 3)}


class Layout(NamedTuple):
    """The values of LAYOUT_KEYS, in their order."""

    pp: int
    tp: int
    cp: int
    ep: int
    etp: int
    zero: int
    micro_batch: int
    dispatcher: Dispatcher = "alltoall"

    @property
    def changes(self) -> Settings:
        etp = None if self.etp == self.tp else self.etp
        return dict(zip(LAYOUT_KEYS, self, strict=True)) | {ETP: etp}

    @property
    def group(self) -> Layout:
        """One for all the layouts whose passes cost the same at an equal micro-batch."""
        return Layout(1, self.tp, self.cp, self.ep, self.etp, 1, 1, self.dispatcher)


class Space:
    """`any_framework` lifts the limits of the scenario's framework, as listing a value does."""

    def __init__(self, settings: Settings, any_framework: bool = False) -> None:
        self.settings, self.any_framework = settings, any_framework
        searched = dict.fromkeys(key for key in SEARCHED_KEYS if key != MODULES)
        self.document = Document.parse(with_changes(settings, searched | {PP: 1}))
        self.model = required(self.document.model, "model", "llama3-8b")
        self.cluster = required(
            self.document.cluster, "cluster", "{accelerator: h100, devices: 64}"
        )
        training = self.document.training
        self.seq_len = required(training.seq_len, "training.seq_len", 8192)
        self.batch = required(training.global_batch, "training.global_batch", 256)
        self._axes = {
            key: Axis.read(value_at(settings, key), key, *_RANGES.get(key, ()))
            for key in LAYOUT_KEYS[:-1]
        }
        left_out = {key for key in SEARCHED_KEYS if value_at(settings, key) is None}
        if self._axes[EP].listed or not self.model.experts:
            left_out -= {ETP, DISPATCHER, OVERLAP}
        framework = Framework() if any_framework else framework_of(training.framework)
        self._gate = Gate(framework, left_out)
        self._menu = Menu(settings, self.document, self._gate)
        self._dispatchers = candidates(settings, DISPATCHER)
        self._plain_document = self.document.model_copy(update={"what_if": WhatIf.parse({})})
        self._plain_entry = ScheduleEntry.parse("1f1b")
        self._sized_job = lru_cache(1)(self.plain_job)  # the levels of ZeRO come in turn
        self._options: dict[object, list[Option]] = {}
        self._fastest_dispatchers: dict[object, Dispatcher] = {}
        self._refused_zeros: set[tuple[int, int]] = set()

    def replicas(self, layout: Layout) -> int:
        return self.cluster.devices // (layout.pp * layout.tp * layout.cp)

    def microbatches(self, layout: Layout) -> int:
        return self.batch // (self.replicas(layout) * layout.micro_batch)

    def sizes(self, devices: int | None = None) -> tuple[list[int], list[int], list[int]]:
        """The pp, tp and cp to try: on this many devices, or on any number."""
        model = self.model
        # Causal attention is balanced over a context group by giving each device two pieces.
        usual = {
            PP: range(1, model.layers + 1),
            TP: divisors(
                math.gcd(model.divisible_heads, model.ffn_hidden, model.expert_ffn_hidden)
            ),
            CP: divisors(self.seq_len // 2) if self.seq_len % 2 == 0 else [1],
        }
        pp, tp, cp = (
            self._axes[key].among(size for size in sizes if (devices or size) % size == 0)
            for key, sizes in usual.items()
        )
        return pp, tp, cp

    def cuts(self) -> Iterator[tuple[Layout, list[int]]]:
        """Layouts whose sizes divide, not yet checked, each with the sizes of its micro-batch."""
        slices, devices = self.document.parallel.interleave_num, self.cluster.devices
        for pp, tp, cp in product(*self.sizes(devices)):
            dp, spare = divmod(devices, pp * tp * cp)
            if spare or self.batch % dp:
                continue
            share = self.batch // dp
            batches = self._axes[MICRO_BATCH].among(divisors(share))
            batches = [size for size in batches if not share % size + size % slices]
            zeros = self._axes[ZERO].among(self._gate.framework.zero_levels(pp))
            for (ep, etp), zero in product(self._foldings(tp, devices // pp) * any(batches), zeros):
                yield Layout(pp, tp, cp, ep, etp, zero, batches[0]), batches

    def _foldings(self, tp: int, rank_devices: int) -> list[tuple[int, int]]:
        """Experts are whole or cut as attention is; in other ways too if a device has one."""
        experts, axis = self.model.experts or 1, self._axes[ETP]
        is_open = ETP in self._gate.open_keys or isinstance(value_at(self.settings, ETP), dict)
        slices = [n for n in divisors(self.model.expert_ffn_hidden) if n <= MOST_EXPERT_SLICES]
        return [
            (ep, etp)
            for etp in axis.among(sorted({tp, *slices * is_open}))
            for ep in self._axes[EP].among(divisors(math.gcd(experts, rank_devices // etp or 1)))
            if axis.listed or etp in (1, tp) or ep == experts > 1
        ]

    def layouts_of(self, cut: Layout, batches: list[int]) -> list[Layout]:
        """Those that are valid and that have an option."""
        job = self._sized_job(cut._replace(zero=1, micro_batch=batches[-1]))
        if not job:
            return []
        return [
            layout
            for dispatcher in self._dispatchers or [self._dispatcher(cut, job)]
            if self._admits(chosen := cut._replace(dispatcher=dispatcher), job)
            for size in batches
            if self.options(layout := Layout(*chosen[:6], size, dispatcher))
        ]

    def _dispatcher(self, cut: Layout, job: Job) -> Dispatcher:
        """Of those that launch, the one with the fastest passes for groups of this size."""
        key = (cut.ep, cut.etp)
        if DISPATCHER not in self._gate.open_keys or cut.ep == 1:
            return "alltoall"
        if key not in self._fastest_dispatchers:
            seconds = {}
            assert isinstance(job.work, Workload)
            for name in job.work.accelerator.dispatchers:
                probe = self._probe(job, cut._replace(dispatcher=name).group, cut.micro_batch)
                if not self._gate.refused(probe, lambda keys: DISPATCHER in keys):
                    seconds[name] = sum(time.total_s for time in price(probe).stages[0].times[:2])
            self._fastest_dispatchers[key] = min(
                seconds, key=seconds.__getitem__, default="alltoall"
            )
        return self._fastest_dispatchers[key]

    def _admits(self, layout: Layout, job: Job) -> bool:
        if (layout.pp, layout.zero) in self._refused_zeros:
            return False
        assert isinstance(job.work, Workload)
        work = replace(job.work, zero=layout.zero, dispatcher=layout.dispatcher)
        keys = self._gate.refused(replace(job, work=work), lambda k: k.isdisjoint(OPTION_KEYS))
        if keys == {ZERO, PP}:  # half of all layouts may have this one, so it is not asked again
            self._refused_zeros.add((layout.pp, layout.zero))
        return not keys

    @cached_property
    def layouts(self) -> list[Layout]:
        """If none would launch, those that only a value of the user's keeps from it."""
        if not (layouts := self._launching_layouts()):
            self._gate.is_lenient, self._options, self._refused_zeros = True, {}, set()
        return layouts or self._launching_layouts()

    def _launching_layouts(self) -> list[Layout]:
        layouts: list[Layout] = []
        for cut, batches in self.cuts():
            is_unshared = self.replicas(cut) * cut.cp == 1 and cut.ep * cut.etp == cut.tp
            is_repeat = is_unshared and layouts and layouts[-1][:5] == cut[:5]
            if is_repeat and not self._axes[ZERO].listed:  # with no replica, all levels are one
                continue
            layouts += self.layouts_of(cut, batches)
            if len(layouts) > MAX_LAYOUTS:
                problem = f"more than {MAX_LAYOUTS:,} layouts to search; bound one, as {{max: 8}}"
                raise ScenarioError(problem, key=MICRO_BATCH)
        return layouts

    def options(self, layout: Layout) -> list[Option]:
        named = layout.dispatcher if self._dispatchers else None
        shape = (layout.pp, self.microbatches(layout), layout.ep > 1, named)
        if shape not in self._options:
            self._options[shape] = self._menu.options(with_values(self.document, layout.changes))
        return self._options[shape]

    @cached_property
    def shapes(self) -> list[Layout]:
        """One for each list of options."""
        return list({id(self.options(layout)): layout for layout in self.layouts}.values())

    @property
    def size(self) -> int:
        """The candidates, not counting splits."""
        return sum(len(self.options(layout)) for layout in self.layouts)

    def substance(self, layout: Layout, option: Option | None = None) -> object:
        """Candidates that are equal in this yield one plan between them.

        It is how the model is cut, and whatever the user has listed candidates for. It is None if
        it depends on an option, and none is given.
        """
        is_few = self._has_few_sizes
        if option is None and (is_few or self._has_asked_options(layout)):
            return None
        own = option or self.options(layout)[0]
        rest = (layout.zero, layout.micro_batch, own.listing.key) if is_few else ()
        return (*layout[:4], *(layout[place] for place in self._listed_places), *own.asked, *rest)

    def _has_asked_options(self, layout: Layout) -> bool:
        options = self.options(layout)  # if one has nothing listed, as is usual, none has
        return bool(options[0].asked) and len({option.asked for option in options}) > 1

    @cached_property
    def _has_few_sizes(self) -> bool:
        return len({layout[:4] for layout in self.layouts}) < FEW_SIZES

    @cached_property
    def _listed_places(self) -> list[int]:
        given = (value_at(self.settings, key) for key in LAYOUT_KEYS)
        return [place for place, value in enumerate(given) if isinstance(value, list)]

    def job(self, layout: Layout, option: Option) -> Job | None:
        """None if it is invalid or would not launch, which an option alone cannot always tell."""
        document = with_values(self.document, layout.changes | option.changes)
        entry = option.entry.model_copy(update={"recompute": option.mode.recompute})
        job = self._gate.built(document, entry, option.listing.key)
        return job if job and not self._gate.refused(job, given=option.listing.given) else None

    def scenario(self, layout: Layout, option: Option, work: Workload) -> Settings:
        """The settings that run as `work`, which has the split and the recomputation as counts."""
        split, recompute = work.layers_per_stage, work.stated_recompute
        chosen = layout.changes | option.changes
        for key, default in ((DISPATCHER, "alltoall"), (OVERLAP, False), (VOCABULARY, False)):
            if chosen[key] == default and value_at(self.settings, key) is None:
                del chosen[key]
        chosen |= {SPLIT: split, RECOMPUTE: recompute, SCHEDULE: [option.written]}
        return with_changes(self.settings, chosen)

    def plain_job(self, layout: Layout) -> Job | None:
        """The layout under 1F1B, evenly split, with nothing recomputed and no what-ifs."""
        changes = layout.changes | {"training.microbatches": None}
        return self._gate.built(with_values(self._plain_document, changes), self._plain_entry, "")

    def probe(self, layout: Layout, micro_batch: int) -> Job:
        """A plain job to price, for which the batch need not divide."""
        return self._probe(self._some_job, layout, micro_batch)

    @cached_property
    def _some_job(self) -> Job:
        return next(
            filter(None, (self.plain_job(c._replace(micro_batch=b[-1])) for c, b in self.cuts()))
        )

    def _probe(self, job: Job, layout: Layout, micro_batch: int) -> Job:
        assert isinstance(job.work, Workload)
        sizes = {key.split(".")[1]: value for key, value in layout.changes.items() if key != PP}
        sizes |= {"micro_batch": micro_batch, "dp": self.replicas(layout)}
        work = replace(job.work, layers_per_stage=even_split(self.model.layers, layout.pp), **sizes)
        shape = Shape(layout.pp, 1, 1, framework=job.shape.framework)
        return replace(job, shape=shape, placement=tuple(range(layout.pp)), work=work)

    def obstacle(self) -> InputError:
        """Why there is no layout: what is wrong with the last that was tried, or with the first."""
        if self._gate.last_error is None:
            pp, tp, cp, ep, etp, zero, size = (
                (a.listed or (a.low,))[0] for a in self._axes.values()
            )
            self.plain_job(
                Layout(pp, tp, cp, ep, etp if self._axes[ETP].listed else tp, zero, size)
            )
        fix = "widen the candidates and bounds, or plan with --any-framework"
        return (
            self._gate.given_error
            or self._gate.last_error
            or ScenarioError(f"no layout is left to search; {fix}", key="parallel")
        )
