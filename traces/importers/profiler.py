"""PyTorch profiler (Kineto) JSON, one file per rank, read as a stream."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import ijson

from traces.activity import Activity, rank_activity
from traces.activity.sizes import integers
from traces.graph import Trace, TraceError
from traces.importers import files
from traces.importers.assembly import RankGraph, assemble, checked_world_size

# The profiler copies names into its strings unescaped.
BLANK_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)


@dataclass(frozen=True)
class _RankFile:
    path: Path
    info: dict[str, Any]  # `distributedInfo`
    events: str  # where the events are in the JSON


def read_profiles(paths: Sequence[Path]) -> Trace:
    notes: list[str] = []
    sources = _by_rank([_rank_file(path) for path in paths], notes)
    world_size = _world_size(sources, notes)
    activities = {rank: _activity(source, rank, world_size) for rank, source in sources.items()}
    notes += [note for activity in activities.values() for note in activity.notes]
    graphs = {rank: RankGraph(a.nodes, a.groups) for rank, a in activities.items()}
    try:
        trace = assemble(graphs, world_size, notes)
    except TraceError as error:
        raise TraceError(f"{paths[0]}: {error}") from None
    replayed = [activity for rank, activity in activities.items() if rank in trace.ranks]
    steps_ns = list(zip(*(activity.step_ns for activity in replayed), strict=True))
    metrics = {"measured_step_s": tuple(max(step) / 1e9 for step in steps_ns)}
    if len(replayed) > 1:
        # Ranks that enter a step early spend the difference waiting, which replay leaves out.
        metrics["measured_shortest_step_s"] = tuple(min(step) / 1e9 for step in steps_ns)
    origin = files.origin("PyTorch profiler", paths) | _hardware(sources[min(sources)])
    return replace(trace, metrics={**metrics}, origin=origin)


def _items(file: IO[bytes], prefix: str) -> Iterator[Any]:
    text = files.text(file)
    cleaned = SimpleNamespace(read=lambda size: text.read(size).encode().translate(BLANK_CONTROLS))
    try:
        yield from ijson.items(cleaned, prefix)
    except ijson.JSONError as error:
        reason = str(error).strip().splitlines()[0]
        raise TraceError(f"cut short or not JSON ({reason}); export or copy it again") from None


def _first(path: Path, prefix: str) -> Any:
    with files.reading(path) as file:
        return next(_items(file, prefix), None)


def _rank_file(path: Path) -> _RankFile:
    if files.head(path).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        return _RankFile(path, {}, "item")
    info = _first(path, "distributedInfo")
    return _RankFile(path, info if isinstance(info, dict) else {}, "traceEvents.item")


def _by_rank(sources: list[_RankFile], notes: list[str]) -> dict[int, _RankFile]:
    by_rank: dict[int, _RankFile] = {}
    for order, source in enumerate(sources):
        rank = source.info.get("rank")
        if not isinstance(rank, int):
            named = re.search(r"(?:rank|worker)[-_]?(\d+)", source.path.name)
            rank = int(named[1]) if named else order
            notes.append(
                "No rank is recorded, so it comes from the file's name or order. "
                "Start the profiler after `init_process_group`."
            )
        if by_rank.setdefault(rank, source) is not source:
            raise TraceError(
                f"{source.path}: it and {by_rank[rank].path.name} are both rank {rank}; "
                "give one file per rank, all of the same steps"
            )
    return dict(sorted(by_rank.items()))


def _world_size(sources: dict[int, _RankFile], notes: list[str]) -> int:
    stated = {str(s.info["world_size"]): s for s in sources.values() if "world_size" in s.info}
    source, *others = stated.values() or [sources[min(sources)]]
    with files.reading(source.path) as file:
        if others:
            raise TraceError(f"it and {others[0].path.name} are from jobs of different sizes")
        if stated:
            world_size = checked_world_size(source.info["world_size"])
        else:
            group_sizes = _items(file, f"{source.events}.args.Group size")
            world_size = checked_world_size(max(2, max(sources) + 1, *map(int, group_sizes)))
            notes.append(
                f"No world size is recorded, so it is {world_size}, the least that fits. "
                "Start the profiler after `init_process_group`."
            )
        if min(sources) < 0 or max(sources) >= world_size:
            raise TraceError(f"a rank lies outside its job of {world_size} ranks")
    return world_size


def _activity(source: _RankFile, rank: int, world_size: int) -> Activity:
    group_ranks = {
        str(group.get("pg_name")): integers(group.get("ranks", ""))
        for group in source.info.get("pg_config") or ()
        if isinstance(group, dict)
    }
    with files.reading(source.path) as file:
        events = _items(file, source.events)
        return rank_activity(events, rank=rank, world_size=world_size, group_ranks=group_ranks)


def _hardware(source: _RankFile) -> dict[str, str]:
    facts = {"backend": source.info.get("backend"), "nccl": source.info.get("nccl_version")}
    # Looking for a key that is absent would read the whole file.
    if re.search(rb'"deviceProperties":\s*\[\s*\{', files.head(source.path)):
        facts["hardware"] = _first(source.path, "deviceProperties.item.name")
    return {name: str(value) for name, value in facts.items() if value}
