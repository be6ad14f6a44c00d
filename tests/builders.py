"""Small scenarios that many tests start from."""

from pathlib import Path

from hypothesis import strategies as st

import pipesim
from pipesim.spec.settings import with_changes

DATA = Path(__file__).parent / "data"
SMALL_MODEL = {
    "model": {"layers": 8, "hidden": 1024, "heads": 8, "vocab": 32000},
    "cluster": {"accelerator": "h100", "devices": 8},
    "parallel": {"pp": 4},
    "training": {"seq_len": 2048, "global_batch": 16},
    "schedules": ["1f1b"],
}


def direct(ranks, microbatches, schedule, **costs):
    """A scenario in which each pass of a stage takes one second, unless `costs` says otherwise."""
    chunks = schedule.get("chunks", 1) if isinstance(schedule, dict) else 1
    unit = dict.fromkeys(("forward", "backward_input", "backward_weight"), chunks)
    return {
        "parallel": {"pp": ranks},
        "training": {"microbatches": microbatches},
        "costs": unit | costs,
        "schedules": [schedule],
    }


def small_model(changes=None):
    return with_changes(SMALL_MODEL, changes or {})


def only_result(scenario, engine="simpy"):
    (result,) = pipesim.simulate(scenario, engine).results
    return result


SCHEDULE_ENTRIES = st.sampled_from(
    [
        {"name": "gpipe"},
        {"name": "gpipe", "transfers": "blocking"},
        {"name": "1f1b", "transfers": "async"},
        {"name": "1f1b", "transfers": "blocking"},
        {"name": "interleaved", "chunks": 2},
        {"name": "interleaved", "chunks": 2, "transfers": "blocking"},
        {"name": "looped-bfs", "chunks": 2},
        {"name": "zb-h1"},
        {"name": "zb-v", "chunks": 2},
        {"name": "dualpipe-v", "chunks": 2},
    ]
)


@st.composite
def uneven_scenarios(draw):
    """Direct costs that differ from stage to stage, under any kind of schedule."""
    ranks, entry = draw(st.integers(1, 4)), draw(SCHEDULE_ENTRIES)
    stages = ranks * entry.get("chunks", 1)
    times = st.lists(st.floats(0.1, 3), min_size=stages, max_size=stages)
    scenario = direct(
        ranks,
        ranks * draw(st.integers(2, 4)),
        entry,
        forward=draw(times),
        backward_input=draw(times),
        backward_weight=draw(times),
        transfer=draw(st.sampled_from([0, 0.2, 4])),
    )
    scenario["training"]["sync_optimizer"] = draw(st.booleans())
    return scenario


@st.composite
def model_scenarios(draw):
    """The small model on several nodes, with every kind of traffic."""
    return small_model(
        {
            "model.tied_embeddings": draw(st.booleans()),
            "cluster.devices": 16,
            "cluster.devices_per_node": draw(st.sampled_from([2, 8, 16])),
            "cluster.network_gbit": draw(st.sampled_from([20, 400])),
            "parallel.pp": draw(st.sampled_from([1, 2, 4])),
            "parallel.tp": draw(st.sampled_from([1, 2])),
            "parallel.zero": draw(st.integers(0, 3)),
            "parallel.dp_overlap": draw(st.booleans()),
            "training.global_batch": 32,
            "training.recompute": draw(st.sampled_from(["none", "selective", "full"])),
            "training.sync_optimizer": draw(st.booleans()),
            "schedules": [draw(SCHEDULE_ENTRIES)],
        }
    )
