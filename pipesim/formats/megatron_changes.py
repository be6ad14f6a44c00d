"""The least edits that make a user's own Megatron script launch a simulated job."""

from __future__ import annotations

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipesim.errors import InputError
from pipesim.formats.exported import NO_SETTING, Exported, different_keys, keys_of
from pipesim.formats.imported import Imported, Undecided
from pipesim.formats.imports import import_files
from pipesim.formats.megatron.arguments import Arguments
from pipesim.formats.megatron.export import export_megatron
from pipesim.formats.megatron.job import read_job
from pipesim.formats.megatron.model_flags import model_flags
from pipesim.formats.shell import unknown
from pipesim.sim.result import Result

Given = dict[str, list[str]]
# They go with other flags, and Megatron asserts on them where those are gone.
_COMPANIONS = {
    *("recompute_method", "recompute_num_layers", "recompute_modules", "overlap_param_gather"),
    *("distribute_saved_activations", "delay_wgrad_compute", "moe_flex_dispatcher_backend"),
    *("cuda_graph_modules", "offload_modules", "hierarchical_context_parallel_sizes"),
    *("microbatch_group_size_per_vp_stage", "moe_paged_stash", "moe_expert_rank_capacity_factor"),
    *("reuse_grad_buf_for_mxfp8_param_ag", "fp8_param_gather", "tp_comm_overlap"),
}


def export_changes(result: Result, script: Path) -> Exported:
    exported, job, work = export_megatron(result), result.job, result.workload
    assert work
    devices = job.shape.ranks * work.rank_devices
    known = {"cluster.accelerator": work.accelerator, "cluster.devices": devices}
    imported = import_files([script], known)
    own = imported.arguments
    if not isinstance(own, Arguments) or not imported.kind.endswith(("flags", "launch script")):
        problem = f"is {imported.kind}; give a script or a list of Megatron's own flags"
        raise InputError(problem, file=script, key="--changes")
    if not own.given.keys() & {"vocab_size", "padded_vocab_size"}:  # it is the tokenizer's
        known["model.vocab"] = work.model.vocab
    lines = {name: line for line in exported.text.splitlines() for name in _given(line)}
    wanted = _given(exported.text)

    def differences(given: Given) -> set[str]:
        with suppress(InputError, Undecided):
            read_job(again := Imported(script, "", known), Arguments(given, {}), int)
            return set(different_keys(job, again.scenario().jobs[0]))
        return {"unreadable"}

    owned = own.consulted | _COMPANIONS
    edited = {name: words for name, words in own.given.items() if name not in owned} | wanted
    allowed = differences(edited)
    optional = own.consulted | model_flags(work, job.shape.ranks, keys_of(job)).keys()
    optional -= _COMPANIONS | {"make_vocab_size_divisible_by"} & wanted.keys()
    with suppress(Undecided):
        if own.whole("max_position_embeddings") < work.seq_len:
            optional.discard("max_position_embeddings")
    for name in sorted(optional):
        undone = {key: words for key, words in edited.items() if key != name}
        undone |= {name: own.given[name]} if name in own.given else {}
        if undone != edited and name not in own.doubts and differences(undone) <= allowed:
            edited = undone
    differing = {name for name in own.given if edited.get(name) != own.given[name]} | {*own.doubts}
    changes = {
        "add": [lines[name] for name in wanted if name in edited and name not in own.given],
        "change": [lines[name] for name in wanted if name in differing],
        "remove": [own.flag(name) for name in own.given if name not in edited],
    }
    text = "".join(f"{verb:<7}{line}\n" for verb, listed in changes.items() for line in listed)
    advice = [f"launch it on {devices} devices" if text else f"{script} needs no other flags"]
    if loose := unknown.causes(*own.loose_words()):
        advice.append(f"check the flags that come from {unknown.describe(loose)}")
    is_same = not differences(edited)  # the script may keep a setting that no export writes
    kept = [said for said in exported.warnings if not (is_same and NO_SETTING in said)]
    return replace(exported, text=text, changes=changes, warnings=kept + advice)


def _given(flags: str) -> Given:
    return Arguments.of_words(shlex.split(flags)).given
