import importlib.util
import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import networkx as nx
import pytest

from pipesim.errors import InputError
from pipesim.formats import chrome_trace, graphml
from pipesim.formats.torch_csv import export_torch_csv, torch_csv_warnings
from tests.builders import direct, only_result, small_model
from tests.schedule.random_orders import random_rows, scenario_of

LOSSES_OUT_OF_ORDER = ["0F1,0F0,0B0,0B1", "1F1,1F0,1I0,1W0,1I1,1W1"]


def test_microbatches_are_renumbered_so_that_losses_come_in_order():
    rows = ["0F1,0F2,0F0,0B0,0B1,0B2", "1F1,1F2,1F0,1B0,1B1,1B2"]
    result = only_result(scenario_of(rows, 3))
    assert export_torch_csv(result) == "0F0,0F1,0F2,0B2,0B0,0B1\n1F0,1F1,1F2,1B2,1B0,1B1\n"
    assert "[1, 2, 0] are renumbered" in torch_csv_warnings(result)[0]


def test_the_export_warns_only_where_torch_would_differ():
    assert torch_csv_warnings(only_result(direct(2, 4, {"name": "dualpipe-v"}))) == []
    blocking = only_result(direct(2, 4, {"name": "1f1b", "transfers": "blocking"}))
    assert "asynchronous" in torch_csv_warnings(blocking)[0]
    experts = {"model.experts": 4, "model.top_k": 2, "parallel.ep": 2, "schedules": ["dualpipe-v"]}
    assert "OVERLAP_F_B" in torch_csv_warnings(only_result(small_model(experts)))[0]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_exports_give_the_right_gradients_in_pytorch(tmp_path):
    scenarios = {
        "zb-h2": direct(2, 5, "zb-h2"),
        "dualpipe-v": direct(2, 5, {"name": "dualpipe-v"}),
        "auto": direct(2, 5, "auto", forward=[1, 2], transfer=0.3),
        "auto-v": direct(2, 5, {"name": "auto", "chunks": 2, "max_in_flight": 2}),
        "random": scenario_of(random_rows(1, 2, 5, 4), 4),
        "renumbered": scenario_of(LOSSES_OUT_OF_ORDER, 2),
    }
    texts = {name: export_torch_csv(only_result(scenario)) for name, scenario in scenarios.items()}
    texts["as-written"] = "\n".join(LOSSES_OUT_OF_ORDER)
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    script = Path(__file__).parents[2] / "benchmarks" / "torch_export.py"
    run = subprocess.run(
        [sys.executable, script, *texts], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    verdicts = {line.split()[-1]: line.split()[0] for line in run.stdout.splitlines()[:-1]}
    assert verdicts == dict.fromkeys(scenarios, "ok") | {"as-written": "WRONG"}, run.stderr


@pytest.fixture(scope="module")
def result():
    return only_result(small_model({"schedules": ["zb-v"], "model.tied_embeddings": True}))


@pytest.fixture(scope="module")
def events(result):
    by_phase = {}
    for event in json.loads(chrome_trace.export_chrome_trace(result))["traceEvents"]:
        by_phase.setdefault(event["ph"], []).append(event)
    return by_phase


def test_a_trace_has_the_rows_in_order_without_overlap(result, events):
    names = [e for e in events["M"] if e["name"] == "thread_name"]
    compute = [e["tid"] for e in names if e["args"]["name"] == "compute"]
    for rank, thread in enumerate(compute):
        slices = [event for event in events["X"] if event["tid"] == thread]
        assert [e["name"] for e in slices[:-1]] == list(map(str, result.schedule.actions(rank)))
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(slices))
    assert len(compute) == 4
    assert max(e["ts"] + e["dur"] for e in events["X"]) == pytest.approx(result.step_time_s * 1e6)


def test_each_arrow_joins_a_message_s_maker_to_its_user(events):
    def enclosing(end):
        lane = (e for e in events["X"] if e["tid"] == end["tid"])
        (found,) = (e for e in lane if e["ts"] < end["ts"] < e["ts"] + e["dur"])
        return found["args"]

    assert len({event["id"] for event in events["s"]}) == 2 * 6 * 8
    for start, finish in zip(events["s"], events["f"], strict=True):
        step = 1 if start["name"] == "activation" else -1
        maker = enclosing(start)
        assert enclosing(finish) == maker | {"stage": maker["stage"] + step}
        assert start["id"] == finish["id"] and start["ts"] < finish["ts"]


def test_the_counters_reach_the_reported_peaks(result, events):
    for rank, memory in enumerate(result.memory):
        values = [event["args"] for event in events["C"] if event["pid"] == rank + 1]
        assert max(v.get("bytes", 0) for v in values) == pytest.approx(memory.peak_bytes)
        assert max(v.get("count", 0) for v in values) == memory.peak_in_flight


def test_the_longest_path_of_the_exported_graph_is_the_step(result):
    graph = nx.parse_graphml(graphml.export_graphml(result))
    end_s = {}
    for node in nx.topological_sort(graph):
        start_s = max((end_s[before] for before in graph.predecessors(node)), default=0)
        end_s[node] = start_s + graph.nodes[node]["end_s"] - graph.nodes[node]["start_s"]
    assert max(end_s.values()) == pytest.approx(result.step_time_s)
    critical = [task for task in graph.nodes.values() if task["critical"]]
    assert sum(t["end_s"] - t["start_s"] for t in critical) == pytest.approx(result.step_time_s)


def test_a_label_stays_text():
    label = '<a & "b">'
    result = only_result(direct(1, 1, {"name": "gpipe", "label": label}))
    assert nx.parse_graphml(graphml.export_graphml(result)).graph["label"] == label
    assert json.loads(chrome_trace.export_chrome_trace(result))["otherData"]["label"] == label


def test_too_many_tasks_are_refused(result, monkeypatch):
    monkeypatch.setattr(graphml, "MAX_GRAPH_TASKS", 10)
    monkeypatch.setattr(chrome_trace, "MAX_TRACED_TASKS", 10)
    for export in (graphml.export_graphml, chrome_trace.export_chrome_trace):
        with pytest.raises(InputError, match="fewer micro-batches"):
            export(result)
