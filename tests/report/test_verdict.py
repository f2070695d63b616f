import numpy as np
import pandas as pd
import pytest
from scipy import stats

from testbed.analysis.verdict import verdict
from testbed.results.tables import Results
from testbed.scenario.loading import load_scenario


def results_of(
    times_s, isolated_s=None, unfinished=(), warmup=0, first_s=None, count=100, audits=None
):
    """One job of `count` iterations, which all take the time given for the controller and seed."""
    rows = [
        (
            cc,
            seed,
            "job",
            i,
            first_s if first_s and not i else time_s,
            (isolated_s or {}).get(cc, 1),
        )
        for cc, by_seed in times_s.items()
        for seed, time_s in enumerate(by_seed)
        for i in range(count)
    ]
    table = pd.DataFrame(
        rows, columns=["cc", "seed", "job", "iteration", "duration_s", "isolated_s"]
    )
    pairs = dict.fromkeys(row[:2] for row in rows)
    runs = [{"cc": cc, "seed": s, "finished": (cc, s) not in unfinished} for cc, s in pairs]
    for run in runs if audits else ():
        error, interval = audits[run["cc"]]
        run |= {"skipped_share": 1, "audit": {"error": error, "interval": interval}}
    jobs = [{"name": "job", "iterations": count}]
    summary = {"runs": runs, "controllers": list(times_s), "jobs": jobs}
    return Results(load_scenario("dumbbell-2", {"warmup": warmup}), summary, {"iterations": table})


def test_pairing_finds_a_lead_that_the_spread_between_seeds_would_hide():
    times_s = {"slow": [1.11, 2.09, 3.10], "fast": [1, 2, 3]}
    found = verdict(results_of(times_s))
    assert found.winners == {"p99": "fast", "mean": "fast"}
    first, second = found.by("mean").itertuples()
    expected = stats.ttest_rel(times_s["slow"], times_s["fast"]).confidence_interval()
    assert second.behind_s - second.behind_interval_s == pytest.approx(expected.low)
    assert first.interval_s > 10 * second.behind_s


def test_no_winner_inside_the_interval_of_any_other_controller():
    found = verdict(results_of({"a": [1, 1, 1], "b": [1.1, 1.1, 1.1], "c": [0.9, 2, 1.5]}))
    assert found.winners["p99"] is None
    assert found.sentences[0].startswith("No winner")
    assert found.sentences[0].endswith("interval of c.")


def test_one_seed_gives_no_interval_and_no_winner():
    found = verdict(results_of({"a": [5], "b": [1]}))
    assert found.winners["p99"] is None
    assert list(found.by("p99")["cc"]) == ["b", "a"]
    assert found.ranking["interval_s"].isna().all()
    assert "no confidence interval" in found.basis


def test_rounding_noise_is_a_tie():
    found = verdict(results_of({"a": [0.3, 0.3], "b": [0.1 + 0.2] * 2}))
    assert found.winners["mean"] is None
    assert "the same" in found.sentences[1]


def test_rank_is_by_absolute_time_not_slowdown():
    results = results_of({"a": [1.2, 1.2], "b": [1.3, 1.3]}, isolated_s={"a": 1, "b": 1.3})
    assert verdict(results).winners["mean"] == "a"


def test_an_interrupted_run_and_its_seed_are_left_out():
    times_s = {"a": [2, 2, 9], "b": [3, 3, 1], "c": [1]}
    found = verdict(results_of(times_s, unfinished=[("b", 2), ("c", 0)]))
    assert np.allclose(found.by("mean")["time_s"], [2, 3])
    assert "2 seeds" in found.basis
    assert "unfinished: c" in found.basis


@pytest.mark.parametrize(("warmup", "mean_s"), [(1, 1), (0, 2), (30, 2)])
def test_warmup_is_left_out_unless_nothing_would_remain(warmup, mean_s):
    found = verdict(results_of({"a": [1]}, warmup=warmup, first_s=5, count=4))
    assert found.by("mean")["time_s"].item() == mean_s


@pytest.mark.parametrize(("count", "winner"), [(5, None), (33, None), (34, "a")])
def test_a_winner_on_p99_needs_a_hundred_iterations(count, winner):
    found = verdict(results_of({"a": [1, 1, 1], "b": [2, 2, 2]}, count=count))
    assert found.winners == {"p99": winner, "mean": "a"}
    assert ("p99 needs 100" in found.sentences[0]) == (winner is None)


def test_the_verdicts_p99_is_that_of_the_statistics():
    results = results_of({"a": [1, 2, 3]})
    counts = {"ecn_marks": 0, "pfc_pauses": 0, "drops": 0}
    results.tables["counters"] = pd.DataFrame([{"cc": "a", "job": "job", **counts}])
    assert verdict(results).by("p99")["time_s"].item() == 3
    assert results.statistics(settled=True)["p99_s"].item() == 3


def test_the_headline_gives_the_gap_with_its_paired_interval():
    times_s = {"slow": [1.11, 2.09, 3.10], "fast": [1, 2, 3]}
    low, high = stats.ttest_rel(times_s["slow"], times_s["fast"]).confidence_interval()
    spread = 100 * (high - low) / 2 / 2.1
    expected = f"fast wins on mean iteration time: 2000.00 ms, 4.8% ± {spread:.1f}% below slow."
    assert verdict(results_of(times_s)).sentences[1] == expected


@pytest.mark.parametrize(
    ("audits", "interval_s", "winner"),
    [
        ({"a": (0, 0.004), "b": (0, 0)}, 0.002, "a"),  # four seeds halve it
        ({"a": (0, 0.03), "b": (0, 0)}, 0.015, None),
        ({"a": (-0.015, 0), "b": (0, 0)}, 0.015, None),
        ({"a": (0.0101, 0), "b": (0.01, 0)}, 0, "a"),  # the same error in both leaves the gap
    ],
)
def test_a_gaps_interval_includes_the_audited_error(audits, interval_s, winner):
    found = verdict(results_of({"a": [1] * 4, "b": [1.01] * 4}, audits=audits))
    assert found.by("mean")["behind_interval_s"].iloc[1] == pytest.approx(interval_s, abs=1e-9)
    assert found.winners["mean"] == winner


def test_fast_forward_without_an_audit_is_called_so():
    results = results_of({"a": [1, 1]})
    assert verdict(results).audit == ""
    results.summary["runs"][0]["skipped_share"] = 1
    assert "not audited" in verdict(results).audit
