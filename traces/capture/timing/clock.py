"""The source of a rank's compute times. A timeline is given one, and reads no other."""

from typing import Protocol


class Clock(Protocol):
    """Times the thread that runs the training loop, in laps. Any thread can read it."""

    @property
    def description(self) -> str:
        """What it measures, for the trace's origin."""

    @property
    def is_own_thread(self) -> bool:
        """Whether the caller is the thread that it times."""

    @property
    def sees_queuing(self) -> bool:
        """Whether `blocked_lap_ns` can tell blocking from a busy machine."""

    def lap_ns(self) -> int:
        """The compute time since the last lap."""

    def blocked_lap_ns(self) -> int:
        """How long the thread blocked since the last such lap. Call it straight after `lap_ns`."""

    def discount_blocking(self, blocked_ns: int) -> None:
        """This much of the current lap's blocking is accounted for."""

    def for_this_thread(self) -> "Clock":
        """The clock to read from now on, as the training loop has moved to the calling thread."""
