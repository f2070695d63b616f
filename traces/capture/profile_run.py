"""One run of PyTorch's profiler, which records the GPU and capture's own spans and nothing else."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import torch
from torch._C._profiler import RecordScope, _ExperimentalConfig

from traces.capture import gpu
from traces.capture.labels import SPAN_PREFIX, Facts
from traces.capture.timeline import Piece
from traces.graph import TraceError

# These spare the profiler work that nothing here needs; older versions lack them.
_SHORTCUTS = ("trace_only", "disable_external_correlation")


class Span:
    """A stretch of one thread's time in the profile. `labels` lists what its facts can say."""

    def __init__(self, handle: Any = None, facts: Facts | None = None) -> None:
        self._handle, self._facts = handle, facts

    def close(self, **facts: Any) -> None:
        handle, self._handle = self._handle, None
        if handle is not None and self._facts is not None:
            torch.autograd._record_function_with_args_exit(handle)
            self._facts.update(facts)


NO_SPAN = Span()


class ProfileRun:
    """Profiles the calling thread, and autograd's, from construction until `finish`.

    Ranges of the job and of torch are switched off. They cost time, and one that outlived its run
    would write into that run's freed memory, so runs could end only where none was open.
    """

    def __init__(self) -> None:
        self.has_other_threads = False  # whether any that it does not follow has communicated
        self._pieces: list[Piece | None] = []
        self._facts: list[Facts] = []
        self._spans: list[Span] = []
        self._on_gpu = bool(gpu.devices())
        known = [name for name in _SHORTCUTS if name in str(_ExperimentalConfig.__init__.__doc__)]
        options: dict[str, Any] = dict.fromkeys(["enable_cuda_sync_events", *known], True)
        settings = torch.autograd.profiler.profile(
            use_device="cuda" if torch.cuda.is_initialized() else None,
            use_kineto=True,
            experimental_config=_ExperimentalConfig(**options),
        )
        config, activities = settings.config(), settings.kineto_activities
        torch.autograd._prepare_profiler(config, activities)
        if self._on_gpu:
            gpu.record_cuda_events(True)
        torch.autograd._enable_profiler(config, activities, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
        self._step = self.open_span({"step": False})

    def open_span(self, facts: Facts) -> Span:
        if not torch.autograd._profiler_enabled():
            self.has_other_threads = True
            return NO_SPAN
        name = f"{SPAN_PREFIX}{len(self._facts)}"
        self._facts.append(facts)
        torch.autograd._enable_record_function(True)
        span = Span(torch.autograd._record_function_with_args_enter(name), facts)
        torch.autograd._enable_record_function(False)
        self._spans.append(span)
        return span

    def end_piece(self, piece: Piece | None) -> None:
        """What ran since the last call was `piece`; None if its times are not wanted."""
        self._step.close(step=bool(piece))
        self._pieces.append(piece)
        if piece:
            piece[-1]["awaits_profile"] = True
        self._step = self.open_span({"step": False})

    def stop(self) -> Any:
        for span in self._spans:
            span.close()
        torch.autograd._enable_record_function(True)
        if self._on_gpu:
            gpu.record_cuda_events(False)
        return torch.autograd._disable_profiler()

    def finish(self) -> IO[bytes] | None:
        """A nameless file for `retiming`: the profile, then a line about its pieces and spans."""
        try:
            gpu.drain()
            overflowed = self._on_gpu and getattr(torch.autograd, "_is_kineto_stopped", bool)()
        finally:
            result = self.stop()
        if overflowed:
            raise TraceError("an iteration overflowed the profiler's GPU buffers")
        if not any(self._pieces):
            return None
        request = {
            "pieces": self._pieces,
            "facts": self._facts,
            "on_gpu": self._on_gpu,
            "has_other_threads": self.has_other_threads,
        }
        with TemporaryDirectory() as scratch:
            path = Path(scratch, "profile.json")
            result.save(str(path))
            with path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(request))
            return path.open("rb")
