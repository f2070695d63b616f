import logging

import pandas as pd
import pytest
from click.testing import CliRunner

import testbed
from testbed.cli import main
from testbed.plan.fluid import choice
from testbed.simulation import run

pytestmark = pytest.mark.usefixtures("nothing_is_cheap")

LEAVES = {"kind": "leaf-spine", "leaves": 4, "servers_per_leaf": 2, "gpus_per_server": 2}
RINGS = {"periodic": {"compute_ms": 3, "size_mb": 40}, "ranks": 8, "jitter": 0.02}
SCENARIO = {
    "iterations": 12,
    "topology": LEAVES | {"oversubscription": 2},
    "jobs": [RINGS | {"copies": 2, "placement": "scatter"}],
    "network": {"skip_few_flows": True},
}


def compare(cc="dctcp", source=SCENARIO, engine="native", **options):
    return testbed.compare(source, cc, engine=engine, processes=1, split=False, **options)


def mean_s(results):
    return results.iterations["duration_s"].mean()


@pytest.fixture
def spoil_fluid(monkeypatch):
    """Fluid's ports get another capacity than they have: for some jobs, or from some time on."""
    write_streams, take_snapshot = choice.write_streams, run.SnapshotTaker.take_if_due

    def spoil(factor, job=None, from_s=None):
        def spoil_ports(world):
            hops = world["stream_hops"]
            owners = world["qps"]["job"][world["streams"]["qp"]][hops["stream"]]
            ports = hops["row"][(owners == job) | (job is None)]
            world["fluid_ports"]["capacity"][ports] = factor * world["streams"]["line_bytes"][0]

        def written_wrongly(plan, *arguments, **options):
            write_streams(plan, *arguments, **options)
            spoil_ports(plan.world)

        def going_wrong(taker):
            if taker.plan.world["run"]["now_ps"] > from_s * 1e12:
                spoil_ports(taker.plan.world)
            take_snapshot(taker)

        if from_s is None:
            monkeypatch.setattr(choice, "write_streams", written_wrongly)
        else:
            monkeypatch.setattr(run.SnapshotTaker, "take_if_due", going_wrong)

    return spoil


@pytest.mark.parametrize("cc", ["dcqcn", "timely", "hpcc", "swift", "none"])
def test_sound_fluid_passes_and_the_audit_changes_nothing(cc):
    audited, plain = compare(cc), compare(cc, fast_forward=True)
    (found,), (unaudited,) = audited.summary["runs"], plain.summary["runs"]
    assert audited.iterations.equals(plain.iterations)
    assert audited.tables["links"].equals(plain.tables["links"])
    assert abs(found["audit"]["error"]) < 0.02 and 0 < found["audit"]["interval"] < 0.03
    assert found["data_packet_hops"] == found["audit"]["packet_hops"] > 500_000
    assert found["delivered_bytes"] == unaudited["delivered_bytes"]
    assert (unaudited["audit"], unaudited["data_packet_hops"]) == (None, 0)


@pytest.mark.parametrize("factor", [0.93, 1.1])
def test_wrong_fluid_is_measured_and_replaced_by_packets(spoil_fluid, caplog, factor):
    exact = compare(exact=True)
    spoil_fluid(factor)
    true_error = mean_s(compare(fast_forward=True)) / mean_s(exact) - 1
    assert abs(true_error) > 0.04
    with caplog.at_level(logging.WARNING, "testbed"):
        results = compare()
    assert results.iterations.equals(exact.iterations)  # the jobs alone too
    (totals,) = results.summary["runs"]
    (rejected,) = totals["rejected_by_audit"]
    assert rejected["error"] == pytest.approx(true_error, rel=0.5)
    assert totals["skipped_share"] == 0 and "audit" in totals["not_skipped_because"]
    assert totals["data_packet_hops"] > exact.runs["data_packet_hops"][0]
    assert "simulated as packets, which will take" in caplog.text


@pytest.mark.parametrize(
    ("collective", "rate_gbps", "keys"),
    [("all_reduce", 10, {"collectives": "ideal"}), ("broadcast", 5, {})],
)
def test_a_real_miss_of_fluid_is_replaced_by_packets(collective, rate_gbps, keys):
    # With only a few packets of each flow in flight, fluid makes HPCC 4 to 10% too slow.
    periodic = {"compute_ms": 4, "size_mb": 40, "collective": collective}
    crawling = SCENARIO | {
        "iterations": 3,
        "topology": {"kind": "dumbbell", "hosts_per_side": 3},
        "jobs": [{"periodic": periodic, "placement": "spread", **keys}],
        "link_events": [{"link": "switch0-switch1", "at_ms": 6, "rate_gbps": rate_gbps}],
    }
    results = compare("hpcc", crawling)
    assert results.summary["runs"][0]["rejected_by_audit"]
    assert results.iterations.equals(compare("hpcc", crawling, exact=True).iterations)


def test_a_fault_in_the_last_third_of_a_run_is_found(spoil_fluid):
    spoil_fluid(0.7, from_s=compare(fast_forward=True).runs["simulated_s"][0] * 2 / 3)
    assert compare().runs["skipped_share"][0] == 0


