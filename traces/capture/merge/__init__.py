"""The last stage: from the ranks' files to one trace. Ranks are aligned by counting, not clocks."""

from os import PathLike
from pathlib import Path

from traces.capture.merge.build import build_trace
from traces.capture.merge.folder import is_rank_folder, read_run
from traces.checks import check_trace
from traces.graph import Trace, TraceError

__all__ = ["is_rank_folder", "merge_ranks"]


def merge_ranks(folder: str | PathLike[str]) -> Trace:
    """The iterations that all ranks of the one run under `folder` completed."""
    try:
        trace = build_trace(read_run(Path(folder)))
        check_trace(trace)
    except TraceError as error:
        raise TraceError(f"{folder}: {error}") from None
    return trace
