"""Find a rank's communication calls: what each moved, among whom, and what carried it out."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from traces.activity import sizes
from traces.activity.events import DIRECT_CALL, NO_ARGS, ProfileEvents, Span, by_start
from traces.graph import POINT_TO_POINT, Node, Op, TraceError

# Matched in order against the start of a name, without its underscores.
OPERATIONS: dict[str, Op] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "send": "send",
    "recv": "recv",
}
ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
RECORD_SHAPES = "profile with `record_shapes=True`"


@dataclass(frozen=True)
class ProcessGroup:
    name: str
    members: tuple[int, ...]


@dataclass(frozen=True)
class JobLayout:
    """The profiled rank, and what is known of the job around it."""

    rank: int
    world_size: int
    group_ranks: Mapping[str, Sequence[int]]


@dataclass(eq=False)
class Call:
    """Nested host spans, outermost first. With no `node`, it only waits or closes a batch."""

    spans: list[Span]
    node: Node | None = None
    kernels: list[Span] = field(default_factory=list)
    worker: Span | None = None  # gloo's own span, which ends when the operation does

    @property
    def outer(self) -> Span:
        return self.spans[0]

    @property
    def issued_ns(self) -> int:
        return self.outer.start_ns if self.outer is self.worker else self.outer.end_ns

    def args_of(self, prefix: str) -> Mapping[str, Any]:
        return next((span.args for span in self.spans if span.name.startswith(prefix)), NO_ARGS)

    @property
    def record(self) -> Mapping[str, Any]:
        """The description that PyTorch 2.2 and later give of an NCCL call."""
        described = (s.args for s in self.spans + self.kernels if "Collective name" in s.args)
        return next(described, NO_ARGS)


def operation(name: str) -> Op | None:
    if DIRECT_CALL.match(name):
        return "all_reduce"
    bare = name.rpartition(":")[2].replace("_", "").lower()
    return next((op for prefix, op in OPERATIONS.items() if bare.startswith(prefix)), None)


def find_calls(
    profile: ProfileEvents, job: JobLayout, labelled: Mapping[str, Node] | None
) -> tuple[list[Call], tuple[ProcessGroup, ...]]:
    """The calls made during the steps, in order, and the groups that their nodes refer to."""
    calls = _nest([span for span in profile.communication if not span.name.startswith("gloo:")])
    for call in calls:
        if labelled is not None:
            call.node = next((labelled[s.name] for s in call.spans if s.name in labelled), None)
        else:
            names = [span.name for span in call.spans] + [call.record.get("Collective name", "")]
            op = next(filter(None, map(operation, names)), None)
            call.node = Node(op) if op else None
    calls += _attach_workers(calls, profile, adopt=labelled is None)
    calls += _attach_kernels(calls, profile, adopt=labelled is None)
    first_ns, last_ns = profile.steps[0].start_ns, profile.steps[-1].end_ns
    recorded = sum(call.node is not None for call in calls)
    calls = [call for call in calls if first_ns <= call.outer.start_ns < last_ns]
    calls.sort(key=lambda call: call.outer.start_ns)
    if labelled is not None:
        return calls, ()
    traffic = [call for call in calls if call.node]
    if outside := recorded - len(traffic):
        profile.notes.append(f"{outside} calls lie outside the marked steps and are left out.")
    if unseen := sum(not (call.kernels or call.worker) for call in traffic):
        profile.notes.append(
            f"{unseen} calls have no recorded work, so only the iteration's end waits for them."
        )
    return calls, _describe(traffic, job, profile.notes)


def _nest(spans: list[Span]) -> list[Call]:
    calls: list[Call] = []
    latest: dict[Hashable, Call] = {}
    for span in spans:
        call = latest.get(span.lane)
        if call and span.start_ns < call.outer.end_ns:
            call.spans.append(span)
        else:
            latest[span.lane] = Call([span])
            calls.append(latest[span.lane])
    return calls


def _attach_workers(calls: list[Call], profile: ProfileEvents, adopt: bool) -> list[Call]:
    """Pair calls with gloo's spans. Before PyTorch 1.13 those spans are all there is."""
    workers = [span for span in profile.communication if span.name.startswith("gloo:")]
    if adopt and not any(span.name.startswith("c10d::") for span in profile.communication):
        return [
            Call([span], Node(op), worker=span) for span in workers if (op := operation(span.name))
        ]
    queues: dict[Op | None, deque[Span]] = defaultdict(deque)
    for span in workers:
        queues[operation(span.name)].append(span)
    for call in calls:
        if call.node is None or any(span.name.startswith("nccl:") for span in call.spans):
            continue
        # gloo carries out a reduce-scatter as an all-reduce.
        queue = queues[call.node.op]
        if call.node.op == "reduce_scatter" and not queue:
            queue = queues["all_reduce"]
        while queue and queue[0].start_ns < call.outer.start_ns:
            queue.popleft()
        call.worker = queue.popleft() if queue else None
    return []