def test_only_the_traffic_of_the_controller_at_fault_goes_to_packets(spoil_fluid):
    pair = {"periodic": {"compute_ms": 3, "size_mb": 40}}
    jobs = [pair | {"placement": [0, 1], "controller": "swift"}, pair | {"placement": [2, 3]}]
    spoil_fluid(0.8, job=0)
    results = compare(source={"topology": {"kind": "star", "hosts": 4}, "jobs": jobs})
    (totals,) = results.summary["runs"]
    assert [each["cc"] for each in totals["rejected_by_audit"]] == ["swift"]
    assert [each["cc"] for each in totals["audit"]["controllers"]] == ["dctcp"]
    assert totals["skipped_share"] == pytest.approx(0.5, abs=0.05)


def test_both_loops_give_one_audit(needs_ns3):
    chatty = {"periodic": {"compute_ms": 2, "size_mb": 0.001}, "ranks": 2, "placement": "scatter"}
    slower = [{"link": "leaf0-spine0", "at_ms": 50, "rate_gbps": 50}]
    jobs = [RINGS | {"ranks": 6, "copies": 2, "placement": "scatter"}, chatty]
    source = SCENARIO | {"jobs": jobs, "link_events": slower}
    native, in_ns3 = (
        compare("dcqcn", source, engine).summary["runs"][0] for engine in ("native", "ns3")
    )
    assert 0.99 < native["skipped_share"] < 1
    assert native["audit"] | {"cpu_s": 0} == in_ns3["audit"] | {"cpu_s": 0}


def test_plain_flows_are_audited(flow_files, spoil_fluid):
    files = flow_files(4, [(host, 4) for host in range(4)], [(n, 0, 10**8) for n in (1, 2, 3)])
    options = {"engine": "native", "overrides": {"network.skip_few_flows": True}}
    (sound,) = testbed.flows(*files, "dctcp", **options).summary["runs"]
    assert sound["skipped_share"] == 1 and abs(sound["audit"]["error"]) < 0.01
    spoil_fluid(0.9)
    assert testbed.flows(*files, "dctcp", **options).runs["skipped_share"][0] == 0


def test_the_verdict_and_the_report_give_the_audited_error(tmp_path):
    results = compare("dctcp,timely", seeds=2)
    testbed.save_results(results, tmp_path / "out")
    testbed.write_report(tmp_path / "out")
    errors = results.runs.groupby("cc")["audit"].agg(lambda each: sum(a["error"] for a in each) / 2)
    saved = pd.read_csv(tmp_path / "out/verdict.csv").set_index("cc")["audited_error"]
    assert saved.to_numpy() == pytest.approx(errors[saved.index].to_numpy())
    for text in (testbed.verdict(results).audit, (tmp_path / "out/report.html").read_text()):
        assert f"timely {errors['timely']:+.1%} ±" in text


def test_check_repeats_a_small_run_whole(tmp_path):
    command = ["replay", "dumbbell-2", "--iterations", "2", "--engine", "native", "--no-report"]
    command += ["--set", "jobs.periodic.size_mb=50", "--set", "jobs.periodic.compute_ms=10"]
    runner = CliRunner()
    checked = runner.invoke(
        main, [*command, "--fast-forward", "--check", "--out", tmp_path / "fast"]
    )
    runner.invoke(main, [*command, "--exact", "--out", tmp_path / "exact"])
    table = testbed.load_results(tmp_path / "fast").tables["check"]
    exact = testbed.load_results(tmp_path / "exact").statistics()
    assert table["exact_mean_s"].tolist() == pytest.approx(exact["mean_s"].tolist())
    assert f"largest error is {max(table['error'], key=abs):+.1%}, for job" in checked.output
    assert (
        f"{table['error'][0]:+.2%}"
        in runner.invoke(main, ["report", str(tmp_path / "fast"), "-v"]).output
    )


def test_check_samples_a_large_run_and_gives_each_jobs_error(monkeypatch, spoil_fluid):
    exact_s = compare(exact=True).statistics()["mean_s"]
    for module in ("testbed.simulation.run", "testbed.simulation.audit.auditor"):
        monkeypatch.setattr(f"{module}.LONG_AUDIT_HOPS", 6_000_000)
    spoil_fluid(0.9)
    results = compare(fast_forward=True, check=True)
    assert results.runs["skipped_share"][0] == 1  # it was asked for
    table = results.tables["check"]
    assert (table["error"] > 0.05).all() and (table["interval"] > 0).all()
    assert table["exact_mean_s"].tolist() == pytest.approx(exact_s.tolist(), rel=0.03)


def test_idle_time_between_flows_hides_no_error(flow_files, spoil_fluid):
    files = flow_files(2, [(0, 2), (1, 2)], [(0, 1, 10**8), (0, 1, 10**8, 10**6)])
    spoil_fluid(0.8)
    assert testbed.flows(*files, "dctcp", engine="native").runs["skipped_share"][0] == 0


def test_a_controller_with_few_of_the_bytes_is_audited_too(spoil_fluid):
    small = {"periodic": {"compute_ms": 1, "size_mb": 4}, "controller": "swift", "leaves": True}
    large = {"periodic": {"compute_ms": 1, "size_mb": 2000}}
    jobs = [small | {"placement": [0, 1]}, large | {"placement": [2, 3]}]
    spoil_fluid(0.7, job=0)
    results = compare(source={"topology": {"kind": "star", "hosts": 4}, "jobs": jobs}, iterations=5)
    assert [each["cc"] for each in results.runs["rejected_by_audit"][0]] == ["swift"]


def test_check_keeps_the_errors_that_sent_a_run_to_packets(spoil_fluid):
    spoil_fluid(0.8)
    results = compare(check=True, iterations=4)
    assert results.runs["skipped_share"][0] == 0
    assert results.tables["check"]["error"].min() > 0.1
