import numpy as np
import pytest

import testbed
from testbed import remedies
from testbed.experiments.compatibility import compatibility
from testbed.remedies.cassini.circle import circles, link_score
from testbed.remedies.registry import all_remedies


def on_for(percent):
    return (np.arange(100) < percent).astype(float)


def slowdowns(results, cc):
    return results.statistics(settled=True).query("cc == @cc")["slowdown"].to_numpy()


@pytest.mark.parametrize(
    ("periods", "phases", "score"),
    [
        ((100, 100), (60, 60), 0.8),
        ((100, 100), (50, 50), 1.0),
        ((100, 200), (50, 25), 1.0),
        ((100, 200), (50, 40), 0.85),
        ((100,) * 5, (20,) * 5, 1.0),
        ((100,) * 3, (100,) * 3, -1.0),
    ],
)
def test_score(periods, phases, score):
    assert link_score(periods, list(map(on_for, phases))) == pytest.approx(score)


def test_measured_times_make_a_short_circle():
    times_s = np.array([0.1003217, 0.1498831, 0.3010007, 0.0000071])
    circle = circles(times_s)[0]
    assert circle.length_s < 5 * times_s.max()
    assert (circle.periods_s >= times_s * (1 - 1e-9)).all()
    assert circle.periods_s == pytest.approx(times_s, rel=0.01)


@pytest.mark.parametrize(("sending_ms", "score"), [(6, 0.8), (5, 1.0)])
def test_any_run_can_be_scored(run, dumbbell, job, sending_ms, score):
    results = run(dumbbell(job(10 - sending_ms, sending_ms, copies=2), iterations=1))
    table = compatibility(results)
    assert sorted(table["link"]) == ["switch0>switch1", "switch1>switch0"]
    assert table["score"].tolist() == pytest.approx([score] * 2, abs=0.01)
    assert table["load"].tolist() == pytest.approx([sending_ms / 5] * 2, abs=0.01)


@pytest.mark.parametrize(
    ("shapes", "jitter", "most"),
    [
        ([(5, 5)] * 2, 0, 1.015),
        ([(5.5, 4.5)] * 2, 0.01, 1.02),
        ([(6, 4), (15, 5)], 0.005, 1.02),
        ([(8.5, 1.5)] * 6, 0.002, 1.015),
        ([(4, 6)] * 2, 0.002, 1.22),  # the link alone allows no less than 1.2
    ],
)
def test_cassini_interleaves_jobs(run, dumbbell, job, shapes, jitter, most):
    scenario = dumbbell(*(job(*shape, jitter=jitter) for shape in shapes), iterations=30)
    results = run(scenario, "dcqcn,dcqcn+cassini")
    assert slowdowns(results, "dcqcn+cassini").max() < most < slowdowns(results, "dcqcn").max()
    assert not results.tables["shifts"]["missed_slots"].any()


def test_shifts_carry_across_links_and_spare_a_job_that_shares_none(run, job):
    """b meets a on one leaf's uplink and c on another's; d stays within a leaf."""
    gpus = {"a": [0, 4], "b": [1, 8], "c": [9, 12], "d": [2, 3]}
    topology = {"kind": "leaf-spine", "leaves": 4, "servers_per_leaf": 4, "gpus_per_server": 1}
    scenario = {
        "topology": {**topology, "oversubscription": 4, "nic_gbps": 10},
        "jobs": [job(5.5, 4.5, name=name, placement=where) for name, where in gpus.items()],
        "iterations": 9,
    }
    results = run(scenario, "dcqcn+cassini")
    assert set(results.tables["compatibility"]["jobs"]) == {"a b", "b c"}
    shifts_s = results.tables["shifts"].set_index("job")["shift_s"]
    assert abs(shifts_s["a"] - shifts_s["b"]) == pytest.approx(0.005, abs=2e-4)
    assert abs(shifts_s["c"] - shifts_s["b"]) == pytest.approx(0.005, abs=2e-4)
    assert np.isnan(shifts_s["d"])
    assert slowdowns(results, "dcqcn+cassini") == pytest.approx([1.005, 1.005, 1.005, 1], abs=2e-3)


