"""Packet captures of training traffic: bursts become messages, and the silences compute."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from traces.graph import Node, Trace, TraceError
from traces.importers import files
from traces.importers.endpoints import flow_ranks
from traces.importers.packets import Flow, Payloads
from traces.importers.periods import iteration_starts

MIN_GAP_NS = 20_000
PACKET_GAPS_PER_SILENCE = 4
# A silence counts as compute from this share of its iteration's longest; less is a stall.
COMPUTE_GAP_SHARE = 0.05
# Smaller payloads are signals, such as "ready to receive", and do not break a silence.
MIN_DATA_BYTES = 128


@dataclass(slots=True)
class _Burst:
    start_ns: int
    end_ns: int
    flow_bytes: Counter[Flow]
    packets: int = 0  # of data


def read_captures(paths: Sequence[Path]) -> Trace:
    payloads = Payloads()
    bursts = _bursts(payloads.read(paths))
    if payloads.unread_packets > sum(burst.packets for burst in bursts):
        raise TraceError(
            f"{paths[0]}: most of its RoCE packets use a transport that is not read, such as XRC "
            "or DC; run the job over reliable or unreliable connections, as NCCL does"
        )
    if not bursts:
        fix = f"capture the job's interface while it sends payloads of {MIN_DATA_BYTES} B or more"
        if payloads.short_packets:
            fix = "its headers are cut off, so capture 128 bytes a packet (`tcpdump -s 128`)"
        raise TraceError(f"{paths[0]}: it holds no RoCEv2 or TCP data; {fix}")
    notes = [
        "Packets show no collectives or overlap: each burst is replayed as messages between "
        "ranks, and each silence as compute that waits for the burst before it.",
        *_packet_notes(payloads, len(paths)),
    ]
    _add_missed(bursts, payloads, notes)
    totals: Counter[Flow] = Counter()
    for burst in bursts:
        totals.update(burst.flow_bytes)
    ranks = flow_ranks(totals, notes)
    if other_bytes := sum(size for flow, size in totals.items() if flow not in ranks):
        share = other_bytes / totals.total()
        notes.append(f"{other_bytes:,} bytes ({share:.1%}) in minor flows are left out.")
    for burst in bursts:
        burst.flow_bytes = Counter({f: n for f, n in burst.flow_bytes.items() if f in ranks})
    bursts = [burst for burst in bursts if burst.flow_bytes.total() >= MIN_DATA_BYTES] or bursts
    gaps_ns = [0, *(later.start_ns - earlier.end_ns for earlier, later in pairwise(bursts))]
    bounds = _iteration_bounds(bursts, gaps_ns, notes)
    nodes: list[list[Node]] = [[] for _ in range(max(map(max, ranks.values())) + 1)]
    for first, end in pairwise(bounds):
        _add_iteration(nodes, _phases(bursts[first:end], gaps_ns[first:end], ranks))
    ends_ns = [bursts[end - 1].end_ns for end in bounds[1:]]
    steps_s = (None, *((later - earlier) / 1e9 for earlier, later in pairwise(ends_ns)))
    return Trace(
        len(nodes),
        (),
        dict(enumerate(map(tuple, nodes))),
        # The compute before the first packet is unknown.
        startup_iterations=int(len(steps_s) > 1),
        fixed_size_reason="packets do not say which collectives sent them; profile the job instead",
        metrics={"measured_step_s": steps_s} if len(steps_s) > 1 else {},
        origin=files.origin("packet capture", paths),
        notes=tuple(notes),
    )


def _bursts(packets: Iterable[tuple[int, Flow, int]]) -> list[_Burst]:
    bursts: list[_Burst] = []
    signals: Counter[Flow] = Counter()  # sent in a silence; they go with the next burst
    end_ns = -MIN_GAP_NS
    for time_ns, flow, size_bytes in packets:
        if time_ns - end_ns >= MIN_GAP_NS:
            if size_bytes < MIN_DATA_BYTES:
                signals[flow] += size_bytes
                continue
            bursts.append(_Burst(time_ns, time_ns, signals))
            signals = Counter()
        bursts[-1].flow_bytes[flow] += size_bytes
        bursts[-1].packets += size_bytes >= MIN_DATA_BYTES
        end_ns = bursts[-1].end_ns = max(end_ns, time_ns)
    return _join_paced(bursts)


def _join_paced(bursts: list[_Burst]) -> list[_Burst]:
    """On a slow link most packets are bursts of their own; their spacing is no silence."""
    packets = sum(burst.packets for burst in bursts)
    lower_quartile = packets // 4 - (packets - len(bursts))
    if lower_quartile <= 0:
        return bursts
    gaps_ns = sorted(later.start_ns - earlier.end_ns for earlier, later in pairwise(bursts))
    joined = bursts[:1]
    for burst in bursts[1:]:
        if burst.start_ns - joined[-1].end_ns < PACKET_GAPS_PER_SILENCE * gaps_ns[lower_quartile]:
            joined[-1].end_ns = burst.end_ns
            joined[-1].flow_bytes.update(burst.flow_bytes)
        else:
            joined.append(burst)
    return joined


def _add_missed(bursts: list[_Burst], payloads: Payloads, notes: list[str]) -> None:
    """A capture at RDMA's rates drops packets that the network carried."""
    missed = 0
    for time_ns, flow, packets, size_bytes in payloads.missed():
        started = bisect_right(bursts, time_ns, key=lambda burst: burst.start_ns)
        bursts[max(0, started - 1)].flow_bytes[flow] += size_bytes
        missed += packets
    if missed:
        notes.append(f"{missed:,} RoCE packets were never seen; each counts as its flow's mean.")


