"""Running a command dry: as few of its ranks as it takes to know what all of them do."""

import os
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from traces.capture.console import say
from traces.capture.dry.cycle import shortened
from traces.capture.dry.landlock import write_barrier
from traces.capture.dry.mail import POLL_S, PostOffice
from traces.capture.merge.build import build_trace
from traces.capture.merge.rank_file import RankFile, Ranks, read_rank
from traces.capture.merge.twins import Twins, find_twins
from traces.capture.records.lines import FILE_NAME
from traces.capture.records.settings import SCRATCH_VARIABLE, SETTINGS_VARIABLE, CaptureSettings
from traces.checks import check_trace
from traces.graph import Trace, TraceError

SMALL_JOB_RANKS = 4  # all of them run
CHEAP_RANK_NODES = 150  # an iteration; the last rank of such a job runs too, as a check
MOST_AT_ONCE = 4  # each takes about 400 MB
LOG_TAIL_BYTES = 4000
NO_GROUP = "the script ended without calling torch.distributed.init_process_group"


class ScriptFailed(TraceError):
    def __init__(self, rank: int, code: int) -> None:
        super().__init__(f"the script failed on rank {rank}, with exit code {code}")
        self.code = code


def run_dry(
    command: Sequence[str],
    settings: CaptureSettings,
    environment: Mapping[str, str],
    all_ranks: bool = False,
) -> Trace:
    """`settings` are rank 0's."""
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(TemporaryDirectory(prefix="testbed-dry-"))).resolve()
        for name in ("mail", "tmp", "files"):
            (scratch / name).mkdir()
        # Python keeps compiled modules beside the installed ones.
        writable = [scratch, Path("/dev"), Path("/proc"), Path(sysconfig.get_path("purelib"))]
        barrier = cleanup.enter_context(write_barrier(writable))
        job = _Job(command, settings, environment, scratch, barrier)
        cleanup.callback(job.kill)
        _end_on_signals(cleanup)
        ranks, twins = job.run(all_ranks)
    trace = build_trace(ranks, twins)
    trace = trace if settings.window.iterations else shortened(trace)
    check_trace(trace)
    return trace


def _end_on_signals(cleanup: ExitStack) -> None:
    with suppress(ValueError):  # only the main thread may
        for number in (signal.SIGTERM, signal.SIGHUP):
            before = signal.signal(number, lambda received, frame: sys.exit(128 + received))
            cleanup.callback(signal.signal, number, before)


class _Job:
    def __init__(
        self,
        command: Sequence[str],
        settings: CaptureSettings,
        environment: Mapping[str, str],
        scratch: Path,
        barrier: Callable[[], None] | None,
    ) -> None:
        self._command, self._environment, self._scratch = command, environment, scratch
        self._settings, self._barrier = replace(settings, out=scratch / "job"), barrier
        self._post_office = PostOffice(scratch / "mail")
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._ended: Ranks = {}

    def run(self, all_ranks: bool) -> tuple[Ranks, Twins]:
        assert self._settings.dry
        size = self._settings.dry.world_size or 1
        self._run_ranks(set(range(size)) if all_ranks or size <= SMALL_JOB_RANKS else {0})
        size = self._ended[0].header.world_size
        if all_ranks or size <= SMALL_JOB_RANKS:
            self._run_ranks(set(range(size)))
        elif len(self._ended) == 1 and _is_cheap(self._ended[0]):
            self._run_ranks({size - 1})
        while isinstance(found := find_twins(dict(sorted(self._ended.items()))), set):
            if len(found) > SMALL_JOB_RANKS:
                say(f"the ranks differ, so {len(found)} more of them have to run")
            self._run_ranks(found)
        return {rank: self._ended[rank] for rank in found.captured}, found

    def kill(self) -> None:
        for process in self._running.values():
            _kill_group(process)

    def _run_ranks(self, wanted: set[int]) -> None:
        """These, and those that they ask for."""
        at_once = min(MOST_AT_ONCE, os.cpu_count() or 1)
        while True:
            for rank, process in list(self._running.items()):
                if process.poll() is not None:
                    self._collect(rank)
            started = {*self._running, *self._ended}
            urgent = self._post_office.requests(urgent=True) - started
            queued = sorted((wanted | self._post_office.requests(urgent=False)) - started - urgent)
            for rank in [*urgent, *queued[: max(0, at_once - len(self._running) - len(urgent))]]:
                self._start(rank)
            if not self._running:
                return
            time.sleep(2 * POLL_S)

    def _start(self, rank: int) -> None:
        assert self._settings.dry
        dry = replace(self._settings.dry, rank=rank, scratch=str(self._scratch))
        environment = {
            **self._environment,
            **(dry.torchrun_variables() if dry.world_size else {}),
            SETTINGS_VARIABLE: replace(self._settings, dry=dry).to_text(),
            SCRATCH_VARIABLE: str(self._scratch),
            "TMPDIR": str(self._scratch / "tmp"),
            "OMP_NUM_THREADS": "1",
            "WANDB_MODE": "disabled",  # a dry run's figures must not reach the user's records
        }
        with (self._scratch / f"{rank}.log").open("wb") as log:
            try:
                self._running[rank] = subprocess.Popen(
                    self._command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log if rank else None,
                    stderr=log if rank else None,
                    start_new_session=True,
                    preexec_fn=self._barrier,
                )
            except OSError as error:
                raise TraceError(f"{self._command[0]}: cannot run it ({error.strerror})") from None

    def _collect(self, rank: int) -> None:
        process = self._running.pop(rank)
        _kill_group(process)  # such as its data loaders
        if code := process.returncode:
            log = (self._scratch / f"{rank}.log").read_bytes()[-LOG_TAIL_BYTES:]
            sys.stderr.write(log.decode("utf-8", "replace"))
            raise ScriptFailed(rank, code if code > 0 else 128 - code)
        path = next(self._settings.rank_folder.rglob(FILE_NAME.format(rank=rank)), None)
        if not path:
            raise TraceError(NO_GROUP)
        self._ended[rank] = read_rank(path)
        if self._post_office.final_iterations(rank) is None:
            self._post_office.announce_end(rank, len(self._ended[rank].iterations))


def _is_cheap(rank: RankFile) -> bool:
    return all(len(iteration.entries) < CHEAP_RANK_NODES for iteration in rank.iterations[-1:])


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
