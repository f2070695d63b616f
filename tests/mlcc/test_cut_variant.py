"""What +mlcc-cut adds to the paper's rule, without a network."""

import math

import pytest
from pytest import approx

from ccalgos import dcqcn, mlcc
from ccalgos.interface import Flow
from ccalgos.mlcc import Part, Slowest, Tracker
from ccalgos.rates import set_rate_and_window
from ccalgos.registry import load_controller

GAP_BYTES = 625_000_000  # 50 ms at 100 Gb/s
BDP_BYTES = 150_000  # 12 us at 100 Gb/s
OURS = load_controller("dcqcn+mlcc-cut").mlcc_params()


def steered(tracker, part=None, slowest=None, now_us=0.0):
    flow = Flow(now_us=now_us)
    mlcc.steer_by_slowest(flow, tracker, part or Part(), slowest or Slowest(), OURS)
    return flow


def factor_at(percent, slowest, now_us):
    """The F of a queue pair that has sent this much of its part."""
    flow = steered(Tracker(1, GAP_BYTES), Part(0, percent, 100), slowest, now_us)
    return flow.increase_gain


@pytest.mark.parametrize(
    ("tracker", "factor"),
    [
        (Tracker(), 4),
        (Tracker(GAP_BYTES, last_ack_us=400_000), 10),
        (Tracker(3 * GAP_BYTES, last_ack_us=9e6, iteration_start_us=8.9e6), 13),
        (Tracker(0, GAP_BYTES), 4),
        (Tracker(GAP_BYTES, GAP_BYTES), 16),
    ],
)
def test_steps_and_the_flight_limit_follow_f_and_cuts_its_cube(tracker, factor):
    flow = steered(tracker)
    assert (flow.increase_gain, flow.cut_gain) == approx((factor, factor**-3))
    assert flow.flight_limit_bytes == approx(1.1 * BDP_BYTES * factor / 4)


def test_a_job_that_never_pauses_stays_a_quarter_of_the_way_up():
    assert steered(Tracker(9 * GAP_BYTES, last_ack_us=501_000)).increase_gain == 7


@pytest.mark.parametrize(("phase_ms", "first"), [(1, 15.2), (5, 12), (15, 4), (100, 4)])
def test_a_short_phase_starts_part_of_the_way_up(phase_ms, first):
    size = GAP_BYTES * phase_ms // 50
    assert [steered(Tracker(sent, size)).increase_gain for sent in (0, size)] == approx([first, 16])


@pytest.mark.parametrize(
    ("name", "changes", "limit_bdps"),
    [
        ("dcqcn+mlcc", {}, math.inf),
        ("dcqcn+mlcc-cut", {"slope": 0, "intercept": 1}, math.inf),
        ("dcqcn+mlcc-cut", {"slope": 0, "intercept": 2}, 1.1),
    ],
)
def test_only_soft_cuts_bring_a_limit_and_it_fills_a_free_link(name, changes, limit_bdps):
    flow = Flow()
    mlcc.steer(flow, Tracker(900, 1000), load_controller(name).mlcc_params(changes))
    assert flow.flight_limit_bytes == approx(limit_bdps * BDP_BYTES)


def test_a_window_that_follows_the_rate_grows_with_the_limit():
    flow = steered(Tracker(GAP_BYTES, GAP_BYTES))
    set_rate_and_window(flow, 50)
    assert flow.window_bytes == approx(2.2 * BDP_BYTES)


@pytest.mark.parametrize(("variant", "gains"), [("mlcc-cut", [4, 16]), ("mlcc", [0.267, 0.267])])
def test_only_our_variant_reclaims_a_free_link(variant, gains):
    flow = Flow()
    mlcc.steer(flow, Tracker(0, GAP_BYTES), load_controller(f"dcqcn+{variant}").mlcc_params())
    assert [dcqcn.stage_gain(flow, stage) for stage in (20, 21)] == approx(gains)


def test_a_queue_pair_ahead_of_the_slowest_yields_by_its_lead():
    slowest = Slowest()
    factors = [factor_at(percent, slowest, now_us=0) for percent in (40, 60, 100, 40)]
    assert factors == approx([8.8, 6.4, 4, 8.8])


def test_a_queue_pair_that_falls_silent_is_dropped_within_two_polls():
    slowest = Slowest()
    factor_at(40, slowest, now_us=0)
    assert [factor_at(60, slowest, now_us) for now_us in (1000, 2000)] == approx([6.4, 11.2])


def test_a_poll_from_before_a_silence_is_not_used():
    slowest = Slowest()
    factor_at(0, slowest, now_us=0)
    assert factor_at(60, slowest, now_us=5000) == approx(11.2)


def test_a_queue_pair_learns_its_part_of_its_nics_phases():
    tracker, part = Tracker(), Part()
    for now_us, own_bytes in [(0, 30), (10, 20), (60_000, 5)]:
        mlcc.on_acked(tracker, OURS, now_us, 100)
        mlcc.count_part(part, tracker, own_bytes)
    assert (part.sent_bytes, part.max_bytes) == (5, 50)


def test_cuts_are_never_softened_after_a_loss():
    part, gains = Part(), []
    for sent_bytes, lost in [(1000, False), (1000, True), (1000, False)]:
        flow = steered(Tracker(sent_bytes, 1000), part)
        mlcc.respect_loss(flow, part, lost)
        gains.append(flow.cut_gain)
    assert gains == approx([16**-3, 1, 1])
