"""From the ranks' files to one trace. Ranks are aligned by counting, never by their clocks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from statistics import fmean, median
from typing import Any

from traces.capture.rank_file import RankFile, read_header, read_rank
from traces.capture.recorder import BUCKET_REBUILD, FILE_PATTERN, WORLD_CHANNEL
from traces.capture.timeline import Entry
from traces.checks import check_trace
from traces.graph import COLLECTIVES, POINT_TO_POINT, Group, Node, Trace, TraceError

# Compilation and other lazy work show as an early iteration far longer than the rest.
LAZY_START_ITERATIONS = 4
LAZY_START_RATIO = 10

NO_ITERATION = (
    "an iteration ends at an optimiser step or at traces.capture.end_iteration(), and every rank "
    "needs one"
)
NO_PROFILED_ITERATION = (
    "no iteration has GPU times. The profiler starts once an iteration has ended outside the "
    "backward pass, so capture at least two, or call traces.capture.begin_iterations()."
)
_COPIED_FIELDS = ("duration_ns", "size_bytes", "root", "peer", "deadline_ns", "max_passes", "name")

Ranks = dict[int, RankFile]


def rank_headers(folder: str | PathLike[str]) -> dict[Path, dict[str, Any]]:
    """The header of every rank file under `folder`."""
    paths = sorted(Path(folder).rglob(FILE_PATTERN))
    return {path: header for path in paths if (header := read_header(path))}


def is_rank_folder(path: str | PathLike[str]) -> bool:
    """Whether `path` is a folder that holds files written by a capture's ranks."""
    return Path(path).is_dir() and bool(rank_headers(path))


def merge_ranks(folder: str | PathLike[str]) -> Trace:
    """The iterations that all ranks of the one run under `folder` completed."""
    try:
        trace = _merge(_read_run(Path(folder)))
        check_trace(trace)
    except TraceError as error:
        raise TraceError(f"{folder}: {error}") from None
    return trace


def _read_run(folder: Path) -> Ranks:
    headers = rank_headers(folder)
    if not headers:
        raise TraceError("it holds no rank file of a capture")
    runs = sorted({header["run"] for header in headers.values()})
    if len(runs) > 1:
        raise TraceError(f"it holds several runs; name the folder of one: {', '.join(runs)}")
    # Of two copies of a rank's file, the longer is the later.
    by_size = sorted(headers, key=lambda path: path.stat().st_size)
    paths = {headers[path]["rank"]: path for path in by_size}
    header = headers[by_size[0]]
    missing = [rank for rank in range(header["world_size"]) if rank not in paths]
    if missing and header["origin"]["backend"] != "fake":
        raise TraceError(
            f"{len(missing)} of {header['world_size']} ranks are missing, from rank {missing[0]}; "
            "copy every node's folder into this one"
        )
    if len({header["skip_iterations"] for header in headers.values()}) > 1:
        raise TraceError("its ranks skipped different iterations; give every node the same options")
    return {rank: read_rank(paths[rank]) for rank in sorted(paths)}


def _merge(ranks: Ranks) -> Trace:
    for number, rank in ranks.items():
        if rank.refusal:
            raise TraceError(f"rank {number}: {rank.refusal}")
    notes = [note for rank in ranks.values() for note in rank.notes]
    notes += _keep_common_iterations(ranks)
    first = ranks[min(ranks)]
    members = {WORLD_CHANNEL: tuple(range(first.header["world_size"]))}
    for rank in ranks.values():
        members |= rank.groups
    notes += _drop_unpaired(ranks, members)
    notes += _time_empty_repeats(ranks)
    _separate_tags(ranks)
    used = {entry["channel"] for _, entry in _entries(ranks) if entry["op"] in COLLECTIVES}
    channels = [channel for channel in members if channel in used | {WORLD_CHANNEL}]
    positions = {channel: position for position, channel in enumerate(channels)}
    stated = {
        name: fact for rank in reversed(ranks.values()) for name, fact in rank.description.items()
    }
    startup = _startup_iterations(ranks, stated.pop("startup_iterations", None))
    if unprofiled := max(rank.unprofiled for rank in ranks.values()):
        if unprofiled >= len(first.iterations):
            raise TraceError(" ".join([NO_PROFILED_ITERATION, *dict.fromkeys(notes)]))
        notes.append(f"Iterations that ran before the profiler, with host times: {unprofiled}.")
        startup = max(startup, unprofiled)
    if startup >= len(first.iterations):
        startup = len(first.iterations) - 1
        notes.append("The capture ended during start-up, so its last iteration stands for all.")
    return Trace(
        world_size=first.header["world_size"],
        groups=tuple(Group((members[channel],)) for channel in channels),
        ranks={number: _nodes(rank, positions) for number, rank in ranks.items()},
        startup_iterations=startup,
        pace_rank=stated.pop("pace_rank", None),
        fixed_size_reason=stated.pop("fixed_size_reason", None),
        metrics=_mean_metrics(ranks),
        origin=_origin(ranks) | stated,
        notes=tuple(dict.fromkeys(notes)),
    )