@pytest.mark.parametrize(("sleep_ms", "misses"), [(0.2, False), (0.8, True)])
def test_a_job_over_five_percent_late_misses_its_slot(run, dumbbell, job, sleep_ms, misses):
    late = [{"rank": 0, "probability": 0.1, "min_ms": sleep_ms}]
    results = run(dumbbell(job(6, 4, stragglers=late), job(6, 4), iterations=30), "dcqcn+cassini")
    shifts = results.tables["shifts"]
    assert shifts["period_s"].tolist() == pytest.approx([0.01005] * 2, rel=2e-3)
    assert (shifts["missed_slots"] > 0).tolist() == [misses, False]


def test_cassini_with_prepare_and_through_a_result_folder(run, dumbbell, job, tmp_path):
    pytest.importorskip("ns3")
    scenario = dumbbell(job(2, 2, copies=2), iterations=6)
    results = run(
        scenario,
        "dcqcn+cassini",
        engine="ns3",
        exact=False,
        fast_forward=True,
        prepare=lambda _: None,
    )
    assert slowdowns(results, "dcqcn+cassini").max() < 1.03
    testbed.save_results(results, tmp_path)
    loaded = testbed.load_results(tmp_path)
    assert loaded.tables["shifts"]["period_s"].notna().all()
    assert any("compatibility score" in note for note in loaded.notes)


def test_cassini_leaves_a_lone_job_alone(run, dumbbell, job):
    results = run(dumbbell(job(1, 1), iterations=3), "dcqcn,dcqcn+cassini")
    assert results.statistics()["slowdown"].tolist() == [1, 1]
    assert any("no two jobs share a link" in note for note in results.notes)


@pytest.mark.parametrize("cc", ["dcqcn", "timely", "hpcc", "dctcp"])
def test_the_larger_share_is_faster(run, dumbbell, job, cc):
    scenario = dumbbell(job(0, 60, share=0.5), job(0, 60, share=2), iterations=3)
    results = run(scenario, f"{cc}+shares", overrides={"topology.nic_gbps": 100})
    slow_s, fast_s = results.statistics()["mean_s"]
    assert slow_s > 1.3 * fast_s


def test_annealing_makes_only_slowed_jobs_wait(run, dumbbell, job):
    def waits_s(copies, annealing):
        mlcc = {"annealing": annealing, "annealing_every": 2}
        results = run(dumbbell(job(1, 2, copies=copies), mlcc=mlcc, iterations=16), "dcqcn+mlcc")
        return results.tables["breakdown"].query("waiting_s > 1e-6")

    assert waits_s(1, True).empty and waits_s(3, False).empty
    waits = waits_s(3, True)
    assert len(waits) > 3 and (waits["iteration"] % 2 == 1).all()
    assert waits["waiting_s"].max() < 0.00301


LATE_START = """
from dataclasses import replace
from testbed.remedies.interface import Remedy

class LateStart(Remedy):
    suffix = title = about = "late"

    def adjusted(self, tenant):
        return replace(tenant, start_ps=tenant.number * 10**9)
"""


def test_a_new_remedy_is_one_file(run, dumbbell, job, tmp_path, monkeypatch, request):
    (tmp_path / "late.py").write_text(LATE_START)
    monkeypatch.setattr(remedies, "__path__", [*remedies.__path__, str(tmp_path)])
    request.addfinalizer(all_remedies.cache_clear)
    all_remedies.cache_clear()
    results = run(dumbbell(job(1, 1, copies=2), iterations=1), "dcqcn,dcqcn+late", processes=2)
    assert results.iterations["start_s"].tolist() == [0, 0, 0, 0.001]
