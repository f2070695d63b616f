"""The state of fast-forwarded traffic.

A position counts a queue pair's payload from its start. Other amounts are bytes on the wire, and
loads are such bytes in a tick. Bytes cross all their ports in the tick in which they are sent,
unless they queue; the path's delay is added when they are delivered and acknowledged.
"""

from ccalgos.records import Int8, Int32, WholeLines
from testbed.model.fabric.tables import Header

QUEUE_SLICES = 62  # each has a bit in `FluidPort.used_slots`
HOP_PARCELS = 24  # that a stream with priorities can have in one port's queues
STREAM_LINES = 6  # the cache lines that hold what each tick uses of a stream
REVIEW_TICKS = 16  # between updates of what changes slowly: ACK load, counters, who is live
CRUMB_BYTES = 1e-2  # less than this is rounding error

# What the next tick does at its end.
STAY, TO_PACKETS, TO_FLUID = range(3)


class PacketEffects:
    """Fitted sizes of what single packets add to smooth fluid; see `packet_effects`."""

    queue_packets: float
    queue_growth: float
    queue_noise: float
    drift_packets: float
    dip_depth: float
    dip_root_depth: float


class Fluid:
    has_shared_ports: bool  # packets can meet it
    tick_ps: int
    ticks_per_ps: float
    ticks_per_rtt: float  # in the fabric's longest base round trip
    packets_per_byte: float  # of payload
    tick_start_ps: float  # of the tick being worked out, which has just ended
    next_tick_ps: int  # 0 while nothing flows
    ticks: int
    stream_ticks: int  # the work done so far
    streams: int
    live_streams: int
    busy_streams: int
    stream_hops: int
    rows: int  # of `World.fluid_ports`
    nic_words: int  # of `World.live_ports`; the switches' ports follow
    port_words: int
    departures_kept: int  # for each stream; a power of two
    effects: PacketEffects
    received_bytes: int
    stop_at_bytes: int  # return to Python once so much has been received
    unskipped_bytes: int  # those of the received that came in spells of packets
    real_ports: int
    classes: int  # of data; `World.fluid_ports` has a row for each class and port
    uneven_pools: int
    data_packet_hops: int  # the run's, at the last tick
    packets_moved: bool  # since then
    most_shift: int  # of any port's PFC threshold
    most_capacity: float  # of any one port
    late_ps: int  # since the arrival that is being passed on
    change: int  # of mode
    overflows: bool  # a buffer with no PFC is full, which only packets can follow


class JobProgress:
    """A job's fast-forwarded bytes, and the time at which they reached a given count."""

    received_bytes: int
    watched_bytes: int  # NEVER once it is reached
    reached_ps: int
    is_of_packets: bool  # it has no stream but meets some, so its arrived slices count instead


