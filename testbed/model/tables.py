"""All of the model's state. Times are integer picoseconds; a missing row is NONE."""

from enum import IntEnum

from ccalgos.interface import Feedback, Flow
from ccalgos.mlcc import MlccParams, Tracker
from ccalgos.records import Int8, Int16, Int32
from testbed.jit.bundles import Bundle, Table
from testbed.model.fluid.tables import (
    Departure,
    Fluid,
    FluidPort,
    LiveHop,
    QueueSlice,
    SliceShare,
    Stream,
    StreamHop,
)

NONE = -1
NEVER = 1 << 62
PS_PER_US = 1_000_000
PS_PER_S = 10**12
PACKET_LINES, PORT_LINES, QP_LINES = 2, 2, 4  # the cache lines that hold these rows' busy fields

# Packet kinds. Those up to NACK may share a switch's data queue.
DATA, ACK, NACK, CNP, PAUSE, RESUME = range(6)

# How a queue pair's bytes travel.
PACKETS, SERVER_LINK, FLUID = range(3)

# How a switch chooses among equal next hops.
ECMP, SPRAY, ADAPTIVE = range(3)

# Kinds of task.
INSTANT, RELEASE, RANK_START, COMPUTE, WAIT, REPEAT, TRANSFER, JOB_END = range(8)


class Fault(IntEnum):
    """Why the model gave up. `Run.fault_subject` is the queue pair."""

    NO_FAULT = 0
    START_RAISED = 1
    ON_FEEDBACK_RAISED = 2
    ON_TIMER_RAISED = 3
    BAD_RATE_OR_WINDOW = 4
    RETRIES_EXHAUSTED = 5


class Run:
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
    pfc: bool
    ack_priority: bool
    routing: int
    reserve_bytes: int
    resume_offset_bytes: int
    lowest_kmin_bytes: float
    retransmit_ps: int
    nack_interval_ps: int
    telemetry_stride: int
    int_sent_unit_bytes: float
    int_queue_unit_bytes: float


class Event:
    time_ps: int
    code: int


class Packet:
    seq: int  # data: its first byte; ACK and NACK: the next byte expected
    sent_ps: int
    qp: Int32
    job: Int32
    next: Int32
    hop: Int32  # the hop that it is on or queued for
    ingress: Int32  # the port whose share of the switch buffer it holds
    psn: Int32
    size_bytes: Int16
    payload_bytes: Int16
    kind: Int8
    marked: bool
    telemetry_hops: Int8  # NONE when it carries no INT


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


class Port:
    """One direction of a link: the queues that feed it, and what it holds in the far switch."""

    busy_until_ps: int
    wake_ps: int
    clocks_per_byte: float
    sent_bytes: int
    data_head: Int32
    data_tail: Int32
    control_head: Int32
    control_tail: Int32
    queue_bytes: int
    fluid_wait_ps: int  # what fast-forwarded bytes in its queue add to a packet's wait
    last_job: Int32
    paused: bool
    pause_wanted: bool  # for the opposite direction, by this port's switch
    pause_sent: bool
    threshold_shift: Int8
    far_switch: Int32
    sender_tail: Int32  # a NIC's ring of queue pairs with bytes to send
    delay_ps: int
    loss_rate: float
    held_bytes: int  # in the reserve and the shared pool
    headroom_used_bytes: int
    ecn_scale: float
    peak_queue_bytes: int

    # Seldom used, and so kept out of the first two cache lines.
    headroom_bytes: int
    rate_gbps: float
    random: int
    paused_since_ps: int
    paused_ps: int
    pauses: int
    marks: int


class Switch:
    shared_free_bytes: int
    fluid_bytes: float


class Control:
    """A controller with its parameters, as one job uses it at one NIC rate."""

    start: int  # addresses of its compiled hooks and of its parameters
    on_feedback: int
    on_timer: int
    params: int
    header_bytes: int
    ack_bytes: int
    ecn: bool
    cnp: bool
    telemetry: bool
    kmin_bytes: float
    kmax_bytes: float
    pmax: float
    cnp_interval_ps: int
    uses_mlcc: bool
    mlcc: MlccParams


class Phases:
    """MLCC's view of one job at one NIC."""

    tracker: Tracker
    iteration: int
    iteration_bytes: int  # the most that this NIC sends in an iteration


