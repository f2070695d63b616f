"""All of the model's state, gathered from the folders that own it.

Times are integer picoseconds; a missing row is NONE.
"""

from enum import IntEnum

from ccalgos.interface import Feedback, Flow
from ccalgos.mlcc import Part
from ccalgos.packets import SwitchPort
from ccalgos.records import Int8, Int32, WholeLines
from testbed.jit.bundles import Bundle, Table
from testbed.model.fabric.tables import (
    BufferUse,
    Header,
    Hop,
    Packet,
    Port,
    Queue,
    SharedPort,
    Switch,
    Telemetry,
)
from testbed.model.fluid.tables import (
    Departure,
    Fluid,
    FluidPort,
    Grants,
    HopPlace,
    JobProgress,
    Level,
    LiveHop,
    Parcel,
    PoolMember,
    Pressure,
    QueueSlice,
    SliceShare,
    Stream,
    StreamHop,
)
from testbed.model.host.tables import (
    CnpTimer,
    ControllerSetup,
    HookedNic,
    HookedQueuePair,
    Pacer,
    Phases,
    ServerLink,
)
from testbed.model.jobs.tables import (
    DelayLine,
    Edge,
    Gang,
    GangMember,
    GangStep,
    HeldSlice,
    JobState,
    LogRow,
    MessageQueue,
    Straggler,
    Task,
    Transfer,
)
from testbed.model.transport.tables import Block, Receiver, Routing, Sack, Sender

NONE = -1
NEVER = 1 << 62
QP_LINES = 5  # the cache lines that hold a queue pair's busy fields

# What carries a queue pair's bytes.
PACKETS, SERVER_LINK, FLUID = range(3)


class Fault(IntEnum):
    """Why the model gave up. `RunState.fault_subject` is the queue pair."""

    NO_FAULT = 0
    START_RAISED = 1
    ON_FEEDBACK_RAISED = 2
    ON_TIMER_RAISED = 3
    BAD_RATE_OR_WINDOW = 4
    UNREACHABLE = 5  # too many timeouts in a row
    STARVED = 6  # the same, with full buffers to blame
    ON_POST_RAISED = 7
    ON_SEND_RAISED = 8
    ON_SWITCH_RAISED = 9
    ON_DATA_RAISED = 10
    ON_NIC_TIMER_RAISED = 11
    NO_CREDIT = 12


class RunState:
    """Settings and counters of the whole run."""

    now_ps: int
    budget: int  # events left to handle or to add before control returns to Python
    outbox_count: int
    serial: int
    free_packet: int
    packets_used: int
    packet_limit: int
    poked_task: int
    log_count: int
    log_limit: int
    data_packet_hops: int
    checkpoints: int
    fault: int
    fault_subject: int

    clock_ps: int  # serialisation and pacing round down to a multiple of this
    payload_bytes: int
    cnp_bytes: int
    pause_bytes: int
    traffic_classes: int  # the control class included
    is_weighted: bool
    takes_turns: bool  # a port does not always serve its highest class
    has_ranks: bool
    holds_until_sent: bool  # a packet counts in its port's queue, and is marked, up to its last bit
    ack_priority: bool
    routing: int
    reserve_bytes: int
    resume_offset_bytes: int
    lowest_kmin_bytes: float
    nack_interval_ps: int
    telemetry_stride: int
    int_sent_unit_bytes: float
    int_queue_unit_bytes: float
    lossy_classes: int  # a mask
    port_queue_bytes: float  # at a port of the slowest NIC's rate, for packets that are BOUNDED
    least_queue_bytes: float

    free_block: int
    blocks_used: int
    block_limit: int
    hooked_packet: int  # the last that a hook was shown


class Event:
    time_ps: int
    code: int


class Counters:
    marks: int
    pauses: int
    drops: int
    buffer_drops: int  # those of the drops that a full buffer caused
    retransmitted_bytes: int
    trims: int
    timeouts: int
    duplicates: int
    repaths: int


