"""Reading back what one rank wrote."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from traces.capture.recorder import FILE_FORMAT, PROFILER_CLOCK
from traces.capture.timeline import Entry
from traces.graph import TraceError

SIGNATURE = f'{{"format":"{FILE_FORMAT}"'.encode()


@dataclass
class Iteration:
    entries: list[Entry] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    last_optimizer: int | None = None  # whose step ended it; None if the job did


@dataclass
class RankFile:
    header: dict[str, Any]
    iterations: list[Iteration] = field(default_factory=list)
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    description: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sources: dict[int, dict[str, int]] = field(
        default_factory=dict
    )  # by an any-source receive's id
    profiled: dict[int, list[Entry]] = field(default_factory=dict)  # pieces, by their mark's id
    unprofiled: int = 0  # leading iterations of a GPU job that have only the host's times
    graph_iterations: list[int] = field(default_factory=list)  # in which CUDA graphs were recorded
    refusal: str | None = None


def read_header(path: Path) -> dict[str, Any] | None:
    """The first line of a rank's file, or None if `path` is something else."""
    with path.open("rb") as file:
        line = file.readline(1 << 20)
    if not (line.startswith(SIGNATURE) and line.endswith(b"\n")):
        return None
    try:
        header: dict[str, Any] = json.loads(line)
    except ValueError:
        raise TraceError(f"{path}: line 1 is damaged; copy the file again") from None
    return header


def read_rank(path: Path) -> RankFile:
    """The iterations that the rank completed."""
    with path.open("rb") as file:
        rank = RankFile(json.loads(file.readline()))
        for number, line in enumerate(file, 2):
            if not line.endswith(b"\n"):  # the job was killed while writing
                break
            try:
                _apply(json.loads(line), rank)
            except (ValueError, LookupError, TypeError):
                raise TraceError(f"{path}: line {number} is damaged; copy the file again") from None
    _use_profiled_pieces(rank)
    for iteration in rank.iterations:
        for entry in iteration.entries:
            entry.update(rank.sources.get(entry["id"], {}))
    # With several optimisers, the job may have stopped between their steps.
    endings = [iteration.last_optimizer for iteration in rank.iterations]
    if len(set(endings[:-1])) == 1 and len(endings) > 2 and endings[-1] != endings[0]:
        rank.iterations.pop()
    return rank


def _use_profiled_pieces(rank: RankFile) -> None:
    """Swap in the profiler's graphs, and stop at the first iteration that lacks one."""
    on_gpu = rank.description.get("clock") == PROFILER_CLOCK
    for position, iteration in enumerate(rank.iterations):
        entries: list[Entry] = []
        piece_start = 0
        for entry in iteration.entries:
            entries.append(entry)
            if entry.get("awaits_profile"):
                if entry["id"] not in rank.profiled:
                    del rank.iterations[position:]
                    return
                entries[piece_start:] = rank.profiled[entry["id"]]
            if entry["op"] == "mark":
                piece_start = len(entries)
        if on_gpu and not any("awaits_profile" in entry for entry in iteration.entries):
            rank.unprofiled = position + 1
        iteration.entries = entries


def _apply(record: dict[str, Any], rank: RankFile) -> None:
    if "iteration" in record:
        position = record["iteration"] - rank.header["skip_iterations"]
        if position == len(rank.iterations):
            rank.iterations.append(Iteration())
        iteration = rank.iterations[position]
        iteration.metrics.update(record["metrics"])
        if record["nodes"]:
            iteration.entries += record["nodes"]
            iteration.last_optimizer = record.get("optimizer")
    elif "restart" in record:
        earlier = rank.iterations if record["restart"] == "keep" else []
        rank.iterations, rank.graph_iterations = [], []
        # The stretches that optimiser steps ended were all part of the job's first iteration.
        for stretch in earlier:
            _apply({"iteration": 0, "nodes": stretch.entries, "metrics": stretch.metrics}, rank)
    elif "source" in record:
        node, peer, sequence = record["source"]
        rank.sources[node] = {"peer": peer, "sequence": sequence}
    elif "profiled" in record:
        rank.profiled.update({piece[-1]["id"]: piece for piece in record["profiled"]})
    elif "graph" in record:
        rank.graph_iterations.append(record["graph"] - rank.header["skip_iterations"])
    elif "refusal" in record:
        rank.refusal = record["refusal"]
    elif "group" in record:
        rank.groups[record["group"]] = tuple(record["members"])
    elif "describe" in record:
        rank.description.update(record["describe"])
    else:
        rank.notes.append(record["note"])
