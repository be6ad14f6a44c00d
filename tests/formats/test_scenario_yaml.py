"""Scenario files as people save them, and as they get them wrong."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.formats.examples import example_files
from pipesim.formats.scenario_yaml import parse_changes
from pipesim.formats.yaml_text import dump_yaml, parse_yaml
from pipesim.spec.document import Document
from tests.builders import SMALL_MODEL, direct

CLEAN = """\
model: llama3-8b
cluster:
  accelerator: h100
  devices: 64
parallel:
  pp: 8
training:
  seq_len: 4096
  global_batch: 256
schedules: [1f1b]
"""
DIRECT = dump_yaml(direct(4, 8, "1f1b"))
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


def jobs_of(tmp_path, data):
    file = tmp_path / "job.yaml"
    file.write_bytes(data if isinstance(data, bytes) else data.encode())
    return pipesim.load(file).jobs


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        f"# café\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("4096", '"4096"'),
        CLEAN.replace("4096", "4.096e3"),
        CLEAN.replace("4096", "4_096"),
        CLEAN.replace("64", "64.0"),
        CLEAN.replace("[1f1b]", "1F1B"),
        CLEAN.replace("llama3-8b", "Llama-3-8B"),
        CLEAN.replace("[1f1b]", "{name: 1f1b}"),
        CLEAN.replace("  pp: 8", "  <<: {pp: 2, tp: 1}\n  pp: 8\n  cp:"),
        f"```yaml\n{CLEAN}```\n",
        f"---\nversion: 1\n{CLEAN}...\n",
    ],
    ids=range(18),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, variant):
    assert jobs_of(tmp_path, variant) == jobs_of(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("seq_len", "seqlen"), ["line 8", "training.seqlen", "did you mean seq_len"]),
        (CLEAN + "pp: 4\n", ["line 11", "parallel.pp"]),
        (CLEAN.replace("  pp: 8", "  pp: 8\n  pp: 4"), ["line 7", "parallel.pp", "twice"]),
        (CLEAN.replace("  pp: 8", "  pp: 8\n  PP: 4"), ["parallel.pp", "twice"]),
        (CLEAN.replace("  pp: 8\n", ""), ["parallel.pp", "missing", "8"]),
        (CLEAN.replace("pp: 8", "pp: 7"), ["cluster.devices", "63 or 70", "parallel.pp: 8"]),
        (CLEAN.replace("pp: 8", "pp: 2.5"), ["parallel.pp", "such as 2"]),
        (CLEAN.replace("pp: 8", "pp: true"), ["parallel.pp", "whole number"]),
        (CLEAN.replace("pp: 8", "pp: 64"), ["32 layers cannot fill 64 stages", "parallel.pp"]),
        (CLEAN.replace("pp: 8", "pp: 2\n  tp: 12").replace("64", "48"), ["parallel.tp", "use 8"]),
        (CLEAN.replace("pp: 8", "pp: 2\n  layers_per_stage: [15, 15]"), ["[16, 16]"]),
        (CLEAN.replace("256", "250"), ["training.global_batch", "248 or 256"]),
        (CLEAN.replace("256", "1e9"), ["training.global_batch", "at most 2000000"]),
        (CLEAN.replace("llama3-8b", "llama3-9b"), ["did you mean llama3-8b", "as a mapping"]),
        (CLEAN.replace("h100", "h1000"), ["cluster.accelerator", "by its datasheet"]),
        (CLEAN.replace("[1f1b]", "[]"), ["schedules", "[gpipe, 1f1b]"]),
        (CLEAN.replace("[1f1b]", "{name: 1f1b, chunks: 2}"), ["schedules.0.chunks", "use 1"]),
        (CLEAN.replace("[1f1b]", "{name: gpipe, group: 2}"), ["schedules.0.group", "interleaved"]),
        (CLEAN.replace("[1f1b]", "{name: zb-v, transfers: blocking}"), ["transfers", "use async"]),
        (CLEAN.replace("  devices", "\tdevices"), ["line 4", "indent with spaces"]),
        (CLEAN + "version: 2\n", ["version", "newer pipesim"]),
        (CLEAN.replace("256", "8000000000"), ["training.global_batch", "at most 2000000"]),
        (CLEAN.replace("[1f1b]", "{rows: ['0F0,0B0']}"), ["schedules.0.rows", "1 rank and"]),
        (DIRECT.replace("forward: 1", "forward: -1.5"), ["costs.forward", "such as 1.5"]),
        (DIRECT.replace("forward: 1", "forward: .nan"), ["costs.forward", "such as 1"]),
        (DIRECT.replace("forward: 1", "forward: [1, 2]"), ["costs.forward", "list 4"]),
        (DIRECT.replace("es: 8", "es: 1000000000"), ["training.microbatches", "at most 500000"]),
        (DIRECT.replace("pp: 4", "pp: 4\n  tp: 2"), ["parallel.tp", "no effect"]),
        (CLEAN.replace("h100", "a100"), ["did you mean a100-40g or a100-80g?"]),
        (CLEAN.replace("h100", "H100-80GB"), ["did you mean h100?"]),
        (CLEAN.replace("4096", "4,096"), ["training.seq_len", "such as 4096"]),
        (CLEAN.replace("4096", "4k"), ["training.seq_len", "such as 4096"]),
        (CLEAN.replace("pp: 8", "pp: 8\n  tp: 3"), ["parallel.tp", "use 2"]),
        (CLEAN.replace("pp: 8", "pp: 8\n  dp: 8"), ["parallel.dp", "cluster.devices /"]),
        (CLEAN.replace("pp: 8", "pp: [4, 8]"), ["parallel.pp", "pipesim plan"]),
        (
            CLEAN.replace("pp: 8", "pp: 32").replace("1f1b", "1f1b, zb-v"),
            ["line 6: parallel.pp", "at most 16", "schedules.1"],
        ),
        (DIRECT.replace("forward: 1", "forward: 20 ms"), ["costs.forward", "such as 0.02"]),
        (DIRECT.replace("microbatches", "global_batch"), ["write microbatches: 8"]),
        ("seed: 0\noutput_dir: x\nrun_mode: train\ntrainer: {}\ncontext: {}", ["pipesim import"]),
        ("", ["empty", "model: llama3-8b"]),
        ("just text", ["model: llama3-8b"]),
        (BOMB, ["aliases"]),
        ("model: &loop [*loop]", ["model", "aliases"]),
        ("model: " + "[" * 5000, ["nested"]),
        ("#" * 100_000, ["limit"]),
    ],
    ids=range(45),
)
def test_bad_input_exits_2_with_the_key_and_a_fix(cli, tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    code, out, err = cli("run", "job.yaml")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert [word for word in ["job.yaml", *words] if word not in err] == []
    assert not (tmp_path / "reports").exists()


def test_a_missing_file_is_named(cli):
    code, _, err = cli("run", "nowhere.yaml")
    assert code == 2
    assert "nowhere.yaml: no such file" in err


def test_set_reaches_into_presets_and_lists(tmp_path):
    (tmp_path / "job.yaml").write_text(CLEAN)
    changes = {
        "model.layers": 16,
        "cluster.accelerator.memory_gib": 40,
        "schedules.0.label": "mine",
    }
    (job,) = pipesim.load(tmp_path / "job.yaml", changes).jobs
    assert (job.work.model.layers, job.work.model.hidden) == (16, 4096)
    assert (job.work.accelerator.memory_gib, job.label) == (40, "mine")


def test_set_takes_commas_and_paths_from_the_working_folder(cli, tmp_path):
    (tmp_path / "mine.csv").write_text("0F0,0B0\n1F0,1B0\n")
    small = {"cluster.devices": 2, "parallel.pp": 2, "training.global_batch": 1}
    own = {"schedules": {"csv": "mine.csv", "chunks": 1}, "parallel.layers_per_stage": "20,12"}
    (job,) = pipesim.load("llama8", small | own).jobs
    assert (job.label, job.work.layers_per_stage) == ("mine", (20, 12))
    assert len(pipesim.load("llama8", {"schedules": "gpipe, 1f1b"}).jobs) == 2


def test_changes_apply_in_the_order_typed():
    typed = ["model.layers=8", "model=llama3-70b", "model.layers=16"]
    assert pipesim.load("llama8", parse_changes(typed)).model.layers == 16


def test_a_value_from_set_is_not_blamed_on_a_line(cli):
    assert "llama8.yaml: parallel.zero:" in cli("run", "llama8", "--set", "parallel.zero=4").err


def test_a_group_that_deadlocks_is_named():
    with pytest.raises(pipesim.ScenarioError, match="groups of 3 deadlock") as caught:
        pipesim.simulate(direct(8, 32, {"name": "interleaved", "group": 3}))
    assert caught.value.key == "schedules.0.group"


def test_loading_leaves_the_callers_mapping_alone():
    before = dump_yaml(SMALL_MODEL)
    pipesim.load(SMALL_MODEL, {"parallel.pp": 2, "schedules.0.label": "x"})
    assert dump_yaml(SMALL_MODEL) == before


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ({"schedules": None}, ["gpipe", "1f1b", "interleaved"]),
        ({"schedules": None, "model.layers": 7}, ["gpipe", "1f1b"]),
        ({"schedules": None, "parallel.layers_per_stage": [3, 3, 2, 0]}, ["gpipe", "1f1b"]),
        ({"schedules": ["1f1b", "1f1b"]}, ["1f1b", "1f1b-2"]),
        (
            {"schedules": [{"name": "interleaved", "chunks": chunks} for chunks in (1, 2)]},
            ["interleaved-v1", "interleaved-v2"],
        ),
    ],
)
def test_default_schedules_and_labels(changes, labels):
    assert [job.label for job in pipesim.load(SMALL_MODEL, changes).jobs] == labels


@given(st.integers(4, 130), st.sampled_from([1, 2, 4]))
def test_no_layer_is_dropped(layers, ranks):
    (job,) = pipesim.load(SMALL_MODEL, {"model.layers": layers, "parallel.pp": ranks}).jobs
    counts = job.work.layers_per_stage
    assert sum(counts) == layers
    assert max(counts) - min(counts) <= 1
    assert counts[-1] == min(counts)  # the last stage has the head too


def dotted_keys(section, prefix=""):
    for key, field in section.model_fields.items():
        yield prefix + key
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if hasattr(inner, "model_fields"):
                yield from dotted_keys(inner, f"{prefix}{key}.")


ANY_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(list(dotted_keys(Document))), ANY_VALUE, st.booleans())
def test_any_value_gives_a_result_or_a_clean_error(key, value, has_model):
    with contextlib.suppress(pipesim.ScenarioError):
        scenario = pipesim.load(SMALL_MODEL if has_model else direct(2, 4, "1f1b"), {key: value})
        assert pipesim.simulate(scenario).results[0].step_time_s > 0


@given(st.text(max_size=12) | st.sampled_from(["1e3", "no", "007", "null", "a: b", "2026-01-01"]))
def test_text_survives_writing_and_reading(text):
    assert parse_yaml(dump_yaml({"name": text})).value == {"name": text}


@pytest.mark.parametrize("name", example_files())
def test_examples_copy_out_and_run(cli, tmp_path, name):
    assert name in cli("examples").out
    assert cli("examples", "--copy-to", "mine").code == 0
    file = tmp_path / "mine" / f"{name}.yaml"
    assert file.read_bytes() == example_files()[name].read_bytes()
    if name.startswith("plan-"):
        narrowed = {"schedules": "1f1b", "parallel.pp": 16, "training.micro_batch": 1}
        narrowed |= {"parallel.layers_per_stage": "even", "training.recompute": "full"}
        narrowed |= {"parallel.tp": 1 if "deepseek" in name else 4, "parallel.cp": 1}
        assert pipesim.plan(name, narrowed, top=1)[0].result.fits
    else:
        assert all(result.step_time_s > 0 for result in pipesim.simulate(name, "fast").results)


def test_a_name_that_looks_like_a_number_stays_as_typed(tmp_path):
    (job,) = jobs_of(tmp_path, CLEAN.replace("[1f1b]", "{name: 1f1b, label: 007}"))
    assert (job.label, pipesim.load("llama8", parse_changes(["name=1.10"])).name) == ("007", "1.10")


def test_a_schedules_own_costs_keep_the_common_transfer_time():
    own = {"forward": 2, "backward_input": 1, "backward_weight": 1}
    entries = [{"name": "1f1b", "costs": costs} for costs in (own, own | {"transfer": 0})]
    results = pipesim.simulate(direct(2, 1, "1f1b", transfer=10) | {"schedules": entries})
    assert [result.step_time_s for result in results] == [2 * 4 + 2 * 10, 2 * 4]
