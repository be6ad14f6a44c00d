"""From a mapping of settings to a Scenario: one checked Job for each of its schedules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipesim.errors import InputError, ScenarioError
from pipesim.schedule.actions import Schedule, v_placement
from pipesim.schedule.catalog import AUTO, AUTO_CHUNKS, FAMILIES, blocking_obstacle
from pipesim.schedule.shape import Shape
from pipesim.schedule.torch_csv import parse_schedule, read_schedule
from pipesim.spec import direct, workload
from pipesim.spec.document import DirectCosts, Document, ScheduleEntry
from pipesim.spec.job import Job, Workload
from pipesim.spec.measured import Measured
from pipesim.spec.model import Model
from pipesim.spec.settings import Settings, tidy_settings, value_at, with_changes
from pipesim.units import format_count

MAX_STAGE_VISITS = 2_000_000  # stages × micro-batches of one schedule
MAX_AUTO_VISITS = 500_000  # its search then needs about 1 GB


@dataclass(frozen=True, eq=False)
class Scenario:
    """`settings` is the mapping that it was built from, with the files it names read in."""

    name: str
    settings: Settings
    jobs: tuple[Job, ...]
    file: Path | None = None
    measured: Measured | None = None
    not_modelled: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Scenario({self.name!r}, schedules={[job.label for job in self.jobs]})"

    @property
    def model(self) -> Model | None:
        return getattr(self.jobs[0].work, "model", None)

    def changed(self, changes: Mapping[str, Any]) -> Scenario:
        """A copy with dotted keys replaced, such as `{"parallel.pp": 4}`.

        For a change that names a config or a calibration file, use `load(scenario, changes)`.
        """
        if self.measured and not any(key.startswith("measured") for key in changes):
            since = [*self.measured.changed_since, *changes]
            changes = {**changes, "measured.changed_since": since}
        return build_scenario(with_changes(self.settings, changes), self.file)


def build_scenario(settings: Mapping[str, Any], file: Path | None = None) -> Scenario:
    try:
        tidy = tidy_settings(settings)
        document = Document.parse(tidy)
        if document.costs:
            direct.refuse_unused_keys(document)
        else:
            workload.required(document.model, "model", "llama3-8b, or give costs")
        entries = document.schedules or _default_entries(document)
        jobs = [build_job(document, entry, f"schedules.{n}") for n, entry in enumerate(entries)]
        jobs[0] = replace(jobs[0], warnings=(*jobs[0].warnings, *_overridden(tidy, entries)))
        name = document.name or (file.stem if file else "scenario")
        labelled = _with_distinct_labels(jobs, entries)
        stated = (note for note in document.not_modelled if "set model.mtp_layers" not in note)
        left_out = (*stated, *(document.model.left_out if document.model else ()))
        return Scenario(name, tidy, labelled, file, document.measured, left_out)
    except InputError as error:
        raise ScenarioError.of(error, file=file) from None


def _overridden(settings: Settings, entries: tuple[ScheduleEntry, ...]) -> list[str]:
    return [
        f"{key} is not used, since every schedule has its own; set schedules.0.{name}"
        for key in ("parallel.layers_per_stage", "parallel.transfers", "training.recompute")
        for name in [key.partition(".")[2]]
        if value_at(settings, key) and all(getattr(entry, name) for entry in entries)
    ]


def _default_entries(document: Document) -> tuple[ScheduleEntry, ...]:
    """GPipe, 1F1B and interleaved, as far as they suit the scenario's per-stage lists."""
    if document.parallel.vocab_parallel:
        return (ScheduleEntry.parse("1f1b"),)
    ranks = document.parallel.pp
    costs = document.costs
    per_stage: list[object] = [document.parallel.layers_per_stage, document.training.recompute]
    if costs and not costs.layers:
        per_stage += [costs.forward, costs.backward_input, costs.backward_weight]
    lengths = {len(values) for values in per_stage if isinstance(values, tuple)}
    if len(lengths) == 1 and (stages := lengths.pop()) > ranks and stages % ranks == 0:
        return (ScheduleEntry.parse({"name": "interleaved", "chunks": stages // ranks}),)
    layers = document.model.layers if document.model else costs.layer_count if costs else 0
    layers_allow = layers == 0 or layers >= 2 * ranks
    interleaves = layers_allow and ranks > 1 and not any(isinstance(v, tuple) for v in per_stage)
    return tuple(map(ScheduleEntry.parse, ["gpipe", "1f1b"] + ["interleaved"] * interleaves))


def build_job(document: Document, entry: ScheduleEntry, key: str) -> Job:
    framework = document.training.framework
    microbatches = (direct if document.costs else workload).microbatches(document)
    shape = Shape(document.parallel.pp, 1, microbatches, entry.group, framework.family)
    _check_options(document, entry, key)
    transfers = entry.transfers or document.parallel.transfers
    transfers_key = f"{key if entry.transfers else 'parallel'}.transfers"
    family = FAMILIES.get(entry.name or "")
    schedule: str | Schedule
    if entry.name:
        schedule, shape = entry.name, _named_shape(document, entry, key, shape)
        _check_size(document, shape, MAX_AUTO_VISITS if schedule == AUTO else MAX_STAGE_VISITS)
        placement = (family.placement if family else v_placement)(shape.ranks, shape.chunks)
        obstacle = blocking_obstacle(entry.name, shape)
    else:
        schedule = _own_schedule(entry, key, shape)
        placement = schedule.placement
        shape = replace(shape, chunks=max(Counter(placement).values()), splits=schedule.splits)
        if entry.chunks not in (None, shape.chunks):
            problem = f"the schedule has {shape.chunks}; write {shape.chunks} or remove this key"
            raise ScenarioError(problem, key=f"{key}.chunks")
        obstacle = None if schedule.exchanges else "the schedule lists no sends and receives"
    if transfers == "blocking" and obstacle:
        raise ScenarioError(f"{obstacle}; use async", key=transfers_key)
    blocks_by_default = entry.name == "1f1b" and framework.blocking_1f1b and not document.costs
    blocks_by_default &= not (obstacle or shape.paired)
    pieces = entry.pieces or ("balanced" if family and family.balances_pieces else "equal")

    document.what_if.check_layout(shape.ranks, len(placement), microbatches)
    work: Workload | DirectCosts
    layer_costs = None
    if document.costs:
        work, layer_costs = direct.costs_of(document, entry, key, len(placement))
    else:
        assert document.cluster
        accelerator = document.cluster.accelerator
        if document.calibration:
            accelerator, framework = document.calibration.apply(accelerator, framework)
        if document.measured:
            framework = document.measured.scaled(framework)
        work = workload.build_workload(document, accelerator, framework, entry, key, len(placement))
    return Job(
        label=entry.label or entry.name or (entry.csv.stem if entry.csv else "custom"),
        key=key,
        schedule=schedule,
        shape=shape,
        placement=placement,
        max_in_flight=entry.max_in_flight,
        blocking=transfers == "blocking" if transfers else blocks_by_default,
        sync_optimizer=document.training.sync_optimizer,
        framework=framework,
        work=work,
        what_if=document.what_if,
        balanced_pieces=pieces == "balanced" and shape.splits > 1 and not document.costs,
        layer_costs=layer_costs,
    )


def _check_options(document: Document, entry: ScheduleEntry, key: str) -> None:
    if sum(source is not None for source in (entry.name, entry.csv, entry.rows)) != 1:
        raise ScenarioError("give one of name, csv and rows, such as name: 1f1b", key=key)
    grouped = [name for name, family in FAMILIES.items() if family.grouped]
    splitting = [name for name, family in FAMILIES.items() if family.splits]
    takers = {"group": grouped, "max_in_flight": [AUTO], "splits": splitting}
    takers |= {"pieces": splitting} if entry.name else {}
    for option, names in takers.items():
        if getattr(entry, option) is not None and entry.name not in names:
            problem = f"applies only to {', '.join(names)}; remove it"
            raise ScenarioError(problem, key=f"{key}.{option}")
    sharing = [name for name, family in FAMILIES.items() if family.shares_vocabulary]
    if _shares_vocabulary(document, entry) and entry.name not in sharing:
        raise ScenarioError(
            f"vocab_parallel has an order only for {', '.join(sharing)}; "
            "use that, or give this schedule vocab_parallel: false",
            key=key,
        )


def _shares_vocabulary(document: Document, entry: ScheduleEntry) -> bool:
    own = entry.vocab_parallel
    return document.parallel.vocab_parallel if own is None else own


def _named_shape(document: Document, entry: ScheduleEntry, key: str, shape: Shape) -> Shape:
    shape = replace(shape, chunks=_chunks(entry, key))
    if not (family := FAMILIES.get(entry.name or "")):
        return shape
    shares = _shares_vocabulary(document, entry) and shape.ranks > 1
    shape = replace(
        shape,
        splits=entry.splits or family.splits or 1,
        paired=document.parallel.ep_overlap and family.pairs and not shares,
        vocab_parallel=shares,
    )
    if obstacle := family.obstacle(shape):
        raise ScenarioError(obstacle, key=key)
    return shape


def _chunks(entry: ScheduleEntry, key: str) -> int:
    family = FAMILIES.get(entry.name or AUTO)
    allowed = (family.chunks,) if family else AUTO_CHUNKS
    chunks = entry.chunks or allowed[0]
    if chunks not in allowed and not (family and family.any_chunks):
        others = ", ".join(name for name, other in FAMILIES.items() if other.any_chunks)
        problem = f"{entry.name} cannot have {chunks}; use {' or '.join(map(str, allowed))}"
        raise ScenarioError(f"{problem}, or one of {others}", key=f"{key}.chunks")
    return chunks


def _check_size(document: Document, shape: Shape, most_visits: int) -> None:
    most = most_visits // (shape.stages * shape.splits)
    pieces = " × splits" * (shape.splits > 1)
    if shape.microbatches > most:
        batch = document.training.global_batch
        raise ScenarioError(
            f"{shape.microbatches:,} micro-batches on {shape.stages} stages exceed the limit of "
            f"{most_visits:,} stages × micro-batches{pieces}; "
            f"use at most {most * (batch // shape.microbatches if batch else 1)}",
            key="training.global_batch" if batch else "training.microbatches",
        )


def _own_schedule(entry: ScheduleEntry, key: str, shape: Shape) -> Schedule:
    key += ".csv" if entry.csv else ".rows"
    try:
        schedule = (
            read_schedule(entry.csv) if entry.csv else parse_schedule("\n".join(entry.rows or ()))
        )
    except InputError as error:
        raise ScenarioError(str(error), key=key) from None
    if (schedule.ranks, schedule.microbatches) != (shape.ranks, shape.microbatches):
        batch = format_count(schedule.microbatches, "micro-batch", "micro-batches")
        raise ScenarioError(
            f"is written for {format_count(schedule.ranks, 'rank')} and {batch}, but the scenario "
            f"has {shape.ranks} and {shape.microbatches}; set parallel.pp to {schedule.ranks} "
            f"and the batch to {batch}",
            key=key,
        )
    return schedule


def _with_distinct_labels(jobs: list[Job], entries: tuple[ScheduleEntry, ...]) -> tuple[Job, ...]:
    """Schedules that share a name are told apart by their chunks, or else by a number."""
    uses = Counter(job.label for job in jobs)
    taken: set[str] = set()
    for job in (job for job, entry in zip(jobs, entries, strict=True) if entry.label):
        if job.label in taken:
            problem = f"{job.label} is used twice; write {job.label}-2"
            raise ScenarioError(problem, key=f"{job.key}.label")
        taken.add(job.label)
    labelled = []
    for job, entry in zip(jobs, entries, strict=True):
        label = job.label
        if not entry.label:
            chunk_counts = {other.shape.chunks for other in jobs if other.label == job.label}
            stem = f"{label}-v{job.shape.chunks}" if len(chunk_counts) > 1 else label
            numbered = (stem, *(f"{stem}-{n}" for n in range(2, uses.total() + 2)))
            label = next(candidate for candidate in numbered if candidate not in taken)
            taken.add(label)
        labelled.append(replace(job, label=label))
    return tuple(labelled)
