"""What was simulated, in the lines that stand above a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pipesim.spec.job import Job, Workload
from pipesim.units import format_count, format_large, format_seconds

MOST_WHAT_IFS = 6


def run_heading(job: Job) -> list[str]:
    return [setting(job), _layout(job), *_what_if(job)]


def plan_heading(job: Job) -> list[str]:
    """Only what all plans share."""
    work = job.work
    if not isinstance(work, Workload):
        return [setting(job), *_what_if(job)]
    batch = format_count(job.shape.microbatches * work.micro_batch * work.dp, "sequence")
    return [setting(job), f"{batch} of {_tokens(job, work)}", *_what_if(job)]


def setting(job: Job) -> str:
    """The model and the cluster."""
    work = job.work
    if not isinstance(work, Workload):
        return "costs given directly"
    others = {change.rank: change.accelerator for change in job.what_if.ranks}
    ranks = Counter((others.get(rank) or work.accelerator).name for rank in range(job.shape.ranks))
    devices = (f"{n * work.rank_devices:,} × {name}" for name, n in ranks.items())
    size = f"{format_large(work.model.parameters)} parameters"
    model = f"{work.model.name} ({size})" if work.model.name else size
    return f"{model} on {' and '.join(devices)}"


def _layout(job: Job) -> str:
    work = job.work
    batches = format_count(job.shape.microbatches, "micro-batch", "micro-batches")
    if not isinstance(work, Workload):
        return f"{format_count(job.shape.ranks, 'rank')}, {batches}"
    degrees = {"tp": work.tp, "cp": work.cp, "dp": work.dp, "ep": work.ep}
    sizes = [f"pp {job.shape.ranks}", *(f"{key} {n}" for key, n in degrees.items() if n > 1)]
    return f"{', '.join(sizes)}; {batches} of {work.micro_batch} × {_tokens(job, work)}"


def _tokens(job: Job, work: Workload) -> str:
    lengths = [*map(sum, job.what_if.seq_lens)] or [work.seq_len]
    span = " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))
    tuning = f", LoRA of rank {work.lora.rank}" if work.lora else ""
    tuning += f", {format_count(work.frozen_layers, 'frozen layer')}" * bool(work.frozen_layers)
    is_packed = job.what_if.documents or any(len(each) > 1 for each in job.what_if.seq_lens)
    packed = " in packed documents" * bool(is_packed)
    return f"{span} tokens{packed}; {work.dtype}, {job.framework.name}{tuning}"


def _what_if(job: Job) -> list[str]:
    changes = list(_changes(job))
    if len(changes) > MOST_WHAT_IFS:
        changes[MOST_WHAT_IFS - 1 :] = [f"{len(changes) - MOST_WHAT_IFS + 1} more"]
    return [f"what if: {'; '.join(changes)}"] if changes else []


def _changes(job: Job) -> Iterator[str]:
    for change in job.what_if.ranks:
        device = f" on {change.accelerator.name}" if change.accelerator else ""
        speed = f" at {100 * change.speed:g}% speed" * (change.speed != 1 or not device)
        yield f"rank {change.rank}{device}{speed}"
    for link in job.what_if.links:
        rate = f" at {link.gbit:,g} Gbit/s" if link.gbit else ""
        delay = f" with {format_seconds(link.latency_s)} more latency" * bool(link.latency_s)
        yield f"link {link.between[0]}–{link.between[1]}{rate}{delay}"
    for extra in job.what_if.stages:
        stage = "the last stage" if extra.stage < 0 else f"stage {extra.stage}"
        seconds = max(extra.forward_s) + max(extra.backward_s)
        at_most = "up to " * (len({*extra.forward_s}) * len({*extra.backward_s}) > 1)
        more = f"{at_most}{format_seconds(seconds)} more" if seconds else "more memory"
        yield f"{more} on {stage}"
    if jitter := job.what_if.jitter:
        yield f"passes vary by {100 * jitter.spread:g}%"
