"""The state of packets, ports and switches."""

from typing import Annotated

import numpy as np

from ccalgos.packets import OWN_FIELDS, BasePacket
from ccalgos.records import Int8, Int16, Int32, WholeLines

PACKET_LINES, PORT_LINES = 1, 2  # the cache lines that hold these rows' busy fields

# Packet kinds. A request asks for credit, and a credit is whatever a receiver's hook sends back.
DATA, ACK, NACK, CNP, PAUSE_FRAME, TRIMMED, REQUEST, CREDIT = range(8)

# How a switch holds a packet: in its shared buffer, with or without PFC, or else in a short queue
# of the port's own, which drops or trims it when full.
LOSSLESS, LOSSY, BOUNDED, TRIMMABLE = range(4)

AT_NIC = -2  # as a packet's ingress: it waits at its own NIC for a pause to end

# Traffic classes, which a port serves from the lowest number up. The control class is neither
# paused nor charged to the buffer.
CONTROL_CLASS, FIRST_DATA_CLASS = range(2)
ClassMask = Int16  # a bit for each class

# How a switch chooses among equal next hops: by a hash, at random, or by their queues.
ECMP, SPRAY, ADAPTIVE = range(3)


class Packet:
    seq: int  # data: its first byte; ACK and NACK: the next byte expected; PFC: a ClassMask
    sent_ps: int
    qp: Int32
    job: Int32
    next: Int32
    hop: Int32  # the hop that it is on or queued for
    ingress: Int32  # the port whose share of the switch buffer it holds
    psn: Int32
    previous: Int32  # in a port's own queue; in a shared buffer, when it joined the queue
    route_key: Int32  # what switches hash
    size_bytes: Int16
    payload_bytes: Int16
    kind: Int8
    traffic_class: Int8
    marked: bool
    telemetry_hops: Int8  # NONE when it carries no INT
    entropy: Int16
    buffering: Int8
    asks_for_ack: bool
    is_last_hop: bool  # where it was trimmed
    has_switch_hook: bool


class SharedPort:
    """What packets and fast-forwarded bytes know of each other at one port."""

    joined_bytes: int  # of data packets, in all
    counted_bytes: int  # of those, by fluid
    counted_bypass_bytes: int
    queue_bytes: int  # of both
    fluid_bytes: float  # sent until `since_ps`,
    fluid_speed: float  # and in each picosecond from then on
    since_ps: int


class Header:
    """A packet as a controller's hooks see it, with room for the fields that the file adds."""

    shown: BasePacket
    own: Annotated[list[int], (np.int64, OWN_FIELDS)]


class Telemetry:
    """What one switch wrote on one packet."""

    time_ps: int
    sent_bytes: int
    queue_bytes: Int32
    port: Int32


class Hop:
    """One link of a route, and the equal choices that follow it."""

    port: Int32
    next: Int32
    choices: Int32  # 0 at the destination
    rival_job: Int32  # the last other job met here
    sent_bytes: int
    shared_bytes: int  # sent right behind another job's data


class Port(WholeLines):
    """One direction of a link. Its opposite is port `id ^ 1`."""

    busy_until_ps: int
    wake_ps: int
    clocks_per_byte: float
    sent_bytes: int
    queue_bytes: int  # of all data classes
    fluid_wait_ps: int  # of its queue's head, while it shares that with fast-forwarded bytes
    last_job: Int32
    queued: ClassMask  # has packets
    offered: ClassMask  # at a NIC: has queue pairs with bytes to send
    paused: ClassMask
    pause_wanted: ClassMask  # for the opposite direction, by this port's switch
    pause_sent: ClassMask
    far_switch: Int32
    threshold_shift: Int8
    turn: Int8  # the weighted class that it served last
    senders: Int32  # at a NIC: the queue pairs in its round robins
    delay_ps: int
    loss_rate: float
    ecn_scale: float
    peak_queue_bytes: int

    # Seldom used, and so kept last.
    headroom_bytes: int  # for each class
    rate_gbps: float
    random: int
    paused_since_ps: int  # these two count while any class is paused
    paused_ps: int
    pauses: int
    marks: int
    leaving_until_ps: int  # under `RunState.holds_until_sent`: the last data packet to leave
    leaving: int


class Queue:
    """The packets of one class that wait at one port, first in first out."""

    head: Int32
    tail: Int32
    size_bytes: int


class BufferUse:
    """What one class that came by one port holds in the far switch."""

    held_bytes: int  # in the reserve and the shared pool
    headroom_bytes: int


class Switch:
    shared_free_bytes: int
    fluid_bytes: float


class Marking:
    """ECN's thresholds."""

    kmin_bytes: float
    kmax_bytes: float
    pmax: float
