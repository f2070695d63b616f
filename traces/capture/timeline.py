"""One rank's dependency graph, built as the program runs and timed on the host."""

import threading
from collections.abc import Iterable
from typing import Any

from traces.capture.clock import ProgramClock

# The fields of a `traces.graph.Node`, plus an `id` that `after` and `watch` refer to. A message
# also has a `channel` and a `sequence` number, by which the merge finds its counterparts.
Entry = dict[str, Any]
Piece = list[Entry]  # ends with its mark

# Less than this between a launch and its wait is call overhead, and joins the next span.
SHORTEST_OVERLAP_NS = 50_000


class Timeline:
    """Compute spans chained in program order, with operations branching off and joining in."""

    def __init__(self) -> None:
        self.clock = ProgramClock()
        self.span_ns = 0
        self.counts_blocking = True  # until the job states its delays itself
        self.next_id = 0
        self.taken_ids = 0  # nodes below this id belong to stretches that have ended
        self.last_piece: list[Entry] = []  # the nodes up to the latest mark, from the one before
        self._piece: list[Entry] = []
        self._awaited: list[int] = []  # in this piece
        self._entries: list[Entry] = []
        self._frontier: list[int] = []  # what the program's next step comes after
        self._chains: dict[int, list[int]] = {}  # an operation, then those its callbacks launched
        self._side_waits: dict[int, list[int]] = {}  # what each other thread has waited for
        self._in_flight: set[int] = set()  # those that the program could wait for unobserved
        self._wait_is_hidden = False  # the program may be waiting for an operation, unobserved

    def count_time(self, loading: bool = False) -> None:
        """Add the time since the last event to the open span.

        Blocking counts too, unless the network may be the reason. It is not if `loading` data.
        """
        self.span_ns += self.clock.lap_ns()
        blocked_ns = self.clock.blocked_lap_ns()
        if blocked_ns and self.counts_blocking:
            on_network = self._wait_is_hidden or self._in_flight
            if loading or (self.clock.sees_queuing and not on_network):
                self.span_ns += blocked_ns
        if self._wait_is_hidden and self.clock.is_own_thread:
            self._wait_is_hidden = False

    def count_before_launch(self) -> None:
        """As `count_time`. In a run of launches, blocking is costly to look into and can wait."""
        if self._in_flight and not self._wait_is_hidden:
            self.span_ns += self.clock.lap_ns()
        else:
            self.count_time()

    def skip_launch(self) -> None:
        """Leave out the CPU time of the call, which is the back end's and capture's."""
        if self.clock.is_own_thread:
            self.clock.lap_ns()

    def skip_time(self) -> None:
        """Leave out the time since the last event: it went on the network or on capture."""
        if self.clock.is_own_thread:
            self.clock.lap_ns()
            self.clock.blocked_lap_ns()

    def close_span(self) -> None:
        if self.span_ns:
            self.step({"op": "compute", "duration_ns": self.span_ns})
            self.span_ns = 0

    def step(self, entry: Entry) -> None:
        """Add a node that the program goes through."""
        self._add(entry, self._frontier)
        self._frontier = [entry["id"]]

    def launch(self, entry: Entry) -> None:
        """Add a node that runs beside the program."""
        self.close_span()
        self._add(entry, self._frontier + self._side_waits.get(threading.get_ident(), [])[-1:])
        self._in_flight.add(entry["id"])

    def expect_wait(self, entry: Entry, observed: bool) -> None:
        """If a wait for `entry` is sure to be `observed`, no other blocking is its doing."""
        if "id" in entry:
            (self._in_flight.discard if observed else self._in_flight.add)(entry["id"])

    def follow(self, entry: Entry, root: Entry) -> None:
        """Add an operation that a callback on `root` launched. Who awaits `root` awaits it too."""
        chain = self._chains.setdefault(root["id"], [root["id"]])
        self._add(entry, chain[-1:])
        chain.append(entry["id"])
        self._wait_is_hidden |= self.clock.is_own_thread  # `root` had ended, so it runs inline
        if root["id"] in self._awaited:
            self._awaited.append(entry["id"])
            self._frontier.append(entry["id"])

    def join(self, entry: Entry, ended: bool) -> None:
        """Make what follows on this thread wait for `entry`, which may not have `ended` yet."""
        chain = self._chains.get(entry["id"], [entry["id"]])
        self._awaited += chain
        self._in_flight.discard(entry["id"])
        if not self.clock.is_own_thread:
            self._side_waits.setdefault(threading.get_ident(), []).extend(chain)
            self._wait_is_hidden = True
            return
        self._wait_is_hidden |= not ended
        if self.span_ns >= SHORTEST_OVERLAP_NS:
            self.close_span()
        self._frontier += chain

    def join_by_mark(self, entry: Entry) -> None:
        """The wait for `entry` cannot be seen, so it is at the piece's end at the latest."""
        self._awaited.append(entry["id"])
        self._side_waits.setdefault(0, []).append(entry["id"])

    def mark(self) -> None:
        """End a piece with a node that takes no time and follows everything waited for."""
        self.close_span()
        # Where the program needs another thread's result cannot be seen; it is here at the latest.
        self._frontier += [node for waits in self._side_waits.values() for node in waits]
        self._side_waits.clear()
        since = [mark["id"] for mark in self.last_piece[-1:]]
        self.step({"op": "mark", "since": since, "awaited": self._awaited})
        self.last_piece, self._piece, self._awaited = self._piece, [], []
        self._entries += self.last_piece

    def take(self) -> list[Entry]:
        """Hand over the nodes so far, the last of them a mark."""
        self.mark()
        self._chains.clear()
        # What has gone unawaited for a whole stretch may never be awaited.
        self._in_flight = {id_ for id_ in self._in_flight if id_ >= self.taken_ids}
        self.taken_ids = self.next_id
        entries, self._entries = self._entries, []
        if not self.clock.is_own_thread:
            self.clock = ProgramClock()
        return entries

    def _add(self, entry: Entry, after: Iterable[int]) -> None:
        entry.update(id=self.next_id, after=list(after))
        self.next_id += 1
        self._piece.append(entry)
