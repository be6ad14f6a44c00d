import gzip
import json
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest

from pipesim.errors import InputError
from pipesim.formats.mindformers.config import import_mindformers
from pipesim.formats.yaml_text import dump_yaml, parse_yaml
from pipesim.spec.settings import with_changes

DATA = Path(__file__).parents[2] / "data"
SAMPLE = (DATA / "imports" / "mindformers.yaml").read_text()
GOLDENS = json.loads(gzip.decompress((DATA / "mindspore_goldens.json.gz").read_bytes()))["cases"]
MODEL = "model.model_config."


def imported(changes=None, folder=Path()):
    text = dump_yaml(with_changes(parse_yaml(SAMPLE).value, changes)) if changes else SAMPLE
    return import_mindformers(folder / "job.yaml", text)


def test_a_legacy_config():
    found = imported()
    job = found.scenario().jobs[0]
    work = job.work
    assert (job.schedule, job.shape.chunks, job.shape.microbatches) == ("interleaved", 2, 8)
    assert (work.layers_per_stage, work.recompute) == ((3, 3, 3, 1), (2, 1, 1, 0))
    assert (work.micro_batch, work.interleave_num, work.dp, work.tp) == (4, 2, 4, 2)
    assert (work.model.ffn_hidden, work.accelerator.memory_gib) == (28672, 57.5)
    assert (work.zero, work.zero_threshold_kib, job.framework.family) == (1, 64, "mindspore")
    assert work.offload_optimizer and not found.unmodelled


@pytest.mark.parametrize(
    "case",
    [case for case in GOLDENS if case["name"].startswith("mindformers/placement")],
    ids=lambda case: case["name"],
)
def test_layers_are_placed_and_recomputed_as_in_mindformers(case):
    given, expected = case["inputs"], case["expected"]
    changes = {MODEL + key: given[key] for key in ("num_layers", "pp_interleave_num", "offset")}
    changes["parallel_config.pipeline_stage"] = ranks = given["pipeline_stage"]
    changes["parallel.pipeline_config.pipeline_interleave"] = given["pipeline_interleave"]
    changes["recompute_config.recompute"] = given["recompute"]
    if "raises" in expected:
        with pytest.raises(InputError, match="offset"):
            imported(changes)
        return
    work = imported(changes).scenario().jobs[0].work
    places = zip(expected["chunk_of_layer"], expected["stage_of_layer"], strict=True)
    stages = Counter(chunk * ranks + rank for chunk, rank in places)
    assert Counter(dict(enumerate(work.layers_per_stage))) == stages
    starts = list(accumulate(work.layers_per_stage, initial=0))[:-1]
    recomputed = [at + n for s, at in enumerate(starts) for n in range(work.recomputed_layers(s))]
    assert recomputed == expected["full_recompute_layers"]


@pytest.mark.parametrize(
    ("stored", "master", "gradients"),
    [("float32", None, None), ("bfloat16", "none", "bf16"), (None, "none", "fp16")],
)
def test_weights_stored_in_16_bits_have_no_master_copy(stored, master, gradients):
    work = imported({MODEL + "param_init_type": stored}).scenario().jobs[0].work
    assert (work.master_dtype, work.gradient_dtype) == (master, gradients)


def test_a_new_config_takes_its_class_defaults():
    config = {"model_type": "deepseek_v3", "seq_length": 4096, "offset": [0, 1]}
    changes = {"use_legacy": False, "model.model_config": config, "recompute_config": None}
    assert imported(changes).scenario().model.parameters == 671_026_404_352


def test_only_a_legacy_offset_counts_the_prediction_layer():
    changes = {MODEL + "mtp_depth": 1, MODEL + "offset": [[1, 1], [1, 0]]}
    assert imported(changes).settings["parallel"]["layers_per_stage"] == [3, 3, 3, 1]


def test_the_v_schedule_indexes_its_second_chunk_by_rank():
    changes = {"parallel.pipeline_config.pipeline_scheduler": "zero_bubble_v"}
    job = imported(changes | {"recompute_config.recompute": [[1, 0], [2, 0]]}).scenario().jobs[0]
    assert (job.work.layers_per_stage, job.work.recompute) == ((3, 3, 1, 3), (1, 0, 0, 2))


def test_a_pretrained_folder_supplies_the_model():
    changes = {"model.model_config": {"seq_length": 64}, "pretrained_model_dir": "imports"}
    assert imported(changes, DATA).scenario().model.hidden == 64
    assert "pretrained_model_dir" in imported(changes).missing["model"]


def test_experts_that_span_tensor_parallel_devices_are_folded():
    found = imported({"moe_config.expert_num": 8, "parallel_config.expert_parallel": 8})
    work = found.scenario().jobs[0].work
    assert (work.ep, work.expert_tp) == (8, 1)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"parallel_config.context_paralel": 2}, "did you mean context_parallel"),
        ({"parallelism.pipeline_parallel": 2}, "PyNative"),
        ({"context.max_device_memory": "most"}, r"line 3: context\.max_device_memory: expected"),
        ({"parallel_config.pipeline_stage": "two"}, "pipeline_stage: expected"),
        ({"parallel.pipeline_config.pipeline_scheduler": "gpip"}, "did you mean gpipe"),
        ({MODEL + "type": "WhisperConfig"}, "--set model="),
    ],
)
def test_bad_or_unsupported_keys_are_named(changes, said):
    with pytest.raises(InputError, match=said):
        imported(changes).scenario()
