"""Writing a run's trace once every launch that shares in the run is over."""

import shutil
from contextlib import suppress
from pathlib import Path

from traces.capture.console import say
from traces.capture.merge import merge_ranks
from traces.capture.merge.folder import rank_headers
from traces.graph import TraceError


def finish_run(run: Path, launch: str, out: Path, *, keep_shared_files: bool) -> bool:
    """Mark the ranks of `launch` as done, and if they were the last, write the trace and say so.

    The run's folder goes once the trace is safe, unless other launches wrote to it and
    `keep_shared_files` is set.
    """
    headers = list(rank_headers(run).values())
    world_size = 1 if headers[0].stands_for_all_ranks else headers[0].world_size
    by_hand = f"`testbed import {run} --out {out}`"
    if len(headers) < world_size:
        say(
            f"this disk has {len(headers)} of {world_size} ranks; copy the nodes' folders together "
            f"and run {by_hand}"
        )
    # Each launch says that it is done before it looks, so the last one always sees the others.
    (run / f"{launch}.done").touch()
    try:
        launches = [header.launch for header in rank_headers(run).values()]
        if sum((run / f"{other}.done").exists() for other in launches) < world_size:
            return False
        (run / "merging").touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):  # another ended at the same time, and merges
        return False
    try:
        from traces.storage import save_trace
    except ImportError:
        raise TraceError(f"this Python lacks pydantic; finish with {by_hand}") from None
    try:
        save_trace(merge_ranks(run), out)
    except OSError as error:
        raise TraceError(f"{out}: {error.strerror}; mend that and run {by_hand}") from None
    if len(set(launches)) == 1 or not keep_shared_files:
        shutil.rmtree(run, ignore_errors=True)
        with suppress(OSError):  # other runs may be there
            run.parent.rmdir()
    return True
