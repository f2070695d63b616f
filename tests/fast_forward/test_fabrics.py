"""Fluid on fabrics that spray, trim, lose packets, fail, and serve several classes."""

import pytest

import testbed

LEAVES = {
    "kind": "leaf-spine",
    "leaves": 2,
    "servers_per_leaf": 8,
    "gpus_per_server": 1,
    "oversubscription": 2,
}
STAR = {"kind": "star", "hosts": 9}


def job(size_mb=30, compute_ms=1, collective="all_reduce", **keys):
    periodic = {"compute_ms": compute_ms, "size_mb": size_mb, "collective": collective}
    return {"periodic": periodic, "leaves": True, **keys}


def across(**keys):
    """Eight pairs of GPUs, whose traffic is twice what the spines carry."""
    jobs = [job(placement=[pair, 8 + pair], start_ms=pair / 50) for pair in range(8)]
    return {"topology": LEAVES, "jobs": jobs, "iterations": 3, **keys}


def run(source, cc, engine="native", **options):
    return testbed.compare(source, cc, engine=engine, processes=1, split=False, **options)


def both(source, cc, **options):
    fast, exact = (run(source, cc, **{way: True}, **options) for way in ("fast_forward", "exact"))
    assert fast.runs["delivered_bytes"].equals(exact.runs["delivered_bytes"])
    assert fast.tables["links"]["utilisation"].max() <= 1
    return fast, exact


def mean_s(results):
    return results.iterations["duration_s"].mean()


def end_s(results):
    """Unlike the mean of a few iterations, it does not hang on which job happens to get ahead."""
    return results.runs["simulated_s"].mean()


SPREAD = {
    "spray": ("dctcp", {"routing": "spray"}),
    "adaptive": ("dctcp", {"routing": "adaptive"}),
    **{scheme: ("nscc", {"multipath": scheme}) for scheme in ("oblivious", "reps", "bitmap")},
}


@pytest.mark.parametrize("name", SPREAD)
def test_spread_packets_fill_all_the_spines(name):
    cc, network = SPREAD[name]
    fast, exact = both(across(network=network), cc, seeds=5)
    assert fast.runs["skipped_share"].min() == 1
    assert end_s(fast) == pytest.approx(end_s(exact), rel=0.02)
    fluid, packets = (
        each.tables["links"].query("link.str.startswith('leaf0>spine')")["sent_bytes"]
        for each in (fast, exact)
    )
    assert len(fluid) == len(packets) > 2
    assert fluid.sum() == pytest.approx(packets.sum(), rel=0.03)


def test_a_full_queue_trims():
    source = {"topology": STAR, "jobs": [job(5, 1, "gather", ranks=9)], "iterations": 3}
    fast, exact = both(source, "nscc")
    assert fast.runs["skipped_share"][0] == 1
    assert mean_s(fast) == pytest.approx(mean_s(exact), rel=0.02)
    assert fast.runs["trims"][0] == pytest.approx(exact.runs["trims"][0], rel=0.5)
    assert fast.runs["peak_queue_bytes"][0] <= exact.runs["peak_queue_bytes"][0] + 4096


@pytest.mark.parametrize("network", [{}, {"priority_weights": {"5": 3}}])
def test_classes_share_a_link_as_in_packets(network):
    jobs = [job(100, placement="spread", priority=priority) for priority in (5, 3)]
    source = {"topology": {"kind": "dumbbell"}, "jobs": jobs, "network": network, "iterations": 1}
    fast, exact = (each.iterations["duration_s"].to_numpy() for each in both(source, "none"))
    assert exact[0] < 0.8 * exact[1]
    assert fast == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("cc", ["homa", "homa+mlcc"])
def test_homa_grants_and_priorities_share_a_deep_queue_as_in_packets(cc):
    jobs = [job(9, 3, placement="spread", start_ms=number / 3) for number in range(10)]
    source = {"topology": {"kind": "dumbbell", "hosts_per_side": 10}, "jobs": jobs, "iterations": 3}
    fast, exact = both(source, cc)
    assert fast.runs["skipped_share"][0] == 1
    assert mean_s(fast) == pytest.approx(mean_s(exact), rel=0.02)
    assert fast.runs["peak_queue_bytes"][0] == pytest.approx(exact.runs["peak_queue_bytes"][0], 0.3)


