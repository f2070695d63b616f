"""Leaving only operations that replay can pair up, each with its true counterparts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from traces.capture.merge.rank_file import Ranks
from traces.capture.records.entries import CollectiveOperation, Mark, Message, Operation
from traces.matching import UNKNOWN_RANK, Route, calls_by_route, collective_mismatch, route_of

# A rank numbers even the operations that it leaves out, so calls are matched within one number.
Number = tuple[str, int | None]  # the group and the sequence


def drop_unpaired(ranks: Ranks, members: Mapping[str, Sequence[int]]) -> list[str]:
    """Blank the operations whose counterpart is outside the capture: replay would wait for ever."""
    unpaired = [*_unpaired_collectives(ranks, members), *_unpaired_messages(ranks)]
    if not unpaired:
        return []
    dropped = {call for calls in unpaired for call in calls}
    for rank in ranks.values():
        for iteration in rank.iterations:
            iteration.entries = [
                Mark(id=entry.id, after=entry.after) if entry in dropped else entry
                for entry in iteration.entries
            ]
    return [f"Operations left out because only some of their ranks recorded them: {len(unpaired)}."]


def _unpaired_collectives(
    ranks: Ranks, members: Mapping[str, Sequence[int]]
) -> Iterator[Sequence[Operation]]:
    captured = {group: [rank for rank in own if rank in ranks] for group, own in members.items()}
    numbered: dict[Number, dict[int, list[Operation]]] = defaultdict(dict)
    for rank, file in ranks.items():
        for call in file.entries_of(CollectiveOperation):
            numbered[call.group, call.sequence][rank] = [call]
    for (group, _), calls_by_rank in numbered.items():
        if collective_mismatch(captured[group], calls_by_rank, attrgetter("sequence")):
            yield [call for calls in calls_by_rank.values() for call in calls]


def _unpaired_messages(ranks: Ranks) -> Iterator[Sequence[Operation]]:
    numbered: dict[Number, list[tuple[int, Message, Message]]] = defaultdict(list)
    for rank, message in _messages(ranks):
        numbered[message.group, message.sequence].append((rank, message, message))
    for messages in numbered.values():
        for (sender, receiver, _), calls in calls_by_route(messages).items():
            has_both_ends = sender in ranks and receiver in ranks
            if sender == UNKNOWN_RANK or (has_both_ends and calls.unmatched):
                yield calls.sends + calls.receives


def separate_tags(ranks: Ranks) -> None:
    """Replay pairs messages without regard to groups, so two groups cannot share a route."""
    messages = _messages(ranks)
    stride = 1 + max((message.tag for _, message in messages), default=0)
    groups: dict[Route, dict[str, int]] = defaultdict(dict)
    for rank, message in messages:
        sharing = groups[route_of(rank, message)]
        message.tag += stride * sharing.setdefault(message.group, len(sharing))


def _messages(ranks: Ranks) -> list[tuple[int, Message]]:
    return [(rank, message) for rank, file in ranks.items() for message in file.entries_of(Message)]