class Stream(WholeLines):
    """A fast-forwarded queue pair. Fields that are used together share a cache line."""

    # What this tick has found on its way through the ports.
    moving: float  # through the port that the tick has reached,
    start_ps: float  # from when
    end_ps: float  # until when
    wait_ps: float  # the time that the last of those bytes spent in queues
    mark_hazard: float  # minus the logarithm of a packet's chance of crossing unmarked
    backlog: float  # in all switches
    first_hop: Int32
    hops: Int32
    controller: Int32
    busy: bool  # it has bytes that are not acknowledged, so each tick works on it
    is_near_pfc_threshold: bool  # so pauses may reach the ports that it has to itself
    queues_everywhere: bool
    telemetry: bool

    # The sender.
    sent: float  # a position
    sent_before: float  # at the tick's start
    clock_ps: float  # it has sent all that it could until then
    moved_ps: float  # when it last sent anything
    send_limit: float  # the position that its NIC allows in this tick,
    top_speed: float  # and the payload a picosecond
    speed: float  # payload a picosecond, lately
    last_packet: float  # the position at which the last posted packet starts
    late_from: float  # bytes beyond this position were posted in this tick,
    late_ps: float  # at this time
    loss_at: float  # the position of the next packet that a link loses
    loss_known_ps: float  # when the sender learns of a loss or of trims; else infinite
    haste: float  # a tick, over the time since `start_ps`
    limit: float  # by the ports that it has to itself
    wire_factor: float  # bytes on the wire for each of payload
    payload_share: float  # its inverse

    # Out of the fabric.
    departed: float  # a position
    last_departed: float  # the payload in the last tick
    departures: int  # written so far
    earlier_wait_ps: float
    round_trip_ps: float  # without data queues
    qp: Int32
    first_departure: Int32  # in `World.departures`
    marking_port: Int32  # in `World.fluid_ports`
    reviews: Int32  # since it became live
    hears_each_ack: bool  # when its controller must be called; see `ccalgos.batch_trial`
    hears_each_tick: bool
    hears_each_round: bool
    hears_each_mark: bool
    is_at_rest: bool  # steady for so long that batches may span round trips
    alone: bool  # it has every port to itself
    live: bool  # it has been busy lately, so it counts as a user of its ports
    is_granted: bool  # it has a row in `World.grants`

    # Back at the sender.
    departures_heard: int
    heard: float  # the position acknowledged, of which the controller may not have been told
    marks: int  # among the ACKs that the controller has not been told of
    hazard_to_mark: float  # what is left until the next mark
    unheard_hazard: float  # of all the packets in those departures that are not wholly heard
    round_end_bytes: int  # kept by `finish_rounds`
    steady_ps: float  # how long its controller has changed almost nothing on a calm path
    report_due_ps: float  # when it is told of ACKs at the latest
    longest_batch_ps: float
    ack_stride: float  # the payload after which its receiver answers, less one byte
    idle_round_trip_ps: float
    round_trip_noise_ps: float  # the standard deviation of one packet's,
    queued_noise_ps: float  # and of one that meets a standing queue
    phase_key: int
    phase_draws: int  # counted from the tick's time, so streams that are alike stay so
    line_bytes: float  # a tick at its NIC's rate
    link_count_ticks: float  # INT's running total at the busiest hop, in ticks at its rate
    earlier_queue_ticks: float  # that hop's queue
    phase_luck: float  # see `packet_effects.queued_packets`

    # Not used in every tick.
    arrival_ps: int  # of the next milestone, if that has left the fabric; else NEVER
    one_way_ps: float
    straggle_ps: float  # a message's wait for those of its packets that others overtook
    straggle_share: float  # of that, in the round trips that its controller sees
    idle_since_ps: float
    data_load: float  # its own, as last counted on its way,
    ack_load: float  # and on the way back
    counted: float  # the position up to which its ports' counters are up to date
    mark_random: int
    awaits_timeout: bool
    trimmed_on_last_hop: bool
    trimmed_packets: float  # that its controller has not been told of
    last_loss_ps: float
    losses_per_byte: float
    hash_key: int
    handed_over_bytes: int  # received when it last became packets
    link_count_offset: float  # from INT's running total to its first switch's, from then on


class Portion:
    """Some of a stream's `moving` bytes, which have one priority."""

    size: float
    first: float  # the lowest position among them
    priority: int


class Grants:
    """Of a stream whose receiver decides what it may send."""

    unasked: Portion  # the start of a message, which needs no grant
    granted: Portion
    unasked_from: float  # positions
    unasked_until: float
    lead_bytes: float  # by which grants run ahead of arrivals
    is_followed: bool  # each arrival now brings a grant
    arrived: float  # payload, in any order
    early_bytes: float  # of those, what overtook bytes of a lower priority
    first_queued: float  # the lowest position that this tick has left in a queue
    uncounted_bytes: float  # granted since the last review
    header: Header  # of its newest packet


class Level:
    """Running counts of the bytes in one priority's queue at a port."""

    joined: float
    joined_before: float  # this tick
    left: float
    reach: float  # what `left` would be if the queue had not run dry in this tick


