"""Where the training thread's time goes: computing, blocked, or queuing for a core."""

import os
import resource
import threading
import time
import weakref
from contextlib import suppress

# Less than this off the processor is not worth a question to the kernel.
SHORTEST_BLOCK_NS = 200_000


class ProgramClock:
    """Times the thread that runs the training loop. Any thread can read it.

    That thread takes its share of every intra-op parallel region, so its time is the region's
    length. The process's time would add up the pool's threads, and gloo's too.
    """

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._ident = threading.get_ident()
        find_clock = getattr(time, "pthread_getcpuclockid", None)
        self._clock_id = find_clock and find_clock(self._ident)
        self._statistics: int | None = None
        with suppress(OSError):  # only Linux has it
            self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._statistics).atexit = False
            self._queued_ns, self._usage = _queued_ns(self._statistics), _usage()
        self._cpu_ns = time.thread_time_ns()
        self._off_cpu_ns = time.monotonic_ns() - self._cpu_ns

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._ident

    @property
    def sees_queuing(self) -> bool:
        """Whether `blocked_lap` can tell blocking from a busy machine."""
        return self._statistics is not None

    def lap_ns(self) -> int:
        """The CPU time used since the last lap."""
        before_ns = self._cpu_ns
        if threading.get_ident() == self._ident:
            self._cpu_ns = time.thread_time_ns()
        elif self._clock_id and self._thread.is_alive():
            self._cpu_ns = time.clock_gettime_ns(self._clock_id)
        return self._cpu_ns - before_ns

    def blocked_lap(self) -> tuple[int, bool]:
        """How long the thread blocked since the last such lap, and whether it used a disk.

        Call it straight after `lap_ns`. Time in the queue for a core is other processes' doing,
        and is no part of it.
        """
        before_ns, self._off_cpu_ns = self._off_cpu_ns, time.monotonic_ns() - self._cpu_ns
        off_cpu_ns = self._off_cpu_ns - before_ns
        if off_cpu_ns < SHORTEST_BLOCK_NS or not self._thread.is_alive():
            return 0, False
        if self._statistics is None:
            return off_cpu_ns, False
        before_ns, self._queued_ns = self._queued_ns, _queued_ns(self._statistics)
        blocked_ns = off_cpu_ns - (self._queued_ns - before_ns)
        if blocked_ns < SHORTEST_BLOCK_NS:
            blocked_ns = 0
        if not self.is_own_thread:
            return blocked_ns, False
        (blocks, transfers), self._usage = self._usage, _usage()
        # If it never blocked, a hypervisor took the time.
        return blocked_ns if self._usage[0] > blocks else 0, self._usage[1] > transfers

    def excuse(self, blocked_ns: int) -> None:
        """This much of the current lap's blocking is accounted for."""
        self._off_cpu_ns += blocked_ns


def _queued_ns(statistics: int) -> int:
    return int(os.pread(statistics, 80, 0).split()[1])


def _usage() -> tuple[int, int]:
    """How often the calling thread has blocked, and how many disk blocks it has moved."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw, usage.ru_inblock + usage.ru_oublock