class QueuePair(WholeLines):
    """Both ends of a connection. Its bytes form one stream for the whole job."""

    last_feedback_ps: int
    controller_state: int  # addresses of their own `State` records
    transport_state: int
    controller: Int32
    phases: Int32
    phase_part: Part
    stream: Int32
    job: Int32
    data_hop: Int32
    ack_hop: Int32
    carrier: Int8
    transport_kind: Int8  # its place in `transport.kinds.KINDS`
    traffic_class: Int8  # of its data
    started: bool
    nic_ports: Int8  # that its packets take in turn; their hops stand side by side
    nic_port: Int8  # the one of them that `data_hop` is
    buffering: Int8  # of its packets
    spreading: Int8
    has_hooks: bool  # its controller acts on packets

    messages: MessageQueue
    pacer: Pacer
    sender: Sender
    receiver: Receiver
    cnp: CnpTimer
    flow: Flow  # its later fields, and all below, are seldom used under RoCE
    server_link: ServerLink
    delay_line: DelayLine
    counters: Counters


class World(Bundle):
    run: RunState
    outbox: Table[Event]
    qps: Table[QueuePair]

    packets: Table[Packet]
    telemetry: Table[Telemetry]
    sacks: Table[Sack]  # by packet, if any queue pair recovers selectively
    headers: Table[Header]  # by packet, if any has hooks
    hops: Table[Hop]
    ports: Table[Port]
    queues: Table[Queue]  # by port and class; see `fabric.queues.class_row`
    buffer_uses: Table[BufferUse]  # likewise
    deficits: Table[int]  # likewise, if ports take turns: the bytes left of a class's turn
    switches: Table[Switch]
    shared_ports: Table[SharedPort]  # by port, if packets can meet fluid
    classes: Table[int]  # by priority
    turn_bytes: Table[int]  # by class
    shown_port: SwitchPort

    blocks: Table[Block]
    routings: Table[Routing]  # by queue pair, if any is sprayed or repathed
    hooked_qps: Table[HookedQueuePair]  # by queue pair, if any has hooks
    hooked_nics: Table[HookedNic]
    inbound_qps: Table[int]

    feedback: Feedback
    controllers: Table[ControllerSetup]
    phases: Table[Phases]
    ring_tails: Table[int]  # by port and class: the queue pair whose turn at the NIC comes last
    gpu_links: Table[int]  # by GPU and direction: until when its link inside the server is taken
    gpu_link_uses: Table[int]  # rows of that table; see `ServerLink`

    tasks: Table[Task]
    edges: Table[Edge]
    outputs: Table[int]
    transfers: Table[Transfer]
    feeds: Table[int]
    held_slices: Table[HeldSlice]
    gangs: Table[Gang]
    gang_members: Table[GangMember]
    gang_steps: Table[GangStep]
    jobs: Table[JobState]
    stragglers: Table[Straggler]
    log: Table[LogRow]

    fluid: Fluid
    job_progress: Table[JobProgress]
    streams: Table[Stream]
    grants: Table[Grants]  # by stream, if any is granted
    levels: Table[Level]  # then also by port and priority,
    parcels: Table[Parcel]  # and by slot and stream's hop
    departures: Table[Departure]  # `Fluid.departures_kept` for each stream
    stream_hops: Table[StreamHop]
    fluid_ports: Table[FluidPort]  # by class of data and port
    pool_members: Table[PoolMember]
    uneven_pools: Table[int]
    queue_slices: Table[QueueSlice]  # by slot and port, so that the low slots in use lie close
    slice_shares: Table[SliceShare]  # by slot and stream's hop
    port_order: Table[int]  # every port after those that feed it
    live_streams: Table[int]
    busy_streams: Table[int]
    arriving_streams: Table[int]  # those with a milestone to deliver after this tick
    live_hops: Table[LiveHop]
    busy_hops: Table[LiveHop]  # those of the port that is being served
    live_ports: Table[int]  # a bit for each place in `port_order`
    pressures: Table[Pressure]  # by that place, and a last row for ports where nothing can queue
    hop_places: Table[HopPlace]  # by stream's hop: its row of `pressures`
