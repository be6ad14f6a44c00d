"""A real run beside its prediction, in sentences."""

from __future__ import annotations

from collections.abc import Iterator

from pipesim.measured import crashed_rank
from pipesim.report.findings import Findings
from pipesim.sim.result import Result
from pipesim.spec.job import Workload
from pipesim.spec.measured import Measured
from pipesim.units import GIB, format_bytes, format_seconds

USUAL_SPREAD = (0.9, 1.1)  # for costs that were given, and so have no error bars
SAME_DEVICE_SHARE = 0.03  # drivers reserve different amounts


def beside_prediction(findings: Findings) -> Iterator[str]:
    if not (measured := findings.scenario.measured):
        return
    result = findings.results[0]
    if measured.changed_since:
        keys = ", ".join(dict.fromkeys(measured.changed_since))
        yield f"The measured run had other values of {keys}, so it is not compared."
        yield from correction(measured)
        return
    if measured.out_of_memory and result.workload:
        yield _crash(measured, result)
        yield from _other_device(measured, result.workload)
    yield from correction(measured)
    if measured.out_of_memory and result.workload:
        kept = f"{{unexplained_gib: {measured.unexplained_gib or 0:g}}}"
        yield f"Try changes with --set. If you edit the file instead, replace measured by {kept}."
    if measured.step_time_s:
        yield _pace(measured.step_time_s, result)
    if measured.peak_memory_gib and result.workload:
        is_whole = measured.memory_kind == "device"
        predicted = max(
            rank.device_bytes if is_whole else rank.peak_bytes for rank in result.memory
        )
        sizes = format_bytes(measured.peak_memory_gib * GIB), format_bytes(predicted)
        yield f"Measured memory: {sizes[0]}{' allocated' * (not is_whole)}; predicted: {sizes[1]}."


def _crash(measured: Measured, result: Result) -> str:
    rank = crashed_rank(measured, result)
    parts = sorted(result.memory[rank].peak_parts.items(), key=lambda part: -part[1])
    (name, size), *others = (
        (name.replace("optimizer", "optimizer state"), format_bytes(size))
        for name, size in parts[:3]
    )
    is_named = measured.crash and measured.crash.rank == rank
    where = f"on rank {rank}" if is_named else f"probably on rank {rank}, the fullest"
    rest = " and ".join(f"{size} of {name}" for name, size in others)
    largest = f"The largest part there is {name}, at {size}, beside {rest}"
    return f"The run ran out of memory {where}. {largest}."


def _other_device(measured: Measured, work: Workload) -> Iterator[str]:
    logged_gib, device = measured.crash and measured.crash.capacity_gib, work.accelerator
    if logged_gib and abs(logged_gib / device.memory_gib - 1) > SAME_DEVICE_SHARE:
        yield (
            f"The log's device has {logged_gib:g} GiB, and {device.name} has {device.memory_gib:g}:"
            " correct cluster.accelerator, or its memory_gib, in the scenario's file."
        )


def correction(measured: Measured) -> Iterator[str]:
    if gib := measured.unexplained_gib:
        yield (
            "The measured run needed more memory than predicted. The log is believed: at least "
            f"{gib:.1f} GiB is unexplained, and is added to every device."
        )
    if scale := measured.memory_scale:
        yield (
            "The measured run was predicted not to fit, but it ran. The log is believed: tensors "
            f"count at {scale:.1%} of their predicted size."
        )


def _pace(measured_s: float, result: Result) -> str:
    low_s, high_s = result.step_time_range_s or [f * result.step_time_s for f in USUAL_SPREAD]
    measured, predicted = map(format_seconds, (measured_s, result.step_time_s))
    both = f"Measured: {measured} a step; predicted: {predicted}"
    if measured_s > high_s:
        return (
            f"{both}. The job is {measured_s / result.step_time_s - 1:.0%} slower than it should "
            "be: look at data loading, a slow device or link, and what is not modelled."
        )
    if measured_s < low_s:
        return f"{both}. The prediction is too slow: believe the log, and calibrate on it."
    return f"{both}. The job is as fast as it should be, within the prediction's error."
