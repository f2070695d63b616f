"""Chakra execution traces: a file of length-prefixed protobuf messages per rank."""

import heapq
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed

from traces.activity import ProcessGroup
from traces.activity.timeline import Moment, Timeline
from traces.graph import COLLECTIVES, POINT_TO_POINT, Node, Op, Trace, TraceError
from traces.importers import files
from traces.importers.assembly import RankGraph, assemble, checked_world_size
from traces.importers.chakra_schema import ChakraNode, Metadata, attributes
from traces.importers.chakra_tensors import BusyMemory, Extent, extents

COMPUTE, SEND, RECEIVE, COLLECTIVE = 4, 5, 6, 7
COMM_TYPES: dict[Any, Op] = {
    0: "all_reduce",
    1: "reduce",
    2: "all_gather",
    3: "gather",
    4: "scatter",
    5: "broadcast",
    6: "all_to_all",
    7: "reduce_scatter",
    8: "reduce_scatter",
    9: "barrier",
}
HOST = "host"
# Chakra counts the time that the host waited for the GPU as part of the operator that waited.
LAUNCH_NS = 30_000  # what such an operator is given instead
LONGEST_LAUNCH_NS = 1_000_000  # one that took longer met a full queue of kernels
READS_FROM_GPU = re.compile(
    r"aten::(item|_local_scalar_dense|is_nonzero|nonzero|equal|masked_select|_unique2)\b"
)
# An A100 80GB's peaks, for compute that is given as work and not as time.
OPERATIONS_PER_NS, MEMORY_BYTES_PER_NS = 312_000, 2_039


@dataclass(slots=True)
class _Task:
    node: Node
    lane: object  # compute on one lane runs one task at a time
    names_stream: bool  # older converters give only the thread that launched the work
    group_name: str
    data_dependencies: tuple[int, ...]
    control_dependencies: tuple[int, ...]
    memory: frozenset[Extent]  # of GPU work, and of the host's communication calls and waits
    dimensions: frozenset[int] | None  # of ASTRA-sim's network, that a collective spans
    synchronises: bool  # the host waits here for the GPU


@dataclass
class _RankFile:
    path: Path
    tasks: dict[int, _Task] = field(default_factory=dict)
    groups: dict[str, Sequence[int]] = field(default_factory=dict)

    @property
    def is_captured(self) -> bool:
        """Whether it was converted from a PyTorch run, and not generated."""
        return any(task.lane == HOST for task in self.tasks.values())


def read_chakra(paths: Sequence[Path]) -> Trace:
    notes = ["Chakra files have no step markers or step times; each is one iteration."]
    sources: dict[int, _RankFile] = {}
    for path in paths:
        numbers = re.findall(r"\d+", path.name)
        rank = int(numbers[-1]) if numbers else 0
        if rank in sources:
            raise TraceError(
                f"{path}: it and {sources[rank].path.name} are both rank {rank}; "
                "give one job, with files named like job.0.et and job.1.et"
            )
        sources[rank] = _read(path, notes)
    try:
        world_size = _world_size(sources, notes)
        groups = _groups(sources, world_size, notes)
        graphs = {rank: _graph(source, groups[rank], notes) for rank, source in sources.items()}
        trace = assemble(graphs, world_size, notes)
    except TraceError as error:
        raise TraceError(f"{paths[0]}: {error}") from None
    return replace(trace, origin=files.origin("Chakra execution trace", paths))


def _read(path: Path, notes: list[str]) -> _RankFile:
    source = _RankFile(path)
    with files.reading(path) as file:
        try:
            parse_length_prefixed(Metadata, file)
            while (message := parse_length_prefixed(ChakraNode, file)) is not None:
                if message.id in source.tasks:
                    raise TraceError(f"two nodes have the id {message.id}")
                source.tasks[message.id] = _task(message, notes)
                if "process_group:init" in message.name:
                    source.groups |= _listed_groups(message.inputs.values)
        except TraceError:
            raise
        except (DecodeError, ValueError, TypeError, KeyError, OverflowError, MemoryError):
            raise TraceError(
                f"cut short or damaged after {len(source.tasks)} nodes; copy it again"
            ) from None
    return source


def _listed_groups(text: str) -> dict[str, Sequence[int]]:
    """The groups in the JSON that PyTorch records; an empty list of ranks means all of them."""
    listed = re.search(r"\[\s*\{.*\}\s*\]", text, re.DOTALL)
    return {
        str(group["pg_name"]): group["ranks"] or range(checked_world_size(group["group_size"]))
        for group in (json.loads(listed[0]) if listed else ())
    }


