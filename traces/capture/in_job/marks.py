"""What a job can tell capture about its iterations and itself."""

from contextlib import AbstractContextManager, nullcontext

from traces.capture.in_job import active
from traces.capture.records.lines import Description
from traces.graph import TraceError


def begin_iterations() -> None:
    """Set-up is over: drop what came before. From now on only `end_iteration` ends iterations."""
    if active.hooks:
        active.hooks.recorder.begin_iterations()


def end_iteration(**metrics: float) -> None:
    """End the current iteration. Once a job calls this, its optimiser steps end none."""
    log_metrics(previous=False, **metrics)
    if active.hooks:
        active.hooks.recorder.end_iteration()


def log_metrics(*, previous: bool = False, **metrics: float) -> None:
    """Attach values to the current iteration, or with `previous` to the one that just ended."""
    values = {name: float(value) for name, value in metrics.items()}
    if active.hooks:
        active.hooks.recorder.log_metrics(values, previous)


def unrecorded() -> AbstractContextManager[None]:
    """Keep the block's compute and communication, such as evaluation, out of the trace."""
    return active.hooks.recorder.paused() if active.hooks else nullcontext()


def describe(
    *,
    pace_rank: int | None = None,
    fixed_size_reason: str | None = None,
    startup_iterations: int | None = None,
    **origin: str,
) -> None:
    """Set these fields of the trace, and add entries to its origin. One rank's call is enough."""
    texts = {name: str(value) for name, value in origin.items()}
    stated = Description(pace_rank, fixed_size_reason, startup_iterations, texts)
    active.description = active.description.updated_by(stated)
    if active.hooks:
        active.hooks.recorder.describe(active.description)


def add_compute(seconds: float) -> None:
    """Lengthen the current compute span without sleeping, to emulate a slower worker.

    From its first call on, the rank's sleeps and other blocking are left out: a delay counts once.
    """
    if not 0 <= seconds < float("inf"):
        raise TraceError(f"add_compute needs a time of 0 seconds or more, not {seconds}")
    if active.hooks:
        active.hooks.recorder.timeline.counts_blocking = False
        with active.hooks.recorder.in_helper():
            active.hooks.recorder.add_compute(round(seconds * 1e9), "add_compute")