def _entries(ranks: Ranks) -> Iterator[tuple[int, Entry]]:
    for number, rank in ranks.items():
        for iteration in rank.iterations:
            for entry in iteration.entries:
                yield number, entry


def _keep_common_iterations(ranks: Ranks) -> list[str]:
    counts = {number: len(rank.iterations) for number, rank in ranks.items()}
    shortest = min(counts, key=counts.__getitem__)
    fewest, most = counts[shortest], max(counts.values())
    if fewest == 0:
        skipped = ranks[shortest].header["skip_iterations"]
        cause = f" after the {skipped} skipped" if skipped else f": {NO_ITERATION}"
        raise TraceError(f"rank {shortest} completed no iteration{cause}")
    for rank in ranks.values():
        del rank.iterations[fewest:]
    if most == fewest:
        return []
    return [f"Ranks completed from {fewest} to {most} iterations; the first {fewest} are kept."]


def _route(rank: int, entry: Entry) -> tuple[int, int, int]:
    """Source, destination and tag. An any-source receive that never ended has source -1."""
    peer = entry.get("peer", -1)
    return (rank, peer, entry["tag"]) if entry["op"] == "send" else (peer, rank, entry["tag"])


def _drop_unpaired(ranks: Ranks, members: dict[str, tuple[int, ...]]) -> list[str]:
    """Blank the operations whose counterpart is outside the capture: replay would wait for ever."""
    captured = {channel: len(ranks.keys() & set(group)) for channel, group in members.items()}
    operations: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
    for rank, entry in _entries(ranks):
        if "channel" in entry:
            route = _route(rank, entry) if entry["op"] in POINT_TO_POINT else None
            operations[entry["channel"], entry.get("sequence"), route].append(entry)
    dropped = 0
    for (channel, _, route), entries in operations.items():
        if route is None:
            expected = captured[channel]
        else:
            expected = sum(end in ranks or end < 0 for end in route[:2])
        if len(entries) < expected or (route and route[0] < 0):
            dropped += 1
            for entry in entries:
                entry["op"] = "mark"
    if not dropped:
        return []
    return [f"Operations left out because only some of their ranks recorded them: {dropped}."]


def _time_empty_repeats(ranks: Ranks) -> list[str]:
    """A repeat that ran no pass must still be able to run some on a slower network."""
    repeats = [(rank, entry) for rank, entry in _entries(ranks) if entry["op"] == "repeat"]
    timed_ns: dict[int, list[int]] = defaultdict(list)
    for rank, entry in repeats:
        if entry["duration_ns"]:
            timed_ns[rank].append(entry["duration_ns"])
    typical_ns = {rank: round(median(own)) for rank, own in timed_ns.items()}
    others_ns = round(median(typical_ns.values())) if typical_ns else 0
    notes = []
    for rank, entry in repeats:
        own_ns = entry["duration_ns"] or typical_ns.get(rank) or entry.get("expected_ns")
        entry["duration_ns"] = own_ns or others_ns or 1
        if own_ns or entry["max_passes"] == 0:
            continue
        if others_ns:
            notes.append("A rank never fitted a pass into its overlap; it takes the others' time.")
        else:
            entry["max_passes"] = 0
            notes.append(
                "No rank fitted a pass into its overlap, so none is replayed; give `repeat_until` "
                "a `pass_s`."
            )
    return notes


