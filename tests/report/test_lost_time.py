"""Each cause of lost time shows in its own part, by an amount that can be worked out."""

import numpy as np
import pytest

import testbed
from testbed.errors import ScenarioError
from testbed.experiments.stages import lost_time

PARTS = ["ideal_s", "collisions_s", "controller_s", "rivals_s"]
SEND_S = 2e6 * (4096 + 82) / 4096 * 8 / 100e9  # 2 MB at line rate
JOB = {"periodic": {"compute_ms": 0.2, "size_mb": 2}, "collectives": "ideal"}


def compared(jobs, cc, **options):
    topology = {"kind": "dumbbell", "hosts_per_side": 4}
    scenario = {"topology": topology, "jobs": [JOB | job for job in jobs], "iterations": 6}
    return testbed.compare(scenario, cc, engine="native", processes=1, **options)


def parts(results):
    return testbed.lost_time(results).set_index(["cc", "job"])


def test_the_parts_add_up_in_every_iteration(contended):
    rows = contended.iterations.merge(contended.tables["lost_time"])
    assert len(rows) == len(contended.iterations)
    assert np.allclose(rows[PARTS].sum(axis=1), rows["duration_s"], rtol=0, atol=1e-11)
    assert (rows.groupby(["seed", "job", "iteration"])["ideal_s"].nunique() == 1).all()


def test_a_job_that_meets_nothing_loses_only_what_its_controller_costs():
    found = parts(compared([{"name": "a", "placement": [0, 4]}], "dcqcn,hpcc"))
    assert found.loc[("dcqcn", "a"), PARTS[1:]].tolist() == [0, 0, 0]
    hpcc = found.loc["hpcc", "a"]
    assert hpcc["ideal_s"] == pytest.approx(0.2e-3 + SEND_S, rel=0.05)
    assert (hpcc["collisions_s"], hpcc["rivals_s"]) == (0, 0)
    assert 0.03 < hpcc["controller_s"] / SEND_S < 0.12  # it aims at 95%, and has longer headers


def test_a_ring_that_crosses_one_link_twice_collides_with_itself():
    job = {"name": "a", "ranks": 4, "placement": [0, 4, 1, 5]}
    found = parts(compared([job], "none")).loc["none", "a"]
    assert found["collisions_s"] == pytest.approx(1.5 * SEND_S, rel=0.1)  # it sends 1.5 tensors
    assert (found["controller_s"], found["rivals_s"]) == (0, 0)


def test_two_jobs_in_step_on_one_link_lose_a_sending_time_to_each_other():
    jobs = [{"name": "a", "placement": [0, 4]}, {"name": "b", "placement": [1, 5]}]
    found = compared(jobs, "none").tables["lost_time"].query("iteration == 0")  # then they drift
    assert found["rivals_s"].to_numpy() == pytest.approx(SEND_S, rel=0.1)
    assert not found[["collisions_s", "controller_s"]].any(axis=None)


@pytest.mark.parametrize("form", ["hpcc+mlcc", "hpcc+shares"])
def test_what_a_form_costs_alone_is_not_blamed_on_a_job_that_it_never_meets(form):
    jobs = [{"name": "far", "placement": [2, 3]}, {"name": "a", "placement": [0, 4]}]
    results = compared(jobs, f"hpcc,{form}")
    found = parts(results)
    extra = found.loc[form, "a"] - found.loc["hpcc", "a"]
    assert extra["mean_s"] != 0
    assert extra["controller_s"] == pytest.approx(extra["mean_s"], abs=1e-12)
    assert not found["rivals_s"].any()


def test_dear_runs_are_split_only_when_asked(monkeypatch):
    monkeypatch.setattr(lost_time, "MOST_CHEAP_HOPS", 1000)
    jobs = [{"placement": [0, 4]}]
    plain, split = compared(jobs, "dcqcn"), compared(jobs, "dcqcn", split=True)
    assert plain.iterations.equals(split.iterations)
    assert len(testbed.lost_time(split)) == 1
    with pytest.raises(ScenarioError, match="split=True"):
        testbed.lost_time(plain)
