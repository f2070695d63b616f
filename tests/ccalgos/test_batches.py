"""Late timers and batched feedback against the same events one at a time."""

import random
from statistics import mean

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


def run(s, batch, packets, rtt_us=lambda packet: 12.5, marked=lambda packet: False):
    for first in range(0, packets, batch):
        marks = sum(marked(packet) for packet in range(first, first + batch))
        s.feed(
            batch * rtt_us(first + batch) / 100,  # 100 packets are in flight
            in_flight=99_000,
            acked_bytes=1000 * batch,
            marked_bytes=1000 * marks,
            rtt_us=rtt_us(first + batch),
        )
    return s.flow.rate_gbps if not hasattr(s.state, "cwnd") else s.state.cwnd


def every(period):
    return lambda packet: packet % period == period // 2


@pytest.mark.parametrize("batch", [100, 130, 1300])
@pytest.mark.parametrize(
    ("name", "before", "signals"),
    [
        ("timely", {"rate_gbps": 10}, {}),
        ("timely-patched", {"rate_gbps": 10}, {}),
        ("reno", {"cwnd": 60, "ssthresh": 80}, {}),
        ("cubic", {"cwnd": 60, "ssthresh": 2, "reno_cwnd": 60}, {}),
        ("swift", {"cwnd": 60}, {}),
        ("dctcp", {"cwnd": 60, "ssthresh": 2}, {}),
        ("dctcp", {"cwnd": 100, "ssthresh": 2, "alpha": 0.1}, {"marked": every(10)}),
        ("dctcp-rate", {"rate_gbps": 10}, {}),
        ("dctcp-rate", {"alpha": 0.1}, {"marked": every(10)}),
    ],
)
def test_batches_track_single_acks(sender, name, before, signals, batch):
    singly, batched = (run(sender(name).set(**before), n, 5200, **signals) for n in (1, batch))
    assert batched == approx(singly, rel=0.05)


@pytest.mark.parametrize("name", ["timely", "timely-patched", "swift"])
@pytest.mark.parametrize("batch", [100, 1000])
def test_batches_track_single_acks_under_a_queue(sender, name, batch):
    def rtt_us(packet):
        return 23 if name == "swift" else 200 + packet / 1000

    senders = [sender(name) for _ in range(2)]
    for s in senders:
        s.feed(rtt_us=rtt_us(0), in_flight=99_000)
    singly, batched = run(senders[0], 1, 4000, rtt_us), run(senders[1], batch, 4000, rtt_us)
    assert singly < (120 if name == "swift" else 92)
    assert batched == approx(singly, rel=0.05)


@pytest.mark.parametrize("batch", [100, 400])
@pytest.mark.parametrize("probability", [0.005, 0.03])
def test_mellanox_batches_match_random_marks_on_average(sender, batch, probability):
    def rate(batch, seed):
        rng = random.Random(seed)
        s = sender("dcqcn-mellanox").set(alpha=0.02, random=seed * 7919**2 % 2**31 + 1)
        return run(s, batch, 1200, marked=lambda packet: rng.random() < probability)

    singly, batched = (mean(100 - rate(n, seed) for seed in range(30)) for n in (1, batch))
    assert batched == approx(singly, rel=0.1)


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


def share_a_link(sender, rounds_per_call, duration_us):
    pair = [sender("hpcc", gain, rate_ai_mbps=200).set(hops=1) for gain in (0.5, 2)]
    for s in pair:
        s.set(rate_gbps=47.5, reference_gbps=47.5)
    step_us = 12 * rounds_per_call
    for _ in range(duration_us // step_us):
        load = sum(s.flow.rate_gbps for s in pair) / 100
        for s in pair:
            acked = int(s.flow.window_bytes * rounds_per_call)
            s.feed_link(step_us, load, acked_bytes=acked, in_flight=int(s.flow.window_bytes) - 1000)
    return [s.flow.rate_gbps for s in pair]


@pytest.mark.parametrize("rounds_per_call", [1, 4, 20])
def test_hpcc_shares_follow_the_gains_at_any_batch_size(sender, rounds_per_call):
    assert share_a_link(sender, rounds_per_call, 24_000) == approx([19.1, 76.4], rel=0.01)
    on_the_way = share_a_link(sender, 1, 2400)
    assert share_a_link(sender, rounds_per_call, 2400) == approx(on_the_way, rel=0.05)
