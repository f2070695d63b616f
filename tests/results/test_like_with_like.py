"""Baselines, parameter tables and the message log mean what their names say."""

import pytest

import testbed
from testbed.simulation import run

JOB = {"periodic": {"compute_ms": 5, "size_mb": 20}, "ranks": 2, "placement": "spread"}
DUMBBELL = {"kind": "dumbbell", "hosts_per_side": 2}


def test_a_job_that_stays_packets_is_timed_alone_in_packets(needs_ns3):
    scenario = {"jobs": [{**JOB, "copies": 2}], "topology": DUMBBELL, "iterations": 2}
    scenario["network"] = {"skip_few_flows": True}

    def tap(network):
        network.listen(network.devices("switch0>switch1")[0], "PhyRxDrop", lambda packet: None)

    fluid, exact = (
        testbed.replay(scenario, engine="native", processes=1, **{mode: True})
        for mode in ("fast_forward", "exact")
    )
    tapped = testbed.replay(scenario, prepare=tap, fast_forward=True, processes=1)
    assert tapped.runs["not_skipped_because"].tolist() == ["a link is tapped"]
    assert not fluid.iterations["isolated_s"].equals(exact.iterations["isolated_s"])
    assert tapped.iterations["isolated_s"].equals(exact.iterations["isolated_s"])


def test_the_message_log_stops_at_its_limit_and_says_so(run_jobs, monkeypatch):
    job = {"periodic": {"compute_ms": 1, "size_mb": 0.01}}
    whole = run_jobs(job, iterations=5, record={"messages": True})
    monkeypatch.setattr(run, "MAX_MESSAGE_ROWS", 3)
    cut = run_jobs(job, iterations=5, record={"messages": True})
    assert cut.tables["messages"].equals(whole.tables["messages"][:3])
    assert cut.iterations.equals(whole.iterations)
    assert ["first 3 messages" in " ".join(each.notes) for each in (whole, cut)] == [False, True]


@pytest.mark.parametrize(
    ("cc", "profile", "is_set"), [("dcqcn", "hpcc-ns3", True), ("dcqcn-mellanox", None, False)]
)
def test_a_table_follows_the_name_that_was_typed(run_flows, cc, profile, is_set):
    overrides = {"cc.dcqcn.rate_ai_mbps": 77}
    links, flows = [(0, 2), (1, 2)], [(0, 1, 1000)]
    results = run_flows(2, links, flows, cc, profile=profile, overrides=overrides)
    values = results.tables["parameters"].set_index("parameter")["value"]
    assert (values["cc.rate_ai_mbps"] == 77) == is_set
