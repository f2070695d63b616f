"""One rank's dependency graph, built as the program runs and timed by a given clock."""

import threading
from collections.abc import Iterable

from traces.capture.records.entries import Compute, Entry, Mark, Operation, Piece
from traces.capture.timing.clock import Clock

# Less than this between a launch and its wait is call overhead, and joins the next span.
SHORTEST_OVERLAP_NS = 50_000


class Timeline:
    """Compute spans chained in program order, with operations branching off and joining in."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.span_ns = 0
        self.counts_blocking = True  # until the job states its delays itself
        self.next_id = 0
        self.stretch_start_id = 0  # entries below it belong to stretches that have ended
        self.last_piece: Piece | None = None
        self._open_piece: list[Entry] = []
        self._awaited: list[int] = []  # in this piece
        self._stretch: list[Entry] = []  # its pieces that have ended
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
            self.step(Compute(duration_ns=self.span_ns))
            self.span_ns = 0

    def step(self, entry: Entry) -> None:
        """Add an entry that the program goes through."""
        self._add(entry, self._frontier)
        self._frontier = [entry.id]

    def launch(self, operation: Operation) -> None:
        """Add an entry that runs beside the program."""
        self.close_span()
        self._add(operation, self._frontier + self._side_waits.get(threading.get_ident(), [])[-1:])
        self._in_flight.add(operation.id)

    def expect_wait(self, operation: Operation, observed: bool) -> None:
        """If a wait for `operation` is sure to be `observed`, no other blocking is its doing."""
        if operation.is_recorded:
            (self._in_flight.discard if observed else self._in_flight.add)(operation.id)

    def follow(self, operation: Operation, root: Operation) -> None:
        """Add an operation that a callback on `root` launched. Who awaits `root` awaits it too."""
        chain = self._chains.setdefault(root.id, [root.id])
        self._add(operation, chain[-1:])
        chain.append(operation.id)
        self._wait_is_hidden |= self.clock.is_own_thread  # `root` had ended, so it runs inline
        if root.id in self._awaited:
            self._awaited.append(operation.id)
            self._frontier.append(operation.id)

    def join(self, operation: Operation, ended: bool) -> None:
        """Make what follows on this thread wait for `operation`, which may not have `ended` yet."""
        chain = self._chains.get(operation.id, [operation.id])
        self._awaited += chain
        self._in_flight.discard(operation.id)
        if not self.clock.is_own_thread:
            self._side_waits.setdefault(threading.get_ident(), []).extend(chain)
            self._wait_is_hidden = True
            return
        self._wait_is_hidden |= not ended
        if self.span_ns >= SHORTEST_OVERLAP_NS:
            self.close_span()
        self._frontier += chain

    def join_by_mark(self, operation: Operation) -> None:
        """The wait for `operation` cannot be seen, so it is at the piece's end at the latest."""
        self._awaited.append(operation.id)
        self._side_waits.setdefault(0, []).append(operation.id)

    def end_piece(self) -> None:
        """Add a mark that follows everything waited for."""
        self.close_span()
        # We cannot see when the program first needs another thread's result. This is the latest.
        self._frontier += [node for waits in self._side_waits.values() for node in waits]
        self._side_waits.clear()
        previous_mark = [self.last_piece.mark.id] if self.last_piece else []
        self.step(Mark(previous_mark=previous_mark, awaited=self._awaited))
        self.last_piece, self._open_piece, self._awaited = Piece(self._open_piece), [], []
        self._stretch += self.last_piece.entries

    def end_stretch(self) -> list[Entry]:
        """Hand over the stretch's entries, the last of them a mark."""
        self.end_piece()
        self._chains.clear()
        # What has gone unawaited for a whole stretch may never be awaited.
        self._in_flight = {id_ for id_ in self._in_flight if id_ >= self.stretch_start_id}
        self.stretch_start_id = self.next_id
        entries, self._stretch = self._stretch, []
        if not self.clock.is_own_thread:
            self.clock = self.clock.for_this_thread()
        return entries

    def _add(self, entry: Entry, after: Iterable[int]) -> None:
        entry.id, entry.after = self.next_id, list(after)
        self.next_id += 1
        self._open_piece.append(entry)