def _attach_kernels(calls: list[Call], profile: ProfileEvents, adopt: bool) -> list[Call]:
    """Give calls the NCCL kernels launched inside them. Returns calls known by a kernel alone."""
    kernels: dict[int | None, list[Span]] = defaultdict(list)
    by_label = {call.outer.name: call for call in calls}
    for span in profile.device:
        for label in span.args.get("labels", ()):
            by_label[label].kernels.append(span)
        if span.communicates and "labels" not in span.args:
            kernels[span.correlation].append(span)
    by_thread: dict[Hashable, list[Call]] = defaultdict(list)
    for call in calls:
        if call.node and not call.worker:
            by_thread[call.outer.lane].append(call)
    adopted = []
    for launch in profile.runtime:
        launched = kernels.get(launch.correlation)
        if not launched:
            continue
        made = by_thread[launch.lane]
        last = bisect_right(made, launch.start_ns, key=lambda call: call.outer.start_ns) - 1
        if last >= 0 and launch.start_ns <= made[last].outer.end_ns:
            made[last].kernels += launched
        elif last >= 0 and not made[last].kernels and "Graph" not in launch.name:
            # A batch, such as batch_isend_irecv, launches one kernel after its last call.
            while last >= 0 and not made[last].kernels:
                made[last].kernels = list(launched)
                last -= 1
        elif adopt:
            for kernel in sorted(launched, key=by_start):
                if op := operation(kernel.args.get("Collective name", "")):
                    adopted.append(Call([launch], Node(op), [kernel]))
    return adopted


def _describe(calls: list[Call], job: JobLayout, notes: list[str]) -> tuple[ProcessGroup, ...]:
    """Fill in each call's group, size, root and peer."""
    # Each process group has a stream of its own, so one call's shapes size the others' group.
    size_on_stream = {
        call.kernels[0].lane: size for call in calls if call.kernels and (size := _group_size(call))
    }
    streams = dict.fromkeys(call.kernels[0].lane for call in calls if call.kernels)
    stream_names = {stream: f"stream {order}" for order, stream in enumerate(streams)}
    groups: dict[ProcessGroup, int] = {}
    for call in calls:
        assert call.node
        stream = call.kernels[0].lane if call.kernels else None
        group = _recorded_group(call.record, job)
        if group is None and DIRECT_CALL.match(call.outer.name):
            group = _smallest_group(job, notes)
        if group is None:
            size = _group_size(call) or size_on_stream.get(stream, job.world_size)
            group = ProcessGroup(
                stream_names.get(stream, "host"), _assumed_members(size, job, notes)
            )
        if call.node.op in POINT_TO_POINT:
            node = _with_peer(call.node, call, group, job)
        else:
            node = replace(call.node, group=groups.setdefault(group, len(groups)))
        if node.op in ROOTED:
            node = replace(node, root=_root(call, node.op, notes))
        call.node = _with_size(node, call, group, job, notes)
    return tuple(groups)


def _recorded_group(record: Mapping[str, Any], job: JobLayout) -> ProcessGroup | None:
    name = str(record.get("Process Group Name", ""))
    start, stride = record.get("Global rank start", -1), record.get("Global rank stride", 0)
    size = record.get("Group size", 0)
    for members in (
        sizes.integers(record.get("Process Group Ranks", "")),
        job.group_ranks.get(name, ()),
        range(start, start + stride * size, stride) if start >= 0 and stride > 0 else (),
        range(size) if size == job.world_size else (),
        [job.rank] if size == 1 else (),
    ):
        if job.rank in members:
            return ProcessGroup(name, tuple(members))
    return None


def _smallest_group(job: JobLayout, notes: list[str]) -> ProcessGroup:
    """All-reduces that bypass NCCL serve tensor parallelism, and do not record their group."""
    listed = (ranks for ranks in job.group_ranks.values() if job.rank in ranks and len(ranks) > 1)
    members = min(map(tuple, [*listed, range(job.world_size)]), key=len)
    notes.append(
        f"All-reduces that bypass NCCL name no group; they take the smallest, of {len(members)}."
    )
    return ProcessGroup("direct", members)


