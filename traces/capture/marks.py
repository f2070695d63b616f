"""What a job can tell capture about its iterations and itself."""

from contextlib import AbstractContextManager, nullcontext

from traces.capture import session
from traces.graph import TraceError


def begin_iterations() -> None:
    """Set-up is over: drop what came before. From now on only `end_iteration` ends iterations."""
    if session.hooks:
        session.hooks.recorder.begin_iterations()


def end_iteration(**metrics: float) -> None:
    """End the current iteration. Once a job calls this, its optimiser steps end none."""
    log_metrics(previous=False, **metrics)
    if session.hooks:
        session.hooks.recorder.end_iteration()


def log_metrics(*, previous: bool = False, **metrics: float) -> None:
    """Attach values to the current iteration, or with `previous` to the one that just ended."""
    values = {name: float(value) for name, value in metrics.items()}
    if session.hooks:
        session.hooks.recorder.log_metrics(values, previous)


def unrecorded() -> AbstractContextManager[None]:
    """Keep the block's compute and communication, such as evaluation, out of the trace."""
    return session.hooks.recorder.paused() if session.hooks else nullcontext()


def describe(
    *,
    pace_rank: int | None = None,
    fixed_size_reason: str | None = None,
    startup_iterations: int | None = None,
    **origin: str,
) -> None:
    """Set these fields of the trace, and add entries to its origin. One rank's call is enough."""
    facts = {
        "pace_rank": pace_rank,
        "fixed_size_reason": fixed_size_reason,
        "startup_iterations": startup_iterations,
        **{name: str(value) for name, value in origin.items()},
    }
    session.description.update({name: fact for name, fact in facts.items() if fact is not None})
    if session.hooks:
        session.hooks.recorder.describe(session.description)


def add_compute(seconds: float) -> None:
    """Lengthen the current compute span without sleeping, to emulate a slower worker.

    From its first call on, the rank's sleeps and other blocking are left out: a delay counts once.
    """
    if not 0 <= seconds < float("inf"):
        raise TraceError(f"add_compute needs a time of 0 seconds or more, not {seconds}")
    if session.hooks:
        session.hooks.recorder.timeline.counts_blocking = False
        with session.hooks.recorder.in_helper():
            session.hooks.recorder.add_compute(round(seconds * 1e9), "add_compute")
