"""Tells what kind of file it is given, by its content, and hands it to that kind's reader."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipesim.errors import InputError, placed_in
from pipesim.files import MAX_TEXT_BYTES, as_read, is_folder, read_text, sealed
from pipesim.formats.hf.config import read_config
from pipesim.formats.imported import Imported
from pipesim.formats.launchers.recognise import import_printed_settings, import_settings
from pipesim.formats.launchers.script import import_script
from pipesim.formats.megatron.log import COLOUR_CODE, MAX_LOG_BYTES, import_log, is_log
from pipesim.formats.mindformers.config import import_mindformers
from pipesim.formats.profiler.traces import import_traces, is_trace
from pipesim.formats.scenario_yaml import Changes
from pipesim.formats.torchtitan.config import import_torchtitan
from pipesim.formats.torchtitan.recipe import read_recipe
from pipesim.spec.model import Model

PASTED = Path("pasted")
_KINDS = (
    "a Hugging Face config.json, the flags, script, YAML or log of Megatron or of a launcher "
    "built on it, a MindFormers YAML, a torchtitan config, or PyTorch profiler traces"
)
_BEGINNING = r"(?im)^[ \t]*+"
# A few lines of prose above the settings, as in a file pasted from a message.
_TITLE = re.compile(r"\A(?:\s*+\w(?:(?!--|: |:\n)[^\n={}\[\]$\\;])*+\n){1,5}")
_AFTER_TITLE = re.compile(r"(?:\s++|#.*+)*+(?:[{\[]|--|\w++:)")
_JSON = re.compile(r"(?:\s++|(?://|#)[^\n]*+|/\*.*?\*/)*+\{\s*+[\"}/#]", re.DOTALL)
_TORCHTITAN = re.compile(_BEGINNING + r"\[ *(model|parallelism|training) *\]")
_MINDFORMERS = re.compile(
    _BEGINNING + r"[\"']?(\w*parallel_config|model_config|parallelism|runner_config)[\"']? *:"
)
_MEGATRON = re.compile(r"(?i)[-–—](num.layers|hidden.size|\w+.model.parallel.size|seq.length)\b")
_LAUNCH = re.compile(r"\bmegatron +(sft|pt|rlhf)\b|actor_rollout_ref\.|--actor-num-")
_RECIPE = re.compile(r"(?m)^(from|import) torchtitan")
_SCENARIO = re.compile(r"(?im)^(cluster|costs) *:")
_SCHEDULE = re.compile(r"[\s,]*+\(?\d++(?:[FBIW]\d|UNSHARD|RECV_)")


def import_files(
    paths: Sequence[Path], changes: Changes, variables: Mapping[str, str] | None = None
) -> Imported:
    """Only profiler traces come several at a time, or as a folder."""
    path = paths[0]
    with placed_in(path):
        if len(paths) > 1 or is_trace(path):
            imported = import_traces(paths, changes)
        else:
            file = path / "config.json" if is_folder(path) else path
            imported = _import(file, read_text(file, MAX_LOG_BYTES), changes, variables or {})
        if variables and "script" not in imported.kind:
            raise InputError(f"is {imported.kind}, and --var is only for scripts; use --set")
        return imported


def import_text(
    text: str, changes: Changes | None = None, variables: Mapping[str, str] | None = None
) -> Imported:
    """Pasted text, which lies in no folder: a file that it names is not looked for."""
    with sealed(), placed_in(PASTED):
        return _import(PASTED, as_read(text), changes or {}, variables or {})


def import_log_file(path: Path, changes: Changes) -> Imported:
    with placed_in(path):
        text = COLOUR_CODE.sub("", read_text(path, MAX_LOG_BYTES))
        return import_printed_settings(path, text, changes) or import_log(path, text, changes)


def _import(path: Path, text: str, changes: Changes, variables: Mapping[str, str]) -> Imported:
    text = COLOUR_CODE.sub("", text)
    if not text.strip():
        raise InputError(f"is empty; give {_KINDS}")
    is_shell = text.startswith("#!") or path.suffix.lower() in (".sh", ".slurm", ".sbatch")
    if not is_shell and (printed := import_printed_settings(path, text, changes)):
        return printed
    if not is_shell and is_log(text):
        return import_log(path, text, changes)
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"is too large for a config, and is not a Megatron log; give {_KINDS}")
    if is_shell:
        return import_script(path, text, changes, variables)
    if _RECIPE.search(text) and re.search(r"(?m)^def ", text):
        imported = Imported(path, "a torchtitan recipe, which is a script", changes)
        read_recipe(imported, text, variables.get("config"))
        return imported
    untitled = _TITLE.sub(lambda title: "\n" * title[0].count("\n"), text)
    text = untitled if _AFTER_TITLE.match(untitled) else text
    if launched := import_settings(path, text, changes):
        return launched
    if _JSON.match(text) and not _MINDFORMERS.search(text):
        return _import_config(path, text, changes)
    if _SCENARIO.search(text) and not _MINDFORMERS.search(text):
        raise InputError("is a scenario already; give it to `pipesim run` or `pipesim plan`")
    if _TORCHTITAN.search(text):
        return import_torchtitan(path, text, changes)
    if _MINDFORMERS.search(text):
        return import_mindformers(path, text, changes)
    if _MEGATRON.search(text) or _LAUNCH.search(text):
        return import_script(path, text, changes, variables)
    if _SCHEDULE.match(text):
        return _import_schedule(path, text, changes)
    raise InputError(f"is not a file that pipesim imports; give {_KINDS}")


def _import_config(path: Path, text: str, changes: Changes) -> Imported:
    imported = Imported(path, "a Hugging Face config", changes)
    model, imported.unmodelled = read_config(text)
    imported.unmodelled += Model.parse(model).left_out
    imported.put("model", model)
    imported.is_model_only = True
    needed = ("cluster.accelerator", "cluster.devices", "parallel.pp", "training.seq_len")
    for key in (*needed, "training.global_batch"):
        imported.lack(key, "a config describes only the model")
    return imported


def _import_schedule(path: Path, text: str, changes: Changes) -> Imported:
    from pipesim.schedule.torch_csv import parse_schedule

    imported, schedule = Imported(path, "a PyTorch schedule", changes), parse_schedule(text)
    imported.put("parallel.pp", schedule.ranks)
    imported.put("training.framework", "torch")
    imported.put("training.microbatches", schedule.microbatches)
    for name in ("forward", "backward_input", "backward_weight"):
        imported.put(f"costs.{name}", [1] * schedule.stages)
    entry = {"rows": text.strip()} if path is PASTED else {"csv": os.path.abspath(path)}
    imported.put("schedules", [entry])
    imported.assumed.append("one second for each pass of each stage, since a schedule has no times")
    return imported
