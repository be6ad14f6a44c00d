"""The short, commented scenario that `pipesim init` writes."""

from __future__ import annotations

from pipesim.formats.scenario_yaml import Changes, dump_scenario, load_scenario
from pipesim.formats.yaml_text import parse_yaml
from pipesim.spec.settings import with_changes

_HEADER = (
    "# `pipesim run FILE` compares the schedules. `pipesim plan FILE` searches what is left out:\n"
    "# delete pp, tp, zero, micro_batch, recompute or schedules to have them chosen.\n"
)
_COMMENT_COLUMN = 24
_KEYS: dict[str, tuple[object, str]] = {
    "model": ("llama3-8b", "a preset, a Hugging Face config.json, or a mapping"),
    "cluster.accelerator": ("h100", "or a100-80g, h200, b200, mi300x, ascend-910b, ..."),
    "cluster.devices": (32, "replicas = devices / (pp × tp)"),
    "parallel.pp": (4, "pipeline ranks"),
    "parallel.tp": (2, "tensor-parallel devices in each rank"),
    "parallel.zero": (1, "replicas shard: 1 optimizer state, 2 gradients, 3 weights"),
    "training.framework": ("megatron", "or torch, mindspore"),
    "training.seq_len": (8192, "tokens in a sequence"),
    "training.global_batch": (128, "sequences in a step"),
    "training.micro_batch": (1, "sequences in a micro-batch"),
    "training.recompute": ("none", "or selective, full, or a count of layers for each stage"),
    "schedules": (["1f1b", "interleaved"], "`pipesim schedules` lists them"),
}


def starter_text(changes: Changes) -> str:
    """Raises ScenarioError if the changes give a scenario that cannot run."""
    settings = with_changes({}, {key: value for key, (value, _) in _KEYS.items()})
    text = dump_scenario(load_scenario(settings, changes).settings)  # with named files read in
    lines, numbers = text.splitlines(), parse_yaml(text).lines
    for key, (_, comment) in _KEYS.items():
        if key in numbers:
            lines[numbers[key] - 1] = f"{lines[numbers[key] - 1]:{_COMMENT_COLUMN}}  # {comment}"
    return _HEADER + "".join(f"{line}\n" for line in lines)
