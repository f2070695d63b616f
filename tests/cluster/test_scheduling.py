"""Arrivals, the queue and placement, and what a cluster's results say of them."""

import gc

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import testbed
from testbed.cli import main
from testbed.errors import ScenarioError
from testbed.plan.world import Plan

STAR = {"kind": "star", "hosts": 4}
JOB = {"name": "job", "periodic": {"compute_ms": 1, "size_mb": 0.05}, "iterations": 2}
SMALL = {"topology": STAR, "jobs": [JOB]}
BLOCKED = "arrival_ms,ranks,iterations\n0,3,3\n0.5,4,1\n1,1,1\n"


def poisson(cc="dcqcn", jobs=(JOB,), **options):
    cluster = {"load": 0.8, "count": 6, **options.pop("cluster", {})}
    table = {"topology": STAR, "jobs": jobs, "cluster": cluster}
    return testbed.compare(table, cc, engine="native", processes=1, **options)


def test_a_job_starts_at_the_instant_when_the_one_before_it_ends(run_listed):
    results = run_listed(BLOCKED, SMALL)
    jobs = results.tables["jobs"]
    assert list(jobs)[:6] == ["cc", "seed", "job", "arrival_s", "start_s", "end_s"]
    assert jobs["arrival_s"].tolist() == [0, 0.0005, 0.001]
    assert jobs["start_s"].tolist() == [0, *jobs["end_s"][:2]]
    assert jobs["placement"].tolist() == ["0 1 2", "0 1 2 3", "0"]
    assert jobs["end_s"][2] - jobs["start_s"][2] == pytest.approx(0.001, rel=0.02)
    lengths_s = results.iterations.groupby("job")["duration_s"].sum()
    assert lengths_s.tolist() == pytest.approx((jobs["end_s"] - jobs["start_s"]).tolist())
    assert (jobs["completion_s"] - jobs["waiting_s"]).tolist() == pytest.approx(lengths_s.tolist())


def test_backfill_lets_a_small_job_pass(run_listed):
    jobs = run_listed(BLOCKED, {**SMALL, "cluster": {"queue": "backfill"}}).tables["jobs"]
    assert jobs["start_s"].tolist() == [0, jobs["end_s"][0], 0.001]
    assert jobs["placement"][2] == "3"


def test_departures_fragment_the_free_gpus(run_listed):
    text = "arrival_ms,ranks,iterations\n0,1,1\n0,1,4\n0,1,1\n2,2,1\n"
    assert run_listed(text, SMALL).tables["jobs"]["placement"][3] == "0 2"


def test_an_idle_cluster_waits_days_for_its_next_job(run_listed):
    results = run_listed("arrival_s\n1\n400000.000000001\n", SMALL)
    assert results.tables["jobs"]["waiting_s"].tolist() == [0, 0]
    first, second = (own.tolist() for _, own in results.iterations.groupby("job")["duration_s"])
    assert first == second


def test_controllers_get_the_same_arrivals_and_seeds_do_not():
    results = poisson("dcqcn,hpcc", seeds=2, cluster={"lengths": "exponential"})
    runs = results.tables["jobs"].groupby(["cc", "seed"])
    drawn = {key: own[["job", "arrival_s", "iterations"]].to_numpy().tolist() for key, own in runs}
    assert drawn["dcqcn", 1] == drawn["hpcc", 1] != drawn["dcqcn", 2] == drawn["hpcc", 2]


def test_the_load_is_the_share_of_gpus_kept_busy_and_plans_do_not_pile_up():
    """One GPU for each of 2 ms or 6 ms jobs: 150 of them give the load within a quarter."""
    alive = []

    def count_plans(stage, share):
        if share > 0.5 + 0.2 * len(alive):
            alive.append(sum(type(each) is Plan for each in gc.get_objects()))

    jobs = [{**JOB, "ranks": 1}, {**JOB, "name": "long", "ranks": 1, "iterations": 6}]
    gc.collect()
    cluster = {"load": 0.4, "count": 150, "mix": {"job": 3}}
    table = poisson(jobs=jobs, cluster=cluster, progress=count_plans).tables["jobs"]
    busy_s = (table["end_s"] - table["start_s"]).sum()
    assert busy_s / (4 * table["arrival_s"].max()) == pytest.approx(0.4, rel=0.25)
    assert (table["template"] == "job").mean() == pytest.approx(0.75, abs=0.1)
    assert alive and max(alive) <= 2


def test_ctrl_c_keeps_the_jobs_that_ended():
    def stop(stage, share):
        if share > 0.5:
            raise KeyboardInterrupt

    results = poisson(progress=stop)
    ended = results.tables["jobs"].dropna(subset="end_s")["job"]
    assert results.summary["interrupted"] and 0 < len(ended) < 6
    assert set(results.iterations["job"]) == set(ended)


def test_an_ordinary_scenario_has_the_table_too(run_jobs):
    results = run_jobs({**JOB, "start_ms": 3})
    (job,) = results.tables["jobs"].itertuples()
    assert (job.arrival_s, job.start_s, job.waiting_s) == (0.003, 0.003, 0)
    assert job.end_s == pytest.approx(0.003 + results.iterations["duration_s"].sum())


def test_the_command_reports_the_queue_and_can_be_rerun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/log.csv").write_text(BLOCKED)
    (tmp_path / "in/s.toml").write_text(
        'topology = {kind = "star", hosts = 4}\ncluster.arrivals = "log.csv"\n'
        "[[jobs]]\nperiodic = {compute_ms = 1, size_mb = 0.05}\n"
    )
    command = "compare in/s.toml --cc dcqcn,hpcc --engine native --processes 1 --out out"
    done = CliRunner().invoke(main, command, catch_exceptions=False)
    assert done.exit_code == 0 and "completion" in done.output
    assert "Waiting and completion" in (tmp_path / "out/report.html").read_text()
    assert np.isfinite(pd.read_csv("out/jobs.csv")["end_s"]).sum() == 6
    (tmp_path / "in/log.csv").unlink()
    assert testbed.rerun("out", processes=1).summary["rerun"]["matched"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cluster.arrivals": "a.csv"}, "one of `load` and `arrivals`"),
        ({"cluster.mix.jbo": 1}, "no job is named 'jbo'"),
        ({"cluster.mix.job": 0}, "every weight is 0"),
        ({"cluster.load": 1e-12}, "more than 14 days"),
        ({"jobs.ranks": 5}, "needs 5 GPUs and the fabric has 4"),
        ({"jobs.copies": 2}, "job job: copies cannot be used"),
        ({"jobs.placement": [0, 1]}, "a list of GPUs cannot be used"),
        ({"jobs.controller": "hpcc"}, "own `controller` cannot be used"),
    ],
)
def test_what_cannot_be_scheduled_is_refused(overrides, message):
    with pytest.raises(ScenarioError, match=message):
        poisson(overrides=overrides)


def test_a_remedy_for_fixed_jobs_is_refused():
    with pytest.raises(ScenarioError, match="needs a fixed set of jobs"):
        poisson("dcqcn+cassini")
