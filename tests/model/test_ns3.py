"""ns-3 carries the packets, and gives what the native loop gives."""

import importlib.util
from itertools import pairwise

import pytest

from ccalgos.registry import BUILTIN_NAMES
from testbed.errors import ScenarioError, SimulationError

pytestmark = pytest.mark.usefixtures("needs_ns3")

LINKS, FLOW = [(0, 2), (1, 2)], [(0, 1, 10**6)]
JOB = {"periodic": {"compute_ms": 0.2, "size_mb": 5}, "copies": 3, "jitter": 0.1}
SHARED_LINK = {"topology": {"kind": "dumbbell", "hosts_per_side": 3}, "iterations": 3}


def losing(share):
    def prepare(network):
        ns3 = network.ns3
        errors = ns3.CreateObject[ns3.RateErrorModel]()
        errors.SetUnit(ns3.RateErrorModel.ERROR_UNIT_PACKET)
        errors.SetRate(share)
        errors.AssignStreams(1)
        network.devices()[2].SetAttribute("ReceiveErrorModel", ns3.PointerValue(errors))

    return prepare


def test_both_loops_and_a_rerun_write_the_same_iterations(run_jobs):
    cc = [*BUILTIN_NAMES, *(f"{name}+mlcc" for name in BUILTIN_NAMES if name != "none")]
    files = []
    for engine in ["native", "ns3", "ns3"]:
        results = run_jobs(JOB, cc=cc, engine=engine, **SHARED_LINK)
        assert set(results.runs["engine"]) == {engine}
        files.append(results.iterations.to_csv())
    assert files[0] == files[1] == files[2]
    assert (results.statistics()["slowdown"] > 1.2).all()


def test_another_seed_gives_other_times(run_jobs):
    first, second = (run_jobs(JOB, seed=seed, **SHARED_LINK).iterations for seed in (1, 2))
    assert (first["duration_s"] != second["duration_s"]).all()


def test_a_channels_delay_changes_the_completion_time(run_flows):
    def lengthen(network):
        ns3 = network.ns3
        network.devices()[0].GetChannel().SetAttribute("Delay", ns3.TimeValue(ns3.MicroSeconds(51)))

    before, after = (run_flows(2, LINKS, FLOW, prepare=p).flows for p in (lambda _: 0, lengthen))
    assert after["fct_ns"][0] - before["fct_ns"][0] == 100_000


def test_an_error_model_causes_retransmissions(run_flows):
    (run,) = run_flows(2, LINKS, FLOW, prepare=losing(0.05)).summary["runs"]
    assert run["drops"] > 0
    assert run["retransmitted_bytes"] > 0
    assert run["delivered_bytes"] == 10**6


def test_an_error_model_that_loses_everything_is_diagnosed(run_flows):
    with pytest.raises(SimulationError, match="unreachable host"):
        run_flows(2, LINKS, [(0, 1, 5000)], prepare=losing(1))


def test_trace_sources_count_the_hops_and_show_no_link_above_its_rate(run_flows):
    data, frames = [], [[] for _ in range(6)]

    def listen(network):
        now = network.ns3.Simulator.Now
        for device, seen in zip(network.devices(), frames, strict=True):
            network.listen(device, "DataTx", lambda packet: data.append(packet.GetSize()))
            network.listen(
                device,
                "PhyTxBegin",
                lambda packet, seen=seen: seen.append((now().GetTimeStep(), packet.GetSize())),
            )

    arguments = 3, [(0, 3), (1, 3), (2, 3)], [(0, 1, 10**6), (2, 1, 10**6), (1, 0, 10**6)]
    tapped = run_flows(*arguments, prepare=listen)
    assert len(data) == tapped.runs["data_packet_hops"][0] == 3 * 2 * 245
    assert tapped.flows.equals(run_flows(*arguments).flows)
    for seen in frames:
        assert all(later - ps >= 80 * size for (ps, size), (later, _) in pairwise(seen))


