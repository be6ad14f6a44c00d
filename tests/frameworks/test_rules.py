"""`run`, `plan` and `export` agree on what a framework launches."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipesim
from pipesim.errors import InputError
from pipesim.formats.exports import export
from pipesim.frameworks import FRAMEWORKS, obstacles
from pipesim.schedule.shape import Shape
from pipesim.spec.settings import with_changes

FORMATS = {"megatron": "megatron", "torch": "torchtitan", "mindspore": "mindformers"}
SMALL = {
    "model": {"layers": 4, "hidden": 256, "heads": 2, "vocab": 512, "gated_mlp": True},
    "cluster": {"accelerator": "h100", "devices": 4},
    "training": {"seq_len": 256, "global_batch": 4, "micro_batch": 1},
}
FEWER = {  # to search them all takes seconds
    "torch": {"schedules": ["1f1b", "zb-v"]},
    "mindspore": {"schedules": ["1f1b", "seqpipe"], "parallel.zero": 1},
}
CHOICES = {
    "model.experts": [4],
    "model.tied_embeddings": [True],
    "parallel.pp": [2, [1, 4]],
    "parallel.tp": [2],
    "parallel.cp": [2],
    "parallel.zero": [0, 3],
    "parallel.tp_overlap": [True],
    "parallel.sequence_parallel": [False],
    "training.dtype": ["fp16", "fp8"],
    "training.moment_dtype": ["bf16"],
    "training.offload": [0.5],
    "training.recompute": ["full"],
    "schedules": ["gpipe", "interleaved", ["1f1b", "zb-v"]],
}
user_values = st.lists(
    st.sampled_from([(key, value) for key, values in CHOICES.items() for value in values]),
    max_size=3,
).map(dict)


def test_a_chip_without_bf16_is_an_obstacle():
    def problems(dtype):
        changes = {"cluster.accelerator": "v100", "parallel.pp": 2, "training.dtype": dtype}
        return [
            each.key
            for each in obstacles(pipesim.load(SMALL, changes | {"schedules": "1f1b"}).jobs[0])
        ]

    assert (problems("bf16"), problems("fp16")) == (["training.dtype"], [])


@pytest.mark.parametrize("name", FRAMEWORKS)
@settings(max_examples=2)
@given(given=user_values.filter(len))
def test_a_plan_exports_or_warns_of_a_value_that_the_user_gave(name, given):
    given = FEWER.get(name, {}) | given
    settings = with_changes(SMALL, given | {"training.framework": name})
    try:
        plans = pipesim.plan(settings, top=2).plans
    except pipesim.ScenarioError as error:  # as for pp 4 with tp 2, on four devices
        assert "Megatron" not in str(error) and "torch" not in str(error)
        return
    for plan in plans:
        found = obstacles(plan.result.job)
        for obstacle in found:
            assert given.keys() & {obstacle.key, *obstacle.involves}
            assert str(obstacle) in plan.result.warnings
        if not found:
            export(pipesim.load(plan.scenario), FORMATS[FRAMEWORKS[name].family], None, "a.csv")


@pytest.mark.parametrize("name", [name for name in FRAMEWORKS if "-" in name])
def test_a_renamed_profile_plans_as_its_base_does(name):
    def plans(profile):
        found = pipesim.plan(SMALL, {"training.framework": profile}, top=1)
        return found.considered, [plan.result.step_time_s for plan in found.plans]

    assert plans({"based_on": name, "name": "ours"}) == plans(name)


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("megatron", {"parallel.cp": 2, "training.seq_len": 254}, "multiple of 2 × cp = 4"),
        ("megatron", {"schedules": "zb-v"}, "does not offer zb-v, only 1f1b, interleaved"),
        ("megatron", {"schedules": "interleaved", "parallel.transfers": "blocking"}, "pp = 3"),
        ("megatron", {"schedules": "interleaved", "training.global_batch": 6}, "last group"),
        ("megatron", {"training.recompute": [2, 1]}, "same number of layers"),
        ("megatron", {"parallel.zero": 3}, "FSDP in a pipeline"),
        (
            "megatron-2022",
            {"parallel.cp": 2, "training.flash_attention": True},
            "no context parallelism",
        ),
        ("mindspore", {"training.global_batch": 2}, "at least 2 micro-batches"),
        ("mindspore", {"training.dtype": "fp8"}, "FP8"),
        ("mindspore", {"parallel.pp": 4, "parallel.layers_per_stage": [2, 0, 1, 1]}, "empty"),
        ("torch", {"model.tied_embeddings": True}, "cannot tie"),
        ("torch", {"training.dtype": "fp16"}, "fp16"),
        ("torch", {"training.recompute": [2, 0]}, "every nth layer"),
    ],
)
def test_run_warns_of_what_export_refuses(name, changes, said):
    base = {"training.framework": name, "parallel.pp": 2, "schedules": "1f1b"}
    scenario = pipesim.load(SMALL, base | changes)
    (result,) = pipesim.simulate(scenario).results
    assert any(said in warning for warning in result.warnings)
    with pytest.raises(InputError, match=said):
        export(scenario, FORMATS[FRAMEWORKS[name].family], None, "a.csv")


def test_groups_that_a_framework_cannot_be_told():
    torch, mindspore = FRAMEWORKS["torch"], FRAMEWORKS["mindspore"]
    assert "8 or 12" in torch.refusal("interleaved-zb", Shape(4, 2, 9, framework="torch"))
    assert "groups of 4" in torch.refusal("interleaved", Shape(4, 2, 8, 8, "torch"))
    assert "no setting" in mindspore.refusal("interleaved", Shape(4, 2, 8, 8, "mindspore"))