def _group_size(call: Call) -> int | None:
    """The group's size as recorded, or as the ratio of a gather's or scatter's two tensors."""
    if "Group size" in call.record:
        return int(call.record["Group size"])
    shapes = sizes.shapes(call.args_of("c10d::_"))  # _allgather_base_ and _reduce_scatter_base_
    if len(shapes) < 2:
        return None
    piece, whole = sorted(map(sizes.elements, shapes[:2]))
    return whole // piece if piece else None


def _assumed_members(size: int, job: JobLayout, notes: list[str]) -> tuple[int, ...]:
    fix = "PyTorch 2.3 and later record groups on NCCL; `testbed capture` does on any back end"
    known = {tuple(ranks) for ranks in job.group_ranks.values() if job.rank in ranks}
    fitting = [ranks for ranks in known if len(ranks) == size]
    if size == job.world_size:
        if job.world_size > 2 and known != {tuple(range(size))}:
            notes.append(f"Calls that name no group are taken to span all ranks. {fix}.")
        return tuple(range(size))
    if len(fitting) == 1:
        return fitting[0]
    if job.world_size % size:
        raise TraceError(
            f"a group of {size} of {job.world_size} ranks has no members listed. {fix}"
        )
    notes.append(f"Groups of {size} list no members; consecutive ranks are assumed. {fix}.")
    first = job.rank - job.rank % size
    return tuple(range(first, first + size))


def _root(call: Call, op: Op, notes: list[str]) -> int:
    scalars = sizes.scalars(call.args_of("c10d::"))
    if scalars and scalars[0].isdigit():
        return int(scalars[0])
    notes.append(f"No root is recorded for {op}, so it is the group's first rank; {RECORD_SHAPES}.")
    return 0


def _with_peer(node: Node, call: Call, group: ProcessGroup, job: JobLayout) -> Node:
    recorded = call.record.get("Dst Rank" if node.op == "send" else "Src Rank")
    scalars = [int(text) for text in sizes.scalars(call.args_of("c10d::")) if text.isdigit()]
    tag = scalars[-1] if scalars and call.worker else 0  # NCCL ignores tags
    if len(scalars) == 2 and scalars[0] < len(group.members):
        return replace(node, peer=group.members[scalars[0]], tag=tag)
    if recorded is not None:
        return replace(node, peer=int(recorded), tag=tag)
    if len(group.members) == 2:
        return replace(node, peer=sum(group.members) - job.rank, tag=tag)
    raise TraceError(f"a {node.op} names no peer; {RECORD_SHAPES}, or use `testbed capture`")


def _with_size(
    node: Node, call: Call, group: ProcessGroup, job: JobLayout, notes: list[str]
) -> Node:
    members = len(group.members)
    if node.op == "barrier" or (
        node.op == "scatter" and group.members.index(job.rank) != node.root
    ):
        return node
    worker_args = call.worker.args if call.worker else NO_ARGS
    sources = (
        call.record if "dtype" in call.record else NO_ARGS,
        call.args_of("nccl:"),
        worker_args,
        sizes.first_input(call.outer.args) if DIRECT_CALL.match(call.outer.name) else NO_ARGS,
    )
    found = next(filter(None, map(sizes.input_tensors, sources)), None)
    if found is None and sizes.shapes(call.outer.args) and not (call.kernels or call.worker):
        raise TraceError(
            f"its {node.op} calls ran on none of NCCL, RCCL and gloo, so their sizes are unknown"
        )
    if found is None:
        raise TraceError(f"its {node.op} calls have no sizes; {RECORD_SHAPES}")
    count, element_bytes = found
    # These take their input as a nested list, which is not recorded, but their output is.
    outputs = sizes.shapes(call.args_of("c10d::")) if call.outer.name.endswith("scatter_") else []
    if outputs and outputs[0]:
        count = sizes.elements(outputs[0]) * members
    split_bytes: tuple[int, ...] = ()
    if node.op == "all_to_all":
        splits = _splits(call)
        if splits is None:
            notes.append(
                "All-to-all split sizes are not recorded, so they are taken as even; "
                f"{RECORD_SHAPES} on PyTorch 2.2 or later."
            )
        elif len(splits) == members and len(set(splits)) > 1:
            # Splits count rows of the first dimension.
            split_bytes = tuple(count * element_bytes * rows // sum(splits) for rows in splits)
    return replace(node, size_bytes=count * element_bytes, split_bytes=split_bytes)


def _splits(call: Call) -> tuple[int, ...] | None:
    concrete = call.args_of("c10d::alltoall_base_").get("Concrete Inputs", ())
    for text in (call.record.get("In split size"), concrete[4] if len(concrete) > 4 else None):
        if text and "..." not in str(text):
            return sizes.integers(text)
    return None