def _packet_notes(payloads: Payloads, file_count: int) -> list[str]:
    merged_files = file_count if file_count > 1 else 0
    counts = {
        "packets were resent or seen twice; their bytes count once": payloads.repeated_packets,
        "packets end inside their headers and are left out; use `-s 128`": payloads.short_packets,
        "RoCE packets are of XRC or DC, say, and are left out": payloads.unread_packets,
        "files are merged by their time stamps, so their clocks must agree": merged_files,
    }
    return [f"{count:,} {text}." for text, count in counts.items() if count]


def _iteration_bounds(bursts: list[_Burst], gaps_ns: list[int], notes: list[str]) -> list[int]:
    starts = iteration_starts(gaps_ns, [burst.flow_bytes.total() for burst in bursts])
    if not starts:
        notes.append("The traffic does not repeat, so it is one iteration; capture three or more.")
        return [0, len(bursts)]
    if rest_bytes := sum(burst.flow_bytes.total() for burst in bursts[starts[-1] :]):
        notes.append(f"{rest_bytes:,} bytes after the last whole iteration are left out.")
    return sorted({0, *starts})


def _phases(
    bursts: list[_Burst], gaps_ns: list[int], ranks: dict[Flow, tuple[int, int]]
) -> list[tuple[int, Counter[tuple[int, int]]]]:
    """An iteration as compute times, each with the bytes that then pass between pairs of ranks."""
    phases: list[tuple[int, Counter[tuple[int, int]]]] = []
    least_ns = COMPUTE_GAP_SHARE * max(gaps_ns)
    for burst, gap_ns in zip(bursts, gaps_ns, strict=True):
        if not phases or gap_ns >= least_ns:
            phases.append((gap_ns, Counter()))
        for flow, size_bytes in burst.flow_bytes.items():
            phases[-1][1][ranks[flow]] += size_bytes
    return phases


def _add_iteration(
    nodes: list[list[Node]], phases: list[tuple[int, Counter[tuple[int, int]]]]
) -> None:
    last: dict[int, list[int]] = defaultdict(list)  # per rank, what its next compute waits for
    for compute_ns, pair_bytes in phases:
        computed = [(len(own),) for own in nodes]
        for rank, own in enumerate(nodes):
            own.append(Node("compute", tuple(last[rank]), compute_ns))
            last[rank] = [*computed[rank]]
        for (sender, receiver), size_bytes in sorted(pair_bytes.items()):
            for rank, node in (
                (sender, Node("send", computed[sender], size_bytes=size_bytes, peer=receiver)),
                (receiver, Node("recv", computed[receiver], size_bytes=size_bytes, peer=sender)),
            ):
                last[rank].append(len(nodes[rank]))
                nodes[rank].append(node)
    for rank, own in enumerate(nodes):
        own.append(Node("iteration_end", tuple(last[rank])))
