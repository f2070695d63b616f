"""The trace file: gzip-compressed JSON lines, a header and then one line per rank."""

import gzip
import io
import zlib
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import BaseModel, ValidationError

from traces.checks import check_trace
from traces.collector import collector_paused
from traces.graph import Trace, TraceError
from traces.rank_lines import LineReader, RankLine, outline

FORMAT_VERSION = 2
VERSION_WITHOUT_TWINS = 1  # a trace that needs no more is written so, for older releases
SIGNATURE = b'{"format":"cc-testbed-trace"'
READ_BYTES = 1 << 20


class _Stamp(BaseModel):
    format: Literal["cc-testbed-trace"]
    version: int


class _Header(_Stamp):
    captured_ranks: int
    trace: Trace


def save_trace(trace: Trace, path: str | PathLike[str]) -> None:
    """Write `trace` in one step, so that a failure leaves an earlier file whole."""
    check_trace(trace)
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    header = _Header(
        format="cc-testbed-trace",
        version=FORMAT_VERSION if trace.twins else VERSION_WITHOUT_TWINS,
        captured_ranks=len(trace.ranks),
        trace=replace(trace, ranks={}),
    )
    with TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, "trace")
        # A fixed time stamp gives equal traces equal bytes, and so equal hashes.
        with gzip.GzipFile(draft, "wb", compresslevel=6, mtime=0) as file:
            unused = None if trace.twins else {"trace": {"twins"}}
            file.write(header.model_dump_json(exclude=unused).encode() + b"\n")
            for rank, nodes in sorted(trace.ranks.items()):
                line = RankLine.model_construct(rank=rank, nodes=nodes)
                file.write(line.model_dump_json(exclude_defaults=True).encode() + b"\n")
        draft.replace(target)


def is_trace_file(path: str | PathLike[str]) -> bool:
    """Whether `path` starts as a trace file does."""
    try:
        with gzip.open(path) as file:
            return file.read(len(SIGNATURE)) == SIGNATURE
    except (OSError, EOFError, zlib.error):
        return False


def load_trace(path: str | PathLike[str]) -> Trace:
    """Read and check a trace file."""
    return _load(path, times_all_ranks=True)


def load_outline(path: str | PathLike[str]) -> Trace:
    """Check a whole trace file, but keep the compute times and peers of only its lowest rank."""
    return _load(path, times_all_ranks=False)


def _load(path: str | PathLike[str], times_all_ranks: bool) -> Trace:
    if not Path(path).is_file():
        raise TraceError(f"{path}: no such file")
    if not is_trace_file(path):
        raise TraceError(f"{path}: not a trace file; `testbed capture` or `import` makes one")
    try:
        with collector_paused():
            return _read(path, times_all_ranks)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise TraceError(f"{path}: damaged at {place or 'a line'}: {first['msg']}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: cut short or damaged ({error}); copy it again") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None


def _read(path: str | PathLike[str], times_all_ranks: bool) -> Trace:
    """It is the outline that is checked: without times and peers, most ranks are alike."""
    outlines, timed = {}, {}
    outline_reader, reader = LineReader(), LineReader()
    with io.BufferedReader(gzip.GzipFile(path), READ_BYTES) as file:
        first_line = file.readline()
        version = _Stamp.model_validate_json(first_line).version
        if version not in (VERSION_WITHOUT_TWINS, FORMAT_VERSION):
            raise TraceError(f"format version {version} needs a newer cc-testbed")
        header = _Header.model_validate_json(first_line)
        lowest_rank = header.trace.world_size
        peers = range(0 if header.trace.twins else header.trace.world_size)  # twins shift theirs
        for line in file:
            rank, nodes = outline_reader.read(outline(line, peers))
            outlines[rank] = nodes
            if times_all_ranks or rank <= lowest_rank:
                lowest_rank, timed[rank] = rank, reader.read(line)[1]
    if len(outlines) != header.captured_ranks:
        raise TraceError(f"it holds {len(outlines)} of its {header.captured_ranks} ranks")
    check_trace(replace(header.trace, ranks=outlines))
    return replace(header.trace, ranks=outlines | timed)