def tree_under_homa():
    topology = LEAVES | {"leaves": 4, "servers_per_leaf": 2, "gpus_per_server": 2}
    tree = job(13, 1, ranks=8, placement="scatter", all_reduce="tree")
    narrow = {"oversubscription": 4, "nic_gbps": 25}
    return {"topology": topology | narrow, "jobs": [tree], "iterations": 1}


def test_homa_is_packets_by_default_where_one_packet_can_starve(nothing_is_cheap):
    runs = run(tree_under_homa(), "homa").runs
    assert runs["skipped_share"][0] == 0
    assert "starve" in runs["not_skipped_because"][0]


def test_homa_s_plain_flows_stay_packets(tmp_path):
    star, flows = tmp_path / "star.txt", tmp_path / "flows.txt"
    star.write_text("5 1 4\n4\n" + "".join(f"{n} 4 100Gbps 0.001ms 0\n" for n in range(4)))
    flows.write_text("3\n" + "".join(f"{n} 0 3 100 {2_000_000 << n} 0\n" for n in (1, 2, 3)))
    runs = testbed.flows(star, flows, "homa", engine="native", fast_forward=True).runs
    assert runs["skipped_share"][0] == 0
    assert "plain flows" in runs["not_skipped_because"][0]


def test_the_two_directions_of_a_dumbbell_stay_alike_as_packets_do():
    """Under HPCC, jobs would otherwise wait for the unluckier of the two."""
    jobs = [job(9, 5, placement="spread", start_jitter_ms=5, leaves=False) for _ in range(18)]
    source = {"topology": {"kind": "dumbbell", "hosts_per_side": 18}, "jobs": jobs, "iterations": 8}
    links = run(source, "hpcc", fast_forward=True).tables["links"].nlargest(2, "sent_bytes")
    assert links["sent_bytes"].nunique() == 1


def test_rare_losses_are_drawn_and_cost_time(monkeypatch):
    # Rarer losses would need a run too long for a test.
    monkeypatch.setattr("testbed.plan.fluid.choice.RARE_LOSS", 1e-4)
    lone = {"topology": STAR | {"delay_us": 10}, "jobs": [job(400)], "iterations": 2}
    fast, exact = both(lone, "none", overrides={"topology.loss_rate": 5e-5}, seeds=3)
    assert fast.runs["skipped_share"].min() == 1
    assert fast.runs["drops"].sum() == pytest.approx(3 * 2 * 2 * 400e6 / 4096 * 1e-4, rel=0.3)
    assert mean_s(fast) > 1.003 * mean_s(run(lone, "none", fast_forward=True))
    assert mean_s(fast) == pytest.approx(mean_s(exact), rel=0.02)


FAILURE = [{"link": "leaf0-spine0", "at_ms": 2}]


def test_only_the_time_around_a_failure_is_packets():
    fast, exact = both(across(link_events=FAILURE, iterations=8), "dctcp", seeds=2)
    assert 0.7 < fast.runs["skipped_share"].min() <= fast.runs["skipped_share"].max() < 1
    assert fast.runs["timeouts"].min() > 0
    assert mean_s(fast) == pytest.approx(mean_s(exact), rel=0.02)
    dead = [each.tables["links"].query("link == 'leaf0>spine0'") for each in (fast, exact)]
    assert dead[0]["sent_bytes"].sum() == pytest.approx(dead[1]["sent_bytes"].sum(), rel=0.1)


def test_a_failure_after_the_run_costs_nothing():
    late = run(across(link_events=[FAILURE[0] | {"at_ms": 1000}]), "dctcp", fast_forward=True)
    assert late.runs["skipped_share"][0] == 1


def test_sprayed_traffic_is_packets_once_its_ways_are_unequal():
    source = across(link_events=[FAILURE[0] | {"rate_gbps": 25}], network={"routing": "spray"})
    fast, exact = both(source, "dctcp")
    assert 0 < fast.runs["skipped_share"][0] < 0.3
    assert end_s(fast) == pytest.approx(end_s(exact), rel=0.02)


