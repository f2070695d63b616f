"""Record a running PyTorch job as a trace, and state what capture cannot see by itself.

The helpers exported here also work, without recording, when no capture is running.

What runs inside the job needs only torch and the standard library.
"""

from traces.capture.in_job.marks import (
    add_compute,
    begin_iterations,
    describe,
    end_iteration,
    log_metrics,
    unrecorded,
)
from traces.capture.in_job.waits import Inbox, repeat_until
from traces.capture.session import record

__all__ = [
    "Inbox",
    "add_compute",
    "begin_iterations",
    "describe",
    "end_iteration",
    "log_metrics",
    "record",
    "repeat_until",
    "unrecorded",
]
