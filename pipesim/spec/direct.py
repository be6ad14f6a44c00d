"""Checks a scenario whose costs are given directly, with no model or cluster."""

from __future__ import annotations

from pipesim.errors import ScenarioError
from pipesim.spec.document import DirectCosts, Document, ScheduleEntry
from pipesim.spec.layer_costs import PASSES, LayerCosts
from pipesim.spec.section import Section
from pipesim.spec.workload import check_split, even_counts, required

_NEEDS_MODEL = "has no effect when costs are given; remove it, or remove costs and name a model"


def refuse_unused_keys(document: Document) -> None:
    """Refuse the keys that describe what the costs already include, unless at their defaults."""
    _refuse(document, "", ("model", "cluster", "calibration"))
    if batch := document.training.global_batch:
        problem = f"with costs, the batch is a count of micro-batches; write microbatches: {batch}"
        raise ScenarioError(problem, key="training.global_batch")
    assert document.costs
    splits = ("layers_per_stage",) * bool(document.costs.layers)
    if not splits and document.parallel.layers_per_stage != "even":
        problem = "needs costs.layers, the layers that each listed time covers; add that"
        raise ScenarioError(problem, key="parallel.layers_per_stage")
    shaping = ("pp", "transfers", "ep_overlap", "vocab_parallel", *splits)
    _refuse(document.parallel, "parallel.", _all_but(document.parallel, *shaping))
    used = ("framework", "microbatches", "sync_optimizer")
    _refuse(document.training, "training.", _all_but(document.training, *used))
    document.what_if.check_direct_costs()
    for number, entry in enumerate(document.schedules or ()):
        _refuse(
            entry,
            f"schedules.{number}.",
            ("recompute", "pieces", "layers_per_stage")[: 3 - len(splits)],
        )


def _all_but(section: Section, *used: str) -> tuple[str, ...]:
    return tuple(key for key in type(section).model_fields if key not in used)


def _refuse(section: Section, prefix: str, keys: tuple[str, ...]) -> None:
    for key in keys:
        if getattr(section, key) != type(section).model_fields[key].default:
            raise ScenarioError(_NEEDS_MODEL, key=prefix + key)


def microbatches(document: Document) -> int:
    return required(document.training.microbatches, "training.microbatches", 8)


def costs_of(
    document: Document, entry: ScheduleEntry, entry_key: str, stages: int
) -> tuple[DirectCosts, LayerCosts | None]:
    """With the costs of its layers, if a search is to balance them."""
    costs = required(entry.costs or document.costs, "costs", "{forward: 1}")
    own = entry.costs.model_fields_set if entry.costs else set()
    if document.costs:  # or a slower link would reach only some of the schedules compared
        costs = document.costs.model_copy(update={name: getattr(costs, name) for name in own})

    if "forward" in own and "layers" not in own:  # its own times are already by stage
        costs = costs.model_copy(update={"layers": None})

    def key(name: str) -> str:
        return f"{entry_key}.costs.{name}" if name in own else f"costs.{name}"

    split = entry.layers_per_stage or document.parallel.layers_per_stage
    by_layer = LayerCosts.of(costs) if costs.layers else None
    if by_layer:
        own_key = f"{entry_key if entry.layers_per_stage else 'parallel'}.layers_per_stage"
        if isinstance(counts := split, tuple):
            check_split(counts, costs.layer_count, stages, own_key, entry_key)
        elif isinstance(costs.layers, tuple) and len(costs.layers) == stages:
            counts = costs.layers
        else:
            counts = even_counts(costs.layer_count, document.parallel.pp, stages, entry_key)
        costs = by_layer.split(counts)
    for name, length in (dict.fromkeys(PASSES, stages) | {"transfer": stages - 1}).items():
        times = getattr(costs, name)
        if isinstance(times, tuple) and len(times) != length:
            raise ScenarioError(
                f"lists {len(times)} times, but {entry_key} has {stages} stages (pp × chunks); "
                f"list {length}, or give one number such as 1",
                key=key(name),
            )
    times = [getattr(costs, name) for name in PASSES]
    if not any(any(time) if isinstance(time, tuple) else time for time in times):
        raise ScenarioError("all passes take no time; give one such as 1", key=key("forward"))
    return costs, by_layer if split == "balanced" else None
