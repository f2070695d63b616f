"""One run of PyTorch's profiler, which records the GPU and capture's own spans and nothing else."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import torch

from traces import torch_private
from traces.capture.records.entries import Piece
from traces.capture.timing import cuda
from traces.capture.timing.retiming import RetimingRequest
from traces.capture.timing.spans import SPAN_PREFIX, PieceSpan, PollSpan, SpanPurpose
from traces.graph import TraceError


class OpenSpan:
    """A stretch of one thread's time in the profile."""

    def __init__(self, purpose: SpanPurpose, handle: Any) -> None:
        self.purpose, self._handle = purpose, handle

    def close(self, purpose: SpanPurpose | None = None) -> None:
        """End the span, which may have turned out to have another `purpose`."""
        handle, self._handle = self._handle, None
        if handle is not None:
            torch_private.exit_range(handle)
            self.purpose = purpose or self.purpose


NO_SPAN = OpenSpan(PollSpan(), handle=None)


class ProfileRun:
    """Profiles the calling thread, and autograd's, from construction until `finish`.

    Ranges of the job and of torch are switched off. They cost time, and one that outlived its run
    would write into that run's freed memory, so runs could end only where none was open.
    """

    def __init__(self) -> None:
        self._has_other_threads = False
        self._pieces: list[Piece | None] = []
        self._spans: list[OpenSpan] = []
        self._on_gpu = bool(cuda.devices())
        start_profiler = torch_private.prepare_profiler(use_cuda=torch.cuda.is_initialized())
        if self._on_gpu:
            cuda.record_events(True)
        start_profiler()
        self._piece_span = self.open_span(PieceSpan(is_wanted=False))

    def open_span(self, purpose: SpanPurpose) -> OpenSpan:
        if not torch_private.profiler_follows_this_thread():
            self._has_other_threads = True
            return NO_SPAN
        name = f"{SPAN_PREFIX}{len(self._spans)}"
        torch_private.record_ranges(True)
        span = OpenSpan(purpose, torch_private.enter_range(name))
        torch_private.record_ranges(False)
        self._spans.append(span)
        return span

    def end_piece(self, piece: Piece | None) -> None:
        """What ran since the last call was `piece`; None if its times are not wanted."""
        self._piece_span.close(PieceSpan(is_wanted=piece is not None))
        self._pieces.append(piece)
        if piece:
            piece.mark.awaits_profile = True
        self._piece_span = self.open_span(PieceSpan(is_wanted=False))

    def stop(self) -> Any:
        for span in self._spans:
            span.close()
        torch_private.record_ranges(True)
        if self._on_gpu:
            cuda.record_events(False)
        return torch_private.stop_profiler()

    def finish(self) -> IO[bytes] | None:
        """A nameless file for `retiming`: the profile, then a line that holds the request."""
        try:
            cuda.drain()
            overflowed = self._on_gpu and torch_private.profiler_overflowed()
        finally:
            result = self.stop()
        if overflowed:
            raise TraceError("an iteration overflowed the profiler's GPU buffers")
        if not any(self._pieces):
            return None
        purposes = [span.purpose for span in self._spans]
        request = RetimingRequest(self._pieces, purposes, self._on_gpu, self._has_other_threads)
        with TemporaryDirectory() as scratch:
            path = Path(scratch, "profile.json")
            result.save(str(path))
            with path.open("a", encoding="utf-8") as file:
                file.write("\n" + request.to_text())
            return path.open("rb")
