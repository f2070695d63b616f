"""A run that cannot finish stops with a diagnosis."""

import pytest

from testbed.errors import ScenarioError, SimulationError
from topologies.fabric import TopologyError
from traces.graph import Group, Node

RING = [(host, 5 + host) for host in range(5)] + [(5 + n, 5 + (n + 1) % 5) for n in range(5)]
BYSTANDER = {"name": "bystander", "periodic": {"compute_ms": 0.5, "size_mb": 0.1}}


@pytest.fixture(params=["native", "ns3"])
def engine(request):
    if request.param == "ns3":
        request.getfixturevalue("needs_ns3")
    return request.param


def in_order(*nodes):
    steps = [*nodes, {"op": "iteration_end"}]
    return [Node(**step, after=(index - 1,) * bool(index)) for index, step in enumerate(steps)]


def send(peer, size_bytes=1000):
    return {"op": "send", "peer": peer, "size_bytes": size_bytes}


def recv(peer):
    return {"op": "recv", "peer": peer, "size_bytes": 1000}


def test_unmatched_receive(run_jobs, trace_file):
    trace = trace_file(in_order(send(1)), in_order(recv(0), recv(0)))
    with pytest.raises(ScenarioError, match=r"unmatched receive: rank 0 sends 1 .* receives 2"):
        run_jobs({"trace": trace})


def test_collectives_that_differ(run_jobs, trace_file):
    trace = trace_file(in_order({"op": "all_reduce"}), in_order({"op": "broadcast"}))
    with pytest.raises(ScenarioError, match="rank 0 calls all_reduce but rank 1 calls broadcast"):
        run_jobs({"trace": trace})


def test_ranks_that_both_receive_first(run_jobs, trace_file):
    trace = trace_file(in_order(recv(1), send(1)), in_order(recv(0), send(0)))
    with pytest.raises(SimulationError, match="stuck is deadlocked in iteration 0: ranks 0, 1"):
        run_jobs({"name": "stuck", "trace": trace}, BYSTANDER)


def test_groups_entered_in_different_orders(run_jobs, trace_file):
    first, second = ({"op": "all_reduce", "group": group, "size_bytes": 8} for group in (0, 1))
    groups = (Group(((0, 1),)),) * 2
    trace = trace_file(in_order(first, second), in_order(second, first), groups=groups)
    with pytest.raises(SimulationError, match="deadlocked"):
        run_jobs({"trace": trace})


def test_a_span_that_repeats_until_a_message_that_cannot_come(run_jobs, trace_file):
    spinner = [
        Node(**recv(1)),
        Node("repeat", watch=(0,), duration_ns=1000),
        Node(**send(1), after=(1,)),
        Node("iteration_end", after=(2,)),
    ]
    with pytest.raises(SimulationError, match="deadlocked"):
        run_jobs({"trace": trace_file(spinner, in_order(recv(0), send(0)))})


def test_a_job_that_takes_no_time(run_jobs):
    empty = {"periodic": {"compute_ms": 0, "size_mb": 1e-6, "collective": "scatter"}}
    with pytest.raises(ScenarioError, match="takes no time"):
        run_jobs(empty, BYSTANDER)


@pytest.mark.parametrize(
    "unawaited", [Node("all_reduce", size_bytes=100), Node("compute", duration_ns=5)]
)
def test_iterations_that_wait_for_nothing_take_no_time(run_jobs, trace_file, unawaited):
    nodes = [unawaited, Node("iteration_end")]
    with pytest.raises(ScenarioError, match="takes no time"):
        run_jobs({"trace": trace_file(nodes, nodes)}, BYSTANDER)


def test_pfc_deadlock_round_a_ring_of_switches(run_flows, engine):
    flows = [(host, (host + 2) % 5, 10**8) for host in range(5)]
    with pytest.raises(SimulationError, match=r"PFC deadlock .*: (switch\d>switch\d,? ){5}each"):
        run_flows(5, RING, flows, "none", engine=engine, overrides={"network.buffer_mib": 1})


def test_the_same_ring_finishes_without_pfc(run_flows):
    flows = [(host, (host + 2) % 5, 10**6) for host in range(5)]
    overrides = {"network.buffer_mib": 1, "network.pfc": False}
    assert len(run_flows(5, RING, flows, "none", overrides=overrides).flows) == 5


def test_pfc_deadlock_between_jobs_while_another_keeps_running(
    run_jobs, trace_file, flow_files, engine
):
    """Each pair finishes alone; GPUs 10 and 11 share a switch and need no link of the ring."""
    links = [(host, 12 + host % 5) for host in range(10)] + [(10, 12), (11, 12)]
    links += [(12 + n, 12 + (n + 1) % 5) for n in range(5)]
    topology = {"kind": "file", "path": flow_files(12, links, [])[0]}
    trace = trace_file(in_order(send(1, 3 * 10**7)), in_order(recv(0)))
    pairs = [{"trace": trace, "placement": [n, 5 + (n + 2) % 5]} for n in range(5)]
    keys = {"topology": topology, "network": {"buffer_mib": 1}, "iterations": 1}
    with pytest.raises(SimulationError, match="PFC deadlock"):
        run_jobs(*pairs, {**BYSTANDER, "placement": [10, 11]}, cc="none", engine=engine, **keys)


def test_a_collapse_under_go_back_n_stops_the_run(run_jobs):
    """A full buffer here adds too little delay for TIMELY to notice."""
    periodic = {"compute_ms": 1, "size_mb": 20, "collective": "gather"}
    incast = {"periodic": periodic, "ranks": 7, "collectives": "ideal"}
    keys = {"topology": {"kind": "star", "hosts": 9}, "network": {"pfc": False, "buffer_mib": 4}}
    with pytest.raises(SimulationError, match=r"congestion collapse .* timely does not slow"):
        run_jobs(incast, cc="timely", **keys)


def test_a_long_pause_is_no_deadlock(run_flows):
    links = [(0, 2), (2, 3), (3, 4), (1, 4, 0.01)]
    results = run_flows(2, links, [(0, 1, 10**6)], "none", overrides={"network.buffer_mib": 1})
    assert results.tables["links"]["paused_s"].max() > 0.1
    assert results.runs["delivered_bytes"][0] == 10**6


def test_hosts_with_no_path_between_them(run_flows):
    with pytest.raises(TopologyError, match=r"path|reach"):
        run_flows(2, [(0, 2), (1, 3)], [(0, 1, 1000)])


@pytest.mark.parametrize("cc", ["dcqcn", "hpcc", "reno"])
def test_a_link_that_loses_nearly_everything(run_flows, engine, cc):
    with pytest.raises(SimulationError, match=r"unreachable host .*0 to \w*1"):
        run_flows(2, [(0, 2), (1, 2, 100, 1, 0.999999)], [(0, 1, 10**5)], cc, engine=engine)
