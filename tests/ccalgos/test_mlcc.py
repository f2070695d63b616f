import random

import pytest
from pytest import approx

from ccalgos import mlcc
from ccalgos.interface import Flow, after_cut
from ccalgos.mlcc import MlccParams, Tracker
from ccalgos.registry import MLCC_VARIANTS, ROCE_NAMES, load_controller

STEERABLE = [name for name in ROCE_NAMES if name != "none"]


@pytest.mark.parametrize(
    ("name", "factors"),
    [("reno", [0.25, 1.125, 2, 2]), ("dcqcn", [0.267, 0.8005, 1.334, 1.334])],
)
def test_aggressiveness(name, factors):
    params = load_controller(f"{name}+mlcc").mlcc_params({})
    trackers = [Tracker(sent, 1000) for sent in (0, 500, 1000, 1500)]
    assert [mlcc.aggressiveness(tracker, params) for tracker in trackers] == approx(factors)


@pytest.mark.parametrize(
    ("sent", "now_us", "after"),
    [(400, 1000, (500, 1000, 1.125)), (1200, 60_000, (100, 1200, 0.3958333))],
)
def test_tracker(sent, now_us, after):
    tracker, params = Tracker(sent, 1000), MlccParams()
    mlcc.on_acked(tracker, params, now_us, 100)
    factor = mlcc.aggressiveness(tracker, params)
    assert (tracker.sent_bytes, tracker.max_bytes, factor) == approx(after)


def test_the_first_phase_is_not_steered_however_late_it_starts():
    tracker, params = Tracker(), MlccParams()
    for now_us in (1e6, 1e6 + 10):
        mlcc.on_acked(tracker, params, now_us, 500)
        assert mlcc.aggressiveness(tracker, params) == 1
    assert (tracker.iterations, tracker.max_gap_us) == (0, 0)


def test_only_the_longest_gaps_end_iterations():
    tracker = Tracker()
    for now_ms in (0, 200, 260, 460, 520, 720):
        mlcc.on_acked(tracker, MlccParams(), 1000 * now_ms, 100)
    assert (tracker.iterations, tracker.iteration_us) == (3, 260_000)


def test_oracle_phases_ignore_gaps():
    tracker, params = Tracker(sent_bytes=70), MlccParams(oracle=True)
    mlcc.begin_phase(tracker, 1000)
    for now_us in (0, 1e6):
        mlcc.on_acked(tracker, params, now_us, 250)
    assert mlcc.aggressiveness(tracker, params) == 1.125


def test_annealing():
    assert mlcc.annealing_probability(MlccParams(), 1e6, 1.25e6, 60e6) == approx(0.1433063)
    assert mlcc.annealing_probability(MlccParams(), 1e6, 0.9e6, 0) == 0


def test_shares_in_proportion_to_f_give_the_papers_shift():
    """Two jobs with 100 us phases; the expected offsets are from the paper's equation 41."""
    size, step, params = 10**8, 10**4, MlccParams()
    offset = size // 10
    for expected in (47.05882, 87.67123, 98.27255, 99.78076):
        first, second = Tracker(offset, size), Tracker(0, size)
        while first.sent_bytes < size:
            ahead, behind = (mlcc.aggressiveness(job, params) for job in (first, second))
            first.sent_bytes += step
            second.sent_bytes += step * behind / ahead
        offset = size - second.sent_bytes
        assert offset / 1e6 == approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("variant", "increase", "kept"),
    [("mlcc", 0.25, 0.9), ("mlcc-decrease", 1, 0.225), ("mlcc-cut", 4, 1 - 0.1 / 64)],
)
def test_variants(variant, increase, kept):
    flow = Flow()
    mlcc.steer(flow, Tracker(0, 10**9), load_controller(f"reno+{variant}").mlcc_params({}))
    assert (flow.increase_gain, after_cut(flow, 0.1)) == approx((increase, kept))


def test_a_cut_never_raises_the_rate():
    assert after_cut(Flow(keep_gain=2), 0.1) == 1


def history(sender, name, params):
    """Rates and windows through calm and congested spells, steered when `params` is given."""
    s, tracker, rng = sender(name), Tracker(max_bytes=10**7), random.Random(1)
    seen = []
    for step in range(1500):
        congested = step % 300 < 50
        if params:
            mlcc.on_acked(tracker, params, s.flow.now_us, 1000)
            mlcc.steer(s.flow, tracker, params)
        if name == "hpcc":
            s.feed_link(10, 0.97 if congested else 0.949, in_flight=0)
        else:
            signal = congested and rng.random() < 0.3
            rtt_us = rng.uniform(60, 70) if congested else 12
            fields = {"marked_bytes": 1000 * signal, "cnps": int(signal), "lost": signal}
            s.feed(10, in_flight=20_000, rtt_us=rtt_us, **fields)
        assert 0 < s.flow.rate_gbps <= 100 and s.flow.window_bytes > 0
        seen.append((s.flow.rate_gbps, s.flow.window_bytes))
    return seen


@pytest.mark.parametrize("variant", MLCC_VARIANTS)
@pytest.mark.parametrize("name", STEERABLE)
def test_mlcc_changes_a_controller_unless_f_is_one(sender, name, variant):
    controller = load_controller(f"{name}+{variant}")
    plain = history(sender, name, None)
    assert history(sender, name, controller.mlcc_params({"slope": 0, "intercept": 1})) == plain
    assert history(sender, name, controller.mlcc_params({})) != plain
