"""One tick at a port where streams meet: round robin at a NIC, first in first out at a switch."""

from testbed.jit.compiler import compiled, inlined
from testbed.model.fabric.buffer import pfc_threshold_bytes
from testbed.model.fabric.signals import mark_probability
from testbed.model.fabric.tables import Port
from testbed.model.fluid.grain import busiest_hop_excess, crowding
from testbed.model.fluid.tables import COHORTS, Leg, Pool
from testbed.model.tables import World
from testbed.units import PS_PER_BYTE_AT_1_GBPS

CRUMB_BYTES = 1e-3  # less than this is rounding error
MARK_AGE = 0.75  # in ticks: marks reach the sender a round trip after the queue that made them
PFC_GAIN = 0.5  # of the distance to the threshold, per tick; ports share it, so 1 would overshoot


@inlined
def _threshold(w: World, port: Port) -> float:
    switch = w.switches[port.far_switch]
    free = switch.shared_free_bytes - switch.fluid_bytes
    return w.run.reserve_bytes + pfc_threshold_bytes(int(free), port.threshold_shift)


@compiled
def _count_pauses(w: World, port: Port, pool: Pool, open_share: float) -> None:
    """An estimate: the far switch's share swings round its threshold, a round trip each way."""
    swing_ps = 2.0 * port.delay_ps
    swing_ps += w.run.resume_offset_bytes * PS_PER_BYTE_AT_1_GBPS / port.rate_gbps
    pool.pauses += w.fluid.tick_ps * open_share * (1 - open_share) / swing_ps
    whole = int(pool.pauses)
    pool.pauses -= whole
    port.pauses += whole
    port.paused_ps += int((1 - open_share) * w.fluid.tick_ps)
    leg = w.live_legs[pool.first_leg + w.fluid.ticks % pool.live_legs]
    w.qps[w.streams[leg.stream].qp].counters.pauses += whole


@inlined
def _capacity(w: World, port: Port, pool: Pool, demand: float) -> float:
    """What data may use. PFC holds what the far switch keeps of it near the threshold."""
    packet_bytes, pool.packet_bytes = port.sent_bytes - pool.packet_bytes, port.sent_bytes
    capacity = max(0.0, pool.capacity - pool.ack_load - packet_bytes)
    if pool.held > CRUMB_BYTES:
        drained = pool.output - (pool.held - pool.held_before)
        allowed = max(0.0, drained + PFC_GAIN * (_threshold(w, port) - pool.held))
        if allowed < min(capacity, demand):
            _count_pauses(w, port, pool, allowed / capacity)
            capacity = allowed
    pool.held_before = pool.held
    return capacity


@compiled
def _share_nic(w: World, pool: Pool, capacity: float) -> None:
    """Equal shares, with what slower streams leave going to the others."""
    first, end = pool.first_leg, pool.first_leg + pool.live_legs
    level, limited = 0.0, end - first + 1
    while True:
        spare, wanting = capacity, 0
        for index in range(first, end):
            moving = w.streams[w.live_legs[index].stream].moving
            if moving > level:
                wanting += 1
            else:
                spare -= moving
        if not 0 < wanting < limited:
            break
        level, limited = spare / wanting, wanting
    for index in range(first, end):
        stream = w.streams[w.live_legs[index].stream]
        stream.moving = stream.sending = min(stream.moving, level)


@inlined
def _hold(w: World, leg: Leg, change: float) -> None:
    if leg.backlog + change < CRUMB_BYTES:
        change = -leg.backlog
    leg.backlog += change
    stream, ingress = w.streams[leg.stream], w.ports[leg.ingress]
    stream.backlog += change
    w.pools[leg.ingress].held += change
    w.switches[ingress.far_switch].fluid_bytes += change
    stream.near_threshold |= 2 * leg.backlog > _threshold(w, ingress)


@inlined
def _join_queue(w: World, port_id: int, arrived: float) -> int:
    """The cohort that this tick's arrivals belong to. A full ring lengthens its newest."""
    pool = w.pools[port_id]
    is_new = arrived > 0 and pool.cohorts < COHORTS
    pool.cohorts += is_new
    slot = (pool.oldest + pool.cohorts - 1) & (COHORTS - 1)
    cohort = w.cohorts[port_id * COHORTS + slot]
    if is_new:
        cohort.size = cohort.left = 0.0
        cohort.span_ps, cohort.end_ps = 0, w.run.now_ps - w.fluid.tick_ps
    if arrived > 0:
        cohort.size += arrived
        cohort.left += arrived
        cohort.span_ps += w.run.now_ps - cohort.end_ps
        cohort.end_ps = w.run.now_ps
    return slot