def _task(message: Any, notes: list[str]) -> _Task:
    facts = attributes(message)
    on_host = bool(facts.get("is_cpu_op"))
    node = Node("compute", duration_ns=message.duration_us * 1000)
    # The host side of a GPU collective has the same type, and is only the launch.
    if message.type in (SEND, RECEIVE, COLLECTIVE) and not on_host:
        node = _communication(message, facts)
    elif message.type == COMPUTE and not message.duration_us and "num_ops" in facts:
        computing_ns = int(facts["num_ops"]) // OPERATIONS_PER_NS
        moving_ns = int(facts.get("tensor_size", 0)) // MEMORY_BYTES_PER_NS
        node = Node("compute", duration_ns=max(computing_ns, moving_ns))
        notes.append(
            "Compute is given as work, not time, so it runs at an A100's peak of 312 TFLOP/s or "
            "2,039 GB/s, whichever is slower. Set the job's `compute_scale` for another GPU."
        )
    drives_gpu = on_host and "cuda:" in message.inputs.values + message.outputs.values
    synchronises = on_host and _synchronises(message.name, message.inputs.values)
    if synchronises or (drives_gpu and node.duration_ns > LONGEST_LAUNCH_NS):
        node = replace(node, duration_ns=min(node.duration_ns, LAUNCH_NS))
    uses_memory = not on_host or synchronises or message.name.startswith("c10d::")
    flags = getattr(facts.get("involved_dim"), "values", None)
    return _Task(
        node,
        HOST if on_host else facts.get("stream", facts.get("tid")),
        "stream" in facts,
        str(facts.get("pg_name", facts.get("comm_group", ""))),
        tuple(message.data_dependencies),
        tuple(message.control_dependencies),
        extents(message.inputs.values + message.outputs.values if uses_memory else ""),
        frozenset(at for at, is_spanned in enumerate(flags) if is_spanned) if flags else None,
        synchronises,
    )


def _synchronises(name: str, inputs: str) -> bool:
    if "cuda:" not in inputs:
        return "Synchronize" in name
    if name.startswith("aten::copy_"):  # its last argument is `non_blocking`
        return "cpu" in inputs and inputs.lower().endswith("false]")
    return bool(READS_FROM_GPU.match(name))


def _communication(message: Any, facts: dict[str, Any]) -> Node:
    needed = {SEND: "comm_dst", RECEIVE: "comm_src", COLLECTIVE: "comm_type"}[message.type]
    op = COMM_TYPES.get(facts.get(needed)) if message.type == COLLECTIVE else None
    if op == "barrier":
        return Node(op)
    for name in (needed, "comm_size"):
        if name not in facts:
            raise TraceError(
                f"node {message.id} has no `{name}`; import the PyTorch profiler's files instead"
            )
    size_bytes, tag = int(facts["comm_size"]), int(facts.get("comm_tag", 0))
    if message.type != COLLECTIVE:
        op = "send" if message.type == SEND else "recv"
        return Node(op, size_bytes=size_bytes, peer=int(facts[needed]), tag=tag)
    if op is None:
        raise TraceError(f"node {message.id} has the unknown `comm_type` {facts[needed]}")
    return Node(op, size_bytes=size_bytes)


def _world_size(sources: dict[int, _RankFile], notes: list[str]) -> int:
    listed = [max(ranks) for source in sources.values() for ranks in source.groups.values()]
    peers = [task.node.peer for source in sources.values() for task in source.tasks.values()]
    world_size = checked_world_size(max(1, *sources, *listed, *peers) + 1)
    if not listed and len(sources) < world_size:
        notes.append(
            f"No world size is recorded, so it is {world_size}, the least that fits. "
            "Give the file of every rank."
        )
    return world_size


