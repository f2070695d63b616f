"""The lines of a rank's file, each one JSON object: a `Header`, and then `Record`s."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from traces.capture.records.entries import (
    Entry,
    Piece,
    entry_from_json,
    entry_to_json,
    piece_from_json,
    piece_to_json,
)

FILE_FORMAT = "cc-testbed-rank-1"
FILE_NAME = "rank-{rank}.jsonl"
SIGNATURE = f'{{"format":"{FILE_FORMAT}"'.encode()
PROFILER_CLOCK = "torch.profiler"  # the origin's "clock" once a rank takes its times from there

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class Header:
    skip_iterations: int
    run: str  # shared by all ranks of one start of the job
    launch: str  # shared by the ranks that one command started
    rank: int
    world_size: int
    origin: dict[str, str]

    @property
    def stands_for_all_ranks(self) -> bool:
        """On torch's fake back end, the other ranks never run."""
        return self.origin["backend"] == "fake"


@dataclass(frozen=True)
class Stretch:
    """A part of an iteration. With no entries, it only adds metrics."""

    iteration: int
    entries: list[Entry]
    metrics: dict[str, float]
    optimizer: int | None = None  # whose step ended it; None if the job did


@dataclass(frozen=True)
class Restart:
    """From here on the job marks its iterations itself, and they count from 0 again."""

    earlier: Literal["drop", "keep"]  # kept stretches are all part of the first iteration


@dataclass(frozen=True)
class SourceFound:
    """An any-source receive has learnt who sent."""

    receive_id: int
    peer: int
    sequence: int


@dataclass(frozen=True)
class ProfiledPieces:
    """Pieces of earlier stretches with the profiler's times. Their marks keep their ids."""

    pieces: list[Piece]


@dataclass(frozen=True)
class CudaGraphRecorded:
    iteration: int


@dataclass(frozen=True)
class GroupMembers:
    group: str
    members: list[int]  # global ranks


@dataclass(frozen=True)
class Description:
    """Fields of the trace that the job or its time source has stated."""

    pace_rank: int | None = None
    fixed_size_reason: str | None = None
    startup_iterations: int | None = None
    origin: dict[str, str] = field(default_factory=dict)

    def updated_by(self, later: "Description") -> "Description":
        return _description_from_json(_description_to_json(self) | _description_to_json(later))


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Refusal:
    reason: str  # why no true trace can be made of the job


Record = (
    Stretch
    | Restart
    | SourceFound
    | ProfiledPieces
    | CudaGraphRecorded
    | GroupMembers
    | Description
    | Note
    | Refusal
)


def to_line(record: Header | Record) -> bytes:
    return _encode(_to_json(record)).encode() + b"\n"


def header_from_line(line: bytes) -> Header:
    stored = json.loads(line)
    del stored["format"]
    return Header(**stored)


def record_from_line(line: bytes) -> Record:
    """A damaged line raises `ValueError`, `LookupError` or `TypeError`."""
    match stored := json.loads(line):
        case {"iteration": iteration, "nodes": nodes, "metrics": metrics}:
            entries = list(map(entry_from_json, nodes))
            return Stretch(iteration, entries, metrics, stored.get("optimizer"))
        case {"restart": earlier}:
            return Restart(earlier)
        case {"source": source}:
            return SourceFound(*source)
        case {"profiled": pieces}:
            return ProfiledPieces(list(map(piece_from_json, pieces)))
        case {"graph": iteration}:
            return CudaGraphRecorded(iteration)
        case {"group": group, "members": members}:
            return GroupMembers(group, members)
        case {"describe": facts}:
            return _description_from_json(facts)
        case {"note": text}:
            return Note(text)
        case {"refusal": reason}:
            return Refusal(reason)
    raise ValueError("not a record of a rank's file")


def _to_json(record: Header | Record) -> dict[str, Any]:
    match record:
        case Stretch(iteration, entries, metrics, optimizer):
            nodes = list(map(entry_to_json, entries))
            ending = {} if optimizer is None else {"optimizer": optimizer}
            return {"iteration": iteration, "nodes": nodes, "metrics": metrics, **ending}
        case Restart(earlier):
            return {"restart": earlier}
        case SourceFound(receive_id, peer, sequence):
            return {"source": [receive_id, peer, sequence]}
        case ProfiledPieces(pieces):
            return {"profiled": list(map(piece_to_json, pieces))}
        case CudaGraphRecorded(iteration):
            return {"graph": iteration}
        case GroupMembers(group, members):
            return {"group": group, "members": members}
        case Description():
            return {"describe": _description_to_json(record)}
        case Note(text):
            return {"note": text}
        case Refusal(reason):
            return {"refusal": reason}
        case Header():
            return {"format": FILE_FORMAT, **asdict(record)}


def _description_to_json(description: Description) -> dict[str, Any]:
    facts = asdict(description)
    origin = facts.pop("origin")
    return {name: fact for name, fact in facts.items() if fact is not None} | origin


def _description_from_json(facts: dict[str, Any]) -> Description:
    origin = dict(facts)
    return Description(
        pace_rank=origin.pop("pace_rank", None),
        fixed_size_reason=origin.pop("fixed_size_reason", None),
        startup_iterations=origin.pop("startup_iterations", None),
        origin=origin,
    )