def _separate_tags(ranks: Ranks) -> None:
    """Replay pairs messages without regard to groups, so two groups cannot share a route."""
    messages = [(rank, entry) for rank, entry in _entries(ranks) if entry["op"] in POINT_TO_POINT]
    stride = 1 + max((entry["tag"] for _, entry in messages), default=0)
    channels: dict[tuple[int, int, int], dict[str, int]] = defaultdict(dict)
    for rank, entry in messages:
        sharing = channels[_route(rank, entry)]
        entry["tag"] += stride * sharing.setdefault(entry["channel"], len(sharing))


def _nodes(rank: RankFile, groups: dict[str, int]) -> tuple[Node, ...]:
    nodes: list[Node] = []
    kept: dict[int, int] = {}  # positions by id
    inherited: dict[int, tuple[int, ...]] = {}  # a blank entry stands for what it came after
    for iteration in rank.iterations:
        for entry in iteration.entries:
            after = tuple(sorted({at for id_ in entry["after"] for at in inherited.get(id_, ())}))
            if entry is iteration.entries[-1]:
                nodes.append(Node("iteration_end", after))
                continue
            watch = tuple(kept[id_] for id_ in entry.get("watch", ()) if id_ in kept)
            if entry["op"] == "mark" or ("watch" in entry and not watch):
                inherited[entry["id"]] = after
                continue
            kept[entry["id"]] = len(nodes)
            inherited[entry["id"]] = (len(nodes),)
            nodes.append(
                Node(
                    entry["op"],
                    after,
                    group=groups[entry["channel"]] if entry["op"] in COLLECTIVES else 0,
                    split_bytes=tuple(entry.get("split_bytes", ())),
                    tag=entry.get("tag", 0),
                    watch=watch,
                    need=min(entry.get("need", 0), len(watch)),
                    **{name: entry[name] for name in _COPIED_FIELDS if name in entry},
                )
            )
    return tuple(nodes)


def _startup_iterations(ranks: Ranks, stated: int | None) -> int:
    skipped: int = ranks[min(ranks)].header["skip_iterations"]
    if stated is not None:
        return max(0, stated - skipped)
    startup = 0 if skipped else 1
    for rank in ranks.values():
        # A job that records CUDA graphs again and again does so as part of its work.
        warm_up = [at + 1 for at in rank.graph_iterations if at < len(rank.iterations) / 2]
        startup = max([startup, *warm_up])
        compute_ns = [
            sum(entry.get("duration_ns", 0) for entry in iteration.entries)
            for iteration in rank.iterations
        ]
        usual_ns = median(compute_ns)
        early = rank.iterations[: max(0, LAZY_START_ITERATIONS - skipped)]
        for position, iteration in enumerate(early):
            rebuilds = any(entry.get("name") == BUCKET_REBUILD for entry in iteration.entries)
            # A job that marks its own iterations may well mean them to differ.
            unmarked = iteration.last_optimizer is not None
            if rebuilds or (unmarked and compute_ns[position] > LAZY_START_RATIO * usual_ns):
                startup = max(startup, position + 1)
    return startup


def _mean_metrics(ranks: Ranks) -> dict[str, tuple[float | None, ...]]:
    count = len(ranks[min(ranks)].iterations)
    given: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in range(count)])
    for rank in ranks.values():
        for position, iteration in enumerate(rank.iterations):
            for name, value in iteration.metrics.items():
                given[name][position].append(value)
    return {name: tuple(map(_finite_mean, values)) for name, values in given.items()}


def _finite_mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values and all(map(math.isfinite, values)) else None


def _origin(ranks: Ranks) -> dict[str, str]:
    """The first rank's command, and every distinct value of the rest."""
    values: dict[str, list[str]] = defaultdict(list)
    for rank in ranks.values():
        for name, value in rank.header["origin"].items():
            values[name].append(value)
    origin = {name: "; ".join(dict.fromkeys(given)) for name, given in values.items()}
    return origin | {"command": ranks[min(ranks)].header["origin"]["command"]}
