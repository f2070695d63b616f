import pytest
from click.testing import CliRunner

import testbed
from testbed.cli import main
from testbed.errors import ScenarioError
from testbed.plan.fluid import checked
from testbed.plan.workload import REACH_EVERY_SERVER, expected_bytes, least_packet_hops, packet_hops
from testbed.remedies.registry import load_arm
from testbed.scenario.jobs import load_jobs, place
from testbed.scenario.loading import load_scenario
from testbed.simulation import readiness, run
from testbed.simulation.modes import Mode
from testbed.simulation.setup import Setup, plan_run

STAR = {"kind": "star", "hosts": 4}
FAST, SLOW = ({"periodic": {"compute_ms": ms, "size_mb": 10}} for ms in (1, 10))
SCENARIO = {"topology": STAR, "jobs": [FAST, SLOW], "iterations": 5}


def compare(cc="dcqcn,timely+mlcc", source=SCENARIO, **options):
    return testbed.compare(source, cc, engine="native", processes=1, **options)


def setup_of(source, **overrides):
    loaded = load_scenario(source, overrides)
    fabric = loaded.topology.build()
    jobs = place(loaded, fabric, load_jobs(loaded, fabric), 1)
    return Setup(loaded, fabric, load_arm("dcqcn"), 1, "native", Mode.DEFAULT, jobs)


def test_a_cheap_run_is_exact_in_every_arm_and_alone():
    default = compare(seeds=2)
    assert not default.runs["skipped_share"].any()
    assert default.iterations.equals(compare(seeds=2, exact=True).iterations)
    assert compare(fast_forward=True).runs["skipped_share"].tolist() == [1, 1]


@pytest.mark.parametrize("leaves", [False, True])
def test_the_plan_foresees_the_packet_hops(leaves):
    source = SCENARIO | {"jobs": [FAST | {"leaves": leaves}, SLOW]}
    setup = setup_of(source)
    plan = plan_run(setup, setup.fabric)
    simulated = compare("dcqcn", source).runs["data_packet_hops"][0]
    assert packet_hops(plan, expected_bytes(plan)) == pytest.approx(simulated, rel=0.1)


@pytest.mark.parametrize("collective", sorted(REACH_EVERY_SERVER))
def test_the_traces_bound_the_packet_hops_from_below(collective):
    periodic = {"compute_ms": 1, "size_mb": 10, "collective": collective}
    setup = setup_of({"jobs": [{"periodic": periodic, "ranks": 20, "placement": "pack"}]})
    plan = plan_run(setup, setup.fabric)
    least = least_packet_hops(setup.jobs, setup.fabric, setup.settings)
    assert 0 < least <= packet_hops(plan, expected_bytes(plan))


@pytest.mark.parametrize(("iterations", "mode"), [(1000, Mode.EXACT), (1050, Mode.DEFAULT)])
def test_packets_end_at_ten_million_hops(iterations, mode):
    source = {"topology": STAR, "jobs": [FAST], "iterations": iterations}  # 9,766 hops each
    assert readiness.settled_mode(setup_of(source)) is mode


def test_jobs_alone_follow_the_comparison_although_they_are_cheap(monkeypatch):
    monkeypatch.setattr(readiness, "CHEAP_PACKET_HOPS", 200_000)  # more than either job alone
    default, fast = compare(), compare(fast_forward=True)
    assert default.runs["audit"].all()
    assert default.iterations.equals(fast.iterations)


def test_few_flows_stay_packets_unless_fluid_is_asked_for(nothing_is_cheap):
    source = {"topology": {"kind": "dumbbell"}, "jobs": [FAST | {"copies": 2}], "iterations": 2}
    assert "a few flows" in compare("hpcc", source).runs["not_skipped_because"][0]
    assert compare("hpcc", source, fast_forward=True).runs["skipped_share"][0] == 1


def test_a_setting_that_is_not_listed_as_checked_stays_packets(monkeypatch):
    monkeypatch.setattr(checked, "FREE_KEYS", checked.FREE_KEYS - {"cnp_bytes"})
    results = compare("dcqcn", fast_forward=True, overrides={"network.cnp_bytes": 100})
    assert results.runs["not_skipped_because"][0] == "fluid does not cover network.cnp_bytes=100"


def test_both_flags_are_refused(tmp_path):
    command = ["replay", "dumbbell-2", "--exact", "--fast-forward", "--out", tmp_path / "out"]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 2 and "contradict" in result.output


@pytest.fixture
def no_simulation(monkeypatch):
    monkeypatch.setattr(run, "_run", lambda *_: pytest.fail("a run began"))


def test_an_arm_that_cannot_run_is_refused_before_any_is_simulated(no_simulation):
    with pytest.raises(ScenarioError, match=r"hpcc .* needs network\.routing=ecmp"):
        compare("dcqcn,hpcc", exact=True, overrides={"network.routing": "spray"})


def test_paths_too_long_for_int_are_refused_as_early(no_simulation, flow_files):
    chain = [(0, 2), *((switch, switch + 1) for switch in range(2, 11)), (1, 11)]
    topology = {"kind": "file", "path": str(flow_files(2, chain, [])[0])}
    with pytest.raises(ScenarioError, match="at most 8 switches"):
        compare("dcqcn,hpcc", {"topology": topology, "jobs": [FAST]}, exact=True)
