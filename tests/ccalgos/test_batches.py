"""Late timers and batched feedback against the same events one at a time."""

import pytest
from pytest import approx

ACK_US = 0.125  # 100 packets in a round trip of 12.5 us


@pytest.mark.parametrize("name", ["dcqcn", "dcqcn-mellanox"])
@pytest.mark.parametrize("idle_us", [3, 200, 5000, 3e6])
def test_a_late_timer_equals_timely_ones(sender, name, idle_us):
    late, timely = sender(name), sender(name)
    for s in (late, timely):
        for gap_us in (0, 400, 400, 51):
            s.feed(gap_us, marked_bytes=1000, cnps=1)
    end_us = late.flow.now_us + idle_us
    while timely.flow.timer_us <= end_us:
        timely.wait_until(timely.flow.timer_us)
    for s in (late, timely):
        s.feed(end_us - s.flow.now_us, marked_bytes=1000, cnps=1)
        s.wait_until(end_us + 10)
    assert late.flow.rate_gbps == approx(timely.flow.rate_gbps, rel=1e-12)
    assert late.state.target_gbps == approx(timely.state.target_gbps, rel=1e-12)
    assert late.state.alpha == approx(timely.state.alpha, rel=1e-9)


@pytest.mark.parametrize("name", ["dcqcn", "dcqcn-mellanox"])
def test_catching_up_does_not_visit_every_period(sender, name):
    s = sender(name)
    s.feed(marked_bytes=1000, cnps=1)
    s.wait_until(1e13)  # over ten billion periods
    assert (s.flow.rate_gbps, s.state.alpha) == (100, 0)


def run(s, batch, packets):
    """On a calm path with 100 packets in flight."""
    for _ in range(0, packets, batch):
        s.feed(batch * ACK_US, in_flight=99_000, acked_bytes=1000 * batch, rtt_us=12.5)
    return s.flow.rate_gbps if not hasattr(s.state, "cwnd") else s.state.cwnd


@pytest.mark.parametrize("batch", [100, 130, 1300])
@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("timely", {"rate_gbps": 10}),
        ("timely-patched", {"rate_gbps": 10}),
        ("reno", {"cwnd": 60, "ssthresh": 80}),
        ("cubic", {"cwnd": 60, "ssthresh": 2, "reno_cwnd": 60}),
        ("swift", {"cwnd": 60}),
        ("dctcp", {"cwnd": 60, "ssthresh": 2}),
        ("dctcp-rate", {"rate_gbps": 10}),
    ],
)
def test_batches_track_single_acks(sender, name, before, batch):
    singly, batched = (run(sender(name).set(**before), n, 5200) for n in (1, batch))
    assert batched == approx(singly, rel=0.05)


@pytest.mark.parametrize("name", ["dctcp", "dctcp-rate"])
def test_alpha_decays_for_each_round_of_a_batch(sender, name):
    singly, batched = sender(name), sender(name)
    run(singly, 1, 3000), run(batched, 1000, 3000)
    assert batched.state.alpha == approx(singly.state.alpha, rel=0.01)


def test_a_batch_that_empties_the_pipe_ends_one_round_and_starts_the_next_at_once(sender):
    s = sender("timely")
    s.feed(rtt_us=100, in_flight=99_000)
    s.feed(40, rtt_us=200, acked_bytes=200_000, in_flight=0)
    assert s.flow.rate_gbps == 1
    s.feed(3000, in_flight=0)
    assert s.flow.rate_gbps == approx(1.1)


def hpcc_singly_and_batched(sender, utilisation, load, acks):
    for batch in (1, 100):
        s = sender("hpcc").set(hops=1, utilisation=utilisation)
        for _ in range(acks // batch):
            s.feed_link(batch * ACK_US, load, acked_bytes=1000 * batch, in_flight=99_000)
        yield s.state


def test_hpcc_batches_track_single_acks(sender):
    singly, batched = hpcc_singly_and_batched(sender, utilisation=0.96, load=0.96, acks=4000)
    assert singly.reference_gbps < 70
    assert batched.reference_gbps == approx(singly.reference_gbps, rel=0.01)


def test_an_hpcc_batch_moves_the_utilisation_as_far_as_its_acks_do(sender):
    singly, batched = hpcc_singly_and_batched(sender, utilisation=0.2, load=1.0, acks=100)
    assert singly.utilisation < 0.8
    assert batched.utilisation == approx(singly.utilisation)


def test_hpcc_shares_follow_the_gains_in_batches(sender):
    pair = [sender("hpcc", gain, rate_ai_mbps=200).set(hops=1) for gain in (0.5, 2)]
    for s in pair:
        s.set(rate_gbps=47.5, reference_gbps=47.5)
    for _ in range(2000):
        load = sum(s.flow.rate_gbps for s in pair) / 100
        for s in pair:
            acked = int(s.flow.window_bytes)
            s.feed_link(12, load, acked_bytes=acked, in_flight=acked - 1000)
    assert [s.flow.rate_gbps for s in pair] == approx([19.1, 76.4], rel=0.01)
