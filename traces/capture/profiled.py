"""A recorder that takes its times from torch.profiler once the job turns out to use a GPU.

The timeline still lists the operations, with exact sizes and groups. It is cut into pieces at each
iteration's end and around each helper; a later record gives a piece its profiled graph.
"""

import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import emit_itt, emit_nvtx, profile

from traces.capture import gpu, retiming
from traces.capture.patching import patch
from traces.capture.profile_run import NO_SPAN, ProfileRun, Span
from traces.capture.recorder import PROFILER_CLOCK, Recorder, Window, guarded
from traces.capture.timeline import Entry
from traces.graph import TraceError

DEFAULT_ITERATIONS = 50
RUN_S = 2.0  # bounds the profiler's memory, and what a killed job loses


def _period() -> float:
    """By the time of day, so that ranks pause together. Only the cost depends on that."""
    return time.time() // RUN_S


class ProfiledRecorder(Recorder):
    def __init__(self, path: Path, header: dict[str, Any], window: Window) -> None:
        super().__init__(path, header, window)
        self.in_graph_capture = False  # which a question to the GPU would spoil
        self._engaged = False
        self._capped = False  # whether the window's end is the default one
        self._run: ProfileRun | None = None
        self._run_thread = 0
        self._run_period = 0.0
        self._retiming: subprocess.Popen[bytes] | None = None
        self._helper_depth = 0
        self._undo = ExitStack()

    @property
    def is_profiling(self) -> bool:
        return self._run is not None

    def close(self) -> None:
        if self._run and self._can_switch():
            self._finish_run()
            if self._run:  # the capture has failed already
                run, self._run = self._run, None
                with suppress(Exception):
                    run.stop()
        self._await_retiming()
        if not self._run:
            self._undo.close()
        super().close()

    def span(self, **facts: Any) -> Span:
        """Open a span of the profile, if there is one."""
        return (self._run and self._open_span(facts)) or NO_SPAN

    @contextmanager
    def in_helper(self) -> Iterator[None]:
        """A profile cannot show what a helper states, so that piece keeps the timeline's nodes."""
        self._change_helper_depth(+1)
        try:
            yield
        finally:
            self._change_helper_depth(-1)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self.in_helper(), super().paused():
            if self._run and self._can_switch():
                self._finish_run()
            try:
                yield
            finally:
                self._resume()

    @guarded
    def _open_span(self, facts: dict[str, Any]) -> Span | None:
        return self._run.open_span(facts) if self._run else None

    def _take(self) -> list[Entry]:
        entries = super()._take()
        self._end_piece()
        return entries

    def _between_stretches(self) -> None:
        if not self._engaged:
            if not (self._window.use_profiler or gpu.devices()):
                return
            self._engage()
        wanted = self._wanted()
        if self._run and (not wanted or _period() != self._run_period) and self._can_switch():
            self._finish_run()
            if self._capped and not wanted:
                self.note(f"Profiling stopped at its default of {DEFAULT_ITERATIONS} iterations.")
        self._resume()

    def _engage(self) -> None:
        self._engaged = True
        if self._window.iterations is None:
            self._window = replace(self._window, iterations=DEFAULT_ITERATIONS)
            self._capped = True
        self.describe({"clock": PROFILER_CLOCK})
        if names := dict.fromkeys(map(torch.cuda.get_device_name, gpu.devices())):
            self.describe({"hardware": "; ".join(names), "cuda": str(torch.version.cuda)})
        patch(self._undo, profile, "_prepare_trace", self._profiler_prepared)
        patch(self._undo, profile, "_start_trace", self._profiler_started)
        patch(self._undo, emit_nvtx, "__enter__", self._profiler_prepared)
        patch(self._undo, emit_itt, "__enter__", self._profiler_prepared)

    def _wanted(self) -> bool:
        """Whether the next stretch may be in the window. Only its end says which it is part of."""
        return self._iteration in self._window or (
            not self._explicit_marks and self._iteration + 1 in self._window
        )

    def _can_switch(self) -> bool:
        """The profiler's state belongs to a thread, and autograd restores it after each node."""
        return not (
            self.in_graph_capture
            or torch._C._current_graph_task_id() >= 0
            or (self._run and self._run_thread != threading.get_ident())
        )

    @guarded
    def _resume(self) -> None:
        if self._engaged and not self._run and self._wanted() and self._can_switch():
            if torch.autograd._profiler_enabled():
                raise TraceError("the job's own profiling is in the way of the capture's")
            self._run_thread, self._run_period = threading.get_ident(), _period()
            self._run = ProfileRun()

    @guarded
    def _finish_run(self) -> None:
        run, self._run = self._run, None
        if request := run and run.finish():
            with request:
                self._await_retiming()
                if not self.closed:
                    self._retiming = retiming.start(request, self._file)

    @guarded
    def _await_retiming(self) -> None:
        process, self._retiming = self._retiming, None
        if process and process.wait():
            raise TraceError("a profile could not be used")

    @guarded
    def _change_helper_depth(self, change: int) -> None:
        if self._run and 0 in (self._helper_depth, self._helper_depth + change):
            self.count_time()
            self.timeline.mark()
            self._end_piece()
        self._helper_depth += change

    def _end_piece(self) -> None:
        if self._run:
            self._run.end_piece(None if self._helper_depth else self.timeline.last_piece)

    def _profiler_prepared(self, call: Any, profiler: Any) -> Any:
        """Only one profiler can run, and the job's own comes first."""
        if profiler.enabled:
            self._make_way()
        return call()

    def _profiler_started(self, call: Any, profiler: Any) -> Any:
        """It was prepared before the capture's first run, which undid that."""
        self._make_way()
        profiler._prepare_trace()
        return call()

    def _make_way(self) -> None:
        if self._run:
            self.note("Capture stopped where the job started its own profiler.")
        self.close()
