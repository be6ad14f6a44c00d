"""The ways to run one layout: a schedule with its chunks, its split and what it recomputes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any, NamedTuple

from pipesim.frameworks.framework import RECOMPUTE, SCHEDULE, SPLIT
from pipesim.model.parts import LatentAttentionSpec, MlpSpec, MoeSpec
from pipesim.schedule.catalog import AUTO, AUTO_CHUNKS, FAMILIES
from pipesim.search.axes import Axis, candidates, listed, per_stage_candidates
from pipesim.search.gate import Gate
from pipesim.spec.document import MAX_CHUNKS, MAX_SPLITS, Document, Recompute, ScheduleEntry
from pipesim.spec.job import Job, Workload
from pipesim.spec.model import Model
from pipesim.spec.settings import Settings, value_at
from pipesim.spec.techniques import RecomputedModule

MODULES, OVERLAP = "training.recompute_modules", "parallel.ep_overlap"
VOCABULARY = "parallel.vocab_parallel"
OPTION_KEYS = (SCHEDULE, SPLIT, RECOMPUTE, MODULES, OVERLAP, VOCABULARY)
EVERY_CHUNK_COUNT_UP_TO = 8  # above it, only counts that give every stage the same load
USUAL_SPLITS = (2, 4, 8)
Modules = tuple[RecomputedModule, ...]


class Listing(NamedTuple):
    """An entry of `schedules`, whose chunks and splits may be open."""

    key: str
    settings: Settings
    entry: ScheduleEntry
    chunks: Axis
    splits: Axis

    @property
    def given(self) -> set[str]:
        """The searched keys that it sets for itself."""
        return {key for key in (SPLIT, RECOMPUTE, VOCABULARY) if key.split(".")[1] in self.settings}


class Mode(NamedTuple):
    """What is recomputed. With `modules` None, they are the scenario's."""

    recompute: Recompute
    modules: Modules | None = None

    @property
    def is_counted(self) -> bool:
        """Whether some layers are recomputed in full, and others kept."""
        return self.recompute == "auto" or isinstance(self.recompute, tuple)


@dataclass(frozen=True, eq=False)
class Option:
    """`job` is this option, but for its `mode`, on some layout of the same shape."""

    listing: Listing
    entry: ScheduleEntry
    mode: Mode
    ep_overlap: bool
    vocab_parallel: bool
    job: Job
    uniform: bool  # automatic recomputation is one count for all stages
    asked: tuple[object, ...]  # its values of the keys whose candidates the user has listed

    @property
    def changes(self) -> Settings:
        """What it sets outside its entry."""
        modules = {} if self.mode.modules is None else {MODULES: self.mode.modules}
        return {OVERLAP: self.ep_overlap, VOCABULARY: self.vocab_parallel, **modules}

    @property
    def written(self) -> Settings:
        """Its entry, for a scenario that states the split and the recomputation elsewhere."""
        entry, family = self.entry, FAMILIES.get(self.entry.name or "")
        has_chunks = entry.name == AUTO or (family and family.any_chunks)
        chosen = {"chunks": entry.chunks if has_chunks else None, "splits": entry.splits}
        return self.listing.settings | chosen | {"layers_per_stage": None, "recompute": None}


def with_values(document: Document, changes: Settings) -> Document:
    """For dotted keys whose values are already checked."""
    by_section: dict[str, Settings] = {}
    for key, value in changes.items():
        section, name = key.split(".")
        by_section.setdefault(section, {})[name] = value
    sections = {n: getattr(document, n).model_copy(update=own) for n, own in by_section.items()}
    return document.model_copy(update=sections)


def module_ladder(model: Model) -> list[Modules]:
    """Ever more modules to recompute, from those that free the most memory for their time."""
    kinds = {type(part) for part in model.spec.parts}
    steps: dict[RecomputedModule, bool] = {
        "moe_act": MoeSpec in kinds,
        "layernorm": True,
        "mla_up_proj": LatentAttentionSpec in kinds,
        "mlp": MlpSpec in kinds,
        "moe": MoeSpec in kinds,
    }
    rungs = accumulate((name,) for name, is_there in steps.items() if is_there)
    return [tuple(m for m in rung if m != "moe_act" or "moe" not in rung) for rung in rungs]


