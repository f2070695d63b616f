"""One rank's graph as capture records it. The merge turns entries into a trace's nodes.

A *piece* is a run of entries that ends with a `Mark`; the profiler retimes whole pieces. A
*stretch* is the pieces up to an optimiser step or an iteration's end, and is written at once.
"""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Literal

from traces.graph import COLLECTIVES, POINT_TO_POINT, Op

NOT_RECORDED = -1  # the id of an operation that is not in the graph, as inside `unrecorded`
WORLD_GROUP = "world"
BUCKET_REBUILD = "DDP bucket rebuild"  # names the operations by which DDP ends its start-up

# What carries out an operation on GPU tensors:
#   nccl     a kernel; waiting for it orders streams and leaves the host free
#   local    nothing, as NCCL has no one to talk to
#   staged   another back end, through the host
Carrier = Literal["nccl", "local", "staged"]


@dataclass(kw_only=True, eq=False)
class Entry:
    id: int = NOT_RECORDED
    after: list[int] = field(default_factory=list)  # ids


@dataclass(kw_only=True, eq=False)
class Compute(Entry):
    op: ClassVar[Op] = "compute"
    duration_ns: int


@dataclass(kw_only=True, eq=False)
class Operation(Entry):
    """A call to `torch.distributed`. The merge finds its counterparts by `group` and `sequence`."""

    op: Op
    size_bytes: int
    group: str  # a name for the process group that all its members agree on
    sequence: int | None = None  # counts a group's collectives, or the messages of one route
    carrier: Carrier | None = None  # None if its tensors are on the host
    name: str = ""

    @property
    def is_recorded(self) -> bool:
        return self.id != NOT_RECORDED


@dataclass(kw_only=True, eq=False)
class CollectiveOperation(Operation):
    root: int = 0  # position within the group
    split_bytes: list[int] | None = None  # of an uneven all_to_all


@dataclass(kw_only=True, eq=False)
class Message(Operation):
    """A send or a receive."""

    tag: int
    peer: int | None = None  # global rank; None until an any-source receive has ended


@dataclass(kw_only=True, eq=False)
class Wait(Entry):
    """Ends when `need` of `watch` have ended (0: all), or at the deadline."""

    op: ClassVar[Op] = "wait"
    watch: list[int]
    need: int
    deadline_ns: int | None


@dataclass(kw_only=True, eq=False)
class Repeat(Entry):
    """Passes of compute, until all of `watch` have ended."""

    op: ClassVar[Op] = "repeat"
    watch: list[int]
    duration_ns: int  # of one pass; 0 if none ran
    expected_ns: int = 0  # of one pass, as the job stated it
    max_passes: int | None


@dataclass(kw_only=True, eq=False)
class Mark(Entry):
    """Takes no time, and only passes on what it comes after."""

    op: ClassVar[str] = "mark"
    previous_mark: list[int] = field(default_factory=list)  # its id, unless this is the first
    awaited: list[int] = field(default_factory=list)  # what the job waited for in this piece
    awaits_profile: bool = False  # a later record gives this piece its profiled graph


@dataclass(frozen=True)
class Piece:
    entries: list[Entry]

    @property
    def mark(self) -> Mark:
        last = self.entries[-1]
        if not isinstance(last, Mark):
            raise ValueError("a piece must end with a mark")
        return last

    @property
    def operations(self) -> list[Operation]:
        return [entry for entry in self.entries if isinstance(entry, Operation)]


_KIND_BY_OP: dict[str, type[Entry]] = {
    **{kind.op: kind for kind in (Compute, Wait, Repeat, Mark)},
    **dict.fromkeys(COLLECTIVES, CollectiveOperation),
    **dict.fromkeys(POINT_TO_POINT, Message),
}
# Rank files keep the keys that their format was released with.
_KEY_BY_FIELD = {"group": "channel", "carrier": "via", "previous_mark": "since"}
_FIELD_BY_KEY = {key: name for name, key in _KEY_BY_FIELD.items()}


def _stored_fields(kind: type[Entry]) -> list[tuple[str, str, object]]:
    """Each field's name, its key in a file, and the value that is left out of a file."""
    stored = [(f.name, _KEY_BY_FIELD.get(f.name, f.name), f.default) for f in fields(kind)]
    return stored if issubclass(kind, Operation) else [("op", "op", MISSING), *stored]


_STORED_FIELDS = {kind: _stored_fields(kind) for kind in _KIND_BY_OP.values()}


def entry_to_json(entry: Entry) -> dict[str, Any]:
    return {
        key: value
        for name, key, default in _STORED_FIELDS[type(entry)]
        if (value := getattr(entry, name)) != default
    }


def entry_from_json(stored: dict[str, Any]) -> Entry:
    kind = _KIND_BY_OP[stored["op"]]
    values = {_FIELD_BY_KEY.get(key, key): value for key, value in stored.items()}
    if not issubclass(kind, Operation):
        del values["op"]
    return kind(**values)


def piece_to_json(piece: Piece) -> list[dict[str, Any]]:
    return list(map(entry_to_json, piece.entries))


def piece_from_json(stored: list[dict[str, Any]]) -> Piece:
    return Piece(list(map(entry_from_json, stored)))