class QueuePair:
    """Both ends of a connection. Its bytes form one stream for the whole job."""

    flow: Flow
    posted_bytes: int  # may be sent
    next_seq: int
    received_bytes: int
    next_milestone: int  # `received_bytes` at which the executor must hear of it
    last_sent_ps: int
    last_size_bytes: int
    last_feedback_ps: int
    state: int  # address of the controller's own state
    control: Int32
    phases: Int32
    stream: Int32
    job: Int32
    data_hop: Int32
    ack_hop: Int32
    next_sender: Int32  # NONE when not in its NIC's ring
    next_psn: Int32
    acked_psn: Int32
    received_psn: Int32
    transport: Int8
    started: bool

    posting: Int32  # transfers in order: the first not fully posted,
    oldest: Int32  # the first not finished,
    newest: Int32  # and the last
    queued_bytes: int  # the end of the last

    timer_ps: int  # retransmission; on the server link, the next delivery
    progress_ps: int
    retries: Int32
    crowded_out: bool  # a full buffer dropped a packet since the last timeout
    early_head: Int32  # packets received out of order
    early_tail: Int32
    nacked_seq: int
    next_nack_ps: int
    next_cnp_ps: int
    cnp_due_ps: int

    marks: int
    pauses: int
    drops: int
    retransmitted_bytes: int


class Task:
    """A vertex of a job's cyclic graph. It runs again on each pass through the trace."""

    started: int
    finished: int
    duration_ps: int  # RELEASE: the passes it allows; WAIT: the deadline
    due_ps: int
    started_ps: int
    finished_ps: int
    job: Int32
    rank: Int32
    position: Int32  # of its iteration in the cycle
    first_input: Int32
    inputs: Int32
    inputs_met: Int32
    watched: Int32  # edges that follow its inputs
    first_output: Int32
    outputs: Int32
    next_poked: Int32
    need: Int32  # WAIT: of the watched; REPEAT: the most passes
    passes: Int32
    transfer: Int32
    kind: Int8
    poked: bool
    logged: bool


class Edge:
    """Pass k of a task needs pass `k - tokens` of `source`."""

    source: Int32
    tokens: Int32


class Transfer:
    """A message on a queue pair. It may run `lead_bytes` ahead of each transfer that feeds it."""

    size_bytes: int
    lead_bytes: int
    slice_bytes: int  # what it receives is passed on in these steps
    base: int  # where it starts in its queue pair's stream
    passed_on_bytes: int
    task: Int32
    qp: Int32
    next: Int32
    first_feeder: Int32  # in `World.feeds`
    feeders: Int32
    first_fed: Int32
    fed: Int32
    until_acked: bool


class Job:
    seed: int
    ranks: int
    cycle: int  # iterations in one pass through the trace
    measured: int
    jitter: float
    first_straggler: int
    stragglers: int
    slot_ps: int  # CASSINI: iterations start on a grid of this period
    slot_offset_ps: int
    slot_tolerance_ps: int
    delayed_iteration: int  # annealing: this iteration starts late
    delay_ps: int

    computing: int
    transferring: int
    timers: int
    accounted_ps: int
    compute_ps: float
    network_ps: float


class Straggler:
    rank: int  # NONE: every rank
    probability: float
    shortest_ps: int
    longest_ps: int
    slowdown: float


class LogRow:
    """A finished pass of a logged task."""

    task: int
    iteration: int
    started_ps: int
    finished_ps: int
    value: int  # WAIT: a watched task that was in time; REPEAT: the passes
    compute_ps: float  # JOB_END: the job's totals so far
    network_ps: float


class World(Bundle):
    run: Run
    feedback: Feedback
    outbox: Table[Event]
    packets: Table[Packet]
    telemetry: Table[Telemetry]
    hops: Table[Hop]
    ports: Table[Port]
    switches: Table[Switch]
    controls: Table[Control]
    phases: Table[Phases]
    qps: Table[QueuePair]
    tasks: Table[Task]
    edges: Table[Edge]
    outputs: Table[int]
    transfers: Table[Transfer]
    feeds: Table[int]
    jobs: Table[Job]
    stragglers: Table[Straggler]
    log: Table[LogRow]

    fluid: Fluid
    streams: Table[Stream]
    departures: Table[Departure]  # `Fluid.departures_kept` for each stream
    stream_hops: Table[StreamHop]
    fluid_ports: Table[FluidPort]  # by port
    queue_slices: Table[QueueSlice]  # QUEUE_SLICES for each port
    slice_shares: Table[SliceShare]  # and for each stream's hop
    port_order: Table[int]  # every port after those that feed it
    hop_order: Table[int]  # by port
    live_streams: Table[int]
    live_hops: Table[LiveHop]
    live_ports: Table[int]  # a bit for each place in `port_order`
