"""Name the operation behind each NCCL kernel of a profile, or refuse the profile.

Capture's spans are numbered, and each has facts:

    step     a piece of the timeline; true if its times are wanted
    call     the id of the operation launched in it; `blocks` if the call lasts until that ends
    graph    a CUDA graph is launched: for each NCCL kernel in it, the ids that it carries
    wait     the ids waited for; `blocks` if the host is known to stand still meanwhile
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from traces.activity.events import DEVICE_CATEGORIES, RUNTIME_CATEGORIES, communicates
from traces.capture.timeline import Entry
from traces.graph import TraceError

Event = dict[str, Any]  # in Chrome's format, with times in microseconds
Facts = dict[str, Any]

SPAN_PREFIX = "cc-testbed#"
STEP_NAME = "ProfilerStep#"
# Waiting for NCCL takes a few microseconds, unless TORCH_NCCL_BLOCKING_WAIT or a timeout is set.
BLOCKING_WAIT_US = 200

LOST_NOTE = "Some NCCL kernels outlasted their profile, so they take no place on their stream."
GRAPH_NOTE = "Inside a CUDA graph, waits between streams are inferred from timing."
WITHOUT_GRAPHS = "capture the job with CUDA graphs off"

by_start = itemgetter("ts")


def label_of(id_: int) -> str:
    return f"operation {id_}"


class LabelledProfile:
    """`events` as `rank_activity` takes them, with a label for each operation and blocking wait."""

    def __init__(
        self,
        events: Iterable[Event],
        facts: Sequence[Facts],
        operations: Mapping[int, Entry],
        has_other_threads: bool,
    ) -> None:
        self.events: list[Event] = []
        self.waits: dict[str, list[int]] = {}  # by label, the ids waited for
        self.notes: list[str] = []
        self.saw_cuda = False
        self._operations = operations
        self._has_other_threads = has_other_threads
        self._spans: list[Event] = []
        self._launches: list[Event] = []  # of kernels that communicate, or that are missing
        self._end_us: dict[int, float] = {}  # of each operation's kernel
        self._sort(events, facts)
        self._steps = [span for span in self._spans if "step" in span]
        self._threads = {span["tid"] for span in self._spans}
        self.events += [{**step, "name": STEP_NAME} for step in self._steps]
        self._label_calls()
        for span in self._spans:
            if "wait" in span:
                self._label_wait(span)

    def _sort(self, events: Iterable[Event], facts: Sequence[Facts]) -> None:
        kernels: dict[int, list[Event]] = defaultdict(list)  # the communicating ones, by launch
        launches = []
        for event in events:
            category, name = event.get("cat", "").lower(), event.get("name", "")
            if category == "user_annotation" and name.startswith(SPAN_PREFIX):
                self._spans.append(event | facts[int(name.removeprefix(SPAN_PREFIX))])
            elif category in DEVICE_CATEGORIES:
                self.events.append(event)
                launched = kernels[event["args"]["correlation"]]
                if communicates(name, direct=True):
                    event["args"]["labels"] = []
                    launched.append(event)
            elif category in RUNTIME_CATEGORIES:
                self.events.append(event)
                self.saw_cuda = True
                if "LaunchKernel" in name or "GraphLaunch" in name:
                    launches.append(event)
            elif category == "cuda_sync":
                self.events.append(event)
        self._spans.sort(key=by_start)
        for launch in sorted(launches, key=by_start):
            found = kernels.get(launch["args"]["correlation"])
            if found != []:
                launch["kernels"] = found or []
                self._launches.append(launch)

    def _label_calls(self) -> None:
        calls = [span for span in self._spans if "call" in span or "graph" in span]
        loose = self._enclose_launches(calls)
        batches: dict[Any, list[int]] = defaultdict(list)  # by thread: calls yet to be launched
        for event in sorted(calls + loose, key=by_start):
            if "graph" in event:
                self._label_graph(event)
            elif "call" not in event:
                self._label_batch(event, batches.pop(event["tid"], []))
            elif entry := self._operations.get(event["call"]):
                self._add_label(event, entry, event["dur"])
                if "launched" in event:
                    self._assign(event["launched"], [entry["id"]])
                elif entry.get("via") == "nccl":
                    batches[event["tid"]].append(entry["id"])
        for entry in (self._operations[id_] for ids in batches.values() for id_ in ids):
            if entry["size_bytes"]:
                raise TraceError(
                    f"the profile has no NCCL kernel for a call to {entry['op']}; capture the job "
                    "with NCCL's default kernels and no other GPU profiler attached"
                )

    def _enclose_launches(self, calls: list[Event]) -> list[Event]:
        """Give calls the kernels `launched` inside them, and return the other launches."""
        by_thread: dict[Any, list[Event]] = defaultdict(list)
        for call in calls:
            by_thread[call["tid"]].append(call)
        loose = []
        for launch in self._launches:
            # A non-blocking communicator launches from a thread of NCCL's, while the call waits.
            is_nccls = launch["tid"] not in self._threads and not self._has_other_threads
            if around := _around(calls if is_nccls else by_thread[launch["tid"]], launch["ts"]):
                around.setdefault("launched", []).extend(launch["kernels"])
                launch["tid"] = around["tid"]
            else:
                loose.append(launch)
        return loose

    def _label_batch(self, launch: Event, ids: list[int]) -> None:
        """A batch, such as batch_isend_irecv, launches its kernel after its last call."""
        in_graph = "Graph" in launch["name"]
        if ids and not in_graph:
            self._assign(launch["kernels"], ids)
            return
        step = _around(self._steps, launch["ts"])
        excused = self._has_other_threads and launch["tid"] not in self._threads
        if launch["kernels"] and step and step["step"] and not excused:
            cause = (
                f"a CUDA graph whose calls were not seen; begin earlier, or {WITHOUT_GRAPHS}"
                if in_graph
                else "outside torch.distributed, where capture cannot see sizes and ranks"
            )
            raise TraceError(f"{launch['kernels'][0]['name'][:40]} communicates from {cause}")

    def _label_graph(self, span: Event) -> None:
        entries = [self._operations.get(id_) for ids in span["graph"] for id_ in ids]
        carried = [
            ids for ids in span["graph"] if self._operations.get(ids[0], {}).get("via") == "nccl"
        ]
        if not all(entries):  # the piece's times are not wanted
            return
        # Nodes are numbered as they were recorded, and one group's kernels also run in that order.
        kernels = sorted(span.get("launched", ()), key=lambda k: (_node_number(k), k["ts"]))
        starts_us: dict[str, list[float]] = defaultdict(list)
        for ids, kernel in zip(carried, kernels, strict=False):
            starts_us[self._operations[ids[0]]["channel"]].append(kernel["ts"])
            self._assign([kernel], ids)
        if (
            len(carried) != len(kernels)
            or any(starts != sorted(starts) for starts in starts_us.values())
            or (len(starts_us) > 1 and not all(map(_node_number, kernels)))
        ):
            raise TraceError(
                f"the {len(kernels)} NCCL kernels of a CUDA graph cannot be matched with its "
                f"{len(carried)} calls; {WITHOUT_GRAPHS}"
            )
        for entry in filter(None, entries):
            self._add_label(span, entry, 0)
        self.notes.append(GRAPH_NOTE)

    def _assign(self, kernels: list[Event], ids: list[int]) -> None:
        for kernel in kernels:
            kernel["args"]["labels"] += map(label_of, ids)
            self._end_us.update(dict.fromkeys(ids, kernel["ts"] + kernel["dur"]))
        if not kernels and self._operations[ids[0]].get("via") == "nccl":
            self.notes.append(LOST_NOTE)

    def _add_label(self, span: Event, entry: Entry, length_us: float) -> None:
        label = {**span, "name": label_of(entry["id"]), "dur": length_us}
        label["args"] = {"on_stream": "via" in entry}
        self.events.append(_blocking(label) if span.get("blocks") else label)

    def _label_wait(self, span: Event) -> None:
        end_us = span["ts"] + span["dur"]
        if span.get("blocks") or (
            span["dur"] > BLOCKING_WAIT_US
            and all(span["ts"] < self._end_us.get(id_, 0) <= end_us for id_ in span["wait"])
        ):
            name = f"wait {len(self.waits)}"
            self.waits[name] = span["wait"]
            self.events.append(_blocking({**span, "name": name, "args": {}}))


def _blocking(label: Event) -> Event:
    return {**label, "dur": 0, "args": label["args"] | {"blocked_ns": round(label["dur"] * 1000)}}


def _node_number(kernel: Event) -> int:
    return int(kernel["args"].get("graph node id", 0))


def _around(spans: list[Event], time_us: float) -> Event | None:
    """The last of `spans` to start by then, if it has not ended."""
    count = bisect_right(spans, time_us, key=by_start)
    last = spans[count - 1] if count else None
    return last if last and time_us <= last["ts"] + last["dur"] else None
