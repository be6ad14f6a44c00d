"""A framework: the values that `plan` may try, and the reasons why a job would not launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipesim.errors import InputError
from pipesim.frameworks.effect import in_effect
from pipesim.schedule.catalog import FAMILIES
from pipesim.schedule.shape import FrameworkFamily, Shape
from pipesim.spec.document import Parallel, Training
from pipesim.spec.job import Job, Workload

PP, TP, CP, EP, ZERO = (f"parallel.{size}" for size in ("pp", "tp", "cp", "ep", "zero"))
SCHEDULE, SPLIT, RECOMPUTE = "schedules", "parallel.layers_per_stage", "training.recompute"
ETP, DISPATCHER, EP_OVERLAP = (f"parallel.{key}" for key in ("etp", "dispatcher", "ep_overlap"))
MODULES, VOCAB_PARALLEL = "training.recompute_modules", "parallel.vocab_parallel"
BATCHING = (PP, TP, CP, "training.micro_batch")  # what decides the number of micro-batches


class Obstacle(NamedTuple):
    key: str  # the one that the problem's fix is about
    problem: str
    involves: tuple[str, ...] = ()  # other keys, of which another value may clear it too

    def __str__(self) -> str:
        return self.problem if self.key == SCHEDULE else f"{self.key}: {self.problem}"

    def error(self, job: Job) -> InputError:
        return InputError(self.problem, key=job.key if self.key == SCHEDULE else self.key)


@dataclass(frozen=True)
class Framework:
    """This one launches everything that pipesim can simulate."""

    title: str = "pipesim"
    family: FrameworkFamily = "megatron"
    built_in: tuple[str, ...] = tuple(FAMILIES)  # the schedules that it has by name
    loads_schedules: bool = False  # any order, from a file
    empty_stages: bool = True  # between the first and the last, which hold the embedding and head
    any_split: bool = True  # else equal stages, with the embedding and the head as layers or not
    recompute_per_stage: bool = True  # else one count of layers for all stages
    picks_attention: bool = False  # among kernels, by its version and the chip
    varies_shapes: bool = True  # of the messages between stages, within a step
    lacks: tuple[str, ...] = ()  # keys that it can launch only at their defaults

    @property
    def schedules(self) -> tuple[str, ...]:
        return tuple(filter(self._offers, FAMILIES))

    def _offers(self, name: str | None) -> bool:
        family = FAMILIES.get(name or "")
        return name in self.built_in or (self.loads_schedules and (not family or family.fits_csv))

    def environment(self, job: Job, work: Workload) -> dict[str, str]:
        """The variables without which the job would not launch, or not run as simulated."""
        return {}

    def zero_levels(self, ranks: int) -> tuple[int, ...]:
        """Those that run differently from one another."""
        return (0, 1, 2, 3)

    def recomputes(self, training: Training) -> tuple[str, ...]:
        return ("auto", "selective")  # `auto` runs from none to full

    def obstacles(self, job: Job) -> list[Obstacle]:
        """With direct costs, only those of the schedule's sizes."""
        name = job.schedule if isinstance(job.schedule, str) else None
        found = []
        if isinstance(work := job.work, Workload):
            work = in_effect(work)
            if not self._offers(name):
                problem = f"{self.title} does not offer {name or 'schedule files'}"
                found.append(Obstacle(SCHEDULE, f"{problem}, only {', '.join(self.schedules)}"))
            if not self.empty_stages and not work.balance and 0 in work.layers_per_stage[1:-1]:
                problem = f"{self.title} lets only the first and the last stage be empty"
                found.append(Obstacle(SPLIT, f"{problem}; fill the others"))
            if work.dtype == "bf16" and not work.accelerator.has_bf16:
                problem = f"{work.accelerator.name} has no bf16; use fp16"
                found.append(Obstacle("training.dtype", problem))
            found += self._unset(work)
            found += self._obstacles(job, work)
        if name and (refusal := self.refusal(name, self.shape_of(job))):
            found.append(Obstacle(SCHEDULE, refusal, BATCHING))
        return found

    def refusal(self, name: str, shape: Shape) -> str | None:
        """Why it would refuse a schedule of its own at these sizes."""
        ranks, runner = shape.ranks, "MindSpore" if self.family == "mindspore" else "torch"
        if name == "dualpipe-v" and shape.microbatches < 2 * ranks:
            least = f"at least {2 * ranks} micro-batches"
            return f"{runner}'s DualPipeV needs {least} for {ranks} ranks"
        return None

    def shape_of(self, job: Job) -> Shape:
        """What this framework must be told, to group the micro-batches as the job does."""
        shape = replace(job.shape, framework=self.family)
        is_alike = shape.chunks == 1 or shape.groups == job.shape.groups
        return shape if is_alike else replace(shape, group=job.shape.groups[0])

    def _unset(self, work: Workload) -> Iterator[Obstacle]:
        for key in self.lacks:
            section, _, name = key.partition(".")
            default = (Parallel if section == "parallel" else Training).model_fields[name].default
            if getattr(work, name) not in (default, work.tp if key == ETP else default):
                yield Obstacle(key, f"{self.title} has no setting for it; remove it")

    def _obstacles(self, job: Job, work: Workload) -> Iterator[Obstacle]:
        yield from ()