def test_users_events_run_in_order_and_change_nothing(run_flows):
    seen = []

    def prepare(network):
        def note(name):
            seen.append((name, network.ns3.Simulator.Now().GetNanoSeconds()))
            if name == "first":
                network.schedule(0, lambda: note("nested"))

        network.schedule(30e-6, lambda: note("last"))
        network.schedule(10e-6, lambda: note("first"))
        network.schedule(10e-6, lambda: note("second"))
        network.schedule(5, lambda: note("after the end"))

    assert run_flows(2, LINKS, FLOW, prepare=prepare).flows.equals(run_flows(2, LINKS, FLOW).flows)
    assert seen == [("first", 10_000), ("second", 10_000), ("nested", 10_000), ("last", 30_000)]


@pytest.mark.parametrize("undo", ["Cancel", "Remove"])
def test_users_events_can_be_withdrawn(run_flows, undo):
    seen = []

    def prepare(network):
        withdraw = getattr(network.ns3.Simulator, undo)
        early, late, _ = (
            network.schedule(t * 1e-6, lambda t=t: seen.append(t)) for t in (5, 20, 30)
        )
        withdraw(early)
        network.schedule(10e-6, lambda: withdraw(late))

    assert run_flows(2, LINKS, FLOW, prepare=prepare).flows.equals(run_flows(2, LINKS, FLOW).flows)
    assert seen == [30]


def test_an_event_may_tap_a_link_and_change_its_delay(run_flows):
    seen_ns = []

    def prepare(network):
        ns3, device = network.ns3, network.devices()[0]

        def change():
            now = ns3.Simulator.Now
            network.listen(device, "DataTx", lambda _: seen_ns.append(now().GetNanoSeconds()))
            device.GetChannel().SetAttribute("Delay", ns3.TimeValue(ns3.MicroSeconds(21)))

        network.schedule(10e-6, change)

    changed, plain = (run_flows(2, LINKS, FLOW, prepare=each) for each in (prepare, None))
    assert 10_000 <= seen_ns[0] < 10_400
    assert changed.flows["fct_ns"][0] - plain.flows["fct_ns"][0] == pytest.approx(40_000, abs=1)


def test_the_loops_agree_on_a_delay_that_is_not_whole_picoseconds(run_jobs):
    job = {"periodic": {"compute_ms": 1, "size_mb": 4}, "copies": 2, "placement": "spread"}
    keys = {"topology": {"kind": "dumbbell", "delay_us": 1 / 3}, "iterations": 3, "cc": "hpcc"}
    native, in_ns3 = (run_jobs(job, engine=engine, **keys) for engine in ("native", "ns3"))
    assert native.iterations.equals(in_ns3.iterations)


def test_a_users_stop_does_not_end_the_run(run_flows):
    def prepare(network):
        network.schedule(10e-6, lambda: network.ns3.Simulator.Stop())

    assert run_flows(2, LINKS, FLOW, prepare=prepare).flows.equals(run_flows(2, LINKS, FLOW).flows)


@pytest.mark.parametrize("place", ["prepare", "event", "PhyTxBegin", "PhyRxEnd"])
def test_a_users_exception_comes_out_and_the_next_run_works(run_flows, place):
    def fail(*_):
        raise LookupError("mine")

    def prepare(network):
        if place == "prepare":
            fail()
        elif place == "event":
            network.schedule(10e-6, fail)
        else:
            network.listen(network.devices()[1], place, fail)

    with pytest.raises(LookupError, match="mine"):
        run_flows(2, LINKS, FLOW, prepare=prepare)
    assert run_flows(2, LINKS, FLOW, engine="ns3").flows.equals(run_flows(2, LINKS, FLOW).flows)


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda network: network.listen(network.devices()[0], "Tx", print), "use PhyTxBegin"),
        (lambda network: network.schedule(-1, print), "cannot be scheduled"),
        (lambda network: network.schedule(1e30, print), "cannot be scheduled"),
    ],
)
def test_misuse_is_refused_before_ns3_can_abort(run_flows, prepare, message):
    with pytest.raises(ScenarioError, match=message):
        run_flows(2, LINKS, FLOW, prepare=prepare)


def test_without_ns3_the_native_loop_runs_and_says_so(run_flows, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "ns3" else find(name, *a)
    )
    with pytest.warns(UserWarning, match="using the native loop"):
        assert run_flows(2, LINKS, FLOW, engine=None).runs["engine"][0] == "native"
    with pytest.raises(ScenarioError, match="not installed"):
        run_flows(2, LINKS, FLOW, engine="ns3")
