"""Finding the files of a run's ranks."""

from os import PathLike
from pathlib import Path

from traces.capture.merge.rank_file import Ranks, read_header, read_rank
from traces.capture.records.lines import FILE_NAME, Header
from traces.graph import TraceError


def rank_headers(folder: str | PathLike[str]) -> dict[Path, Header]:
    """The header of every rank file under `folder`."""
    paths = sorted(Path(folder).rglob(FILE_NAME.format(rank="*")))
    return {path: header for path in paths if (header := read_header(path))}


def is_rank_folder(path: str | PathLike[str]) -> bool:
    """Whether `path` is a folder that holds files written by a capture's ranks."""
    return Path(path).is_dir() and bool(rank_headers(path))


def read_run(folder: Path) -> Ranks:
    """The ranks of the one run under `folder`, which must all be there."""
    headers = rank_headers(folder)
    if not headers:
        raise TraceError("it holds no rank file of a capture")
    runs = sorted({header.run for header in headers.values()})
    if len(runs) > 1:
        raise TraceError(f"it holds several runs; name the folder of one: {', '.join(runs)}")
    # Of two copies of a rank's file, the longer is the later.
    by_size = sorted(headers, key=lambda path: path.stat().st_size)
    paths = {headers[path].rank: path for path in by_size}
    header = headers[by_size[0]]
    missing = [rank for rank in range(header.world_size) if rank not in paths]
    if missing and not header.stands_for_all_ranks:
        raise TraceError(
            f"{len(missing)} of {header.world_size} ranks are missing, from rank {missing[0]}; "
            "copy every node's folder into this one"
        )
    if len({header.skip_iterations for header in headers.values()}) > 1:
        raise TraceError("its ranks skipped different iterations; give every node the same options")
    return {rank: read_rank(paths[rank]) for rank in sorted(paths)}