@pytest.mark.parametrize(("cc", "buffer_mib"), [("dcqcn", 4), ("timely", 12)])
def test_without_pfc_an_overflow_is_packets_and_the_rest_fluid(cc, buffer_mib):
    incast = job(20, 1, "gather", ranks=7, iterations=1, collectives="ideal")
    network = {"pfc": False, "buffer_mib": buffer_mib}
    source = {"topology": STAR, "jobs": [incast, job(400, iterations=4)], "network": network}
    fast, exact = both(source, cc)
    assert 0.3 < fast.runs["skipped_share"][0] < 1
    assert fast.runs["drops"][0] == pytest.approx(exact.runs["drops"][0], rel=0.3)
    assert fast.runs["pfc_pauses"][0] == 0
    assert mean_s(fast) == pytest.approx(mean_s(exact), rel=0.02)


@pytest.mark.parametrize(
    ("cc", "keys"),
    [
        ("nscc", {}),
        ("homa", {}),
        ("dctcp", {"network": {"routing": "spray"}}),
        ("dctcp", {"link_events": FAILURE, "iterations": 6}),
    ],
)
def test_the_audit_covers_them_on_both_loops(cc, keys, nothing_is_cheap, needs_ns3):
    native, in_ns3 = (run(across(**keys), cc, engine) for engine in ("native", "ns3"))
    audit = native.summary["runs"][0]["audit"]
    assert audit["packet_hops"] > 0
    assert abs(audit["error"]) < 0.02
    assert native.iterations.equals(in_ns3.iterations)


def with_a_hooked_job(folder, cc):
    """Six jobs on one link. The first one's controller has a hook, which does nothing."""
    path = folder / "hooked.py"
    path.write_text(f"from ccalgos.{cc} import *\ndef on_send(flow, state, params, packet): pass\n")
    jobs = [job(20, 2, placement="spread", start_jitter_ms=2, leaves=False) for _ in range(6)]
    jobs[0]["controller"] = str(path)
    return {"topology": {"kind": "dumbbell", "hosts_per_side": 6}, "jobs": jobs, "iterations": 8}


def test_one_job_of_packets_shares_a_queue_with_fluid(tmp_path):
    source = with_a_hooked_job(tmp_path, "swift")
    fast, exact = (
        run(source, "swift", seeds=2, **{way: True}) for way in ("fast_forward", "exact")
    )
    assert fast.runs["skipped_share"].between(0.7, 0.9).all()
    assert mean_s(fast) == pytest.approx(mean_s(exact), rel=0.02)


def test_the_audit_covers_a_job_of_packets_beside_fluid(tmp_path, nothing_is_cheap):
    (totals,) = run(with_a_hooked_job(tmp_path, "dcqcn"), "dcqcn").summary["runs"]
    assert totals["skipped_share"] > 0.7
    assert len(totals["audit"]["controllers"]) == 2


def test_a_lossy_link_holds_all_that_its_flows_meet(flow_files):
    """As packets beside fluid, the job on that link was 16% fast under TIMELY."""
    links = [(host, 8 + host // 4, 100, 1, 1e-4 * (host == 0)) for host in range(8)] + [(8, 9)]
    topology = {"kind": "file", "path": str(flow_files(8, links, [])[0])}
    jobs = [job(12, placement=[pair, 4 + pair]) for pair in range(4)]
    runs = run(
        {"topology": topology, "jobs": jobs, "iterations": 1}, "timely", fast_forward=True
    ).runs
    assert runs["skipped_share"][0] == 0
    assert "loses packets" in runs["not_skipped_because"][0]


def test_under_int_a_job_of_packets_holds_those_that_it_meets(tmp_path):
    source = with_a_hooked_job(tmp_path, "hpcc") | {"iterations": 1}
    assert run(source, "hpcc", fast_forward=True).runs["skipped_share"][0] == 0


def test_a_controller_that_fluid_lacks_holds_only_the_jobs_that_it_meets():
    jobs = [job(placement=[0, 1], controller="rccc"), job(placement=[2, 3])]
    results = run({"topology": STAR, "jobs": jobs, "iterations": 1}, "dctcp", fast_forward=True)
    assert results.runs["skipped_share"][0] == pytest.approx(0.5)
    assert "acts on packets" in results.runs["not_skipped_because"][0]
