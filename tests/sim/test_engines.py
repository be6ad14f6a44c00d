from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import simpy
from hypothesis import given, settings

import pipesim
from pipesim.graph import tasks
from pipesim.graph.tasks import NOTHING
from pipesim.sim.engine import SharedPort, run_simpy
from pipesim.sim.fast import run_fast, run_many
from tests.builders import direct, model_scenarios, only_result, small_model, uneven_scenarios


@given(uneven_scenarios())
def test_fast_equals_simpy_to_the_bit(scenario):
    assert only_result(scenario, "fast").to_dict() == only_result(scenario).to_dict()


@settings(max_examples=40)
@given(model_scenarios())
def test_sharing_a_port_is_all_that_parts_the_engines(scenario):
    timeline = only_result(scenario).timeline
    graph, seconds = timeline.graph, timeline.seconds
    fast = run_fast(graph, seconds)
    assert np.array_equal(run_simpy(graph, seconds, np.full(len(graph), NOTHING)), fast)
    assert (timeline.end >= fast * (1 - 1e-12)).all()


def test_a_slow_shared_port_lengthens_the_step():
    slow = {"cluster.devices_per_node": 1, "cluster.network_gbit": 2}
    scenario = small_model(slow | {"schedules": [{"name": "interleaved", "chunks": 2}]})
    assert only_result(scenario).step_time_s > 1.02 * only_result(scenario, "fast").step_time_s


@settings(max_examples=25)
@given(uneven_scenarios())
def test_the_last_end_is_the_longest_path(scenario):
    timeline = only_result(scenario).timeline
    graph = nx.DiGraph()
    for task, seconds in enumerate(timeline.seconds):
        for before in (timeline.graph.previous[task], timeline.graph.needs[task]):
            graph.add_edge(int(before), task, weight=seconds)
    assert timeline.end.max() == pytest.approx(nx.dag_longest_path_length(graph))


def test_many_cases_at_once_equal_each_alone():
    graph = only_result(direct(3, 5, "1f1b", transfer=0.1)).timeline.graph
    seconds = np.random.default_rng(0).random((len(graph), 4))
    alone = np.stack([run_fast(graph, column) for column in seconds.T], axis=1)
    assert np.array_equal(run_many(graph, seconds), alone)


def test_transfers_share_a_port_equally():
    env = simpy.Environment()
    port, ends = SharedPort(env), {}

    def flow(name, start, seconds):
        yield env.timeout(start)
        yield port.transfer(seconds)
        ends[name] = env.now

    for arguments in (("long", 0, 4), ("short", 1, 1), ("late", 10, 2)):
        env.process(flow(*arguments))
    env.run()
    assert ends == {"short": 3, "long": 5, "late": 12}


def test_messages_of_one_kind_queue_on_a_link():
    """Four activations of 5 s each follow one another, and then so do the four gradients."""
    result = only_result(direct(2, 4, "gpipe", transfer=5))
    assert result.step_time_s == (1 + 4 * 5 + 1) + (2 + 4 * 5 + 2)


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zb-v", "dualpipe", "seq1f1b"])
def test_a_wide_graph_is_timed_by_level_to_the_same_bit(name, monkeypatch):
    costs = {"forward": 1.1, "backward_input": 1.3, "backward_weight": 0.7, "transfer": 0.1}
    scenario = {"parallel": {"pp": 4}, "training": {"microbatches": 8}, "costs": costs}
    timeline = pipesim.simulate(scenario | {"schedules": name}, "fast")[0].timeline
    monkeypatch.setattr(tasks, "WIDE_RANKS", 1)
    unordered = replace(timeline.graph)  # a graph keeps the order that it first ran in
    assert run_fast(unordered, timeline.seconds).tolist() == timeline.end.tolist()
    stuck = scenario | {"parallel": {"pp": 2}, "training": {"microbatches": 2}}
    rows = ["0F0,0B0,0F1,0B1", "1F1,1F0,1B0,1B1"]
    with pytest.raises(ValueError, match="deadlock"):
        pipesim.simulate(stuck | {"schedules": {"rows": rows}}, "fast")