@inlined
def _pass_queue(w: World, port_id: int, arrived: float, capacity: float) -> float:
    """Returns how long the last bytes to leave had waited."""
    pool = w.pools[port_id]
    newest, oldest = _join_queue(w, port_id, arrived), pool.oldest
    whole, part, wait_ps = 0, 0.0, 0.0
    while whole < pool.cohorts:
        cohort = w.cohorts[port_id * COHORTS + ((oldest + whole) & (COHORTS - 1))]
        if cohort.left > capacity + CRUMB_BYTES:
            part = capacity / cohort.left
            cohort.left -= capacity
            wait_ps = w.run.now_ps - cohort.end_ps + cohort.span_ps * cohort.left / cohort.size
            break
        capacity = max(0.0, capacity - cohort.left)
        whole += 1
    pool.oldest = (oldest + whole) & (COHORTS - 1)
    pool.cohorts -= whole
    pool.backlog = 0.0
    for index in range(pool.first_leg, pool.first_leg + pool.live_legs):
        leg = w.legs[w.live_legs[index].leg]
        stream, ring = w.streams[leg.stream], w.live_legs[index].leg * COHORTS
        if stream.moving == 0 and leg.backlog == 0:
            continue
        w.leg_cohorts[ring + newest] += stream.moving
        leaving = part * w.leg_cohorts[ring + pool.oldest]
        w.leg_cohorts[ring + pool.oldest] -= leaving
        for age in range(whole):
            slot = ring + ((oldest + age) & (COHORTS - 1))
            leaving += w.leg_cohorts[slot]
            w.leg_cohorts[slot] = 0.0
        _hold(w, leg, stream.moving - leaving)
        pool.backlog += leg.backlog
        stream.moving = leaving
    return wait_ps


@inlined
def _write_telemetry(w: World, pool: Pool) -> None:
    """Each stream keeps the figures of its busiest hop."""
    first, end = pool.first_leg, pool.first_leg + pool.live_legs
    per_tick = 1 / pool.capacity
    used, queue = pool.output * per_tick, pool.backlog * per_tick
    load = used + pool.ack_load * per_tick
    squares = 0.0
    for index in range(first, end):
        squares += (w.streams[w.live_legs[index].stream].moving * per_tick) ** 2
    for index in range(first, end):
        stream = w.streams[w.live_legs[index].stream]
        share, excess = stream.moving * per_tick, 0.0
        gap = load + queue - stream.load - stream.queue
        # Two ports in a row that carry the same flows are idle at the same moments.
        is_independent = stream.load > 0 and pool.output != stream.port_output
        if is_independent and 0 < stream.moving < pool.output:
            excess = busiest_hop_excess(share, load, stream.load, abs(gap))
        if gap > 0:
            stream.load, stream.queue = load, queue
            stream.crowd = crowding(used - share, squares - share * share)
        stream.load = min(1.0, stream.load + excess)
        stream.port_output = pool.output


@compiled
def _serve_backlog(w: World, port_id: int, arrived: float, capacity: float) -> None:
    port, pool = w.ports[port_id], w.pools[port_id]
    before = pool.backlog
    wait_ps = _pass_queue(w, port_id, arrived, capacity)
    port.fluid_wait_ps = int(wait_ps)
    port.peak_queue_bytes = max(port.peak_queue_bytes, int(pool.backlog))
    marking_bytes = (pool.backlog + MARK_AGE * (before - pool.backlog)) * port.ecn_scale
    for index in range(pool.first_leg, pool.first_leg + pool.live_legs):
        stream = w.streams[w.live_legs[index].stream]
        stream.wait_ps += wait_ps
        if marking_bytes > w.run.lowest_kmin_bytes:
            chance = mark_probability(marking_bytes, w.controllers[stream.control].marking)
            if chance > 1 - stream.unmarked:
                stream.marking_port = port_id
            stream.unmarked *= 1 - chance


@inlined
def serve(w: World, port_id: int) -> None:
    """Turn each stream's `moving` from what arrives into what leaves, and add to its signals."""
    port, pool = w.ports[port_id], w.pools[port_id]
    arrived = 0.0
    for index in range(pool.first_leg, pool.first_leg + pool.live_legs):
        arrived += w.streams[w.live_legs[index].stream].moving
    capacity = _capacity(w, port, pool, pool.backlog + arrived)
    pool.output = min(capacity, pool.backlog + arrived)
    if pool.on_nic:
        if arrived > capacity:
            _share_nic(w, pool, capacity)
        return
    if pool.cohorts or arrived > capacity:
        _serve_backlog(w, port_id, arrived, capacity)
    if w.run.telemetry_stride:
        _write_telemetry(w, pool)
