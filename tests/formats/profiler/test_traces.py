"""The files in data/imports/traces are torch 2.13's own, from two CPU processes on gloo."""

import gzip
import json
from pathlib import Path

import pytest

import pipesim
from pipesim.errors import InputError
from pipesim.formats.profiler.traces import import_traces

TRACES = Path(__file__).parents[2] / "data" / "imports" / "traces"


@pytest.mark.parametrize(
    ("run", "name", "stages"),
    [
        ("GPipe_p2_v1_m4", "gpipe", 2),
        ("1F1B_p2_v1_m4", "1f1b", 2),
        ("Interleaved1F1B_p2_v2_m4", "interleaved", 4),
        ("DualPipeV_p2_v2_m4", "dualpipe-v", 4),
    ],
)
def test_a_real_run_is_recognised_and_compared(run, name, stages):
    found = import_traces([TRACES / f"{run}.rank1.json.gz"])
    scenario = found.scenario()
    traced = scenario.jobs[0]
    assert (traced.schedule, traced.shape.stages, traced.shape.microbatches) == (name, stages, 4)
    # Each stage is the same linear layer, which takes about 2 ms; waits reach 12 ms.
    assert all(0.0015 < seconds < 0.007 for seconds in traced.work.forward)
    results = pipesim.simulate(scenario).to_dict()["results"]
    assert len(results) >= 4
    assert results[0]["step_time_s"] < found.measured.step_time_s


@pytest.mark.parametrize("spelled", [str, float])
def test_whole_numbers_read_alike_as_text_or_with_a_point(tmp_path, spelled):
    for rank in range(2):
        text = gzip.decompress((TRACES / f"1F1B_p2_v1_m4.rank{rank}.json.gz").read_bytes())
        document = json.loads(text, parse_int=spelled)
        (tmp_path / f"rank{rank}.json").write_text(json.dumps(document))
    clean = import_traces([TRACES / "1F1B_p2_v1_m4.rank0.json.gz"])
    assert import_traces([tmp_path]).settings == clean.settings


def span(name, start_ms, length_ms, category="user_annotation", **details):
    times = {"ts": 1000 * start_ms, "dur": 1000 * length_ms}
    return {"ph": "X", "cat": category, "name": name, "args": details} | times


def write(folder, *ranks):
    for rank, events in enumerate(ranks):
        document = {"distributedInfo": {"rank": rank, "world_size": 2}, "traceEvents": events}
        (folder / f"rank{rank}.json").write_text(json.dumps(document))
    return [folder]


FIRST = [span("PP:0F0", 0, 2), span("PP:0I0", 2, 9), span("gloo:recv", 2, 9), span("PP:0W0", 11, 4)]
LAST = [span("PP:1F0", 0, 5), span("gloo:recv", 0, 2), span("PP:1I0", 5, 6), span("PP:1W0", 11, 1)]


def test_the_wait_for_an_input_is_not_counted(tmp_path):
    settings = import_traces(write(tmp_path, FIRST, LAST)).settings
    assert settings["costs"] == {
        "forward": [0.002, 0.003],
        "backward_input": [0, 0.006],
        "backward_weight": [0.004, 0.001],
    }


def test_other_chunk_counts_keep_the_total(tmp_path):
    changes = {"schedules": [{"name": "looped-bfs", "chunks": 3}], "costs.transfer": 0.001}
    costs = import_traces(write(tmp_path, FIRST, LAST), changes).scenario().jobs[1].work
    assert costs.forward == pytest.approx([0.002 / 3] * 3 + [0.001] * 3, rel=1e-4)
    assert sum(costs.backward_input + costs.backward_weight) == pytest.approx(0.011, rel=1e-4)
    assert costs.transfer == 0.001


def test_on_a_gpu_the_kernels_are_timed_and_not_their_launches(tmp_path):
    def launched(stage):
        events = [span(f"PP:{stage}F0", 0, 1), span(f"PP:{stage}B0", 1, 1)]
        kernels = [(0.1, "gemm", 5, 10), (0.2, "add", 10, 10), (1.1, "gemm", 50, 40)]
        for link, (at, name, *times) in enumerate(
            [*kernels, (0.3, "ncclDevKernel_SendRecv", 20, 30)]
        ):
            events.append(span("cudaLaunchKernel", at, 0.01, "cuda_runtime", correlation=link))
            events.append(span(name, *times, "kernel", correlation=link))
        return events

    costs = import_traces(write(tmp_path, launched(0), launched(1))).settings["costs"]
    assert (costs["forward"], costs["backward_weight"]) == ([0.015, 0.015], [0.04, 0.02])


def test_a_missing_rank_is_named(tmp_path):
    (tmp_path / "only.json.gz").write_bytes((TRACES / "1F1B_p2_v1_m4.rank0.json.gz").read_bytes())
    with pytest.raises(InputError, match=r"pipeline ranks \[1\]"):
        import_traces([tmp_path / "only.json.gz"])


def test_a_marked_trace_of_the_first_rank_alone_is_not_a_whole_pipeline(tmp_path):
    with pytest.raises(InputError, match="stage 1"):
        import_traces(write(tmp_path, [*FIRST, span("PP:0SEND_F0", 2, 0)]))


def test_traces_of_several_runs_are_refused():
    with pytest.raises(InputError, match="several traces of one rank"):
        import_traces([TRACES])
