"""A call made while a CUDA graph is recorded runs at each replay of that graph, and not before."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from traces.capture.in_job.patching import patch
from traces.capture.in_job.recorder import Recorder
from traces.capture.records.entries import Operation
from traces.capture.timing.spans import GraphSpan


@dataclass
class Recording:
    kernels: list[list[Operation]] = field(default_factory=list)  # the calls that each carries out
    optimizers: list[int] = field(default_factory=list)
    in_batch: bool = False

    def add(self, operation: Operation, batched: bool) -> None:
        if not (batched and self.in_batch):
            self.kernels.append([])
        self.kernels[-1].append(operation)
        self.in_batch = batched


class CudaGraphs:
    def __init__(self, undo: ExitStack, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open: Recording | None = None
        self._recordings: WeakKeyDictionary[Any, Recording] = WeakKeyDictionary()
        patch(undo, torch.cuda.CUDAGraph, "capture_begin", self._begin)
        patch(undo, torch.cuda.CUDAGraph, "capture_end", self._end)
        patch(undo, torch.cuda.CUDAGraph, "replay", self._replay)

    def recording(self) -> Recording | None:
        """Where this thread's calls go, if a graph is taking them."""
        return self._open if self._open and torch.cuda.is_current_stream_capturing() else None

    def _begin(self, call: Callable[[], None], graph: Any) -> None:
        call()
        self._open = self._recordings[graph] = Recording()
        self._recorder.in_graph_capture = True
        self._recorder.prepares_graph()

    def _end(self, call: Callable[[], None], graph: Any) -> None:
        self._open = None
        self._recorder.in_graph_capture = False
        call()

    def _replay(self, call: Callable[[], None], graph: Any) -> None:
        recorder, recording = self._recorder, self._recordings.get(graph, Recording())
        recorder.replays_graph(recording.optimizers)
        kernels = [[replace(operation) for operation in calls] for calls in recording.kernels]
        operations = [operation for calls in kernels for operation in calls]
        for operation in operations:
            recorder.launch(operation)
        if operations and all(operation.is_recorded for operation in operations):
            span = recorder.span(GraphSpan([[call.id for call in calls] for calls in kernels]))
            call()
            span.close()
        else:
            call()
        recorder.join(*operations)
        for optimizer in recording.optimizers:
            recorder.optimizer_stepped(optimizer)
