from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import testbed
from testbed.analysis.accuracy import time_to_loss
from testbed.analysis.listings import time_to_target_text
from testbed.experiments import retraining
from traces.bundled import trace_path
from traces.storage import load_trace, save_trace
from traces.training.catalog import make_recipe
from traces.training.harness import TrainingRun, train_many

CAPTURED, REPLAYED = 4, 6


def replayed(jobs, **keys):
    topology = {"kind": "dumbbell", "hosts_per_side": 8, "nic_gbps": 10}
    scenario = {"topology": topology, "jobs": jobs, **keys}
    return testbed.replay(scenario, engine="native", processes=1)


def test_time_to_target_counts_from_the_start_of_the_job():
    captured = load_trace(trace_path("ddp")).metrics["loss"]
    first = next(i for i, loss in enumerate(captured) if loss <= captured[4])
    results = replayed([{"trace": "ddp", "start_ms": 50}], iterations=8, target_loss=captured[4])
    accuracy = time_to_loss(results)
    (row,) = accuracy.times.itertuples()
    assert row.time_to_target_s == pytest.approx(
        results.iterations["duration_s"][: first + 1].sum()
    )
    assert (row.iterations_to_target, row.true_curve, accuracy.notes) == (first + 1, True, [])


def test_default_target_is_the_lowest_that_all_reach_and_an_impossible_one_is_missed():
    results = replayed([{"trace": "ddp"}, {"trace": "loscar"}], iterations=5)
    times = time_to_loss(results).times
    assert times["target_loss"][0] == times["lowest_loss"].max()
    assert times["time_to_target_s"].notna().all()
    results = replayed([{"trace": "ddp"}], iterations=2, target_loss=0)
    assert time_to_loss(results).times["time_to_target_s"].isna().all()


def test_a_curve_that_ends_before_the_run_has_not_missed_its_target():
    texts = [
        time_to_target_text(
            time_to_loss(replayed([{"trace": "ddp"}], iterations=n, target_loss=0)).times
        )
        for n in (30, 31)
    ]
    assert texts == ["not reached", "not reached before its curve ends"]


@pytest.mark.parametrize(
    ("job", "source", "remedy"),
    [
        ({"trace": "gradient-coding"}, "other network", "testbed retrain"),
        ({"trace": "ddp", "iterations": 31}, "cut short", "testbed retrain"),
        ({"trace": "ddp", "ranks": 6}, "other size", "Capture the job at the size"),
    ],
)
def test_a_captured_curve_that_is_not_the_whole_truth_says_so(job, source, remedy):
    accuracy = time_to_loss(replayed([job], iterations=2))
    ((curve,), (note,)) = accuracy.curves, accuracy.notes
    assert curve.source == source
    assert remedy in note
    assert (curve.needs is not None) == ("retrain" in remedy)


def test_a_trace_whose_data_is_elsewhere_replays_and_retrain_names_the_file(tmp_path, cli):
    trace = load_trace(trace_path("gradient-coding"))
    recipe = trace.origin["recipe"].replace('"digits"', '"~/absent.libsvm"')
    save_trace(replace(trace, origin={"recipe": recipe}), tmp_path / "theirs.trace")
    options = "--engine=native", "--iterations=2", "--no-report", "--out", tmp_path / "out"
    assert "not the true curve" in cli("replay", tmp_path / "theirs.trace", *options)
    assert "absent.libsvm" in cli("retrain", tmp_path / "out", status=2)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    pytest.importorskip("torch", reason="training needs the torch extra")
    folder = tmp_path_factory.mktemp("traces")
    methods = {
        "gradient-coding": (3, {"model": "logistic", "encoding": "uncoded"}),
        "loscar": (2, {"model": "logistic", "overlap": "adaptive", "max_overlap_steps": 40}),
        "proxskip": (2, {}),
    }
    runs = [
        TrainingRun(
            recipe=make_recipe(method, workers=workers, iterations=CAPTURED, options=options)
        )
        for method, (workers, options) in methods.items()
    ]
    for method, trace in zip(methods, train_many(runs), strict=True):
        save_trace(trace, folder / f"{method}.trace")
    return {method: str(folder / f"{method}.trace") for method in methods}


def test_retraining_follows_the_network(traces, tmp_path, cli, monkeypatch):
    """Three copies of a coded job, each with one slow link: the same worker's, or another's."""
    coded = {"a": (0, 1, 2, 3), "same": (4, 5, 6, 7), "other": (8, 9, 10, 11)}
    jobs = [
        {"name": n, "trace": traces["gradient-coding"], "placement": p} for n, p in coded.items()
    ]
    jobs.append({"trace": traces["loscar"], "placement": (12, 13)})
    jobs.append({"trace": traces["proxskip"], "placement": (14, 15)})
    slow = ["gpu0-switch0", "gpu4-switch0", "gpu9-switch1"]
    events = [{"link": link, "at_ms": 0, "rate_gbps": 0.002} for link in slow]
    results = replayed(jobs, iterations=REPLAYED, link_events=events)
    testbed.save_results(results, tmp_path)
    saved = {file: file.read_bytes() for file in tmp_path.glob("*.csv")}
    schedule = results.tables["schedule"]
    arrived = schedule.groupby("job")["arrived"].agg(lambda texts: set(" ".join(texts).split()))
    assert (arrived["a"], arrived["same"], arrived["other"]) == ({"1", "2"}, {"1", "2"}, {"0", "2"})

    trained = {}

    def watched(runs):
        made = train_many(runs)
        trained.update(
            {run.model_dump_json(): trace for run, trace in zip(runs, made, strict=True)}
        )
        assert len(trained) == len(runs)
        return made

    monkeypatch.setattr(retraining, "train_many", watched)
    printed = cli("retrain", tmp_path)
    assert len(trained) == 4
    rows = pd.read_csv(tmp_path / "loss.csv")
    loss = {job: own["loss"].to_numpy() for job, own in rows.groupby("job")}
    assert (loss["a"] == loss["same"]).all()
    assert (loss["a"] != loss["other"]).all()
    assert set(rows.loc[rows["job"] != "proxskip", "curve"]) == {"retrained"}

    own = schedule.query(f"job == 'loscar' and iteration < {REPLAYED}")
    passes = own.groupby("iteration")["passes"].mean()
    (loscar,) = (trace for trace in trained.values() if "overlap_steps" in trace.metrics)
    assert list(loscar.metrics["overlap_steps"]) == list(passes)

    # Later rounds take other numbers of local steps than those which the replay cycled through.
    assert np.allclose(loss["proxskip"][:CAPTURED], load_trace(traces["proxskip"]).metrics["loss"])
    assert np.isnan(loss["proxskip"][-1])
    assert "rounds differ" in printed

    assert "not true" not in (tmp_path / "report.html").read_text("utf-8")
    assert all(file.read_bytes() == content for file, content in saved.items())
    assert not any(curve.needs for curve in time_to_loss(results, tmp_path).curves)

    events[0]["link"] = "gpu2-switch0"
    changed = replayed(jobs, iterations=REPLAYED, link_events=events)
    sources = {curve.job: curve.source for curve in time_to_loss(changed, tmp_path).curves}
    assert (sources["a"], sources["same"]) == ("other network", "retrained")
