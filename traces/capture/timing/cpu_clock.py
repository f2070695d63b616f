"""Where the training thread's time goes: computing, blocked, or queuing for a core."""

import os
import resource
import threading
import time
import weakref
from contextlib import suppress

# Less than this off the processor is not worth a question to the kernel.
SHORTEST_BLOCK_NS = 200_000


class CpuClock:
    """A `Clock` that reads the CPU time of the thread that made it.

    That thread takes its share of every intra-op parallel region, so its time is the region's
    length. The process's time would add up the pool's threads, and gloo's too.
    """

    description = "the training thread's CPU time, and its blocking other than on the network"

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._ident = threading.get_ident()
        find_clock = getattr(time, "pthread_getcpuclockid", None)
        self._clock_id = find_clock and find_clock(self._ident)
        self._statistics: int | None = None
        with suppress(OSError):  # only Linux has it
            self._statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._statistics).atexit = False
            self._queued_ns, self._blocks = _queued_ns(self._statistics), _blocks()
        self._cpu_ns = time.thread_time_ns()
        self._off_cpu_ns = time.monotonic_ns() - self._cpu_ns

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._ident

    @property
    def sees_queuing(self) -> bool:
        return self._statistics is not None

    def lap_ns(self) -> int:
        before_ns = self._cpu_ns
        if self.is_own_thread:
            self._cpu_ns = time.thread_time_ns()
        elif self._clock_id and self._thread.is_alive():
            self._cpu_ns = time.clock_gettime_ns(self._clock_id)
        return self._cpu_ns - before_ns

    def blocked_lap_ns(self) -> int:
        """Time in the queue for a core is other processes' doing, and is no part of it."""
        before_ns, self._off_cpu_ns = self._off_cpu_ns, time.monotonic_ns() - self._cpu_ns
        off_cpu_ns = self._off_cpu_ns - before_ns
        if off_cpu_ns < SHORTEST_BLOCK_NS or not self._thread.is_alive():
            return 0
        if self._statistics is None:
            return off_cpu_ns
        before_ns, self._queued_ns = self._queued_ns, _queued_ns(self._statistics)
        blocked_ns = off_cpu_ns - (self._queued_ns - before_ns)
        if self.is_own_thread:
            before, self._blocks = self._blocks, _blocks()
            if self._blocks == before:  # a hypervisor took the time
                return 0
        return blocked_ns if blocked_ns >= SHORTEST_BLOCK_NS else 0

    def discount_blocking(self, blocked_ns: int) -> None:
        self._off_cpu_ns += blocked_ns

    def for_this_thread(self) -> "CpuClock":
        return CpuClock()


def _queued_ns(statistics: int) -> int:
    return int(os.pread(statistics, 80, 0).split()[1])


def _blocks() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