class Menu:
    def __init__(self, settings: Settings, document: Document, gate: Gate) -> None:
        assert document.model
        self._gate, self._model, self._is_open = gate, document.model, SCHEDULE not in settings
        self._splits = candidates(settings, SPLIT, per_stage_candidates)
        self._recomputes = candidates(settings, RECOMPUTE, per_stage_candidates)
        self._overlaps = candidates(settings, OVERLAP)
        self._vocabularies = candidates(settings, VOCABULARY)
        is_modular = {RECOMPUTE, MODULES} <= gate.open_keys
        self._ladder = module_ladder(self._model) * is_modular
        self._rungs: dict[object, list[Modules]] = {}
        self.listings = _listings(value_at(settings, SCHEDULE), gate)
        training = document.training
        flash, profile = training.flash_attention, training.framework
        is_flash = profile.flash_attention if flash is None else flash
        is_useless = is_flash and profile.selective_recompute == "attention"  # nothing to drop
        usual: Any = gate.framework.recomputes(training)
        self._usual_recomputes = [m for m in usual if not (is_useless and m == "selective")]

    def options(self, document: Document) -> list[Option]:
        """For the layout that the document has."""
        # One rank runs every schedule alike, or worse.
        listings = self.listings[: 1 if self._is_open and document.parallel.pp == 1 else None]
        found = (option for listing in listings for option in self._of(document, listing))
        distinct = {
            (o.entry.model_copy(update={"label": None}), *o.mode, *o.changes.values()): o
            for o in found
        }
        return list(distinct.values())

    def _of(self, document: Document, listing: Listing) -> Iterator[Option]:
        parallel, family = document.parallel, FAMILIES.get(listing.entry.name or "")
        may_pair = bool(family and family.pairs and parallel.ep > 1)
        may_share = bool(family and family.shares_vocabulary and parallel.pp > 1)
        for overlap, shares in product(
            self._overlaps or self._flags(OVERLAP, may_pair),
            self._vocabularies or self._flags(VOCABULARY, may_share and not listing.given),
        ):
            flagged = with_values(document, {OVERLAP: overlap, VOCABULARY: shares})
            for entry in self._entries(listing, parallel.pp):
                if job := self._admitted(flagged, entry, listing):
                    yield from self._modes(listing, entry, job, overlap, shares)

    def _flags(self, key: str, may_help: bool) -> list[bool]:
        return [False, True] if may_help and key in self._gate.open_keys else [False]

    def _entries(self, listing: Listing, ranks: int) -> Iterator[ScheduleEntry]:
        given, family = listing.entry, FAMILIES.get(listing.entry.name or "")
        recomputes = [given.recompute] if given.recompute else self._recomputes
        pieces: list[int | None] = [
            *listing.splits.among(USUAL_SPLITS * bool(family and family.splits))
        ]
        for chunks, splits, recompute in product(
            self._chunks(listing, ranks),
            pieces or [None],
            recomputes or self._usual_recomputes,
        ):
            for split in self._splits_of(given, ranks * (chunks or 1)):
                chosen = {"chunks": chunks, "splits": splits, "recompute": recompute}
                yield given.model_copy(update=chosen | {"layers_per_stage": split})

    def _admitted(self, document: Document, entry: ScheduleEntry, listing: Listing) -> Job | None:
        job = self._gate.built(document, entry, listing.key)
        return job if job and self._admits(job, listing) else None

    def _admits(self, job: Job, listing: Listing, **changes: Any) -> bool:
        assert isinstance(job.work, Workload)
        job = replace(job, work=replace(job.work, **changes)) if changes else job
        return not self._gate.refused(job, lambda k: not k.isdisjoint(OPTION_KEYS), listing.given)

    def _modes(
        self, listing: Listing, entry: ScheduleEntry, job: Job, overlap: bool, shares: bool
    ) -> Iterator[Option]:
        is_chosen = not (self._recomputes or listing.entry.recompute)
        is_first = is_chosen and entry.recompute == self._usual_recomputes[0]
        assert entry.recompute and isinstance(job.work, Workload)
        modes = [Mode(entry.recompute)]
        if is_first and not self._admits(job, listing, recompute="full"):
            modes = [Mode("none")]
        if is_first:
            key = (listing.key, overlap, shares, job.shape.ranks > 1, job.work.ep > 1)
            if key not in self._rungs:
                self._rungs[key] = [
                    rung
                    for rung in self._ladder
                    if self._admits(job, listing, recompute="none", recompute_modules=rung)
                ]
            modes += [Mode("none", rung) for rung in self._rungs[key]]
        chosen = (
            (not self._is_open, listing.key),
            (listing.chunks.listed, entry.chunks),
            (listing.splits.listed, entry.splits),
            (self._splits, entry.layers_per_stage),
            (self._recomputes, entry.recompute),
            (self._overlaps, overlap),
            (self._vocabularies, shares),
        )
        asked = tuple(value for is_listed, value in chosen if is_listed)
        uniform = is_chosen and not self._gate.framework.recompute_per_stage
        return (Option(listing, entry, m, overlap, shares, job, uniform, asked) for m in modes)

    def _chunks(self, listing: Listing, ranks: int) -> list[int | None]:
        name, layers = listing.entry.name, self._model.layers
        usual: Any = AUTO_CHUNKS if name == AUTO else [FAMILIES[name].chunks] if name else []
        if name in FAMILIES and FAMILIES[name].any_chunks:
            given = (listing.entry.layers_per_stage, *self._splits, *self._recomputes)
            lengths = [len(counts) for counts in given if isinstance(counts, tuple)]
            whole = (layers, layers + 1, layers + 2, *lengths)
            usual = [
                chunks
                for chunks in range(usual[0], max(whole) // ranks + 1 if ranks > 1 else 3)
                if chunks <= EVERY_CHUNK_COUNT_UP_TO
                or any(n % (ranks * chunks) == 0 for n in whole)
            ]
        return [*listing.chunks.among(usual)] or [None] * (name is None)

    def _splits_of(self, entry: ScheduleEntry, stages: int) -> list[Any]:
        if entry.layers_per_stage or self._splits:
            return [entry.layers_per_stage] if entry.layers_per_stage else self._splits
        if self._gate.framework.any_split or not entry.name:
            return ["balanced"]
        splits: list[Any] = ["even"] * (self._model.layers % stages == 0)
        each, rest = divmod(self._model.layers + 2, stages)
        if stages > 2 and not rest:
            splits.append((each - 1, *(each,) * (stages - 2), each - 1))
        return splits


def _listings(schedules: object, gate: Gate) -> list[Listing]:
    listings = []
    names = sorted(gate.framework.schedules, key=lambda name: name != "1f1b")
    for number, given in enumerate(listed(names if schedules is None else schedules, SCHEDULE)):
        key = f"{SCHEDULE}.{number}"
        settings = dict(given) if isinstance(given, dict) else {"name": given}
        chunks = Axis.read(settings.pop("chunks", None), f"{key}.chunks", high=MAX_CHUNKS)
        splits = Axis.read(settings.pop("splits", None), f"{key}.splits", high=MAX_SPLITS)
        listings.append(Listing(key, settings, ScheduleEntry.parse(settings, key), chunks, splits))
    return listings