class Parcel:
    """Some of a stream's bytes in such a queue, between two of its counts."""

    size: float
    start: float
    end: float
    first: float  # the lowest position in it
    priority: Int8
    is_unasked: bool


class Departure:
    """A stream's bytes that left the fabric in one tick, with the signals at their two ends."""

    start_ps: float
    end_ps: float
    start: float  # positions
    end: float
    start_wait_ps: float
    end_wait_ps: float
    mark_hazard: float
    start_count_ticks: float
    end_count_ticks: float
    start_queue_ticks: float
    end_queue_ticks: float


class StreamHop:
    """A stream at one port."""

    backlog: float
    upstream_wait_ps: float  # of its bytes that last left here
    output: float  # for INT: in this tick,
    idle_from_bytes: float  # and the port's total when the stream fell idle
    stream: Int32
    row: Int32  # these two are in `World.fluid_ports`
    ingress: Int32
    hop: Int32
    live_place: Int32  # in `World.live_hops`, while it queues
    queues: bool
    parcels: Int8


class LiveHop:
    stream_hop: Int32
    stream: Int32


class FluidPort(WholeLines):
    """One class of data at one port, or at a pool of equal ports that packets are spread over."""

    capacity: float
    output: float
    place: Int32  # in `World.port_order` and `World.pressures`
    passing_tick: Int32
    held: float  # in the far switch, of what came by this port
    switch_share: float  # one over the number of switches at its far end
    wait_ps: float
    far_switch: Int32  # the lowest of them, which holds the figures for all
    live_hops: Int32
    slices: Int8
    oldest_slot: Int8
    newest_slot: Int8
    message_ended: bool  # in the newest slice
    is_always_served: bool  # while it has users, since their pressure does not tell all
    is_near_pause: bool  # what its far switch holds is close to PFC's threshold
    is_uneven: bool  # a pool whose members' queues differ
    carries_packets: bool

    passing: float  # for INT: the streams' bytes in `passing_tick`,
    passing_squares: float
    passed_bytes: float  # and their running total
    backlog: float
    per_capacity: float
    data_load: float  # these two and `sent_bytes` cover all classes, and stand in row `port`
    ack_load: float
    port: Int32  # the lowest of its pool
    has_other_classes: bool
    on_nic: bool
    buffering: Int8
    level: Int8  # of its class, from 0 for the highest

    used_slots: int  # a bit for each of its queue slices that holds bytes
    limit_bytes: float  # of its queue; infinite in a shared buffer
    sent_bytes: int
    width: Int32  # the ports in its pool
    first_hop: Int32  # in `World.live_hops`
    users: Int32
    users_xor: Int32  # of their rows in `World.stream_hops`, which names a lone user
    can_queue_alone: bool  # it can be slower than what feeds it, so even one stream may queue
    has_levels: bool  # its streams set their own priorities
    held_before: float
    pauses: float  # the fraction of a pause not yet counted

    # With other classes.
    weight: float
    demand: float

    # Of a pool.
    scatter: float  # the variance of a member's arrivals, over that of packets dealt at random
    imbalance: float  # the relative spread of one flow's shares of the members
    largest_share: float
    longest_queue_bytes: float
    excess: float
    wait_variance: float  # in ticks squared
    straggle_ticks: float  # the longest wait, beyond the mean
    random: int
    first_member: int


class HopPlace:
    place: Int32


class Pressure:
    load: float  # what streams bring to a port in this tick
    calm: float  # up to this, it lets everything through


class PoolMember:
    share: float  # of the arrivals
    arriving: float
    queue_bytes: float
    port: int


class QueueSlice:
    """Bytes that joined a queue at about the same time, and so leave it together."""

    size: float
    left: float
    start_ps: float  # of their arrival
    end_ps: float
    left_ps: float  # when the last of them left
    next_slot: int


class SliceShare:
    """One stream's bytes in a queue slice, with the signals that they gathered before it."""

    size: float
    end_ps: float  # when the last of them arrived
    wait_ps: float
    mark_hazard: float
