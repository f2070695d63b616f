"""A dry rank's recorder. It asks for the rank's peers, and ends the script early."""

import os
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Literal

from traces.capture.dry import routing
from traces.capture.dry.cycle import ENDED_EARLY, SAMPLE_ITERATIONS, USUAL_START_UP, find_cycle
from traces.capture.dry.mail import PostOffice
from traces.capture.emulation.recorder import ModelledRecorder
from traces.capture.records.entries import Entry, Message, Operation
from traces.capture.records.lines import Header
from traces.capture.records.settings import CaptureSettings

# Traffic may start late or be rare, so a script runs to its end if that is cheap. These limits are
# counts and not seconds, so that a script always gives the same trace.
MOST_ITERATIONS = 2500  # over twice the 1,000 after which PyTorch's PowerSGD starts
CHEAP_OPERATORS = 100_000  # under ten seconds; after that, traffic that repeats ends the run
MOST_OPERATORS = 1_500_000

Traffic = tuple[Hashable, ...]  # one iteration's


class DryRecorder(ModelledRecorder):
    def __init__(
        self, folder: Path, header: Header, settings: CaptureSettings, post_office: PostOffice
    ) -> None:
        super().__init__(folder, header, settings.window)
        self._post_office, self._header, self._settings = post_office, header, settings
        self._traffic: list[Traffic] = []  # by iteration
        self._last_optimizers: list[int | None] = []
        self._completed = 0

    def log_metrics(self, metrics: dict[str, float], previous: bool) -> None:
        """Its losses mean nothing."""

    def stop_if_past(self, iterations: int) -> None:
        """Another rank has ended, so no later iteration can be in the trace."""
        if self._completed >= iterations:
            self._stop()

    def close(self) -> None:
        if routing.was_used and self._settings.dry:
            skew = self._settings.dry.expert_skew
            how = f"with a skew of {skew:g}" if skew else "evenly"
            self.note(f"Choices by score, such as a router's of experts, are dealt {how}.")
        super().close()
        self._post_office.announce_end(self._header.rank, self._completed)

    def _launch(self, operation: Operation, root: Operation | None = None) -> None:
        super()._launch(operation, root)
        if isinstance(operation, Message) and operation.is_recorded and operation.peer is not None:
            self._post_office.request(operation.peer)

    def _restart(self, earlier: Literal["drop", "keep"]) -> None:
        super()._restart(earlier)
        self._traffic, self._last_optimizers, self._completed = [], [], 0

    def _stretch_ended(self, iteration: int, entries: list[Entry], optimizer: int | None) -> None:
        if iteration == len(self._traffic):
            self._traffic.append(())
            self._last_optimizers.append(None)
        self._traffic[-1] += tuple(
            (entry.op, entry.group, entry.size_bytes, getattr(entry, "peer", None))
            for entry in entries
            if isinstance(entry, Operation)
        )
        self._last_optimizers[-1] = optimizer
        # Of several optimisers, the one that ended the last iteration ends this one.
        if optimizer is None or self._last_optimizers[-2:-1] == [optimizer]:
            self._completed = iteration + 1
            if self._has_seen_enough():
                self._stop()

    def _has_seen_enough(self) -> bool:
        window = self._window
        traffic = self._traffic[window.skip_iterations :]
        if window.iterations:
            return len(traffic) >= window.iterations
        if len(traffic) < USUAL_START_UP:
            return False
        if self._header.world_size == 1:
            return len(traffic) > USUAL_START_UP
        if self.operators >= CHEAP_OPERATORS:
            cycle = find_cycle(traffic, 1)
            if (cycle and any(traffic[cycle[0] :])) or len(set(traffic)) >= SAMPLE_ITERATIONS:
                return True
        return len(traffic) > USUAL_START_UP and (
            len(traffic) >= MOST_ITERATIONS or self.operators >= MOST_OPERATORS
        )

    def _stop(self) -> None:
        if not self._window.iterations:
            self.note(ENDED_EARLY)
        self.close()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