def _groups(
    sources: dict[int, _RankFile], world_size: int, notes: list[str]
) -> dict[int, dict[str, ProcessGroup]]:
    """Each rank's groups by name. Members that are not listed are the ranks that use the name."""
    users: dict[str, dict[int, None]] = defaultdict(dict)
    spans = set()
    for rank, source in sorted(sources.items()):
        for task in source.tasks.values():
            if task.node.op in COLLECTIVES:
                users[task.group_name][rank] = None
                if task.dimensions and not task.group_name:
                    spans.add(task.dimensions)
    if len(spans) > 1:
        raise TraceError(
            "its collectives span different network dimensions (`involved_dim`), whose sizes it "
            "does not give; name each group with `pg_name`, or import the text workload"
        )
    groups: dict[int, dict[str, ProcessGroup]] = defaultdict(dict)
    for name, ranks in users.items():
        is_known = name and len(sources) == world_size
        unlisted = tuple(ranks if is_known else range(world_size))
        for rank in ranks:
            listed = sources[rank].groups.get(name)
            groups[rank][name] = ProcessGroup(name, tuple(listed) if listed else unlisted)
            if not listed and not is_known:
                notes.append("Collectives whose group is not listed are taken to span all ranks.")
    return groups


def _graph(source: _RankFile, groups: dict[str, ProcessGroup], notes: list[str]) -> RankGraph:
    positions = {name: position for position, name in enumerate(groups)}
    is_captured = source.is_captured
    timeline = Timeline(0)
    ends: dict[int, Moment] = {}
    lanes: dict[object, Moment] = {}
    last_kernel = timeline.start
    busy = BusyMemory()
    call_memory: frozenset[Extent] = frozenset()  # a kernel may list only its call's inputs
    for identifier, dependencies in _in_order(source, is_captured, notes):
        task = source.tasks[identifier]
        node, before = task.node, [ends[earlier] for earlier in dependencies]
        if task.synchronises:
            before += [last_kernel, *busy.freed(task.memory)]
        elif task.lane == HOST:
            call_memory = task.memory or call_memory
        else:
            before += busy.freed(task.memory)
        if node.op == "compute":
            start = timeline.latest([*before, lanes.get(task.lane, timeline.start)])
            end = lanes[task.lane] = start.until(start.at_ns + node.duration_ns)
            last_kernel = last_kernel if task.lane == HOST else end
        elif node.op == "recv":
            # Chakra's sends do not wait for their receives, so these are posted at once.
            end = timeline.latest([*before, timeline.communicate(node, timeline.start, 0, 0)])
        else:
            if node.op not in POINT_TO_POINT:
                node = replace(node, group=positions[task.group_name])
            if node.op in ("broadcast", "reduce", "gather", "scatter"):
                notes.append("Chakra records no roots; each is its group's first rank.")
            if is_captured:
                before += [last_kernel, lanes.get(task.lane, last_kernel)]
            start = timeline.latest(before)
            end = timeline.communicate(node, start, 0, 0)
        if is_captured and node.op != "compute":
            busy.hold(task.memory | call_memory, end)
            call_memory = frozenset()
            if task.names_stream:
                lanes[task.lane] = end
        ends[identifier] = end
    if is_captured:
        notes.append(
            "Chakra's converter drops waits between streams. Each collective follows the kernel "
            "launched before it, and holds up the kernels that use its tensors or its stream."
        )
    timeline.end_iteration(timeline.latest(ends.values()))
    return RankGraph(timeline.nodes, list(groups.values()))


def _in_order(
    source: _RankFile, is_captured: bool, notes: list[str]
) -> Iterator[tuple[int, set[int]]]:
    """Each node with its dependencies, after all of them, and otherwise by id."""
    needs: dict[int, set[int]] = {}
    dependants: dict[int, list[int]] = defaultdict(list)
    absent = 0
    for identifier, task in source.tasks.items():
        named = task.data_dependencies + task.control_dependencies
        absent += sum(earlier not in source.tasks for earlier in named)
        # In a captured trace a control dependency names the calling operator, not an earlier one.
        named = task.data_dependencies if is_captured else named
        needs[identifier] = {other for other in named if other in source.tasks} - {identifier}
        for earlier in needs[identifier]:
            dependants[earlier].append(identifier)
    if absent:
        notes.append(f"{absent} dependencies name absent nodes and are ignored.")
    unmet = {identifier: len(earlier) for identifier, earlier in needs.items()}
    ready = sorted(identifier for identifier, count in unmet.items() if not count)
    while ready:
        identifier = heapq.heappop(ready)
        del unmet[identifier]
        yield identifier, needs[identifier]
        for later in dependants[identifier]:
            unmet[later] -= 1
            if not unmet[later]:
                heapq.heappush(ready, later)
    if unmet:
        raise TraceError(
            f"node {min(unmet)} of {source.path.name} waits on a cycle of dependencies"
        )
