"""Turn one rank's PyTorch profiler events into that rank's graph.

Live capture runs this inside other people's jobs, so it needs only the standard library.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from traces.activity.calls import JobLayout, ProcessGroup, find_calls
from traces.activity.events import read_events
from traces.activity.streams import StreamWaits, follow_streams
from traces.graph import Node

__all__ = ["Activity", "ProcessGroup", "rank_activity"]


@dataclass(frozen=True)
class Activity:
    """What one rank did."""

    nodes: tuple[Node, ...]  # a collective's `group` is a position in `groups`
    groups: tuple[ProcessGroup, ...]
    step_ns: tuple[int, ...]  # each iteration as the host measured it
    communication_ns: dict[int, int]  # by position in `nodes`: the time measured, waits included
    stream_waits: StreamWaits | None  # None if no GPU was used
    notes: tuple[str, ...]


def rank_activity(
    events: Iterable[Mapping[str, Any]],
    *,
    rank: int,
    world_size: int,
    group_ranks: Mapping[str, Sequence[int]] | None = None,
    labelled: Mapping[str, Node] | None = None,
) -> Activity:
    """Build the graph from Chrome-trace events, in any order, reading them once.

    `ProfilerStep#N` spans are the iterations. `group_ranks` gives process groups by name.

    A caller that sees the communication calls itself wraps each in `record_function(label)` and
    passes `labelled`, the node of each label. Only those are then communication; they keep every
    field but `after`, and `Activity.groups` is empty. Its events may say more in their `args`: a
    kernel's `labels` are the calls that it carried out; a label without a kernel starts after its
    thread's GPU work if `on_stream`, and holds up the host for `blocked_ns`.
    """
    profile = read_events(events, labelled)
    job = JobLayout(rank, world_size, group_ranks or {})
    calls, groups = find_calls(profile, job, labelled)
    timeline, stream_waits = follow_streams(profile, calls, needs_every_kernel=labelled is None)
    return Activity(
        nodes=tuple(timeline.nodes),
        groups=groups,
        step_ns=tuple(step.end_ns - step.start_ns for step in profile.steps),
        communication_ns=timeline.communication_ns,
        stream_waits=stream_waits,
        notes=tuple(dict.fromkeys(profile.notes)),
    )
