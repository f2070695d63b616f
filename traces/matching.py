"""Which calls of different ranks are one operation.

The k-th collective of each member of a group is one collective. The k-th send and the k-th receive
on a route are one message. Capture's merge, the importers and replay all match ranks here, each
with its own kind of `Call`. Capture uses this, so it needs only the standard library.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

Call = TypeVar("Call")

UNKNOWN_RANK = -1  # the sender of an any-source receive that never ended


class SendOrReceive(Protocol):
    @property
    def op(self) -> str: ...
    @property
    def peer(self) -> int | None: ...
    @property
    def tag(self) -> int: ...


class Route(NamedTuple):
    sender: int
    receiver: int
    tag: int


def route_of(rank: int, message: SendOrReceive) -> Route:
    peer = UNKNOWN_RANK if message.peer is None else message.peer
    sender, receiver = (rank, peer) if message.op == "send" else (peer, rank)
    return Route(sender, receiver, message.tag)


@dataclass
class RouteCalls(Generic[Call]):
    """The calls at the two ends of a route, each in order."""

    sends: list[Call] = field(default_factory=list)
    receives: list[Call] = field(default_factory=list)

    @property
    def unmatched(self) -> Literal["send", "receive"] | None:
        """The kind of call that would wait for ever, if there is one."""
        if len(self.sends) == len(self.receives):
            return None
        return "send" if len(self.sends) > len(self.receives) else "receive"


def calls_by_route(
    messages: Iterable[tuple[int, SendOrReceive, Call]],
) -> dict[Route, RouteCalls[Call]]:
    """Bring sends and receives together. Each comes as its rank, itself, and the call to keep."""
    routes: dict[Route, RouteCalls[Call]] = defaultdict(RouteCalls)
    for rank, message, call in messages:
        calls = routes[route_of(rank, message)]
        (calls.sends if message.op == "send" else calls.receives).append(call)
    return dict(routes)


@dataclass(frozen=True)
class CollectiveMismatch:
    """Where a member of a group departs from the group's first member."""

    position: int  # among the group's collectives
    rank: int
    expected: object  # the signature of the first member's call; None if it makes no such call
    found: object  # the same for `rank`


def collective_mismatch(
    members: Sequence[int],
    calls_by_rank: Mapping[int, Sequence[Call]],
    signature: Callable[[Call], object],
) -> CollectiveMismatch | None:
    """The first departure, if the members' collectives do not all have the same signatures."""
    first_calls = calls_by_rank.get(members[0], ())
    expected = list(map(signature, first_calls))
    compared = {id(first_calls)}  # ranks that replay one captured rank share its list
    for rank in members[1:]:
        calls = calls_by_rank.get(rank, ())
        if id(calls) in compared:
            continue
        compared.add(id(calls))
        for position, (wanted, found) in enumerate(zip_longest(expected, map(signature, calls))):
            if wanted != found:
                return CollectiveMismatch(position, rank, wanted, found)
    return None
