"""The state of fast-forwarded traffic. Amounts are bytes on the wire, and rates are per tick."""

from ccalgos.records import Int32

COHORTS = 64  # a power of two
WINDOW_TICKS = 16  # between updates of what changes slowly: ACK load, counters, the roster


class Fluid:
    tick_ps: int
    ticks_per_ps: float
    next_tick_ps: int  # 0 while nothing flows
    ticks: int
    live_streams: int
    port_words: int


class Stream:
    """A fast-forwarded queue pair."""

    moving: float  # through the port that this tick has reached
    sending: float  # out of the NIC in this tick
    backlog: float  # in switches
    earlier_wait_ps: float
    wait_ps: float  # this tick's queueing delay,
    unmarked: float  # chance of a packet crossing unmarked,
    load: float  # and the busiest hop's use and queue, as shares of what it carries in a tick
    queue: float
    crowd: float  # see `grain.crowding`
    port_output: float  # of the last shared port that it crossed
    since_ps: int  # when it last went from nothing to send to something
    delivered_bytes: int  # payload, in the previous tick
    wire_factor: float  # bytes on the wire for each of payload
    payload_share: float  # its inverse
    flight_share: float  # of a tick's deliveries, what is unacknowledged at its end
    limit: float  # by the ports that it has to itself,
    own_share: float  # the part of the busiest of those that each of its bytes takes,
    ack_share: float  # and that others' ACKs take
    base_ticks: float  # its round trip on idle links
    data_load: float  # its own, as last counted on its way,
    ack_load: float  # and on the way back
    window_bytes: int  # payload delivered in this window
    telemetry_ticks: float  # the busiest hop's running total, in ticks of its capacity
    stamp_ticks: float  # that total,
    stamp_ps: int  # and the time, when its last packet passed
    idle_share: float  # of this tick, after it ran out of bytes
    line_bytes: float
    random: int
    qp: Int32
    control: Int32
    first_leg: Int32
    legs: Int32
    marking_port: Int32
    quiet_ticks: Int32  # since its controller last heard,
    quiet_limit: Int32  # and the most, for one that is steady and meets no queue
    telemetry: bool
    live: bool  # it counts as a user of its ports
    busy: bool  # it has bytes that are not acknowledged
    alone: bool  # it has every port to itself
    near_threshold: bool  # of PFC, so pauses may reach the ports that it has to itself
    deep: bool  # and it can queue at all of them
    steady: bool  # its controller's last call changed almost nothing


class Leg:
    """A stream at one port."""

    backlog: float
    retired_bytes: int  # the port's count when the stream last retired
    stream: Int32
    port: Int32
    ingress: Int32
    hop: Int32
    queues: bool


class LiveLeg:
    leg: Int32
    stream: Int32


class Pool:
    """The fluid at one port."""

    backlog: float
    capacity: float
    data_load: float
    ack_load: float
    held: float  # in the far switch, of what came by this port
    held_before: float
    output: float
    pauses: float  # the fraction of a pause not yet counted
    sent_bytes: int
    packet_bytes: int  # what the port had sent as packets by the last tick
    place: Int32  # in `World.port_order`
    first_leg: Int32  # in `World.leg_order` and `World.live_legs`
    legs: Int32
    live_legs: Int32
    users: Int32
    oldest: Int32  # cohort
    cohorts: Int32
    on_nic: bool
    narrow: bool  # it can leave less than a NIC's rate, so even one stream may queue here


class Cohort:
    """What joined a queue in one tick, and so leaves it together."""

    size: float
    left: float
    end_ps: int
    span_ps: int
