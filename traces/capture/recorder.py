"""What one rank knows about its job, appended to its own file at every iteration.

The file is JSON lines: a header, then records with these keys.

    iteration, nodes, metrics   a stretch of that iteration; `optimizer` if such a step ended it
    restart                     marks are explicit from here: "drop" or "keep" what came before
    source                      [node, peer, sequence] of an any-source receive, once it is known
    profiled                    pieces of earlier stretches, with the profiler's times
    graph                       a CUDA graph was recorded in that iteration
    refusal                     why no true trace can be made of the job
    group, members              the global ranks of a process group
    describe, note              facts about the whole job
"""

import functools
import json
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from traces.capture.timeline import Entry, Timeline
from traces.graph import TraceError

FILE_FORMAT = "cc-testbed-rank-1"
FILE_PATTERN = "rank-*.jsonl"
WORLD_CHANNEL = "world"
BUCKET_REBUILD = "DDP bucket rebuild"
PROFILER_CLOCK = "torch.profiler"
GRAPH_OF_ITERATIONS = (
    "a CUDA graph holds several iterations; record one in each graph, or mark them with "
    "traces.capture.begin_iterations() and end_iteration()"
)

# A job that never ends an iteration must not fill its memory with nodes.
MAX_ITERATION_NODES = 250_000

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Params = ParamSpec("Params")
Result = TypeVar("Result")
Owner = TypeVar("Owner", bound="Recorder")


@dataclass(frozen=True)
class Window:
    """The iterations to keep."""

    skip_iterations: int = 0
    iterations: int | None = None
    use_profiler: bool = False  # time them as on a GPU, even without one

    def __post_init__(self) -> None:
        if self.skip_iterations < 0 or (self.iterations is not None and self.iterations < 1):
            raise TraceError("skip 0 or more iterations, and capture at least 1")

    def __contains__(self, iteration: int) -> bool:
        kept = iteration - self.skip_iterations
        return kept >= 0 and (self.iterations is None or kept < self.iterations)


def guarded(
    method: Callable[Concatenate[Owner, Params], Result],
) -> Callable[Concatenate[Owner, Params], Result | None]:
    """Run under the recorder's lock. A failure ends the capture, and the job goes on."""

    @functools.wraps(method)
    def run(recorder: Owner, /, *args: Params.args, **kwargs: Params.kwargs) -> Result | None:
        if recorder.closed:  # before the lock, which a forked child may find taken for ever
            return None
        with recorder.lock:
            try:
                return None if recorder.closed else method(recorder, *args, **kwargs)
            except Exception as error:
                recorder.give_up(error)
                return None

    return run


