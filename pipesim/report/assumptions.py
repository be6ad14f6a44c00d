"""What the figures rest on: the settings after defaults, and the error bars."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipesim.report.heading import setting
from pipesim.report.table import Table, column
from pipesim.sim.result import Result
from pipesim.spec.job import Job, Workload
from pipesim.units import format_bytes, format_counts, format_seconds


def settings(job: Job) -> dict[str, str]:
    work = job.work
    common = {"Optimizer": "all ranks step together" if job.sync_optimizer else "ranks step alone"}
    if not isinstance(work, Workload):
        given = {key.replace("_", " "): _numbers(v) for key, v in work if v is not None}
        return {"Costs, as given": "; ".join(f"{k} {v}" for k, v in given.items()), **common}
    model, device = work.model, work.accelerator
    switches = {
        "flash attention": work.flash_attention,
        "sequence parallelism": work.sequence_parallel and work.tp > 1,
        "tensor-parallel overlap": work.tp_overlap and work.tp > 1,
        "data-parallel overlap": work.dp_overlap and work.dp * work.cp > 1,
        f"{work.gradient_dtype} gradients": work.gradient_dtype is not None,
        f"{work.moment_dtype} moments": work.moment_dtype != "fp32",
        f"master weights: {work.master_dtype}": work.master_dtype,
        f"the loss in {work.loss_chunks} chunks": work.loss_chunks > 1,
        f"{work.offload:.0%} of activations offloaded": work.offload > 0,
        f"{work.fp8_recipe} FP8": work.dtype == "fp8",
        f"{work.cp_kind} context parallelism": work.cp > 1,
        f"CUDA graphs for {'+'.join(work.cuda_graphs)}": work.cuda_graphs,
        f"{'+'.join(work.recompute_modules)} recomputed": work.recompute_modules,
        f"{'+'.join(work.offload_modules)} offloaded": work.offload_modules,
        f"{work.optimizer} on the host": work.offload_optimizer,
        "Muon": work.optimizer == "muon",
        "torch.compile": work.compile,
    }
    experts = {
        f"{model.top_k} of {model.experts} a token, etp {work.expert_tp}": True,
        f"{work.dispatcher} dispatcher": True,
        "traffic overlapped": work.ep_overlap,
        "one product an expert": not work.grouped_gemm,
        f"capacity {work.expert_capacity}": work.expert_capacity,
        "padded": work.expert_padding,
    }
    return {
        "Job": setting(job),
        "Model": f"{model.layers} layers, hidden size {model.hidden:,}, vocabulary {model.vocab:,}",
        "Accelerator": f"{device.bf16_tflops:,g} TFLOP/s in bf16, {device.memory_gib:g} GiB at "
        f"{device.memory_gb_per_s:,g} GB/s",
        "Links": f"{device.link_gb_per_s:,g} GB/s within a node of {work.devices_per_node}, "
        f"{work.network_gbit:,g} Gbit/s a device between nodes",
        "Framework": _those_on({job.framework.name: True, f"ZeRO-{work.zero}": True} | switches),
        **({"Experts": _those_on(experts)} if model.experts else {}),
        **common,
    }


def _those_on(switches: Mapping[str, object]) -> str:
    return ", ".join(name for name, is_on in switches.items() if is_on)


def schedule_assumptions(labels: Sequence[str], results: Sequence[Result]) -> Table:
    works = [result.workload for result in results]
    memory_ranges = [result.memory_range_bytes(result.fullest_rank) for result in results]
    time_ranges = [result.step_time_range_s for result in results]
    transfers = ["blocking" if result.job.blocking else "async" for result in results]
    return (
        column("Schedule", labels, str, numeric=False)
        + column("Step, 80% range", time_ranges, lambda r: " to ".join(map(format_seconds, r)))
        + column("Memory, 80% range", memory_ranges, lambda r: " to ".join(map(format_bytes, r)))
        + column("Lower bound", [result.lower_bound_s for result in results], format_seconds)
        + column("Chunks", [result.job.shape.chunks for result in results], str)
        + column("Transfers", transfers, str, numeric=False)
        + column("Layers a stage", works, lambda w: _numbers(w.layers_per_stage), numeric=False)
        + column("Recomputed", works, _recomputed, numeric=False)
    )


def _recomputed(work: Workload) -> str:
    return _numbers(work.recompute) if any(work.recompute) else "none"


def _numbers(value: str | float | tuple[float, ...]) -> str:
    if isinstance(value, str):
        return value
    return format_counts(value) if isinstance(value, tuple) else f"{value:g}"