class Recorder:
    """Turns a rank's launches, waits and marks into records."""

    def __init__(self, path: Path, header: dict[str, Any], window: Window) -> None:
        self.lock = threading.RLock()
        self.closed = False
        self.timeline = Timeline()
        self.header = header
        self._window = window
        self._iteration = 0
        self._last_iteration: int | None = None
        self._stepped: set[int] = set()  # the optimisers that have stepped in this iteration
        self._explicit_marks = False
        self._pauses = 0
        self._repeating = False
        self._metrics: dict[str, float] = {}
        self._stated_by: set[str] = set()  # the functions that added time to this stretch
        self._notes: set[str] = set()
        self._sequences: Counter[tuple[Any, ...]] = Counter()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("xb", buffering=0)
        self._write(format=FILE_FORMAT, skip_iterations=window.skip_iterations, **header)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self._file.close()

    def give_up(self, error: Exception) -> None:
        print(f"cc-testbed: capture stopped, and the job goes on: {error!r}", file=sys.stderr)
        with suppress(OSError, ValueError):
            # Other errors' texts may hold paths, which a trace must not.
            reason = error if isinstance(error, TraceError) else type(error).__name__
            self._write(note=f"Capture stopped early ({reason}).")
        with suppress(Exception):
            self.close()
        self.closed = True

    @guarded
    def launch(self, entry: Entry, root: Entry | None = None) -> None:
        """An operation starts: from the program, or from a callback on the operation `root`."""
        if not self._pauses:
            self.timeline.count_before_launch()
        self._launch(entry, root)

    def _launch(self, entry: Entry, root: Entry | None = None) -> None:
        # An operation is numbered even when it is left out, to keep the ranks in step.
        if entry["op"] != "recv" or "peer" in entry:
            entry["sequence"] = self._next_sequence(entry)
        if self._pauses:
            return
        if root and "id" in root:
            self.timeline.follow(entry, root)
        else:
            self.timeline.launch(entry)
        if entry["id"] - self.timeline.taken_ids > MAX_ITERATION_NODES:
            raise TraceError(f"no iteration ended within {MAX_ITERATION_NODES} steps")

    @guarded
    def found_source(self, entry: Entry, peer: int) -> None:
        """An any-source receive has learnt who sent."""
        entry["peer"] = peer
        entry["sequence"] = self._next_sequence(entry)
        if "id" in entry:  # the node may have been written already
            self._write(source=[entry["id"], peer, entry["sequence"]])

    @guarded
    def count_time(self, loading: bool = False) -> None:
        """The program stops computing, or `loading` data, until `skip_time`."""
        self._count_time(loading)

    def _count_time(self, loading: bool = False) -> None:
        if not self._pauses:
            self.timeline.count_time(loading)

    @guarded
    def skip_time(self) -> None:
        self.timeline.skip_time()

    @guarded
    def join(self, *entries: Entry) -> None:
        """What follows needs the operations to have ended, and may be about to wait for them."""
        if recorded := [entry for entry in entries if "id" in entry]:
            self._count_time()
        for entry in recorded:
            self.timeline.join(entry, ended=False)

    @guarded
    def waited(self, entry: Entry) -> None:
        """The time since the last event went on waiting for the operation."""
        self.timeline.skip_time()
        if "id" in entry:
            self.timeline.join(entry, ended=True)

    @guarded
    def join_by_mark(self, entry: Entry) -> None:
        if "id" in entry:
            self.timeline.join_by_mark(entry)

    @guarded
    def wait_for_some(self, watched: Sequence[Entry], need: int, deadline_ns: int | None) -> None:
        """The receives start together, and the program waits for `need` or the deadline."""
        self.count_time()
        for entry in watched:
            self._launch(entry)
        if not self._pauses:
            watch = [entry["id"] for entry in watched]
            self.timeline.step(
                {"op": "wait", "watch": watch, "need": need, "deadline_ns": deadline_ns}
            )

    @guarded
    def begin_repeat(self) -> int:
        """Passes start. Returns what `end_repeat` needs to recognise them."""
        self.count_time()
        self.timeline.close_span()
        self._repeating = True
        return self.timeline.next_id

    @guarded
    def end_repeat(
        self, begun: int | None, entry: Entry, passes: int, max_passes: int | None, expected_ns: int
    ) -> None:
        self._repeating = False
        self.count_time()
        if self._pauses:
            return
        if self.timeline.next_id != begun or entry.get("id", -1) < self.timeline.taken_ids:
            self.note(
                "Some repeated passes replay at their captured count: they communicated, or "
                "overlapped an operation of an earlier iteration."
            )
            return
        pass_ns = passes and max(1, self.timeline.span_ns // passes)
        self.timeline.span_ns = 0
        self.timeline.step(
            {
                "op": "repeat",
                "duration_ns": pass_ns,
                "expected_ns": expected_ns,
                "watch": [entry["id"]],
                "max_passes": max_passes,
            }
        )

    @guarded
    def add_compute(self, duration_ns: int, function: str) -> None:
        if duration_ns and not self._pauses:
            self.timeline.span_ns += duration_ns
            self._stated_by.add(function)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._change_pauses(+1)
        try:
            yield
        finally:
            self._change_pauses(-1)

    @guarded
    def optimizer_stepped(self, optimizer: int) -> None:
        """An iteration lasts until an optimiser that has stepped in it is due again."""
        if not self._steps_end_iterations():
            return
        if optimizer in self._stepped:
            self._stepped.clear()
            self._iteration += 1
        self._stepped.add(optimizer)
        self._end_stretch(optimizer=optimizer)

    @guarded
    def begin_iterations(self) -> None:
        self._restart("drop")
        self._take()
        self._metrics.clear()
        self._stated_by.clear()
        self._between_stretches()
        self.timeline.skip_time()

    @guarded
    def end_iteration(self) -> None:
        if not self._explicit_marks:
            self._restart("drop" if self._window.skip_iterations else "keep")
        self._end_stretch(advance=1)

    @guarded
    def log_metrics(self, metrics: dict[str, float], previous: bool) -> None:
        if not previous:
            self._metrics.update(metrics)
        elif self._last_iteration is not None and self._last_iteration in self._window:
            self._write(iteration=self._last_iteration, nodes=[], metrics=metrics)

    @guarded
    def prepares_graph(self) -> None:
        # After an optimiser's step, the count moves on only when the next one is due.
        self._write(graph=self._iteration + (bool(self._stepped) and not self._explicit_marks))

    @guarded
    def replays_graph(self, optimizers: Sequence[int]) -> None:
        """A CUDA graph with steps of these optimisers is about to run."""
        if self._steps_end_iterations() and len(set(optimizers)) < len(optimizers):
            self._write(refusal=GRAPH_OF_ITERATIONS)
            raise TraceError(GRAPH_OF_ITERATIONS)

    @guarded
    def describe(self, facts: dict[str, Any]) -> None:
        self._write(describe=facts)

    @guarded
    def declare_group(self, channel: str, members: Sequence[int]) -> None:
        self._write(group=channel, members=members)

    @guarded
    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._write(note=text)

    @guarded
    def _change_pauses(self, change: int) -> None:
        self.count_time()
        self.timeline.skip_time()
        self._pauses += change

    def _steps_end_iterations(self) -> bool:
        return not (self._explicit_marks or self._pauses or self._repeating)

    def _restart(self, earlier: str) -> None:
        self._explicit_marks = True
        self._iteration = 0
        self._last_iteration = None
        self._write(restart=earlier)

    def _take(self) -> list[Entry]:
        self._count_time()
        return self.timeline.take()

    def _end_stretch(self, advance: int = 0, **facts: int) -> None:
        nodes = self._take()
        if self._iteration in self._window:
            for function in sorted(self._stated_by):
                self.note(f"Compute includes time that the job stated with {function}.")
            self._write(iteration=self._iteration, nodes=nodes, metrics=self._metrics, **facts)
        self._metrics.clear()
        self._stated_by.clear()
        self._last_iteration = self._iteration
        self._iteration += advance
        self._between_stretches()
        self.timeline.skip_time()

    def _between_stretches(self) -> None:
        """A subclass's chance to do work that is no part of any iteration."""

    def _next_sequence(self, entry: Entry) -> int:
        stream: tuple[Any, ...] = (entry["channel"],)
        if "peer" in entry:
            stream += (entry["op"], entry["peer"], entry["tag"])
        self._sequences[stream] += 1
        return self._sequences[stream]

    def _write(self, **record: Any) -> None:
        self._file.write(_encode(record).encode() + b"\n")
